"""Every error that a user is meant to read.

SparkgapError      the work failed; exit status 1
  UsageError       the command line was wrong; exit status 2
  Stopped          `down` ended the launch that a command was waiting for
  Skipped          a step cannot be tried here, which is no fault
  Damaged          a stored file cannot be made sense of
  HubUnreachable   the model hub did not answer
  Gated            the model hub wants a model's terms accepted
  NodeError        a machine could not do what it was asked
    Unreachable    a machine did not answer
"""


class SparkgapError(Exception):
    """A cause, the evidence for it, and the next step. Shown with no traceback."""

    exit_status = 1

    def __init__(self, cause: str, *, fix: str = "", detail: str = "") -> None:
        super().__init__(cause)
        self.cause, self.fix, self.detail = cause, fix, detail

    def __str__(self) -> str:
        under = self.detail.splitlines() + ([f"Fix: {self.fix}"] if self.fix else [])
        return "\n".join([self.cause, *(f"  {line}" for line in under)])


class UsageError(SparkgapError):
    exit_status = 2


class Stopped(SparkgapError):
    pass


class Skipped(SparkgapError):
    pass


class Damaged(SparkgapError):
    pass


class HubUnreachable(SparkgapError):
    pass


class Gated(SparkgapError):
    pass


class NodeError(SparkgapError):
    pass


class Unreachable(NodeError):
    pass

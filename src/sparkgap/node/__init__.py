"""The program that runs on every machine. It is sent over SSH, so it uses only the standard library of Python 3.10."""


class CallError(Exception):
    """A failure to report to the head as it stands, with no traceback."""

    def __init__(self, cause: str, *, fix: str = "", detail: str = "") -> None:
        super().__init__(cause)
        self.cause, self.fix, self.detail = cause, fix, detail

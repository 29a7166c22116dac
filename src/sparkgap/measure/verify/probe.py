"""What a check works with, and the ways in which it can end other than by passing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from sparkgap.measure.client import Json
from sparkgap.measure.reply import Refused, Reply
from sparkgap.measure.results import Cause, NeedleResult, TaskResult
from sparkgap.measure.server import Server
from sparkgap.measure.verify.soundness import flaw, quoted

THINKING_TOKENS = 2048
BOTH_WAYS = (False, True)  # for `stream`


class Outcome(Exception):
    cause: ClassVar[Cause]


class Fault(Outcome):
    """No model would explain this."""

    cause = "server"


class Weak(Outcome):
    """A well-formed reply that is wrong, which a sound server gives with a weak model."""

    cause = "model"


class Absent(Outcome):
    """The server does not have the feature."""

    cause = "absent"


class Untested(Outcome):
    """The conditions for the check could not be made."""

    cause = "untested"


@contextmanager
def optional(feature: str) -> Iterator[None]:
    """For a feature's first request: a refusal there means that it is absent, while a later one is a fault."""
    try:
        yield
    except Refused as refusal:
        raise Absent(f"the server refuses {feature} ({refusal.cause})") from None


def way(stream: bool) -> str:
    return "streamed" if stream else "not streamed"


def sound(reply: Reply, when: str) -> Reply:
    """The reply, unless it is garbled or empty."""
    if problem := flaw(reply.text):
        raise Fault(f"{when}: {problem}: {quoted(reply.text)}")
    if reply.text.strip() or reply.calls:
        return reply
    if not reply.reasoning.strip():
        raise Fault(f"{when}: an empty reply")
    if reply.finish == "length":
        raise Weak(f"{when}: thinking used all {reply.completion_tokens} tokens")
    raise Fault(f"{when}: the whole reply came as thinking, which points to the wrong reasoning parser")


@dataclass
class Probe:
    server: Server
    quick: bool
    progress: Callable[[str], None]
    tasks: list[TaskResult] = field(default_factory=list)
    needles: list[NeedleResult] = field(default_factory=list)
    _tokens_per_s: float = 0

    def promises(self, feature: str) -> bool:
        return feature in self.server.target.deployment.features

    @property
    def thinking_room(self) -> int:
        return min(THINKING_TOKENS, self.server.context // 4)

    async def ask(self, prompt: str | list[Json], answer_tokens: int = 24, **fields: Any) -> Reply:
        room = self.thinking_room if self.server.always_thinks else 0
        return await self.server.chat(prompt, answer_tokens + room, **fields)

    async def long_reply(self, seconds: float) -> Json:
        """A streamed request that would run about this long, so that one left running does little harm."""
        prompt = "Count from 1 to 5000, with commas between the numbers."
        if not self._tokens_per_s:
            sample = await self.server.chat(prompt, 16)
            self._tokens_per_s = max(sample.completion_tokens, 1) / max(sample.ended - sample.sent, 0.001)
        tokens = max(32, min(round(seconds * self._tokens_per_s), self.server.context // 3, 8192))
        return self.server.body(prompt, tokens, stream=True, **await self.server.fixed_length(tokens))

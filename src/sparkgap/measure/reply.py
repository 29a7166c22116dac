"""A model's reply in one shape, whichever API carried it and whether or not it was streamed."""

from dataclasses import dataclass, field

from sparkgap.core.errors import SparkgapError


class ServerError(SparkgapError):
    """The server under test gave an error, broke its protocol, or did not answer."""


class Refused(ServerError):
    """The server declined this request in good order."""


@dataclass
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""
    namespace: str = ""  # only on /v1/responses


@dataclass
class Reply:
    """Filled in as the answer arrives, so that a check can watch a live stream. Times are the event loop's."""

    text: str = ""
    reasoning: str = ""
    calls: dict[int, ToolCall] = field(default_factory=dict)
    finish: str = ""  # in OpenAI's words: stop, length, tool_calls

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int | None = None
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    sent: float = 0
    ended: float = 0
    arrivals: list[float] = field(default_factory=list)  # of the chunks that held output
    first_chunk_chars: int = 0
    first_chunk_tokens: int = 0  # 0 unless the server counts in every chunk

    @property
    def chars(self) -> int:
        calls = sum(len(call.name) + len(call.arguments) for call in self.calls.values())
        return len(self.text) + len(self.reasoning) + calls

    @property
    def first_token_s(self) -> float:
        return (self.arrivals[0] if self.arrivals else self.ended) - self.sent

    def note_arrival(self, now: float) -> None:
        if not self.arrivals:
            self.first_chunk_chars, self.first_chunk_tokens = self.chars, self.completion_tokens
        self.arrivals.append(now)

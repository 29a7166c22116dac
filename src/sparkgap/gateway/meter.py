"""Live rates, from whatever counters the engine publishes."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from sparkgap.core.prometheus import samples
from sparkgap.state.status import Rates

# Our name for a figure, and its names after each engine's prefix.
NAMES = {
    # TensorFold adds a request's tokens to its total only when the request ends.
    "generated": ["generation_tokens_total", "generation_tokens_running", "tokens_predicted_total"],
    "prompted": ["prompt_tokens_total"],
    "drafted": ["spec_decode_num_draft_tokens_total"],
    "accepted": ["spec_decode_num_accepted_tokens_total"],
    "waiting": ["num_requests_waiting", "num_queue_reqs", "requests_deferred"],
    "cache": ["kv_cache_usage_perc"],
}
FIGURES = {theirs: ours for ours, names in NAMES.items() for theirs in names}
WINDOW_S = 5
STALE_S = 3  # The engine is asked every second.
SHORTEST_PART_S = 0.5


def read_figures(text: str) -> dict[str, float]:
    figures: dict[str, float] = {}
    for sample in samples(text, rf"\w+:(?:{'|'.join(FIGURES)})"):
        if name := FIGURES.get(sample.name.partition(":")[2]):
            figures[name] = figures.get(name, 0) + sample.value
    return figures


@dataclass(frozen=True)
class _Reading:
    time: float
    figures: dict[str, float]
    decode_s: float  # how long at least one reply has been in progress so far
    replies: int  # begun so far
    decoding: bool


class Meter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._readings: deque[_Reading] = deque()
        self.figures: dict[str, float] = {}  # the engine's latest
        self.chunks = 0  # streamed so far; they stand in for tokens where the engine counts none
        self._replies = self._open_replies = 0
        self._decode_s = self._timed_until = self._decode_tok_s = 0.0

    def begin_reply(self) -> None:
        """From here to `end_reply`, time counts towards the decode rate. So a short reply does not read as slow."""
        self._advance()
        self._replies += 1
        self._open_replies += 1

    def end_reply(self) -> None:
        self._advance()
        self._open_replies -= 1

    def record(self, text: str) -> bool:
        """Takes the engine's metrics, and returns whether it has worked since. A filling cache shows a prefill."""
        now, figures = self._advance(), read_figures(text)
        before, self.figures = self.figures, figures
        counted = {"generated": self.chunks} | figures
        self._readings.append(_Reading(now, counted, self._decode_s, self._replies, self._open_replies > 0))
        while len(self._readings) > 2 and now - self._readings[0].time > WINDOW_S:
            self._readings.popleft()
        self._note_decode_rate(self._readings[0], self._readings[-1])
        return any(figures.get(name, 0) > before.get(name, 0) for name in ("generated", "prompted", "cache"))

    def rates(self) -> Rates:
        """Returns the rates of the last seconds, or none if the engine has stopped answering."""
        if not self._readings or self._clock() - self._readings[-1].time > STALE_S:
            return Rates(decode_tok_s=None, prefill_tok_s=None, draft_acceptance=None)
        first, last = self._readings[0], self._readings[-1]
        gain = {name: count - first.figures.get(name, 0) for name, count in last.figures.items()}
        drafts = gain if gain.get("drafted") else last.figures
        accepted = drafts.get("accepted", 0) / drafts["drafted"] if drafts.get("drafted") else None
        prefill = gain["prompted"] / (last.time - first.time) if "prompted" in gain and last.time > first.time else None
        return Rates(decode_tok_s=self._decode_tok_s, prefill_tok_s=prefill, draft_acceptance=accepted)

    def _advance(self) -> float:
        now = self._clock()
        if self._open_replies:
            self._decode_s += now - self._timed_until
        self._timed_until = now
        return now

    def _note_decode_rate(self, first: _Reading, last: _Reading) -> None:
        seconds = last.decode_s - first.decode_s
        if seconds < SHORTEST_PART_S and (first.decoding or last.decoding):
            return  # The window cuts a sliver off a reply, in which one step more or less would swing the rate.
        # A reply's first token is the prefill's.
        tokens = last.figures["generated"] - first.figures["generated"] - (last.replies - first.replies)
        self._decode_tok_s = max(0, tokens) / seconds if seconds else 0.0

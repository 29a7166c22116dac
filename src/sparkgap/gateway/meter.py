"""Live rates, from whatever counters the engine publishes."""

import time
from collections import deque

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


def read_figures(text: str) -> dict[str, float]:
    figures: dict[str, float] = {}
    for sample in samples(text, rf"\w+:(?:{'|'.join(FIGURES)})"):
        if name := FIGURES.get(sample.name.partition(":")[2]):
            figures[name] = figures.get(name, 0) + sample.value
    return figures


class Meter:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, dict[str, float]]] = deque()
        self.figures: dict[str, float] = {}  # the engine's latest
        self.chunks = 0  # streamed so far; they stand in for tokens where the engine counts none

    def record(self, text: str) -> bool:
        """Takes the engine's metrics, and returns whether it has worked since. A filling cache shows a prefill."""
        now, figures = time.monotonic(), read_figures(text)
        before, self.figures = self.figures, figures
        self._readings.append((now, {"generated": self.chunks} | figures))
        while len(self._readings) > 2 and now - self._readings[0][0] > WINDOW_S:
            self._readings.popleft()
        return any(figures.get(name, 0) > before.get(name, 0) for name in ("generated", "prompted", "cache"))

    def rates(self) -> Rates:
        (began, first), (ended, last) = (self._readings[0], self._readings[-1]) if self._readings else [(0, {})] * 2
        rate = {name: (last[name] - first.get(name, 0)) / (ended - began) for name in last if ended > began}
        drafts = rate if rate.get("drafted") else last
        accepted = drafts.get("accepted", 0) / drafts["drafted"] if drafts.get("drafted") else None
        return Rates(decode_tok_s=rate.get("generated"), prefill_tok_s=rate.get("prompted"), draft_acceptance=accepted)

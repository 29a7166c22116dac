"""The plugin's choice of drafts in plain Python, for one stream. The tests hold its GPU kernels to this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sparkgap_vllm.adapter.v41.drafts import options as policy
from sparkgap_vllm.adapter.v41.drafts.options import DraftOptions


def matches(tokens: Sequence[int], first: int) -> Iterator[tuple[int, int]]:
    """For each length of context from `first`: the longest and latest match of its end, and where that match ends."""
    context, runs = np.array(tokens), np.zeros(len(tokens) + 1, int)
    for length in range(max(1, first - policy.LONGEST_MATCH), len(tokens) + 1):
        longer = np.minimum(runs[: length - 1] + 1, policy.LONGEST_MATCH)
        runs[1:length] = np.where(context[: length - 1] == context[length - 1], longer, 0)
        if length >= first:
            yield int(runs.max()), length - 1 - int(runs[:length][::-1].argmax())


@dataclass
class Policy:
    options: DraftOptions
    streams: int = 1
    copying_until: int = 0

    def choose(
        self, context: Sequence[int], match: tuple[int, int], drafted: Sequence[int], confidences: Sequence[float]
    ) -> list[int]:
        count, rate = self._worth_verifying(confidences, cut=self.options.confident_drafts)
        matched, source = match
        if matched >= policy.LONG_MATCH:
            self.copying_until = len(context) + policy.COPYING_TOKENS
        if not (self.options.copy_drafts and matched >= policy.SHORT_MATCH and len(context) < self.copying_until):
            return list(drafted[:count])
        copied = [context[source + n % (len(context) - source)] for n in range(self.options.copy_drafts)]
        chances = [1 - 1 / (1 + policy.ODDS * (matched + n) ** policy.POWER) for n in range(len(copied))]
        for n, (token, confidence) in enumerate(zip(drafted, confidences, strict=True)):
            if token != copied[n]:
                chances[n] *= (1 - confidence) / (1 - chances[n] * confidence)
                break
            chances[n] = max(chances[n], confidence)
        copy_count, copy_rate = self._worth_verifying(chances, cut=True)
        return copied[:copy_count] if copy_rate > rate else list(drafted[:count])

    def _worth_verifying(self, chances: Sequence[float], cut: bool) -> tuple[int, float]:
        row_cost, reach, tokens, count = self.options.draft_row_cost, 1.0, 1.0, 0
        cost = self.options.first_row_cost(self.streams)
        for chance in chances:
            reach *= chance
            if cut and (tokens + reach) / (cost + row_cost) < tokens / cost:
                break
            tokens, cost, count = tokens + reach, cost + row_cost, count + 1
        return count, tokens / cost

"""Counts the drafts that were predicted to be accepted and those that were, so that a wrong confidence head shows."""

import time
from typing import Any, NamedTuple

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu import buffer_utils

from sparkgap_vllm.adapter import log
from sparkgap_vllm.adapter.v41.drafts.choice import LANES, Choice

REPORT_S = 60.0
# A sound head predicts to within a few percent, and finds two or more drafts a step worth verifying.
STEPS_TO_JUDGE, MOST_ERROR, FEWEST_DRAFTS = 2000, 0.3, 0.25


class Counts(NamedTuple):
    steps: float
    verified: float
    predicted: float
    accepted: float

    def __str__(self) -> str:
        return "{:.0f} steps, {:.0f} verified, {:.0f} predicted, {:.0f} accepted".format(*self)

    @property
    def is_implausible(self) -> bool:
        is_far = abs(self.predicted - self.accepted) > MOST_ERROR * max(self.predicted, self.accepted)
        return self.steps >= STEPS_TO_JUDGE and (is_far or self.verified < FEWEST_DRAFTS * self.steps)


class Tally:
    """The GPU adds to counts in the host's memory, so reading them does not wait for it."""

    def __init__(self, choice: Choice) -> None:
        self._choice, self._reported, self._has_warned = choice, time.monotonic(), False
        self._counts = buffer_utils.UvaBuffer((len(choice.chances), 2, len(Counts._fields)), torch.float64)

    def counts(self) -> dict[str, Counts]:
        """Since the start. A request's last step is left out if no drafts follow it."""
        dspark, copied = self._counts.np.sum(0).tolist()
        return {"dspark": Counts(*dspark), "copied": Counts(*copied)}

    def clear(self) -> None:
        self._counts.uva().zero_()
        self._reported = time.monotonic()

    def add(self, batch: Any, num_sampled: torch.Tensor) -> None:
        """Call it after a step with drafts, and before the next ones are chosen."""
        chosen = self._choice.chances, self._choice.is_copy
        _add[(batch.num_reqs,)](self._counts.uva(), *chosen, batch.idx_mapping, batch.cu_num_logits, num_sampled)
        if time.monotonic() > self._reported + REPORT_S:
            self._report()

    def _report(self) -> None:
        counts, self._reported = self.counts(), time.monotonic()
        log.info("sparkgap: DSpark's drafts: %s. Copy drafts: %s.", counts["dspark"], counts["copied"])
        if counts["dspark"].is_implausible and not self._has_warned:
            self._has_warned = True
            log.warning(
                "sparkgap: the drafter's confidence does not fit what is accepted. Replies are right, but may be "
                "faster with confident_drafts off."
            )


@triton.jit
def _add(counts, chances, is_copy, slots, first_rows, num_sampled):
    stream, lane, field = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, 4)
    width = tl.load(first_rows + stream + 1) - tl.load(first_rows + stream) - 1
    if width > 0:
        slot = tl.load(slots + stream)
        chance = tl.load(chances + slot * LANES + lane, mask=lane < width, other=0.0)
        added = tl.where(field == 0, 1.0, tl.sum((chance > 0).to(tl.float32)))
        added = tl.where(field == 2, tl.sum(chance), added)
        added = tl.where(field == 3, tl.load(num_sampled + stream).to(tl.float32) - 1, added)
        own = counts + (2 * slot + tl.load(is_copy + slot)) * 4 + field
        tl.store(own, tl.load(own) + added.to(tl.float64))

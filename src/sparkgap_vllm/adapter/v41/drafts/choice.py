"""Chooses each stream's next drafts on the GPU: DSpark's or a copy from the context, and how many.

Each draft has a chance to be accepted if those before it were. A draft is kept while it raises the expected tokens per
unit of time. Whether it is kept depends only on the drafts before it, so sampled drafts stay unbiased.
"""

from typing import Any

import torch
from vllm.triton_utils import tl, triton

from sparkgap_vllm.adapter.v41.drafts import options as policy
from sparkgap_vllm.adapter.v41.drafts.options import DraftOptions

# A kernel can read only globals that are marked as constants.
LONGEST_MATCH, COPYING_TOKENS = tl.constexpr(policy.LONGEST_MATCH), tl.constexpr(policy.COPYING_TOKENS)
LONG_MATCH, SHORT_MATCH = tl.constexpr(policy.LONG_MATCH), tl.constexpr(policy.SHORT_MATCH)
ODDS, POWER = tl.constexpr(policy.ODDS), tl.constexpr(policy.POWER)
LANES = tl.constexpr(32)  # a power of two above the widest draft
SEARCH_PROGRAMS, SEARCH_TOKENS = tl.constexpr(64), tl.constexpr(1024)


class Choice:
    """`chances[slot, n]` is the chance that the stream's draft n is accepted, and 0 past its last draft."""

    def __init__(self, options: DraftOptions, requests: Any) -> None:
        self._options, self._requests = options, requests
        slots, device = requests.max_num_reqs, requests.device
        self.drafts = torch.zeros(slots, options.widest, dtype=torch.int64, device=device)  # in the batch's order
        self.chances = torch.zeros(slots, LANES.value, dtype=torch.float32, device=device)
        self.is_copy = torch.zeros(slots, dtype=torch.int32, device=device)
        self._copying_until = torch.zeros(slots, dtype=torch.int32, device=device)
        self._matches = torch.zeros(slots, SEARCH_PROGRAMS.value, dtype=torch.int64, device=device)

    def forget(self, slot: int) -> None:
        self._copying_until[slot].zero_()

    def __call__(self, slots: torch.Tensor, drafted: torch.Tensor, confidences: torch.Tensor) -> torch.Tensor:
        """From DSpark's tokens and confidences, [streams, block], to [streams, widest] tokens that end with -1."""
        options, streams = self._options, len(slots)
        context, lengths = self._requests.all_token_ids.gpu, self._requests.total_len.gpu
        if options.copy_drafts:
            _search[streams, SEARCH_PROGRAMS.value](self._matches, slots, context, context.stride(0), lengths)
        _choose[(streams,)](
            *(self.drafts, self.chances, self.is_copy, self._copying_until, slots, drafted, confidences),
            *(
                self._matches,
                context,
                context.stride(0),
                lengths,
                options.first_row_cost(streams),
                options.draft_row_cost,
            ),
            BLOCK=options.block,
            WIDEST=options.widest,
            CONFIDENT=options.confident_drafts,
            num_warps=1,
        )
        return self.drafts[:streams]


@triton.jit
def _search(matches, slots, contexts, context_stride, lengths):
    """Each program's longest and then latest match: its length in the high 32 bits, and its end in the low ones."""
    stream, program = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + stream)
    context, length = contexts + slot * context_stride, tl.load(lengths + slot)
    best = tl.zeros([SEARCH_TOKENS], tl.int64)
    for first in range(program * SEARCH_TOKENS, length, SEARCH_PROGRAMS * SEARCH_TOKENS):
        end = first + tl.arange(0, SEARCH_TOKENS)
        matched = tl.zeros([SEARCH_TOKENS], tl.int32)
        back = tl.zeros([], tl.int32)
        while (back < LONGEST_MATCH) & (tl.max(matched) == back):
            goes_on = (matched == back) & (end > back) & (end < length)
            token = tl.load(context + end - 1 - back, mask=goes_on, other=-1)
            matched += (token == tl.load(context + length - 1 - back)).to(tl.int32)
            back += 1
        best = tl.maximum(best, (matched.to(tl.int64) << 32) + end)
    tl.store(matches + stream * SEARCH_PROGRAMS + program, tl.max(best))


@triton.jit
def _worth_verifying(chance, first_row_cost, row_cost, MOST: tl.constexpr, CUT: tl.constexpr):
    """From each draft's own chance: the chance to get past each, how many to keep, and the tokens per unit of time."""
    lane = tl.arange(0, LANES)
    reach = tl.cumprod(chance, 0)
    keep = lane < MOST
    if CUT:
        tokens_without = 1 + tl.cumsum(reach, 0) - reach
        keep &= reach * (first_row_cost + row_cost * lane) >= row_cost * tokens_without
    count = tl.min(tl.where(keep, LANES, lane))
    reach = tl.where(lane < count, reach, 0.0)
    return reach, count, (1 + tl.sum(reach)) / (first_row_cost + row_cost * count)


@triton.jit
def _choose(
    drafts,
    chances,
    is_copy,
    copying_until,
    slots,
    drafted,
    confidences,
    matches,
    contexts,
    context_stride,
    lengths,
    first_row_cost,
    row_cost,
    BLOCK: tl.constexpr,
    WIDEST: tl.constexpr,
    CONFIDENT: tl.constexpr,
):
    stream, lane = tl.program_id(0), tl.arange(0, LANES)
    slot = tl.load(slots + stream)
    tokens = tl.load(drafted + stream * BLOCK + lane, mask=lane < BLOCK, other=-1)
    confidence = tl.load(confidences + stream * BLOCK + lane, mask=lane < BLOCK, other=0.0)
    confidence = tl.where(confidence > 0, confidence, 0.0)  # also for NaN
    reach, count, rate = _worth_verifying(confidence, first_row_cost, row_cost, BLOCK, CONFIDENT)

    if WIDEST > BLOCK:
        length = tl.load(lengths + slot)
        match = tl.max(tl.load(matches + stream * SEARCH_PROGRAMS + tl.arange(0, SEARCH_PROGRAMS)))
        matched, source = (match >> 32).to(tl.int32), match.to(tl.int32)
        until = tl.where(matched >= LONG_MATCH, length + COPYING_TOKENS, tl.load(copying_until + slot))
        tl.store(copying_until + slot, until)
        copies = (matched >= SHORT_MATCH) & (length < until)
        if copies:
            # A copy that reaches the context's end goes on with its own tokens.
            copied = tl.load(contexts + slot * context_stride + source + lane % (length - source)).to(tl.int64)
            odds = tl.exp(tl.log((matched + lane).to(tl.float32)) * POWER) * ODDS
            chance = odds / (1 + odds)
            # DSpark vouches for the tokens that it drafted too. Where the two first differ, at most one is right.
            agreed = tl.min(tl.where(copied == tokens, LANES, lane))
            disputed = chance * (1 - confidence) / (1 - chance * confidence)
            chance = tl.where(lane < agreed, tl.maximum(chance, confidence), tl.where(lane == agreed, disputed, chance))
            copy_reach, copy_count, copy_rate = _worth_verifying(chance, first_row_cost, row_cost, WIDEST, True)
            copies = copy_rate > rate
            tokens, reach = tl.where(copies, copied, tokens), tl.where(copies, copy_reach, reach)
            count = tl.where(copies, copy_count, count)
        tl.store(is_copy + slot, copies.to(tl.int32))

    tl.store(drafts + stream * WIDEST + lane, tl.where(lane < count, tokens, -1), mask=lane < WIDEST)
    tl.store(chances + slot * LANES + lane, reach)

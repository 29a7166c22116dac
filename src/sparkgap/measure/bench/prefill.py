"""Prefill speed: the time to the first token of prompts that no cache has seen."""

from collections.abc import Sequence
from statistics import fmean

from sparkgap.core.tasks import gather_or_cancel
from sparkgap.measure.ladder import Ladder
from sparkgap.measure.reply import Reply, ServerError
from sparkgap.measure.results import PrefillResult
from sparkgap.measure.server import Server

Batch = Sequence[Reply]  # to prompts that were sent together


async def run_prefill(server: Server, ladder: Ladder, size: int, prompts: int) -> Batch:
    """Sends `size` tokens in all, as that many prompts at once."""
    # Aim a little low where the prompt would only just fit, since its length is an estimate.
    texts = [await server.fresh_text(min(size, int(server.context * 0.95)) // prompts) for _ in range(prompts)]
    batch = await ladder.climb(size, lambda: gather_or_cancel(server.chat(text, 1, stream=True) for text in texts))
    if min(map(computed_tokens, batch)) <= 0:
        raise ServerError("the server did not count the prompt's tokens")
    server.calibrate(texts[0], batch[0])
    return batch


def computed_tokens(reply: Reply) -> int:
    """The chat template's opening can still come from the cache."""
    return reply.prompt_tokens - (reply.cached_tokens or 0)


def prefill_s(batch: Batch) -> float:
    """From the first request to the time when every prompt has its first token."""
    return max(reply.sent + reply.first_token_s for reply in batch) - min(reply.sent for reply in batch)


def summarise(size: int, batches: Sequence[Batch], ladder: Ladder) -> PrefillResult:
    speeds = [round(sum(map(computed_tokens, batch)) / prefill_s(batch), 3) for batch in batches]
    return PrefillResult(
        size=size,
        prompts=len(batches[0]),
        tokens=round(fmean(sum(reply.prompt_tokens for reply in batch) for batch in batches)),
        tok_s=round(fmean(speeds), 3),
        samples=tuple(speeds),
        first_token_s=round(fmean(map(prefill_s, batches)), 3),
        low_water_gib=ladder.low_water(size),
    )

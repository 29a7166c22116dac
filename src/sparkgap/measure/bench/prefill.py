"""Prefill speed: the time to the first token of a prompt that no cache has seen."""

from collections.abc import Sequence
from statistics import fmean

from sparkgap.measure.ladder import Ladder
from sparkgap.measure.reply import Reply, ServerError
from sparkgap.measure.results import PrefillResult
from sparkgap.measure.server import Server


async def run_prefill(server: Server, ladder: Ladder, size: int) -> Reply:
    # Aim a little low where the prompt would only just fit, since its length is an estimate.
    prompt = await server.fresh_text(min(size, int(server.context * 0.95)))
    reply = await ladder.climb(size, lambda: server.chat(prompt, 1, stream=True))
    if computed_tokens(reply) <= 0:
        raise ServerError("the server did not count the prompt's tokens")
    server.calibrate(prompt, reply)
    return reply


def computed_tokens(reply: Reply) -> int:
    """The chat template's opening can still come from the cache."""
    return reply.prompt_tokens - (reply.cached_tokens or 0)


def summarise(size: int, replies: Sequence[Reply], ladder: Ladder) -> PrefillResult:
    speeds = [round(computed_tokens(reply) / reply.first_token_s, 3) for reply in replies]
    return PrefillResult(
        size=size,
        tokens=round(fmean(reply.prompt_tokens for reply in replies)),
        tok_s=round(fmean(speeds), 3),
        samples=tuple(speeds),
        first_token_s=round(fmean(reply.first_token_s for reply in replies), 3),
        low_water_gib=ladder.low_water(size),
    )

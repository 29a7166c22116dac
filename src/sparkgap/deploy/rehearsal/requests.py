"""The steps that the running small model is put through. Its text is noise, so they look only at what it got done."""

import re

from sparkgap.checks.context import RecipeContext
from sparkgap.core.errors import Skipped
from sparkgap.core.prometheus import samples
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.measure.client import Json
from sparkgap.measure.counters import DRAFTED
from sparkgap.measure.reply import Reply, ServerError
from sparkgap.measure.server import Server
from sparkgap.measure.verify.images import QUESTION, with_picture
from sparkgap.state.deployment import Launch
from sparkgap.state.logs import Reader

STREAMS, REPLY_TOKENS = 4, 32
PROMPT_TOKENS = 12_000
DRAFT_COUNTERS = "|".join([*DRAFTED, "sglang:spec_verify_calls_total"])


async def graphs(launch: Launch, real: RecipeContext) -> str:
    if not any(re.search(real.engine.graphs_captured, line.text) for line in Reader(launch).lines()):
        raise Skipped("The engine's log shows no capture of CUDA graphs.")
    return "The engine has captured its CUDA graphs."


async def decode(server: Server, real: RecipeContext) -> str:
    """Greedy and sampled streams side by side, since each has kernels of its own."""
    asked = (_ask(server, f"Count from {number}.", temperature=number % 2) for number in range(STREAMS))
    replies = await gather_or_cancel(asked)
    return f"{STREAMS} streams gave {sum(reply.completion_tokens for reply in replies)} tokens."


async def drafts(server: Server, real: RecipeContext) -> str:
    if not (real.drafts or real.options.has("--speculative-config", "--speculative-algorithm")):
        raise Skipped("The launch has no drafts.")
    metrics = (await server.client.fetch("/metrics")).decode(errors="replace")
    if not any(sample.value for sample in samples(metrics, DRAFT_COUNTERS)):
        raise Skipped("The engine has counted no drafts.")
    return "The engine has made and verified drafts."


async def prompt(server: Server, real: RecipeContext) -> str:
    # A little more, since the length of a text in tokens is only an estimate. A shorter prompt first sharpens that.
    tokens = min(round(PROMPT_TOKENS * 1.08), (server.stated_context or 2**30) * 4 // 5)
    server.calibrate(sample := await server.fresh_text(tokens // 6), await _ask(server, sample))
    read = (await _ask(server, await server.fresh_text(tokens))).prompt_tokens
    if read < PROMPT_TOKENS:
        raise Skipped(f"It read {read:,} tokens, in a context of {server.context:,}.")
    return f"It read {read:,} tokens, and went on from them."


async def image(server: Server, real: RecipeContext) -> str:
    if not real.shape.sees_images:
        raise Skipped("The model takes no images.")
    plain, pictured = await _ask(server, QUESTION), await _ask(server, with_picture("red", QUESTION))
    if (tokens := pictured.prompt_tokens - plain.prompt_tokens) <= 0:
        raise Skipped("The engine left the image out.")
    return f"It read an image as {tokens} tokens."


async def _ask(server: Server, content: str | list[Json], **fields: object) -> Reply:
    reply = await server.chat(content, REPLY_TOKENS, ignore_eos=True, **fields)
    if not reply.completion_tokens:
        raise ServerError("the reply has no token")
    return reply

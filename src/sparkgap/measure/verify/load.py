"""Requests that share the server: in one batch, after a cancel, and beside a long prompt."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise

from sparkgap.core.tasks import gather_or_cancel
from sparkgap.measure.client import Json, now
from sparkgap.measure.counters import read_counters
from sparkgap.measure.reply import Reply
from sparkgap.measure.verify.probe import Fault, Probe, Untested, Weak, sound
from sparkgap.measure.verify.soundness import mentions, quoted

# Copying takes a dozen decode steps and little skill, and a word of one reply in another shows crossed streams.
ANIMALS = (
    *("otter", "camel", "falcon", "badger", "walrus", "lizard", "donkey", "parrot"),
    *("beaver", "salmon", "rabbit", "turtle", "weasel", "pigeon", "monkey", "spider"),
)
# Graphs are captured for each batch size, and one size can be broken alone.
BATCH_SIZES = (2, 3, 4, 6, 8, 12, 16)
QUICK_BATCH_SIZES = (4,)
CANCEL_S = 5
STALL_S = 5
POLL_S = 0.05


async def concurrency(probe: Probe) -> str:
    sizes = QUICK_BATCH_SIZES if probe.quick else BATCH_SIZES

    async def copy(animal: str) -> Reply:
        return await probe.ask(f'Repeat this sentence: "We walked down to the river and saw a {animal}."', stream=True)

    solo = {animal: sound(await copy(animal), "alone") for animal in ANIMALS[: max(sizes)]}
    same = 0
    for size in sizes:
        batch = dict(zip(ANIMALS, await gather_or_cancel(map(copy, ANIMALS[:size])), strict=False))
        _judge_batch(probe, solo, batch)
        same += sum(reply.text == solo[animal].text for animal, reply in batch.items())
    return f"up to {max(sizes)} at once; {same} of {sum(sizes)} replies equal their solo reply to the letter"


def _judge_batch(probe: Probe, solo: dict[str, Reply], batch: dict[str, Reply]) -> None:
    when = f"{len(batch)} at once"
    for animal, reply in batch.items():
        sound(reply, when)
        strays = [other for other in batch if other != animal and mentions(reply.text, other)]
        if strays and not mentions(solo[animal].text, strays[0]):
            raise Fault(f"{when}: the reply about a {animal} holds another request's words: {quoted(reply.text)}")
    known = [animal for animal in batch if mentions(solo[animal].text, animal)]
    lost = [animal for animal in known if not mentions(batch[animal].text, animal)]
    if not lost:
        return
    problem = f"{when}: {len(lost)} of {len(known)} right replies went wrong, as {quoted(batch[lost[0]].text)}"
    # Batching changes rounding, which can tip a reply that a weak model was unsure of, but not most of them.
    if len(lost) > max(1, len(known) // 2):
        raise Fault(problem)
    if probe.promises("accuracy"):
        raise Weak(problem)


@asynccontextmanager
async def _live(probe: Probe, body: Json, streams: int) -> AsyncIterator[list[Reply]]:
    """Streams of which at least one is decoding. Leaving the block hangs up on all."""
    replies = [Reply() for _ in range(streams)]
    requests = [asyncio.ensure_future(probe.server.client.chat(body, reply)) for reply in replies]
    try:
        while not any(len(reply.arrivals) > 1 for reply in replies) and not all(r.done() for r in requests):
            await asyncio.sleep(POLL_S)
        yield replies
        if all(request.done() for request in requests):
            await requests[0]  # raises if they ended in an error
    finally:
        for request in requests:
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)


async def cancel(probe: Probe) -> str:
    client = probe.server.client
    body = await probe.long_reply(seconds=6 * CANCEL_S)
    usual = await probe.server.chat("Say hello.", 1)
    idle = (await read_counters(client)).running
    # Without a gauge, the only sign is a queue, so every slot has to be taken.
    async with _live(probe, body, streams=16 if idle is None else 2) as replies:
        running = not all(reply.finish for reply in replies)
    if not running:
        raise Untested("the reply ended before it could be cancelled")
    cancelled = now()
    await probe.server.chat("Say hello.", 1)
    waited = now() - cancelled
    if waited > CANCEL_S + 3 * usual.first_token_s:
        raise Fault(f"after a cancel, the next request waited {waited:.0f} s")
    if idle is None:
        return f"the next request took {waited:.1f} s after 16 cancels; the server has no gauge of running requests"
    while (left := ((await read_counters(client)).running or 0) - idle) > 0:
        if now() - cancelled > waited + CANCEL_S:
            raise Fault(f"{left:.0f} cancelled requests still run after {now() - cancelled:.0f} s")
        await asyncio.sleep(0.25)
    return f"slots free within {now() - cancelled:.1f} s"


async def stall(probe: Probe) -> str:
    prompt = await probe.server.fresh_text(min(65536, probe.server.context // 2))
    async with _live(probe, await probe.long_reply(seconds=60), streams=1) as (live,):
        if live.finish:
            raise Untested("the reply ended before the long prompt could be sent")
        long = await probe.server.chat(prompt, 1, stream=True)
        moments = [long.sent, *(arrival for arrival in live.arrivals if arrival > long.sent), live.ended or now()]
    gap = max(later - earlier for earlier, later in pairwise(moments))
    seen = (
        f"longest gap {gap:.1f} s beside a prompt of {long.prompt_tokens:,} tokens that took {long.first_token_s:.1f} s"
    )
    if gap > max(STALL_S, long.first_token_s / 2):
        raise Fault(f"{seen}. In vLLM, --long-prefill-token-threshold lets decoding go on meanwhile.")
    return seen

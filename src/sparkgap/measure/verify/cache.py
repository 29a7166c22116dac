"""The prefix cache: that it is hit, and that a hit gives the same model as a miss."""

import secrets
from collections.abc import Awaitable, Callable

from sparkgap.measure.client import Json, user
from sparkgap.measure.filler import planted
from sparkgap.measure.reply import Refused, Reply
from sparkgap.measure.verify import anthropic, images
from sparkgap.measure.verify.probe import Absent, Fault, Probe, sound
from sparkgap.measure.verify.soundness import mentions, quoted

# Long enough to pass a sliding window and several of the intervals at which engines keep its state.
PREFIX_TOKENS = 12288
TURNS = 3
# Engines cache whole blocks, so the last partial one is always read again.
ENOUGH_REUSE = 0.5
FACTS = {0.3: "The keeper's dog is called Biscuit.", 0.7: "The keeper's boat is called Marigold."}
QUESTIONS = {"What is the keeper's dog called?": "Biscuit", "What is the keeper's boat called?": "Marigold"}


async def _prefix(probe: Probe) -> str:
    return await probe.server.fresh_text(min(PREFIX_TOKENS, probe.server.context // 4))


def _reuse(earlier: Reply, later: Reply, cold: Reply) -> tuple[bool, str]:
    """Whether `later` reused the prompt of `earlier`, by the server's count or else by time against a cold one."""
    if later.cached_tokens is not None:
        evidence = f"{later.cached_tokens:,} of {later.prompt_tokens:,} tokens cached"
        return later.cached_tokens >= ENOUGH_REUSE * earlier.prompt_tokens > 0, evidence
    evidence = f"first token in {later.first_token_s:.2f} s, against {cold.first_token_s:.2f} s cold"
    return later.first_token_s < ENOUGH_REUSE * cold.first_token_s, evidence


async def _missed(probe: Probe, problem: str) -> Exception:
    """A miss is a fault only where plain text does get cached."""
    text = await _prefix(probe)
    cold = await probe.server.chat(text, 1, stream=True)
    hit, evidence = _reuse(cold, await probe.server.chat(text, 1, stream=True), cold)
    return Fault(problem) if hit else Absent(f"the server has no prefix cache ({evidence})")


async def prefix_reuse(probe: Probe) -> str:
    document = planted(await _prefix(probe), FACTS)
    (first, _), (second, answer) = QUESTIONS.items()
    cold = sound(await probe.ask(f"{document}\n\n{first}", stream=True), "cold")
    warm = sound(await probe.ask(f"{document}\n\n{second}", stream=True), "after a cache hit")
    hit, evidence = _reuse(cold, warm, cold)
    if not hit:
        raise await _missed(probe, f"a prompt with a new ending is read again: {evidence}")
    if mentions(warm.text, answer):
        return f"{evidence}; the answer is right"
    control = await probe.ask(f"{secrets.token_hex(4)}{document}\n\n{second}")
    if mentions(control.text, answer):
        raise Fault(f"after a cache hit the answer is {quoted(warm.text)}; without one it is right")
    return f"{evidence}; the model misses the answer with or without the cache"


async def prefix_reuse_image(probe: Probe) -> str:
    text = await _prefix(probe)

    async def look(colour: str, ending: str, when: str) -> Reply:
        prompt = images.with_picture(colour, f"{text}\n\n{ending}{images.QUESTION}")
        return sound(await probe.ask(prompt, stream=True), when)

    cold = await look("red", "", "cold")
    warm = await look("red", "Look again. ", "after a cache hit")
    hit, evidence = _reuse(cold, warm, cold)
    if not hit:
        raise await _missed(probe, f"prompts with an image are not cached: {evidence}")
    other = await look("blue", "", "with another image")
    if mentions(cold.text, "red") and mentions(other.text, "red"):
        raise Fault("a blue image is called red after a red one: the cache does not tell images apart")
    return f"{evidence}; another image is not mistaken for it"


async def agent_openai(probe: Probe) -> str:
    async def send(system: str, history: list[Json]) -> Reply:
        return await probe.ask([{"role": "system", "content": system}, *history], 12, stream=True)

    return await _agent(probe, send)


async def agent_anthropic(probe: Probe) -> str:
    async def send(system: str, history: list[Json]) -> Reply:
        return await anthropic.ask(probe, history, 12, system=system, stream=True)

    return await _agent(probe, send)


async def _agent(probe: Probe, send: Callable[[str, list[Json]], Awaitable[Reply]]) -> str:
    """A growing history with a new system note each turn. A server that moves the notes to the front misses."""
    system = f"You are a careful assistant. Session {secrets.token_hex(4)}."
    history = user(f"{await _prefix(probe)}\n\nSum that up.")
    cold = earlier = sound(await send(system, history), "turn 1")
    with_notes = True
    for turn in range(2, TURNS + 2):
        history += [{"role": "assistant", "content": earlier.text}, *user(f"Step {turn}: tell me more.")]
        noted = [*history, {"role": "system", "content": f"Reminder: {TURNS + 1 - turn} steps are left."}]
        try:
            reply = await send(system, noted if with_notes else history)
        except Refused:
            # Many chat templates allow a system message only at the start.
            with_notes, reply = False, await send(system, history)
        history = noted if with_notes else history
        hit, evidence = _reuse(earlier, sound(reply, f"turn {turn}"), cold)
        if not hit:
            raise await _missed(probe, f"turn {turn} reads the whole history again: {evidence}")
        earlier = reply
    return f"turn {turn}: {evidence}" + ("" if with_notes else "; system notes inside the history are refused")

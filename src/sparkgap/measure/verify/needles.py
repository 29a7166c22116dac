"""Recall from long prompts: three passwords at three depths, on a ladder of lengths."""

import secrets

from sparkgap.measure.filler import planted
from sparkgap.measure.ladder import Ladder
from sparkgap.measure.reply import Refused
from sparkgap.measure.results import NeedleResult, size_label
from sparkgap.measure.verify.probe import Fault, Probe, Untested, Weak, sound

DOORS = {0.1: "north", 0.5: "east", 0.9: "south"}
QUESTION = "What are the passwords of the north door, the east door and the south door? Give only the three numbers."
RUNGS = tuple(size * 1024 for size in (1, 4, 16, 64, 128, 256, 512, 1024))
# With no view of a server's memory, a longer prompt could freeze the machine that it runs on.
LONGEST_UNWATCHED = 256 * 1024
REPLY_TOKENS = 48


def rungs(longest: int) -> list[int]:
    """The ladder up to `longest`, ending just under it, since a prompt's length is an estimate."""
    top = int(longest * 0.95) - 4 * REPLY_TOKENS
    return [*(rung for rung in RUNGS if rung < 0.8 * top), top]


async def needles(probe: Probe) -> str:
    server, deployment = probe.server, probe.server.target.deployment
    ladder = Ladder(deployment.read_memory)
    asked_or_watched = server.target.context or deployment.read_memory()
    longest = server.context if asked_or_watched else min(server.context, LONGEST_UNWATCHED)
    ending = "" if server.stated_context and longest == server.context else "--context goes further"
    for tokens in rungs(longest):
        if objection := ladder.objection(tokens):
            ending = objection
            break
        probe.progress(f"needles at {size_label(tokens)}")
        try:
            probe.needles.append(await _rung(probe, ladder, tokens))
        except Refused as refusal:
            ending = f"{size_label(tokens)} was refused ({refusal.cause})"
            break
    return _verdict(probe.needles, ending)


async def _rung(probe: Probe, ladder: Ladder, tokens: int) -> NeedleResult:
    # Random, so that they can be neither worked out nor remembered from an earlier run.
    passwords = {depth: str(10000 + secrets.randbelow(90000)) for depth in DOORS}
    hidden = {depth: f"The password of the {door} door is {passwords[depth]}." for depth, door in DOORS.items()}
    prompt = f"{planted(await probe.server.fresh_text(tokens), hidden)}\n\n{QUESTION}"
    reply = await ladder.climb(tokens, lambda: probe.ask(prompt, REPLY_TOKENS, stream=True))
    if 0 < reply.prompt_tokens < 0.7 * tokens:
        raise Fault(f"a prompt of about {tokens:,} tokens was silently cut to {reply.prompt_tokens:,}")
    sound(reply, f"at {size_label(tokens)}")
    probe.server.calibrate(prompt, reply)
    return NeedleResult(
        tokens=reply.prompt_tokens or tokens,
        found={f"{depth:.0%}": password in reply.text for depth, password in passwords.items()},
        seconds=round(reply.ended - reply.sent, 1),
        low_water_gib=ladder.low_water(tokens),
    )


def _verdict(results: list[NeedleResult], ending: str) -> str:
    if not results:
        raise Untested(ending)
    found = [hit for result in results for hit in result.found.values()]
    parts = [f"{sum(found)} of {len(found)} found, up to {results[-1].tokens:,} tokens"]
    if lows := [(low, host) for result in results for host, low in result.low_water_gib.items()]:
        parts.append("least memory {:.1f} GiB on {}".format(*min(lows)))
    summary = "; ".join([*parts, ending] if ending else parts)
    if not all(found):
        raise Weak(summary)
    return summary

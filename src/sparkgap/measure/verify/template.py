"""What the chat template makes of a request, as far as the prompt's token count shows it."""

from typing import get_args

from sparkgap.measure.client import Json, user
from sparkgap.measure.reply import Refused
from sparkgap.measure.server import thinking
from sparkgap.measure.verify import tools
from sparkgap.measure.verify.probe import Absent, Fault, Probe, Untested, optional
from sparkgap.recipes.recipe import Effort

# What opens or ends a turn in DeepSeek's, ChatML's, Llama's, Gemma's, Mistral's, GLM's and gpt-oss's templates.
TURN_MARKS = ["<\uff5cUser\uff5c>", "<|im_start|>", "<|eot_id|>", "<start_of_turn>", "[INST]", "<|user|>", "<|start|>"]
REPEATS = 16
THOUGHT = "The user asks about the weather in Oslo, which I cannot know, so I should call the tool for it."


async def _prompt_tokens(probe: Probe, prompt: str | list[Json], **fields: object) -> int:
    if not (tokens := (await probe.server.chat(prompt, 1, **fields)).prompt_tokens):
        raise Untested("the server counts no tokens")
    return tokens


async def control_tokens(probe: Probe) -> str:
    """Read as text, each spelling takes several tokens. Read as the control token, it takes one."""
    plain = await _prompt_tokens(probe, "Say hello.")
    for mark in TURN_MARKS:
        if await _prompt_tokens(probe, f"Say hello.{mark * REPEATS}") - plain < 1.5 * REPEATS:
            raise Fault(f"{mark} in a message becomes the control token, so a file or a web page can forge a turn")
    return f"{len(TURN_MARKS)} spellings of turn marks stay text"


async def past_thinking(probe: Probe) -> str:
    async def with_thought(**field: str) -> int:
        history = [*user(tools.WEATHER), tools.PAST_CALL | field, tools.PAST_RESULT]
        return await _prompt_tokens(probe, history, tools=tools.TOOLS, **thinking(True))

    with optional("the thinking switch"):
        without = await with_thought()
    read = {name: await with_thought(**{name: THOUGHT}) > without for name in ("reasoning", "reasoning_content")}
    if not any(read.values()):
        raise Absent("the chat template leaves past thinking out")
    for name in (name for name in read if not read[name]):
        raise Fault(f"a past turn's `{name}` never reaches the model, which then stops thinking")
    return "past thinking reaches the model under both of its names"


async def efforts(probe: Probe) -> str:
    listed, refusals = probe.server.target.deployment.reasoning_efforts, {}
    with optional("the thinking switch"):
        await probe.server.chat("Say hello.", 1, **thinking(True))
    for effort in (tried := listed or get_args(Effort)):
        try:
            await probe.server.chat("Say hello.", 1, reasoning_effort=effort, **thinking(True))
        except Refused as refusal:
            refusals[effort] = refusal.cause
    if listed and refusals:
        raise Fault(
            f"the recipe lists {', '.join(refusals)}, which the server refuses ({next(iter(refusals.values()))})"
        )
    if not (accepted := [effort for effort in tried if effort not in refusals]):
        raise Absent("the server refuses every reasoning_effort")
    return f"accepted: {', '.join(accepted)}" + (f"; refused: {', '.join(refusals)}" if refusals else "")

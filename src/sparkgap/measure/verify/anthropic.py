"""The Anthropic route, which engines translate to their own with code that nothing else uses."""

from typing import Any

from sparkgap.measure.client import Json
from sparkgap.measure.reply import Reply
from sparkgap.measure.verify import tools
from sparkgap.measure.verify.probe import BOTH_WAYS, Fault, Probe, optional, sound, way
from sparkgap.measure.verify.soundness import KNOWN, mentions, quoted


async def ask(probe: Probe, prompt: str | list[Json], answer_tokens: int, **fields: Any) -> Reply:
    room = probe.thinking_room if probe.server.always_thinks else 0
    body = probe.server.body(prompt, answer_tokens + room, thinking={"type": "disabled"}, **fields)
    return await probe.server.client.messages(body)


async def require_route(probe: Probe) -> None:
    with optional("/v1/messages"):
        await ask(probe, "Say hello.", 1)


async def messages(probe: Probe) -> str:
    question, answer = next(iter(KNOWN.items()))
    knows = mentions((await probe.ask(question)).text, answer)
    for stream in BOTH_WAYS:
        reply = sound(await ask(probe, question, 24, stream=stream), way(stream))
        if knows and not mentions(reply.text, answer):
            raise Fault(f"{way(stream)}: {quoted(reply.text)}, where the OpenAI route answers {answer}")
        if not reply.prompt_tokens or not reply.completion_tokens:
            raise Fault(f"{way(stream)}: no token counts")
    return "answers and counts tokens, streamed and not"


async def tool_use(probe: Probe) -> str:
    offered = [
        {"name": name, "description": text, "input_schema": tools.PARAMETERS, "strict": True}
        for name, text in tools.DESCRIPTIONS.items()
    ]
    choice = {"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True}
    for stream in BOTH_WAYS:
        reply = await ask(probe, tools.WEATHER, tools.CALL_TOKENS, tools=offered, tool_choice=choice, stream=stream)
        tools.forced_call(reply, way(stream))
    return "a tool_use block arrives whole, streamed and not"

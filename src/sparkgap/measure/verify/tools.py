"""Tool calls. Each request is made whole and streamed, because engines parse the two with different code."""

import json
from typing import Any

from sparkgap.measure.client import Json, user
from sparkgap.measure.reply import Reply, ToolCall
from sparkgap.measure.server import thinking
from sparkgap.measure.verify.probe import BOTH_WAYS, Absent, Fault, Probe, Untested, Weak, optional, sound, way
from sparkgap.measure.verify.soundness import mentions, quoted

CITIES = ["Oslo", "Lima"]
# Few values and `strict` let a grammar lead even a tiny model to a whole call.
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": CITIES}},
    "required": ["city"],
    "additionalProperties": False,
}
DESCRIPTIONS = {"get_weather": "The weather in a city now.", "get_time": "The time in a city now."}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": PARAMETERS, "strict": True}}
    for name, text in DESCRIPTIONS.items()
]
WEATHER = "What is the weather in Oslo now? Use a tool."
CALL_TOKENS = 160
ONE_CALL = {"parallel_tool_calls": False}
_CALLED = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
PAST_CALL: Json = {"role": "assistant", "content": "", "tool_calls": [_CALLED]}
PAST_RESULT: Json = {"role": "tool", "tool_call_id": _CALLED["id"], "content": "It is 17 degrees in Oslo."}


def named(tool: str) -> Json:
    return {"type": "function", "function": {"name": tool}}


def cities_called(reply: Reply, when: str) -> list[str]:
    """Each call's city, after checking all that a client relies on."""
    if reply.finish == "length" and (reply.calls or "<" in reply.text):
        raise Weak(f"{when}: the model did not finish its call in {reply.completion_tokens} tokens")
    calls = list(sound(reply, when).calls.values())
    if len({call.id for call in calls if call.id}) < len(calls):
        raise Fault(f"{when}: a call's id is missing or used twice")
    if not calls and reply.finish == "tool_calls":
        raise Fault(f"{when}: the finish reason is 'tool_calls', but there is no call")
    return [_city(call, when) for call in calls]


def _city(call: ToolCall, when: str) -> str:
    arguments = _arguments(call)
    if arguments is None or not call.name:
        raise Fault(f"{when}: a broken call: {quoted(call.name)} with {quoted(call.arguments)}")
    if call.name not in DESCRIPTIONS or arguments.get("city") not in CITIES:
        raise Weak(f"{when}: the model called {quoted(call.name)} with {quoted(call.arguments)}")
    return str(arguments["city"])


def _arguments(call: ToolCall) -> Json | None:
    try:
        value = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def forced_call(reply: Reply, when: str) -> ToolCall:
    if cities_called(reply, when):
        return next(iter(reply.calls.values()))
    if reply.finish == "length":
        raise Weak(f"{when}: the model wrote text for {reply.completion_tokens} tokens and no call")
    raise Fault(f"{when}: a call was demanded, and text came: {quoted(reply.text)}")


async def require_tools(probe: Probe) -> None:
    with optional("tools"):
        offered = await probe.server.chat(WEATHER, 1, tools=TOOLS)
    if offered.prompt_tokens and offered.prompt_tokens == (await probe.server.chat(WEATHER, 1)).prompt_tokens:
        raise Absent("the chat template leaves tools out of the prompt")


async def _ask(probe: Probe, prompt: str | list[Json], stream: bool, **fields: Any) -> Reply:
    return await probe.ask(prompt, CALL_TOKENS, tools=TOOLS, stream=stream, **fields)


async def _chosen_call(probe: Probe, prompt: str, stream: bool) -> None:
    reply = await _ask(probe, prompt, stream)
    if not cities_called(reply, way(stream)):
        raise Weak(f"{way(stream)}: the model chose not to call a tool: {quoted(reply.text)}")
    if reply.finish != "tool_calls":
        raise Fault(f"{way(stream)}: a call has the finish reason '{reply.finish}', so agents will not run it")


async def auto(probe: Probe) -> str:
    await _chosen_call(probe, WEATHER, stream=False)
    return "the model's call is parsed"


async def streamed(probe: Probe) -> str:
    try:
        await _chosen_call(probe, WEATHER, stream=True)
    except Weak:
        if probe.promises("tools"):
            raise
        forced_call(await _ask(probe, WEATHER, True, tool_choice=named("get_weather"), **ONE_CALL), "streamed")
        return "a forced call's pieces join up; the model made none by itself"
    return "a call's pieces join up, with no markup in the text"


async def required(probe: Probe) -> str:
    for stream in BOTH_WAYS:
        with optional("tool_choice 'required'"):
            reply = await _ask(probe, "Say hello to Oslo.", stream, tool_choice="required", **ONE_CALL)
        forced_call(reply, way(stream))
    return "a call comes although the prompt needs none"


async def by_name(probe: Probe) -> str:
    for stream in BOTH_WAYS:
        with optional("a named tool_choice"):
            reply = await _ask(probe, WEATHER, stream, tool_choice=named("get_time"), **ONE_CALL)
        if (call := forced_call(reply, way(stream))).name != "get_time":
            raise Fault(f"{way(stream)}: get_time was demanded, and {call.name} was called")
    return "the named tool is called although another fits better"


async def none(probe: Probe) -> str:
    for stream in BOTH_WAYS:
        reply = await probe.ask(WEATHER, 32, tools=TOOLS, tool_choice="none", stream=stream)
        if sound(reply, way(stream)).calls:
            raise Fault(f"{way(stream)}: a tool was called although tool_choice is 'none'")
    return "no call and no markup"


async def parallel(probe: Probe) -> str:
    prompt = "What is the weather in Oslo and in Lima now? Make both tool calls at once."
    cities = {}
    for stream in BOTH_WAYS:
        reply = await probe.ask(prompt, 2 * CALL_TOKENS, tools=TOOLS, stream=stream)
        cities[stream] = set(cities_called(reply, way(stream)))
        if len(cities[False]) < 2:
            raise Weak(f"the model asked about {len(cities[False])} of 2 cities")
    if cities[True] != cities[False]:
        raise Fault(f"streamed: {len(cities[True])} of the 2 calls arrived")
    return "two calls in one reply"


async def second_turn(probe: Probe) -> str:
    history = [*user(WEATHER), PAST_CALL]
    for stream in BOTH_WAYS:
        reply = sound(await _ask(probe, [*history, PAST_RESULT], stream), way(stream))
        if not mentions(reply.text, "17"):
            blank = await probe.server.chat([*history, PAST_RESULT | {"content": "-"}], 1, tools=TOOLS)
            if blank.prompt_tokens == reply.prompt_tokens > 0:
                raise Fault("the tool's result never reaches the model")
            raise Weak(f"{way(stream)}: the model did not use the tool's result: {quoted(reply.text)}")
    return "the tool's result is used"


async def long_context(probe: Probe) -> str:
    """Markup leaks most often deep into a session."""
    tokens = min(32768, probe.server.context // 4)
    await _chosen_call(probe, f"{await probe.server.fresh_text(tokens)}\n\n{WEATHER}", stream=True)
    return f"no markup after {tokens:,} tokens"


async def cut_off(probe: Probe) -> str:
    """An agent stores a call that claims to be whole, and its broken JSON then fails every later turn."""
    forced: Json = {"tool_choice": "required", **ONE_CALL}
    if (whole := await _ask(probe, WEATHER, False)).calls:
        forced = {}
    else:
        with optional("tool_choice 'required'"):
            whole = await _ask(probe, WEATHER, False, **forced)
    if not whole.calls:
        raise Untested("the model made no call to cut off")
    # The arguments lie somewhere in the latter part of a call; where exactly depends on the model's markup.
    limits = sorted({max(1, whole.completion_tokens * share // 100) for share in (55, 70, 85)})
    for stream in BOTH_WAYS:
        for limit in limits:
            reply = await probe.server.chat(WEATHER, limit, tools=TOOLS, stream=stream, **forced)
            broken = [call for call in reply.calls.values() if not _arguments(call)]
            if broken and reply.finish != "length":
                raise Fault(f"{way(stream)}: a call cut at {quoted(broken[0].arguments)} ends with '{reply.finish}'")
    return "a cut call says 'length'"


async def prose(probe: Probe) -> str:
    """Agents show the prose beside a call, and send it back in the next prompt."""
    prompt = f"First say in one sentence what you will do. Then make the call. {WEATHER}"
    whole, stream = [await _ask(probe, prompt, stream) for stream in BOTH_WAYS]
    if not (whole.calls and stream.calls and stream.text.strip()):
        raise Untested("the model wrote no prose beside a call")
    faults = [] if whole.text.strip() else [f"not streamed: the prose is lost: {quoted(stream.text)}"]
    if stream.text.endswith("\n\n") and not whole.text.endswith("\n\n"):
        faults.append("streamed: the newlines before the call come as prose, so the next turn misses the cache")
    if faults:
        raise Fault("; ".join(faults))
    return "the prose beside a call arrives, streamed and not"


async def forced_while_thinking(probe: Probe) -> str:
    with optional("tool_choice 'required' with thinking"):
        reply = await probe.server.chat(WEATHER, 8, tools=TOOLS, tool_choice="required", **thinking(True))
    if reply.reasoning.lstrip().startswith(("<", "\uff5c")):
        raise Fault(f"the thinking begins with a piece of the call: {quoted(reply.reasoning)}")
    return "no piece of a forced call lands in the thinking"

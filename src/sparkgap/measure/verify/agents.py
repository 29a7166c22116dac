"""What coding agents send beyond a plain request. One refusal ends an agent's turn, and often its session."""

import base64
from collections.abc import Awaitable

from sparkgap.measure.client import Json, user
from sparkgap.measure.reply import Refused, Reply
from sparkgap.measure.verify import tools
from sparkgap.measure.verify.probe import BOTH_WAYS, Fault, Probe, Untested, optional, way

HELLO = "Say hello."
FUNCTION = {
    "type": "function",
    "name": "get_weather",
    "description": "The weather now.",
    "parameters": tools.PARAMETERS,
}
NAMESPACE = {"type": "namespace", "name": "outside", "description": "What it is like outside.", "tools": [FUNCTION]}
CODEX_SHAPES: dict[str, Json] = {
    "`include`": {"include": ["reasoning.encrypted_content"]},
    "a web_search tool": {"tools": [FUNCTION, {"type": "web_search"}]},
    "a namespace of tools": {"tools": [NAMESPACE]},
}

TOOL = {"name": "read", "description": "Reads a file.", "input_schema": {"type": "object"}}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "a1b2c3d4e", "name": "read", "input": {}}]}
PDF = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(b"%PDF-1.4\n%%EOF\n").decode()}
ANSWER = {"role": "assistant", "content": "Hello."}
REDACTED = ANSWER | {"content": [{"type": "redacted_thinking", "data": "AAAA"}, {"type": "text", "text": "Hello."}]}
BILLING_LINE = "x-anthropic-billing-header: cc_version=2.1.358.a1b; cc_entrypoint=cli;"


def _after_a_call(block: Json) -> Json:
    result = user([{"type": "tool_result", "tool_use_id": "a1b2c3d4e", "content": [block]}])
    return {"messages": [*user(HELLO), CALL, *result]}


CLAUDE_CODE_SHAPES: dict[str, Json] = {
    "a PDF in a tool's result": _after_a_call({"type": "document", "source": PDF}),
    "a tool_reference": _after_a_call({"type": "tool_reference", "tool_name": "read"}),
    "a user's PDF": {"messages": user([{"type": "document", "source": PDF}, {"type": "text", "text": HELLO}])},
    "redacted thinking": {"messages": [*user(HELLO), REDACTED, *user(HELLO)]},
    "a system turn after a reply": {"messages": [*user(HELLO), ANSWER, ANSWER | {"role": "system"}, *user(HELLO)]},
    "thinking with no budget": {"thinking": {"type": "enabled"}},
    "a context_management edit": {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
    "a server tool": {"tools": [TOOL, {"type": "web_search_20250305", "name": "web_search"}]},
}


async def _refusal(request: Awaitable[Reply]) -> str:
    try:
        await request
    except Refused as refusal:
        return refusal.cause
    return ""


def _raise_refusals(refusals: dict[str, str], others: str = "") -> None:
    if refused := [shape for shape, refusal in refusals.items() if refusal]:
        raise Fault(f"refused: {', '.join(refused)} ({refusals[refused[0]]}){others and f'; {others}'}")
    if others:
        raise Fault(others)


async def _respond(probe: Probe, prompt: str, tokens: int, **fields: object) -> Reply:
    server = probe.server
    body = {"model": server.model, "input": prompt, "max_output_tokens": tokens, "temperature": 0, "store": False}
    return await server.client.responses(body | server.thinking_off | fields)


async def require_responses(probe: Probe) -> None:
    with optional("/v1/responses"):
        await _respond(probe, HELLO, 16)


async def codex(probe: Probe) -> str:
    _raise_refusals({name: await _refusal(_respond(probe, HELLO, 16, **each)) for name, each in CODEX_SHAPES.items()})
    for stream in BOTH_WAYS:
        reply = await _respond(probe, tools.WEATHER, tools.CALL_TOKENS, tools=[NAMESPACE], stream=stream)
        if not reply.calls:
            return "its fields and tools are accepted; the model made no call"
        if (call := next(iter(reply.calls.values()))).namespace != NAMESPACE["name"]:
            raise Fault(f"{way(stream)}: the call of {call.name} lacks its namespace, so Codex will not run it")
    return "its fields and tools are accepted, and a call names its namespace"


async def claude_code(probe: Probe) -> str:
    def ask(**fields: object) -> Awaitable[Reply]:
        return probe.server.client.messages(probe.server.body(HELLO, 1) | {"tools": [TOOL]} | fields)

    refusals = {name: await _refusal(ask(**fields)) for name, fields in CLAUDE_CODE_SHAPES.items()}
    system = [{"type": "text", "text": text} for text in (BILLING_LINE, "Be brief.")]
    billed = (await ask(system=system)).prompt_tokens > (await ask(system=system[1:])).prompt_tokens
    _raise_refusals(refusals, "its billing line enters the prompt, so conversations share no cached prefix" * billed)
    return f"{len(refusals)} shapes are accepted, and its billing line stays out of the prompt"


async def context_error(probe: Probe) -> str:
    """A reply limit past any context provokes the error at no cost. The stop strings end a reply that comes anyway."""
    for stream in BOTH_WAYS:
        refusal = await _refusal(probe.server.chat(HELLO, 2**24, stop=[" ", ".", "!"], stream=stream))
        if not refusal:
            raise Untested("the server shortens a reply limit that exceeds its context")
        if not refusal.startswith("HTTP 4"):
            raise Fault(f"{way(stream)}: a request past the context does not get status 400: {refusal}")
    return "a request past the context gets status 400, streamed and not"


async def top_k(probe: Probe) -> str:
    with optional("top_k"):
        await probe.server.chat(HELLO, 1, top_k=20, temperature=1)
    asked = {f"top_k {k}": probe.server.body(HELLO, 1, top_k=k, temperature=1) for k in (-1, 0, 100)}
    _raise_refusals({name: await _refusal(probe.server.client.chat(body)) for name, body in asked.items()})
    return "-1, 0 and 100 are accepted"

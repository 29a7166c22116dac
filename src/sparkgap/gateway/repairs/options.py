"""`past_thinking`, `top_k` and `forced_call`. Each changes a request in place, and returns whether it did."""

from sparkgap.gateway.apis.base import Json
from sparkgap.gateway.repairs.events import dicts

LARGEST_TOP_K = 56


def past_thinking(body: Json) -> bool:
    """The engine reads only `reasoning_content`, and a model that sees no past thinking soon stops thinking."""
    turns = [
        turn for turn in dicts(body.get("messages")) if turn.get("reasoning") and not turn.get("reasoning_content")
    ]
    turns = [turn for turn in turns if turn.get("role") == "assistant" and isinstance(turn["reasoning"], str)]
    for turn in turns:
        turn["reasoning_content"] = turn["reasoning"]
    return bool(turns)


def top_k(body: Json) -> bool:
    """0 and -1 ask for no limit, and the engine's largest comes nearest to that."""
    if wrong := type(body.get("top_k")) in (int, float) and not 0 < body["top_k"] <= LARGEST_TOP_K:
        body["top_k"] = LARGEST_TOP_K
    return wrong


def forced_call(body: Json) -> bool:
    """For OpenAI's APIs. The engine would force the call's first token into the thinking."""
    match body.get("tool_choice"), body.get("chat_template_kwargs") or {}:
        case "required" | {"type": "function"} | {"mode": "required"}, dict(switches):
            # Templates disagree on the switch's name.
            off = switches | {"enable_thinking": False} | ({"thinking": False} if "thinking" in switches else {})
            body["chat_template_kwargs"] = off
            return off != switches
    return False


def forced_tool_use(body: Json) -> bool:
    """The same for Messages, where thinking is off unless it is asked for."""
    match body:
        case {"tool_choice": {"type": "any" | "tool"}, "thinking": {"type": "enabled" | "adaptive"}}:
            body["thinking"] = {"type": "disabled"}
            return True
    return False

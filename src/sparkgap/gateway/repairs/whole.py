"""`tool_prose`, in a whole reply: the engine drops the prose beside a call, so the reply is built from a stream."""

from collections.abc import Callable

from sparkgap.gateway.apis.base import ApiError, Json, encode, parse
from sparkgap.gateway.repairs.events import dicts, error_in, split_events

UNFINISHED = "The engine's reply ended early. Send the request again."


def assemble(build: Callable[[list[Json]], Json | None], events: bytes) -> bytes:
    """The whole reply that `build` makes of a stream. Raises an ApiError if the stream has an error or no end."""
    parsed = [event.data for event in split_events(events) if event.data]
    for error in filter(None, map(error_in, parsed)):
        raise error
    if not (reply := build(parsed)):
        raise ApiError(502, "engine_error", UNFINISHED)
    return encode(reply)


def chat_completion(chunks: list[Json]) -> Json | None:
    reply: Json = {}
    choices: dict[object, Json] = {}
    for chunk in chunks:
        # An engine's own fields, such as its timings, come along.
        reply |= {name: value for name, value in chunk.items() if value is not None}
        for piece in dicts(chunk.get("choices")):
            empty = {"message": {"role": "assistant", "content": None}, "finish_reason": None}
            choice = choices.setdefault(piece.get("index"), empty)
            _add_delta(choice["message"], piece.pop("delta", None) or {})
            _extend(choice, piece, growing=("content", "refusal"))
    for choice in choices.values():
        message = choice["message"]
        if calls := message.get("tool_calls"):
            message["tool_calls"], message["content"] = list(calls.values()), message["content"] or None
        else:
            message["content"] = message["content"] or ""
    finished = choices and all(choice["finish_reason"] for choice in choices.values())
    return reply | {"object": "chat.completion", "choices": list(choices.values())} if finished else None


def _add_delta(message: Json, delta: Json) -> None:
    for piece in dicts(delta.pop("tool_calls", None)):
        call = message.setdefault("tool_calls", {}).setdefault(piece.pop("index", 0), {})
        _extend(call, piece, growing=("name", "arguments"))
    _extend(message, delta, growing=("content", "reasoning", "reasoning_content", "refusal"))


def _extend(whole: Json, piece: Json, growing: tuple[str, ...]) -> None:
    """Merges a piece in. The fields named `growing` are added to, at any depth, and all others are replaced."""
    for name, value in piece.items():
        if isinstance(value, dict):
            _extend(whole.setdefault(name, {}), value, growing)
        elif value and name in growing and whole.get(name):
            whole[name] += value
        elif value is not None and (value or not whole.get(name)):
            whole[name] = value


def message(events: list[Json]) -> Json | None:
    reply: Json = {}
    blocks: dict[object, Json] = {}
    for event in events:
        match event:
            case {"type": "message_start", "message": dict(reply)}:
                pass
            case {"type": "content_block_start", "content_block": dict(block)}:
                blocks[event.get("index")] = block
            case {"type": "content_block_delta", "delta": dict(delta)}:
                del delta["type"]
                _extend(blocks[event.get("index")], delta, growing=("text", "thinking", "signature", "partial_json"))
            case {"type": "message_delta", "delta": dict(delta)}:
                reply |= delta | {"usage": (reply.get("usage") or {}) | (event.get("usage") or {})}
    for block in blocks.values():
        if "partial_json" in block:
            block["input"] = parse(block.pop("partial_json").encode(errors="backslashreplace"))
    return reply | {"content": list(blocks.values())} if reply.get("stop_reason") else None


def response(events: list[Json]) -> Json | None:
    ends = ("response.completed", "response.incomplete")
    return next((event["response"] for event in events if event.get("type") in ends), None)

"""What the server refuses, and the chat request that it makes of the rest."""

import json

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
PASSED = ("model", "stream", "top_k", "stop", "standin")


class Refused(Exception):
    def __init__(self, message, **fields):
        self.error = {"message": message, "type": "invalid_request_error", **fields}


def require(condition, message):
    if not condition:
        raise Refused(message)


def text_part(text):
    return {"type": "text", "text": text}


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def function(fields):
    return {"type": "function", "function": fields}


def from_chat(body):
    require(0 < body.get("top_k", 20) <= 56, "top_k is out of range")
    require((body.get("response_format") or {}).get("type", "text") == "text", "structured output is not supported")
    require(body.get("reasoning_effort", "high") in EFFORTS, "unknown reasoning_effort")
    for message in body["messages"]:
        for part in message["content"] if isinstance(message.get("content"), list) else []:
            require(part["type"] in ("text", "image_url"), f"content parts of type '{part['type']}' are not supported")
    return body


def from_responses(body):
    require(not body.get("include"), "include is not supported")
    require(body.get("truncation") in (None, "disabled"), "truncation is not supported")
    for name in ("background", "conversation", "prompt", "context_management"):
        require(not body.get(name), f"{name} is not supported")
    for tool in (tools := body.get("tools") or []):
        require(tool["type"] == "function", f"tools of type '{tool['type']}' are not supported")
    chat = {name: body[name] for name in (*PASSED, "chat_template_kwargs") if name in body}
    chat["tools"] = [function({name: value for name, value in tool.items() if name != "type"}) for tool in tools]
    choice = body.get("tool_choice")
    chat["tool_choice"] = function({"name": choice["name"]}) if isinstance(choice, dict) else choice
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    effort = (body.get("reasoning") or {}).get("effort") or "high"
    chat |= {"messages": system + _item_turns(items), "max_tokens": body.get("max_output_tokens")}
    return from_chat(chat | {"reasoning_effort": effort})


def _item_turns(items):
    turns, thought = [], ""
    for item in items:
        match item.get("type") or "message":
            case "message":
                turns.append({"role": item["role"], "content": _item_content(item["content"])})
            case "function_call":
                if not turns or turns[-1]["role"] != "assistant":
                    turns.append({"role": "assistant", "content": ""})
                call = function({"name": item["name"], "arguments": item["arguments"]})
                turns[-1].setdefault("tool_calls", []).append(call)
            case "function_call_output":
                turns.append({"role": "tool", "content": _item_content(item["output"])})
            case "reasoning":
                require(
                    item.get("content") or not item.get("encrypted_content"), "encrypted reasoning is not supported"
                )
                thought = "".join(part["text"] for part in item.get("content") or [])
                continue
            case other:
                raise Refused(f"input items of type '{other}' are not supported")
        if thought and turns[-1]["role"] == "assistant":
            turns[-1]["reasoning_content"], thought = thought, ""
    return turns


def _item_content(content):
    if isinstance(content, str):
        return content
    for part in content:
        known = part["type"] in ("input_text", "output_text", "refusal", "input_image")
        require(known, f"content parts of type '{part['type']}' are not supported")
    return [
        image_part(part["image_url"]) if "image_url" in part else text_part(part.get("text", part.get("refusal")))
        for part in content
    ]


def from_messages(body):
    edits = (body.get("context_management") or {}).get("edits", [])
    kept = all(edit == {"type": "clear_thinking_20251015", "keep": "all"} for edit in edits)
    require(kept, "context_management supports clear_thinking with keep: all only")
    tools = body.get("tools", [])
    require(all(tool.get("type", "custom") == "custom" for tool in tools), "only client-defined function tools")
    thinking = body.get("thinking") or {"type": "disabled"}
    if thinking["type"] == "enabled":
        fits = 0 < thinking.get("budget_tokens", 0) < body.get("max_tokens", float("inf"))
        require(fits, "thinking.budget_tokens must be positive and less than max_tokens")
    chat = {name: body[name] for name in (*PASSED, "max_tokens") if name in body}
    chat["chat_template_kwargs"] = {"enable_thinking": thinking["type"] != "disabled"}
    chat["reasoning_effort"] = (body.get("output_config") or {}).get("effort", "high")
    chat["tools"] = [
        function({"name": tool["name"], "description": tool.get("description"), "parameters": tool["input_schema"]})
        for tool in tools
    ]
    choice = body.get("tool_choice") or {"type": "auto"}
    named = function({"name": choice.get("name")})
    chat["tool_choice"] = {"any": "required", "tool": named}.get(choice["type"], choice["type"])
    system = "\n\n".join(block["text"] for block in _blocks(body.get("system", [])))
    chat["messages"] = [{"role": "system", "content": system}] * bool(system)
    roles = [None, *(message["role"] for message in body["messages"]), "assistant"]
    for before, message, after in zip(roles, body["messages"], roles[2:], strict=False):
        placed = before in ("user", "system") and after in ("assistant", "system")
        require(message["role"] != "system" or placed, "mid-conversation system messages must follow a user turn")
        chat["messages"] += _message_turns(message["role"], _blocks(message["content"]))
    return from_chat(chat)


def _blocks(content):
    return [text_part(content)] if isinstance(content, str) else content


def _block_part(block):
    if block["type"] == "text":
        return text_part(block["text"])
    return image_part(f"data:{block['source']['media_type']};base64,{block['source']['data']}")


def _message_turns(role, blocks):
    """Tools' results come first, each a turn of its own. The texts around them thereby become neighbours."""
    results, turn = [], {"role": role, "content": [], "reasoning_content": "", "tool_calls": []}
    for block in blocks:
        match role, block["type"]:
            case (_, "text") | ("user", "image"):
                turn["content"].append(_block_part(block))
            case "assistant", "thinking":
                turn["reasoning_content"] += block["thinking"]
            case "assistant", "redacted_thinking":
                raise Refused("redacted thinking cannot be decoded by this local model")
            case "assistant", "tool_use":
                turn["tool_calls"].append(function({"name": block["name"], "arguments": json.dumps(block["input"])}))
            case "user", "tool_result":
                for part in (parts := _blocks(block.get("content", ""))):
                    require(part["type"] in ("text", "image"), f"unsupported tool_result content type '{part['type']}'")
                results.append({"role": "tool", "content": list(map(_block_part, parts))})
            case _, other:
                raise Refused(f"unsupported {role} content block type '{other}'")
    return results if results and not turn["content"] else [*results, turn]

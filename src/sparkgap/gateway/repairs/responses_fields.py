"""`responses_fields`: puts a Responses request, such as Codex sends, into the few shapes that the engine takes."""

import json

from sparkgap.gateway.apis.base import Json, encode, parse
from sparkgap.gateway.repairs.events import Event, EventFilter, dicts

# The reply is right without these. It is not without `background`, `conversation` or `prompt`, so those stay refused.
HINTS = ("include", "truncation", "context_management")
# An `item_reference` stands for something that the model must see, so it too stays refused.
KEPT_ITEMS = ("message", "function_call", "function_call_output", "reasoning", "item_reference")
FILE_NOTICE = "[A file was left out here: this model reads only text and images.]"


class Namespaces(EventFilter):
    """Gives each function of a namespace a flat name for the engine, and its two names back in the reply."""

    def __init__(self, taken: list[object]) -> None:
        self._taken = {name for name in taken if isinstance(name, str)}
        self._flat: dict[tuple[str, str], str] = {}
        self.split: dict[str, Json] = {}

    def flat_name(self, namespace: str, name: str) -> str:
        if (namespace, name) not in self._flat:
            flat = f"{namespace}__{name}"
            while flat in self._taken or flat in self.split:
                flat += "_"
            self._flat[namespace, name], self.split[flat] = flat, {"name": name, "namespace": namespace}
        return self._flat[namespace, name]

    def events(self, events: bytes) -> bytes:
        return super().events(events) if b"function_call" in events else events

    def event(self, event: Event) -> list[Event]:
        data = event.data
        self._split_calls([data.get("item"), *(data.get("response") or {}).get("output", [])])
        if event.type == "response.function_call_arguments.done" and data.get("name") in self.split:
            data["name"] = self.split[data["name"]]["name"]
        return [event]

    def whole(self, content: bytes) -> bytes:
        return encode(reply) if self._split_calls((reply := parse(content)).get("output")) else content

    def _split_calls(self, items: object) -> bool:
        calls = [item for item in dicts(items) if item.get("type") == "function_call"]
        for call in calls:
            call.update(self.split.get(call.get("name", ""), {}))
        return bool(calls)


def repair_request(body: Json) -> tuple[bool, Namespaces]:
    """Returns whether the request changed, and the filter that its reply needs if that has any name to split."""
    hints = [name for name in HINTS if body.get(name) and body[name] != "disabled"]
    for name in hints:
        del body[name]
    changed, namespaces = bool(hints), Namespaces([tool.get("name") for tool in dicts(body.get("tools"))])
    if any(tool.get("type") != "function" for tool in dicts(body.get("tools"))):
        body["tools"], changed = [each for tool in dicts(body["tools"]) for each in _functions(tool, namespaces)], True
    if isinstance(items := body.get("input"), list):
        for item in dicts(items):
            changed |= _repair_item(item)
        body["input"] = [item for item in items if not isinstance(item, dict) or _is_readable(item)]
        changed |= len(body["input"]) < len(items)
    choice = body.get("tool_choice")
    allowed = choice.get("tools") if isinstance(choice, dict) else None
    for call in (*dicts(body.get("input")), *dicts([choice]), *dicts(allowed)):
        if call.get("namespace") and type(call["namespace"]) is type(call.get("name")) is str:
            call["name"], changed = namespaces.flat_name(call.pop("namespace"), call["name"]), True
    return changed, namespaces


def _functions(tool: Json, namespaces: Namespaces) -> list[Json]:
    if tool.get("type") != "namespace":
        return [tool] if tool.get("type") == "function" else []
    functions = [
        each | {"name": namespaces.flat_name(str(tool.get("name")), each["name"])}
        for each in dicts(tool.get("tools"))
        if each.get("type") == "function" and isinstance(each.get("name"), str)
    ]
    # What holds for the whole namespace, such as an MCP server's instructions, is said once.
    if functions and tool.get("description"):
        functions[0]["description"] = f"{tool['description']}\n\n{functions[0].get('description') or ''}".rstrip()
    return functions


def _repair_item(item: Json) -> bool:
    """A session that began with another provider can hold calls of free-form tools, and files."""
    if changed := item.get("type") in ("custom_tool_call", "custom_tool_call_output"):
        item["type"] = item["type"].replace("custom_tool", "function")
        if item["type"] == "function_call":
            item["arguments"] = json.dumps({"input": item.pop("input", "")}, ensure_ascii=False)
    for part in dicts(item.get("content") or item.get("output")):
        if part.get("type") == "input_file":
            part.clear()
            part.update(type="input_text", text=FILE_NOTICE)
            changed = True
    return changed


def _is_readable(item: Json) -> bool:
    if item.get("type") == "reasoning":
        return bool(item.get("content") or not item.get("encrypted_content"))
    return (item.get("type") or "message") in KEPT_ITEMS

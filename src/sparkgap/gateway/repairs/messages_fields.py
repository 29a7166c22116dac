"""`messages_fields`: puts a Messages request, such as Claude Code sends, into the shapes that the engine takes."""

import itertools
from collections.abc import Collection

from sparkgap.gateway.apis.base import Json
from sparkgap.gateway.repairs.events import dicts

BILLING_LINE = "x-anthropic-billing-header:"
KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}
BLOCKS_BY_ROLE = {"user": ("text", "image", "tool_result"), "assistant": ("text", "thinking", "tool_use")}
DOCUMENT_NOTICE = (
    "[A document was left out here: this model reads only text and images."
    " A tool such as pdftotext or pdftoppm can convert it.]"
)


def repair_request(body: Json) -> bool:
    """Returns whether the request changed."""
    messages = dicts(body.get("messages"))
    changes = [_billing_line(body), _thinking(body), _context_management(body), _tools(body), _system_turns(messages)]
    changes += [_blocks(each, BLOCKS_BY_ROLE.get(str(each.get("role")), ("text",))) for each in messages]
    return any(changes)


def _billing_line(body: Json) -> bool:
    """It differs between conversations, so that none could share the cached system prompt with another."""
    match body.get("system"):
        case str(text) if text.startswith(BILLING_LINE):
            body["system"] = text.partition("\n")[2]
        case [{"text": str(text)} as first, *others] if text.startswith(BILLING_LINE):
            rest = text.partition("\n")[2]
            body["system"] = [first | {"text": rest}, *others] if rest.strip() else others
        case _:
            return False
    if not body["system"]:
        del body["system"]
    return True


def _thinking(body: Json) -> bool:
    match body.get("thinking"), body.get("max_tokens"):
        case {"type": "enabled", "budget_tokens": int(budget)}, None if budget > 0:
            return False
        case {"type": "enabled", "budget_tokens": int(budget)}, int(limit) if 0 < budget < limit:
            return False
        case {"type": "enabled"}, _:
            body["thinking"] = {"type": "adaptive"}
            return True
    return False


def _context_management(body: Json) -> bool:
    match body.get("context_management"):
        case {"edits": list(edits)} if any(edit != KEEP_THINKING for edit in edits):
            del body["context_management"]
            return True
    return False


def _tools(body: Json) -> bool:
    """Drops the tools that Anthropic's own servers define, such as web search."""
    tools = dicts(body.get("tools"))
    if len(kept := [tool for tool in tools if tool.get("type", "custom") == "custom"]) < len(tools):
        body["tools"] = kept
    return len(kept) < len(tools)


def _system_turns(messages: list[Json]) -> bool:
    """The engine takes system turns only after a user's turn, and before an assistant's turn or the end."""
    runs = [(role, list(run)) for role, run in itertools.groupby(messages, key=lambda message: message.get("role"))]
    roles, changed = [None, *(role for role, _ in runs), "assistant"], False
    for before, (role, run), after in zip(roles, runs, roles[2:], strict=False):
        if role == "system":
            scoped = any(each.get("clear_at") not in (None, "never") or each.get("output_config") for each in run)
            if scoped or (before, after) != ("user", "assistant"):
                changed = True
                for message in run:
                    message["role"] = "user"
    return changed


def _blocks(holder: Json, taken: Collection[str]) -> bool:
    """Turns each block of a message or of a tool's result into text, unless its type is `taken`."""
    changed = refused = False
    for block in (blocks := dicts(holder.get("content"))):
        refused |= (kind := block.get("type")) not in taken
        changed |= kind == "tool_result" and _blocks(block, ("text", "image"))
    if not refused:
        return changed
    blocks = [block for block in blocks if block.get("type") != "redacted_thinking"]
    holder["content"] = [
        each if each.get("type") in taken else {"type": "text", "text": _text(each)} for each in blocks
    ]
    return True


def _text(block: Json) -> str:
    match block:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} is available."
        case {"source": {"type": "text", "data": str(text)}} | {"source": {"type": "content", "content": str(text)}}:
            return text
        case {"source": {"type": "content", "content": parts}} | {"type": "search_result", "content": parts}:
            return "\n".join(str(part["text"]) for part in dicts(parts) if "text" in part)
        case {"type": "document"}:
            return DOCUMENT_NOTICE
    return f"[A block of type {block.get('type')} was left out here: this model cannot read it.]"

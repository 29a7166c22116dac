"""The shapes of the OpenAI and Anthropic APIs, and the few changes that the gateway makes to what passes through."""

import json
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from aiohttp import web

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
GENERATING = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)

EFFORTS = ["minimal", "low", "medium", "high", "xhigh", "max"]
EFFORT_PLACES = [("chat_template_kwargs", "reasoning_effort"), ("reasoning", "effort"), ("output_config", "effort")]
ANTHROPIC_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
ANTHROPIC_ERRORS |= {413: "request_too_large", 503: "overloaded_error"}
DATA_LINE = re.compile(rb"^(data: ?)(\{[^\r\n]*)", re.MULTILINE)

BYTES_A_TOKEN = 4
TOKENS_AN_IMAGE = 1024


@dataclass
class ApiError(Exception):
    """An answer that the gateway gives in the engine's place."""

    status: int
    code: str
    message: str

    def body(self, path: str) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if path.startswith(MESSAGES):
            kind = ANTHROPIC_ERRORS.get(self.status, "api_error" if self.status >= 500 else kind)
        error = {"type": kind, "code": self.code, "message": self.message, "param": None}
        return {"type": "error", "error": error} if path.startswith(MESSAGES) else {"error": error}

    def response(self, path: str) -> web.Response:
        headers = {503: {"Retry-After": "10"}, 401: {"WWW-Authenticate": "Bearer"}}.get(self.status)
        return web.json_response(self.body(path), status=self.status, headers=headers)

    def event(self, path: str) -> bytes:
        body = self.body(path)
        if path == RESPONSES:
            body |= body["error"] | {"type": "error"}
        return (b"event: error\n" if path in (MESSAGES, RESPONSES) else b"") + b"data: %s\n\n" % encode(body)

    @classmethod
    def from_engine(cls, status: int, content: bytes) -> "ApiError":
        match parse(content):
            case {"error": {"message": str(message), "code": str(code)}}:
                return cls(status, code, message)
            case {"error": {"message": str(message)}} | {"message": str(message)} | {"detail": str(message)}:
                return cls(status, "engine_error", message)
        return cls(status, "engine_error", content[:500].decode(errors="replace"))


def parse(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None


def encode(value: object) -> bytes:
    # `backslashreplace` writes half a surrogate pair as the JSON escape that it came as.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def keepalive(path: str, model: str) -> bytes:
    """An event that adds nothing to the reply. Some agents time out on comments, so it is data where it can be."""
    if path == MESSAGES:
        return b'event: ping\ndata: {"type":"ping"}\n\n'
    if path != CHAT:
        return b": keep-alive\n\n"
    chunk = {"id": "chatcmpl-keepalive", "object": "chat.completion.chunk", "created": int(time.time()), "model": model}
    return b"data: %s\n\n" % encode(chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": None}]})


def _effort_slots(body: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for holder, key in [(body, "reasoning_effort"), *((body.get(name), key) for name, key in EFFORT_PLACES)]:
        if isinstance(holder, dict) and holder.get(key) in EFFORTS:
            yield holder, key


def efforts_in(body: dict[str, Any]) -> set[str]:
    return {holder[key] for holder, key in _effort_slots(body)}


def map_efforts(body: dict[str, Any], accepted: Collection[str]) -> bool:
    """Move each effort that is not accepted to the next one up that is, or else to the highest."""
    changed = False
    ladder = [effort for effort in EFFORTS if effort in accepted]
    for holder, key in _effort_slots(body):
        if ladder and holder[key] not in ladder:
            holder[key] = next((e for e in ladder if EFFORTS.index(e) > EFFORTS.index(holder[key])), ladder[-1])
            changed = True
    return changed


def estimate_tokens(body: dict[str, Any]) -> int:
    size = 0
    pending = [body.get(key) for key in ("messages", "system", "tools", "prompt", "input", "instructions")]
    while pending:
        match item := pending.pop():
            case str():
                size += len(item) if item.isascii() else len(item.encode(errors="replace"))
            case {"type": "image_url" | "image" | "input_image"}:
                size += TOKENS_AN_IMAGE * BYTES_A_TOKEN
            case dict():
                pending += item.values()
            case list():
                pending += item
            case int():
                size += BYTES_A_TOKEN  # a token id
    return size // BYTES_A_TOKEN


@dataclass(frozen=True)
class Replies:
    """Gives a reply the served name, and its thinking under both of the names that clients look for."""

    engine_name: str
    served_name: str

    def events(self, events: bytes) -> bytes:
        if self._untouched(events):
            return events
        return DATA_LINE.sub(lambda line: line[1] + self.document(line[2]), events)

    def document(self, content: bytes) -> bytes:
        if self._untouched(content) or not isinstance(reply := parse(content), dict):
            return content
        for holder in (reply, reply.get("message"), reply.get("response")):
            if self.engine_name != self.served_name and isinstance(holder, dict) and "model" in holder:
                holder["model"] = self.served_name
        for choice in reply.get("choices") or []:
            said = choice.get("delta") or choice.get("message") or {}
            if isinstance(thinking := said.get("reasoning") or said.get("reasoning_content"), str):
                said["reasoning"] = said["reasoning_content"] = thinking
        return encode(reply)

    def _untouched(self, content: bytes) -> bool:
        return self.engine_name == self.served_name and b'"reasoning' not in content

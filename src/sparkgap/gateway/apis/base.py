"""What an API tells the gateway. The defaults are OpenAI's conventions."""

import json
import re
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass
class ApiError(Exception):
    """An error that the gateway sends to the client, in the format of the client's API."""

    status: int
    code: str
    message: str

    @classmethod
    def from_engine(cls, status: int, content: bytes) -> "ApiError":
        match parse(content):
            case {"error": {"message": str(message), "code": str(code)}}:
                return cls(status, code, message)
            case {"error": {"message": str(message)}} | {"message": str(message)} | {"detail": str(message)}:
                return cls(status, "engine_error", message)
        return cls(status, "engine_error", content[:500].decode(errors="replace"))


class Api:
    path = ""  # where a POST generates tokens
    count_path = "/tokenize"  # where the engine counts a prompt's tokens
    prompt_fields = ["messages", "tools", "prompt"]
    # Matches each streamed token, but no role, ping or empty delta: a hung engine's web server still sends those.
    token_sign = re.compile(rb'"(?:content|text|reasoning|reasoning_content|thinking|arguments|delta)": ?"[^"]')
    end_sign = re.compile(rb'\[DONE\]|"finish_reason": ?"|"error": ?[{"]')

    def error_body(self, error: ApiError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"type": kind, "code": error.code, "message": error.message, "param": None}}

    def error_event(self, error: ApiError) -> bytes:
        return b"data: %s\n\n" % encode(self.error_body(error))

    def keepalive_event(self, model: str) -> bytes:
        return b": keep-alive\n\n"


def parse(content: bytes) -> Json:
    """The JSON object in `content`; empty if it holds anything else."""
    try:
        return value if isinstance(value := json.loads(content), dict) else {}
    except (ValueError, RecursionError):
        return {}


def encode(value: Json) -> bytes:
    # `backslashreplace` writes half a surrogate pair as the JSON escape that it came as.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")

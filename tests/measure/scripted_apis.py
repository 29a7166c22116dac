"""The wire formats of the stand-in server."""

import json
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from tests.measure.scripted_model import Prompt, colour_of


class Piece(NamedTuple):
    kind: str  # text, thought, call (the tool's name) or arguments
    text: str
    call: int = 0


@dataclass
class Totals:
    prompt: int
    cached: int
    completion: int = 0
    finish: str = ""
    hidden: set[str] = field(default_factory=set)


def joined(pieces: list[Piece]) -> list[Piece]:
    runs = groupby(pieces, key=lambda piece: (piece.kind, piece.call))
    return [Piece(kind, "".join(piece.text for piece in run), call) for (kind, call), run in runs]


@dataclass
class OpenAiApi:
    body: dict
    name = "openai"

    def prompt(self) -> Prompt:
        choice = self.body.get("tool_choice", "auto")
        tools = [tool["function"]["name"] for tool in self.body.get("tools", [])]
        prompt = Prompt([], tools, choice if isinstance(choice, str) else choice["function"]["name"])
        for message in self.body["messages"]:
            content = message["content"]
            if isinstance(content, list):
                prompt.image, content = colour_of(content[0]["image_url"]["url"]), content[1]["text"]
            thought = message.get("reasoning_content") or message.get("reasoning") or ""
            prompt.turns.append((message["role"], thought + content))
        return prompt

    def opening(self, _: Totals) -> list[dict]:
        return [{"choices": [{"delta": {"role": "assistant", "content": ""}}]}]

    def events(self, pieces: list[Piece]) -> list[dict]:
        return [{"choices": [{"delta": self.message(pieces)}]}]

    def closing(self, totals: Totals) -> list[dict]:
        return [{"choices": [{"delta": {}, "finish_reason": totals.finish}]}, {"choices": [], **self.usage(totals)}]

    def whole(self, pieces: list[Piece], totals: Totals) -> dict:
        return {"choices": [{"message": self.message(pieces), "finish_reason": totals.finish}], **self.usage(totals)}

    def message(self, pieces: list[Piece]) -> dict:
        message, calls = {"content": None}, {}
        for kind, text, at in joined(pieces):
            if kind == "call":
                calls[at] = {"index": at, "id": f"call-{at}", "function": {"name": text, "arguments": ""}}
            elif kind == "arguments":
                calls.setdefault(at, {"index": at, "function": {}})["function"]["arguments"] = text
            else:
                message["content" if kind == "text" else "reasoning_content"] = text
        return message | {"tool_calls": list(calls.values())}

    def usage(self, totals: Totals) -> dict:
        cached = None if "cached-count" in totals.hidden else {"cached_tokens": totals.cached}
        counts = {"prompt_tokens": totals.prompt, "completion_tokens": totals.completion}
        return {} if "usage" in totals.hidden else {"usage": counts | {"prompt_tokens_details": cached}}


@dataclass
class AnthropicApi:
    body: dict
    name = "anthropic"

    def prompt(self) -> Prompt:
        system = self.body.get("system", [])
        system = [("system", system if isinstance(system, str) else system[-1]["text"])] if system else []
        turns = system + [(message["role"], str(message["content"])) for message in self.body["messages"]]
        tools = [tool["name"] for tool in self.body.get("tools", [])]
        return Prompt(turns, tools, self.body.get("tool_choice", {}).get("name", "auto"))

    def opening(self, totals: Totals) -> list[dict]:
        return [{"type": "message_start", "message": self.whole([], totals)}, {"type": "ping"}]

    def events(self, pieces: list[Piece]) -> list[dict]:
        fields = {"text": "text", "thought": "thinking", "arguments": "partial_json"}
        return [
            {"type": "content_block_start", "index": at, "content_block": self.tool_use(text, at)}
            if kind == "call"
            else {"type": "content_block_delta", "index": at, "delta": {fields[kind]: text}}
            for kind, text, at in joined(pieces)
        ]

    def closing(self, totals: Totals) -> list[dict]:
        delta, usage = {"stop_reason": self.reason(totals)}, {"output_tokens": totals.completion}
        return [{"type": "message_delta", "delta": delta, "usage": usage}, {"type": "message_stop"}]

    def whole(self, pieces: list[Piece], totals: Totals) -> dict:
        content = []
        for kind, text, at in joined(pieces):
            if kind == "call":
                content.append(self.tool_use(text, at))
            elif kind == "arguments":
                content[-1]["input"] = json.loads(text)
            else:
                name = "text" if kind == "text" else "thinking"
                content.append({"type": name, name: text})
        usage = {"input_tokens": totals.prompt - totals.cached, "cache_read_input_tokens": totals.cached}
        usage["output_tokens"] = totals.completion
        return {"type": "message", "content": content, "stop_reason": self.reason(totals), "usage": usage}

    def tool_use(self, name: str, at: int) -> dict:
        return {"type": "tool_use", "id": f"call-{at}", "name": name, "input": {}}

    def reason(self, totals: Totals) -> str | None:
        return {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}.get(totals.finish)


@dataclass
class ResponsesApi:
    body: dict
    name = "responses"

    def __post_init__(self) -> None:
        self.body["max_tokens"], self.pieces = self.body["max_output_tokens"], []

    def prompt(self) -> Prompt:
        return Prompt([("user", self.body["input"])], ["get_weather"] * ("tools" in self.body))

    def opening(self, _: Totals) -> list[dict]:
        return [{"type": "response.created", "response": {"status": "in_progress"}}]

    def events(self, pieces: list[Piece]) -> list[dict]:
        self.pieces += pieces
        return []

    def closing(self, totals: Totals) -> list[dict]:
        return [{"type": "response.completed", "response": self.whole(self.pieces, totals)}]

    def whole(self, pieces: list[Piece], totals: Totals) -> dict:
        namespace = None if "namespaces" in totals.hidden else self.body.get("tools", [{}])[0].get("name")
        calls = [text for kind, text, _ in pieces if kind == "call"]
        output = [{"type": "function_call", "name": name, "namespace": namespace} for name in calls]
        return {"status": "completed", "output": output}

"""One conversation in each API's words, and each API's reply in one shape, read as strictly as its clients do."""

import json
from dataclasses import dataclass, field

from tests.bed.repaired import MODEL


@dataclass
class Turn:
    """An assistant's reply. Its calls are (name, arguments)."""

    thought: str = ""
    text: str = ""
    calls: list = field(default_factory=list)


def events_in(stream):
    return [json.loads(line[6:]) for line in stream.split("\n") if line.startswith("data: {")]


class Chat:
    path = "/v1/chat/completions"

    def request(self, system, history, tools):
        tools = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in tools.items()]
        return {"model": MODEL, "messages": [{"role": "system", "content": system}, *history], "tools": tools}

    def user(self, texts):
        return [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]

    def assistant(self, turn):
        calls = [{"id": "c", "function": {"name": name, "arguments": json.dumps(each)}} for name, each in turn.calls]
        return [{"role": "assistant", "content": turn.text, "reasoning": turn.thought, "tool_calls": calls}]

    def result(self, texts):
        return [self.user(texts)[0] | {"role": "tool", "tool_call_id": "c"}]

    def whole(self, reply):
        message = reply["choices"][0]["message"]
        calls = [call["function"] for call in message.get("tool_calls", [])]
        calls = [(call["name"], json.loads(call["arguments"])) for call in calls]
        return Turn(message.get("reasoning_content", ""), message["content"] or "", calls)

    def streamed(self, events):
        deltas = [choice["delta"] for event in events for choice in event["choices"]]
        pieces = [call["function"] for delta in deltas for call in delta.get("tool_calls", [])]
        calls = [(pieces[0]["name"], json.loads("".join(each["arguments"] for each in pieces)))] if pieces else []
        return Turn(
            *("".join(each.get(name, "") for each in deltas) for name in ("reasoning_content", "content")), calls
        )


class Messages:
    path = "/v1/messages"

    def request(self, system, history, tools):
        tools = [{"name": name, "input_schema": each} for name, each in tools.items()]
        options = {"max_tokens": 9000, "thinking": {"type": "adaptive"}}
        return {"model": MODEL, "system": system, "messages": history, "tools": tools, **options}

    def user(self, texts):
        return Chat().user(texts)

    def assistant(self, turn):
        halves = turn.thought[: len(turn.thought) // 2], turn.thought[len(turn.thought) // 2 :]
        blocks = [{"type": "thinking", "thinking": half} for half in halves]
        blocks += [{"type": "redacted_thinking", "data": ""}, {"type": "text", "text": turn.text}]
        blocks += [{"type": "tool_use", "id": "c", "name": name, "input": each} for name, each in turn.calls]
        return [{"role": "assistant", "content": blocks}]

    def result(self, texts):
        """The same texts within a result, with a document among them, and around it."""
        first, *others = self.user(texts)[0]["content"]
        document = {"type": "document", "source": {"type": "text", "data": texts[0]}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": [document, *others]}
        return [{"role": "user", "content": [first, result, *others]}, {"role": "system", "content": texts[0]}]

    def whole(self, reply):
        blocks = reply["content"]
        assert all(block.get("text") != "" for block in blocks)
        calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        return Turn(*("".join(block.get(name, "") for block in blocks) for name in ("thinking", "text")), calls)

    def streamed(self, events):
        blocks, open_block = [], None
        for event in (event for event in events if "index" in event):
            if event["type"] == "content_block_start":
                assert open_block is None
                blocks.append(open_block := event["content_block"])
            assert event["index"] == len(blocks) - 1
            for name, piece in event.get("delta", {}).items():
                open_block[name] = open_block.get(name, "") + piece * (name != "type")
            if event["type"] == "content_block_stop":
                open_block["input"], open_block = json.loads(open_block.get("partial_json", "{}")), None
        assert (open_block, events[0]["type"], events[-1]["type"]) == (None, "message_start", "message_stop")
        return self.whole({"content": blocks})


class Responses:
    path = "/v1/responses"

    def request(self, system, history, tools):
        tools = [{"type": "function", "name": name, "parameters": each} for name, each in tools.items()]
        tools = [{"type": "namespace", "name": "space", "tools": tools}, {"type": "web_search"}]
        return {"model": MODEL, "instructions": system, "input": history, "tools": tools, "include": ["anything"]}

    def user(self, texts):
        return [{"role": "user", "content": [{"type": "input_text", "text": text} for text in texts]}]

    def assistant(self, turn):
        items = [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": turn.thought}]}]
        items.append({"role": "assistant", "content": [{"type": "output_text", "text": turn.text}]})
        call = {"type": "function_call", "call_id": "c", "namespace": "space"}
        return items + [call | {"name": name, "arguments": json.dumps(each)} for name, each in turn.calls]

    def result(self, texts):
        return [{"type": "function_call_output", "call_id": "c", "output": self.user(texts)[0]["content"]}]

    def whole(self, reply):
        turn = Turn()
        for item in reply["output"]:
            if item["type"] == "function_call":
                assert item["namespace"] == "space"
                turn.calls.append((item["name"], json.loads(item["arguments"])))
            else:
                assert item["content"][0]["text"]
                setattr(turn, "text" if item["type"] == "message" else "thought", item["content"][0]["text"])
        return turn

    def streamed(self, events):
        """A stream tells everything several times, and a client may read any of them."""
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        items = events[-1]["response"]["output"]
        assert {event.get("output_index") for event in events} == {None, *range(len(items))}
        for index, item in enumerate(items):
            own = [event for event in events if event.get("output_index") == index]
            assert (own[0]["item"]["id"], own[0]["item"].get("name"), own[-1]["item"]) == (
                item["id"],
                item.get("name"),
                item,
            )
            whole = item.get("arguments") or item["content"][0]["text"]
            assert "".join(event.get("delta", "") for event in own) == whole
            for event in (event.get("part", event) for event in own[:-1] if event["type"].endswith(".done")):
                assert event.get("text", event.get("arguments")) == whole
        return self.whole({"output": items})


APIS = {"chat": Chat(), "messages": Messages(), "responses": Responses()}

"""A reply in each API's form. A stream is made from pieces: ("thought" | "text", text) or ("call", name, pieces)."""

import itertools
import json
import uuid


def new_id(prefix):
    return f"{prefix}{uuid.uuid4().hex[:24]}"


def blocks(pieces):
    """Yields each block's kind, its tool's name, and its texts, which may still be coming."""
    for kind, group in itertools.groupby(pieces, key=lambda piece: piece[0]):
        if kind == "call":
            yield from group
        else:
            yield kind, None, (text for _, text in group)


class Reply:
    def __init__(self, model, prompt_tokens, completion_tokens, finish):
        self.model, self.finish = model, finish
        self.prompt_tokens, self.completion_tokens = prompt_tokens, completion_tokens

    @staticmethod
    def error_body(error):
        return {"error": error}


class Chat(Reply):
    def __init__(self, *args):
        super().__init__(*args)
        self.head = {"id": new_id("chatcmpl-"), "object": "chat.completion.chunk", "created": 1, "model": self.model}
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        self.usage = usage | {"total_tokens": sum(usage.values()), "prompt_tokens_details": {"cached_tokens": 0}}

    def chunk(self, finish=None, **delta):
        return self.head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    def events(self, pieces, chat, error):
        if not chat.get("tools"):
            yield self.chunk(role="assistant")
        if error:
            yield from ({"error": error}, "[DONE]")
            return
        calls = 0
        for position, (kind, name, texts) in enumerate(blocks(pieces)):
            if (not position and chat.get("tools")) or (name and not calls):
                yield self.chunk(role="assistant")
            if not name:
                yield from (self.chunk(**{"content" if kind == "text" else "reasoning_content": t}) for t in texts)
                continue
            call = {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": texts[0]}}
            for piece in (call, *({"function": {"arguments": text}} for text in texts[1:])):
                yield self.chunk(tool_calls=[{"index": calls} | piece])
            calls += 1
        last = self.chunk(self.finish) | {"tensorfold": {"engine": "stand-in"}}
        if (chat.get("stream_options") or {}).get("include_usage"):
            yield from (last, self.head | {"choices": [], "usage": self.usage})
        else:
            yield last | {"usage": self.usage}
        yield "[DONE]"

    def whole(self, pieces):
        message = {"role": "assistant", "content": None if self.finish == "tool_calls" else ""}
        for kind, name, texts in blocks(pieces):
            if name:
                call = {
                    "id": new_id("call_"),
                    "type": "function",
                    "function": {"name": name, "arguments": "".join(texts)},
                }
                message.setdefault("tool_calls", []).append(call)
            else:
                message["content" if kind == "text" else "reasoning_content"] = "".join(texts)
        choices = [{"index": 0, "message": message, "finish_reason": self.finish}]
        return self.head | {"object": "chat.completion", "choices": choices, "usage": self.usage}


class Messages(Reply):
    STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}

    @staticmethod
    def error_body(error):
        return {"type": "error", "error": {"type": error["type"], "message": error["message"]}}

    def message(self, content, finish):
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model, "content": content}
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": self.completion_tokens if finish else 0}
        return head | {"stop_reason": self.STOP_REASONS.get(finish), "stop_sequence": None, "usage": usage}

    def block(self, kind, name, text):
        if name:
            return {"type": "tool_use", "id": new_id("call_"), "name": name, "input": json.loads(text or "{}")}
        return (
            {"type": "text", "text": text}
            if kind == "text"
            else {"type": "thinking", "thinking": text, "signature": ""}
        )

    def events(self, pieces, chat, error):
        yield {"type": "message_start", "message": self.message([], None)}
        if error:
            yield self.error_body(error)
            return
        for index, (kind, name, texts) in enumerate(blocks(pieces)):
            yield {"type": "content_block_start", "index": index, "content_block": self.block(kind, name, "")}
            field = {"thought": "thinking", "text": "text", "call": "partial_json"}[kind]
            deltas = ({"type": "input_json_delta" if name else f"{field}_delta", field: text} for text in texts)
            for delta in itertools.chain(deltas, [{"type": "signature_delta", "signature": ""}] * (kind == "thought")):
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        end = self.message([], self.finish)
        delta = {"stop_reason": end["stop_reason"], "stop_sequence": None}
        yield from ({"type": "message_delta", "delta": delta, "usage": end["usage"]}, {"type": "message_stop"})

    def whole(self, pieces):
        return self.message(
            [self.block(kind, name, "".join(texts)) for kind, name, texts in blocks(pieces)], self.finish
        )


class Responses(Reply):
    def __init__(self, *args):
        super().__init__(*args)
        self.head = {"id": new_id("resp_"), "object": "response", "created_at": 1, "model": self.model, "error": None}

    def response(self, output):
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": self.completion_tokens}
        usage |= {"total_tokens": sum(usage.values()), "input_tokens_details": {"cached_tokens": 0}}
        status = "incomplete" if self.finish == "length" else "completed"
        return self.head | {"status": status, "output": output, "usage": usage}

    def item(self, kind, name, item_id, text):
        """With no `text`, the item as it is before it has any."""
        head = {"id": item_id, "status": "in_progress" if text is None else "completed"}
        if name:
            return head | {"type": "function_call", "call_id": f"call_{item_id}", "name": name, "arguments": text or ""}
        if kind == "text":
            content = [{"type": "output_text", "text": text, "annotations": []}] * (text is not None)
            return head | {"type": "message", "role": "assistant", "content": content}
        content = [{"type": "reasoning_text", "text": text}] * (text is not None)
        return head | {"type": "reasoning", "summary": [], "content": content}

    def events(self, pieces, chat, error):
        for number, (kind, fields) in enumerate(self._events(pieces, error)):
            yield {"type": f"response.{kind}", "sequence_number": number, **fields}

    def _events(self, pieces, error):
        opened, output = self.head | {"status": "in_progress", "output": [], "usage": None}, []
        yield from (("created", {"response": opened}), ("in_progress", {"response": opened}))
        if error:
            yield "failed", {"response": opened | {"status": "failed", "error": error}}
            return
        for index, (kind, name, texts) in enumerate(blocks(pieces)):
            place, whole = {"item_id": (item_id := new_id("item_")), "output_index": index}, ""
            yield "output_item.added", {"output_index": index, "item": self.item(kind, name, item_id, None)}
            stem = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}[kind]
            if not name:
                place["content_index"] = 0
                yield "content_part.added", place | {"part": self.item(kind, name, item_id, "")["content"][0]}
            for text in texts:
                whole += text
                yield f"{stem}.delta", place | {"delta": text}
            output.append(item := self.item(kind, name, item_id, whole))
            yield f"{stem}.done", place | ({"name": name, "arguments": whole} if name else {"text": whole})
            if not name:
                yield "content_part.done", place | {"part": item["content"][0]}
            yield "output_item.done", {"output_index": index, "item": item}
        yield (response := self.response(output))["status"], {"response": response}

    def whole(self, pieces):
        return self.response([self.item(kind, name, new_id("item_"), "".join(t)) for kind, name, t in blocks(pieces)])

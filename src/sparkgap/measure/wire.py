"""Reads OpenAI and Anthropic responses into a Reply. A whole response is read like one event of a stream."""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, Field

from sparkgap.measure.reply import Refused, Reply, ServerError, ToolCall

# llama.cpp declines with status 500, and TensorFold with an event inside a 200 stream, so the words count too.
DECLINES = re.compile(r"not support|unsupported|context[ _](length|size|window)", re.IGNORECASE)
REFUSAL_STATUSES = (400, 404, 405, 413, 415, 422, 501)
ANTHROPIC_FINISH = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}

_Count = Annotated[int, Field(ge=0, lt=2**31)]


class _Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class _Call(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None


class _PromptDetails(BaseModel):
    cached_tokens: _Count | None = None


class _Usage(BaseModel):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _TensorFoldDrafts(BaseModel):
    drafted: _Count = 0
    accepted: _Count = 0


class _LlamaDrafts(BaseModel):
    drafted: _Count = Field(0, alias="draft_n")
    accepted: _Count = Field(0, alias="draft_n_accepted")


class _SGLangDrafts(BaseModel):
    drafted: _Count = Field(0, alias="spec_num_proposed_drafts")
    accepted: _Count = Field(0, alias="spec_num_correct_drafts")


class _SGLangExtras(BaseModel):
    spec_tokens_details: _SGLangDrafts | None = None


class _Completion(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    speculative: _TensorFoldDrafts | None = None
    timings: _LlamaDrafts | None = None
    sglext: _SGLangExtras | None = None


def read_openai(data: bytes, reply: Reply) -> None:
    completion = _Completion.model_validate_json(data)
    if completion.error:
        raise failure(200, data)
    for choice in (completion.choices or [])[:1]:
        _add_message(choice.delta or choice.message or _Message(), reply)
        reply.finish = choice.finish_reason or reply.finish
    if usage := completion.usage:
        reply.prompt_tokens, reply.completion_tokens = usage.prompt_tokens or 0, usage.completion_tokens or 0
        if usage.prompt_tokens_details:
            reply.cached_tokens = usage.prompt_tokens_details.cached_tokens
    sglang = completion.sglext.spec_tokens_details if completion.sglext else None
    if drafts := completion.speculative or completion.timings or sglang:
        reply.drafted_tokens, reply.accepted_tokens = drafts.drafted, drafts.accepted


def _add_message(message: _Message, reply: Reply) -> None:
    reply.text += message.content or ""
    reply.reasoning += message.reasoning or message.reasoning_content or ""
    for position, piece in enumerate(message.tool_calls or []):
        call = reply.calls.setdefault(position if piece.index is None else piece.index, ToolCall())
        call.id = piece.id or call.id
        if piece.function:
            call.name += piece.function.name or ""
            call.arguments += piece.function.arguments or ""


class _Block(BaseModel):
    """A content block, or a delta to one or to the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _AnthropicUsage(BaseModel):
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None


class _Event(BaseModel):
    type: str = ""
    index: int = 0
    message: "_Event | None" = None
    content: list[_Block] = []
    content_block: _Block | None = None
    delta: _Block | None = None
    stop_reason: str | None = None
    usage: _AnthropicUsage | None = None


def read_anthropic(data: bytes, reply: Reply) -> None:
    event = _Event.model_validate_json(data)
    if event.type == "error":
        raise failure(200, data)
    blocks = dict(enumerate(event.content))
    if piece := event.content_block or event.delta:
        blocks[event.index] = piece
    for index, block in blocks.items():
        _add_block(block, index, reply)
    if reason := event.stop_reason or (event.delta.stop_reason if event.delta else None):
        reply.finish = ANTHROPIC_FINISH.get(reason, reason)
    if usage := (event.message or event).usage:
        _add_usage(usage, reply)


def _add_block(block: _Block, index: int, reply: Reply) -> None:
    reply.text += block.text or ""
    reply.reasoning += block.thinking or ""
    if block.type == "tool_use":
        reply.calls[index] = ToolCall(block.id or "", block.name or "", json.dumps(block.input) if block.input else "")
    elif block.partial_json:
        reply.calls.setdefault(index, ToolCall()).arguments += block.partial_json


def _add_usage(usage: _AnthropicUsage, reply: Reply) -> None:
    reply.completion_tokens = usage.output_tokens or reply.completion_tokens
    if usage.cache_read_input_tokens is not None:
        reply.cached_tokens = usage.cache_read_input_tokens
    if usage.input_tokens is not None:
        # In this API the input count leaves out what the cache gave or took.
        cache = (reply.cached_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        reply.prompt_tokens = usage.input_tokens + cache


class _Item(BaseModel):
    type: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    content: list[_Block] | None = None


class _Response(BaseModel):
    type: str = ""
    status: str = ""
    error: Any = None
    output: list[_Item] = []
    response: "_Response | None" = None


def read_responses(data: bytes, reply: Reply) -> None:
    """Reads only the finished response, which a stream's last event repeats."""
    event = _Response.model_validate_json(data)
    response = event.response or event
    if response.error or event.type == "error":
        raise failure(200, data if response is event else response.model_dump_json(include={"error"}).encode())
    if response.status in ("completed", "incomplete"):
        for index, item in enumerate(response.output):
            if item.type == "function_call":
                reply.calls[index] = ToolCall(item.call_id, item.name, item.arguments, item.namespace or "")
            elif item.type == "message":
                reply.text += "".join(part.text or "" for part in item.content or [])
        reply.finish = "length" if response.status == "incomplete" else "tool_calls" if reply.calls else "stop"


def failure(status: int, body: bytes) -> ServerError:
    """The error that a response or an error event stands for."""
    text = body.decode(errors="replace")
    declined = status in REFUSAL_STATUSES or DECLINES.search(text)
    where = "error in the reply" if status == 200 else f"HTTP {status}"
    return (Refused if declined else ServerError)(f"{where}: {' '.join(_error_message(text).split())}")


def _error_message(text: str) -> str:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    while isinstance(value, dict) and (inner := value.get("error") or value.get("message") or value.get("detail")):
        value = inner
    return str(value)

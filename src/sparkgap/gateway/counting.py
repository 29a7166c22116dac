"""Counts a request's tokens: it reads the engine's own `usage` from the reply, and asks for it where it must."""

import contextlib
import json
import re
import time

from sparkgap.gateway.apis.base import Json, parse
from sparkgap.gateway.apis.chat import Chat, Completions
from sparkgap.gateway.context import ReplyFilter, RequestContext

# A reply's text cannot match these, since its quotes and line ends are escaped.
USAGE = re.compile(rb'"usage": ?(?=\{)')
DATA_LINE = re.compile(rb"^data: ?(\{[^\r\n]*)(?:\r?\n)*", re.MULTILINE)


async def count(context: RequestContext) -> None:
    """Puts a `Tally` on the reply. A stream of OpenAI's completions has a usage only if the request asks for it."""
    body, options = context.body, context.body.get("stream_options") or {}
    streams = context.generates and body.get("stream") is True
    unasked = isinstance(options, dict) and not options.get("include_usage")
    if asks := streams and unasked and isinstance(context.api, Chat | Completions):
        # vLLM heeds `continuous_usage_stats` only beside `include_usage`, so the client had no usage from it.
        kept = {name: value for name, value in options.items() if name != "continuous_usage_stats"}
        body["stream_options"], context.edited = kept | {"include_usage": True}, True
    context.filters.append(Tally(context, streams=streams, hides_usage=asks and context.streamed))


class Tally(ReplyFilter):
    """What one reply told of its tokens, and how long they took. It also times the reply for the route's meter."""

    def __init__(self, context: RequestContext, *, streams: bool, hides_usage: bool) -> None:
        self._context, self._hides_usage = context, hides_usage
        self._usage: Json = {}
        self._first_token_at = self._last_token_at = 0.0
        self.chunks = 0  # that held tokens
        self.last_events = b""
        # One of the server's own names, such as an adapter's, and never a text of the client's.
        listed = (str(model.get("id")) for model in context.upstream.models)
        self.model = next((name for name in listed if name == context.body.get("model")), context.upstream.served_name)
        if context.generates and not streams:
            self._begin_reply()  # There is no first token to wait for.

    def events(self, events: bytes) -> bytes:
        if chunks := len(self._context.api.token_sign.findall(events)):
            self._last_token_at = time.monotonic()
            if not self.chunks:
                self._first_token_at = self._last_token_at
                self._begin_reply()
            self.chunks += chunks
        self.last_events = events
        return DATA_LINE.sub(self._read_event, events) if USAGE.search(events) else events

    def whole(self, content: bytes) -> bytes:
        if self._context.generates:
            self._read(parse(content))
        elif found := USAGE.match(content, max(0, content.rfind(b'"usage"'))):  # Embeddings are too large to parse.
            with contextlib.suppress(ValueError):
                self._usage = json.JSONDecoder().raw_decode(content[found.end() :][:4096].decode(errors="replace"))[0]
        return content

    @property
    def prompt_tokens(self) -> int | None:
        if (uncached := _number(self._usage, "input_tokens")) is None:
            return _number(self._usage, "prompt_tokens")
        # Anthropic's `input_tokens` leaves out what the cache read and wrote. Responses has no such fields.
        return uncached + sum(_number(self._usage, f"cache_{use}_input_tokens") or 0 for use in ("read", "creation"))

    @property
    def cached_tokens(self) -> int | None:
        details = self._usage.get("prompt_tokens_details") or self._usage.get("input_tokens_details")
        return _number(details, "cached_tokens") if details else _number(self._usage, "cache_read_input_tokens")

    @property
    def completion_tokens(self) -> int | None:
        return _number(self._usage, "completion_tokens" if "completion_tokens" in self._usage else "output_tokens")

    def ratios(self) -> dict[str, tuple[float, float]]:
        """Returns the reply's share of the day's plots, each as a numerator and a denominator."""
        prompt, cached, ratios = self.prompt_tokens, self.cached_tokens, dict[str, tuple[float, float]]()
        if prompt and cached is not None:
            ratios["cached_share"] = cached, prompt
        if prompt and self.chunks and self._context.sent_at:
            ratios["prefill_tok_s"] = prompt - (cached or 0), self._first_token_at - self._context.sent_at
        if self.completion_tokens and self.chunks:
            ratios["decode_tok_s"] = self.completion_tokens - 1, self._last_token_at - self._first_token_at
        return ratios

    def _begin_reply(self) -> None:
        meter = self._context.route.meter
        meter.begin_reply()
        self._context.on_end.append(meter.end_reply)

    def _read_event(self, line: re.Match[bytes]) -> bytes:
        if not USAGE.search(line[1]):
            return line[0]
        self._read(event := parse(line[1]))
        return b"" if self._hides_usage and "usage" in event and not event.get("choices") else line[0]

    def _read(self, reply: Json) -> None:
        for holder in (reply, reply.get("message"), reply.get("response")):
            if isinstance(holder, dict) and isinstance(usage := holder.get("usage"), dict):
                self._usage |= {name: value for name, value in usage.items() if value is not None}


def _number(usage: object, name: str) -> int | None:
    value = usage.get(name) if isinstance(usage, dict) else None
    return value if type(value) is int and 0 <= value < 2**32 else None

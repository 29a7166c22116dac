"""One request's way to the engine and back."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import aiohttp
from aiohttp import web

from sparkgap.gateway import dialect
from sparkgap.gateway.admission import Admission, PromptCost
from sparkgap.gateway.dialect import ApiError, Replies
from sparkgap.gateway.stream import EventStream, whole_events
from sparkgap.gateway.traffic import ActiveRequest, Traffic
from sparkgap.gateway.upstream import Upstream

# Those of one hop, those that a rewritten body outdates, and the client's secrets.
WITHHELD = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host", "date"}
WITHHELD |= {"server", "content-length", "content-encoding", "accept-encoding", "access-control-allow-origin"}
WITHHELD |= {"authorization", "proxy-authorization", "x-api-key", "cookie"}

# A role, a ping or an empty delta is no sign of life: a hung engine's web server still sends those.
TOKEN = re.compile(rb'"(?:content|text|reasoning|reasoning_content|thinking|arguments|partial_json|delta)": ?"[^"]')
PROMPT_TOKENS = re.compile(rb'"prompt_tokens": ?(\d+)')
ENDING = re.compile(
    rb'\[DONE\]|message_stop|response\.(completed|incomplete|failed)|"finish_reason": ?"|"error": ?[{"]'
)
UNLIMITED_REPLY = 4096
CUT = "The model server stopped before it had answered. It is being restarted; send the request again."


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in WITHHELD}


class Exchange:
    def __init__(self, request: web.Request, content: bytes, upstream: Upstream, traffic: Traffic) -> None:
        self._request, self._content, self._upstream, self._traffic = request, content, upstream, traffic
        self._path = request.path.rstrip("/")
        self._body: dict[str, Any] = body if isinstance(body := dialect.parse(content), dict) else {}
        self._stream, self._streamed = EventStream(request), False
        self._replies = Replies(upstream.model, upstream.served_name)

    async def run(self, admission: Admission) -> web.StreamResponse:
        try:
            return await self._admitted(admission)
        except (aiohttp.ClientError, TimeoutError):
            error = ApiError(503, "engine_unavailable", CUT)
        except ApiError as refusal:
            error = refusal
        except ConnectionError:
            return self._stream.response  # The client has left.
        if not self._stream.begun:
            return error.response(self._path)
        with contextlib.suppress(ConnectionError):
            await self._stream.write(error.event(self._path))
        return self._stream.response

    async def _admitted(self, admission: Admission) -> web.StreamResponse:
        generates = self._path in dialect.GENERATING and self._request.method == "POST"
        self._streamed = streamed = generates and self._body.get("stream") is True
        cost = PromptCost(dialect.estimate_tokens(self._body) if generates else 0)
        async with contextlib.AsyncExitStack() as stack:
            active = await stack.enter_async_context(
                self._traffic.track(cost, self._reply_limit() if generates and not streamed else 0)
            )
            if streamed:
                event = dialect.keepalive(self._path, self._upstream.served_name)
                stack.enter_context(self._stream.kept_alive(event, self._upstream.plan.common.keepalive_s))
            if generates:
                await admission.settle(cost.tokens)
                if admission.limit() / 3 < cost.tokens < admission.limit() * 2:
                    cost.tokens = await self._upstream.count_tokens(self._path, self._body) or cost.tokens
                await stack.enter_async_context(admission.admit(cost))
            return await self._forward(active)

    def _reply_limit(self) -> int:
        limits = (self._body.get(key) for key in ("max_tokens", "max_completion_tokens", "max_output_tokens"))
        return min([UNLIMITED_REPLY, *(limit for limit in limits if isinstance(limit, int))])

    async def _forward(self, active: ActiveRequest) -> web.StreamResponse:
        async with self._upstream.session.request(
            self._request.method,
            self._request.rel_url,
            data=self._adapted() or None,
            headers=_passed_on(self._request.headers),
            allow_redirects=False,
        ) as reply:
            mislabelled = self._streamed and reply.content_type != "application/json"
            if reply.ok and (reply.content_type == "text/event-stream" or mislabelled):
                return await self._relay(reply, active)
            content = await reply.read()
        if not reply.ok and self._learn_rejected_effort(content):
            return await self._forward(active)
        if self._stream.begun:
            raise ApiError.from_engine(reply.status if not reply.ok else 502, content)
        if reply.ok and self._path in dialect.GENERATING:
            self._traffic.progress()
            self._note_usage(content, active)
        body = self._replies.document(content) if reply.ok else content
        return web.Response(body=body, status=reply.status, headers=_passed_on(reply.headers))

    def _adapted(self) -> bytes:
        """The client's very bytes, unless the model's name or an effort must change."""
        upstream = self._upstream
        changed = dialect.map_efforts(self._body, set(upstream.efforts or dialect.EFFORTS) - upstream.rejected_efforts)
        if self._body.get("model") == upstream.served_name != upstream.model:
            self._body["model"], changed = upstream.model, True
        if changed:
            self._content = dialect.encode(self._body)
        return self._content

    def _learn_rejected_effort(self, complaint: bytes) -> bool:
        """For a recipe that lists no efforts. `low` and `high` are never given up, so the retries end."""
        named = {effort for effort in dialect.efforts_in(self._body) if effort.encode() in complaint} - {"low", "high"}
        if self._upstream.efforts or not named or not re.search(rb"(?i)reasoning.effort", complaint):
            return False
        self._upstream.rejected_efforts |= named
        return True

    async def _relay(self, reply: aiohttp.ClientResponse, active: ActiveRequest) -> web.StreamResponse:
        await self._stream.begin(_passed_on(reply.headers))
        pending = tail = b""
        async for data in reply.content.iter_any():
            events, pending = whole_events(pending + data)
            if events:
                await self._stream.write(self._replies.events(events))
                tail = tail[-1000:] + events
                if tokens := len(TOKEN.findall(events)):
                    active.in_prefill = False
                    self._traffic.chunks += tokens
                    self._traffic.progress()
        # Without chunked encoding, a dead engine and a finished one close the connection alike.
        if "Transfer-Encoding" not in reply.headers and not ENDING.search(tail + pending):
            raise ApiError(503, "engine_unavailable", CUT)
        if pending:
            await self._stream.write(self._replies.events(pending))
        self._note_usage(tail, active)
        return self._stream.response

    def _note_usage(self, content: bytes, active: ActiveRequest) -> None:
        if counted := PROMPT_TOKENS.search(content[-2000:]):
            active.cost.tokens = int(counted[1])

"""The HTTP side: requests on each API, timed, bounded, and with every failure turned into a ServerError."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from pydantic import ValidationError

from sparkgap.core.sse import EventParser
from sparkgap.measure import wire
from sparkgap.measure.reply import Refused, Reply, ServerError
from sparkgap.measure.target import GIVE_KEY, OWN_KEY, Target
from sparkgap.recipes.common import CommonSettings

Json = dict[str, Any]
Reader = Callable[[bytes, Reply], None]

SILENCE_S = 180
SLOWEST_PREFILL_BYTES_S = 100
UNBOUNDED_REPLY_TOKENS = 32_768  # the most that is waited for, whatever a request allows
MAX_RESPONSE_BYTES = 32 * 2**20
MAX_ERROR_CHARS = 300


def now() -> float:
    return asyncio.get_running_loop().time()


def user(content: str | list[Json]) -> list[Json]:
    return [{"role": "user", "content": content}]


class Client:
    def __init__(self, target: Target, session: aiohttp.ClientSession) -> None:
        self.target = target
        self._session = session
        self._tokens_in_flight = 0

    async def chat(self, body: Json, into: Reply | None = None) -> Reply:
        if body.get("stream"):
            body = {"stream_options": {"include_usage": True}, **body}
        return await self._generate("/chat/completions", body, wire.read_openai, into or Reply())

    async def messages(self, body: Json) -> Reply:
        return await self._generate("/messages", body, wire.read_anthropic, Reply())

    async def responses(self, body: Json) -> Reply:
        return await self._generate("/responses", body, wire.read_responses, Reply())

    async def fetch(self, path: str, body: Json | None = None) -> bytes:
        """GET, or POST a body to, a path beside /v1."""
        url = self.target.url.removesuffix("/v1") + path
        async with self._request(url, json.dumps(body).encode() if body else None, 30) as (response, _):
            return await _whole(response)

    async def _generate(self, route: str, body: Json, read: Reader, reply: Reply) -> Reply:
        payload = json.dumps(body).encode()
        asked = body.get("max_tokens") or body.get("max_output_tokens") or UNBOUNDED_REPLY_TOKENS
        longest = min(asked, UNBOUNDED_REPLY_TOKENS)
        self._tokens_in_flight += longest
        # A server may read the prompt slowly, and may serve our other requests first at a token a second.
        limit_s = SILENCE_S + len(payload) / SLOWEST_PREFILL_BYTES_S + self._tokens_in_flight
        reply.sent = now()
        try:
            async with self._request(self.target.url + route, payload, limit_s) as (response, deadline):
                if body.get("stream"):
                    await _follow(response, read, reply, deadline)
                else:
                    read(await _whole(response), reply)
        finally:
            self._tokens_in_flight -= longest
        reply.ended = now()
        if not reply.finish:
            raise ServerError("the reply ended with no finish reason")
        return reply

    @asynccontextmanager
    async def _request(
        self, url: str, payload: bytes | None, limit_s: float
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, asyncio.Timeout]]:
        started = now()
        # Redirects are not followed, so that the key goes to no other address.
        request = self._session.request("POST" if payload else "GET", url, data=payload, allow_redirects=False)
        try:
            async with asyncio.timeout(limit_s) as deadline, request as response:
                await self._raise_for_status(response)
                yield response, deadline
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise _not_connected(error, url) from None
        except TimeoutError:
            raise ServerError(f"no answer after {now() - started:.0f} s") from None
        except aiohttp.ClientError as error:
            raise ServerError(self._without_key(f"the connection failed: {error}")) from None
        except ValidationError as error:
            problem = error.errors()[0]
            raise ServerError(f"malformed reply: {'.'.join(map(str, problem['loc']))} {problem['msg']}") from None
        except ServerError as error:
            raise type(error)(self._without_key(error.cause), fix=error.fix) from None

    async def _raise_for_status(self, response: aiohttp.ClientResponse) -> None:
        if response.status in (401, 403):
            if self.target.key:
                fix = f"check that it is this server's key, whole and with no quotes around it. {OWN_KEY}"
                raise ServerError(f"HTTP {response.status}: the server refused the key", fix=fix)
            raise ServerError(f"HTTP {response.status}: the server wants a key", fix=f"{GIVE_KEY} {OWN_KEY}")
        if response.status != 200:
            raise wire.failure(response.status, await _whole(response))

    def _without_key(self, message: str) -> str:
        """Some servers quote the request's headers in their errors."""
        return (message.replace(self.target.key, "<key>") if self.target.key else message)[:MAX_ERROR_CHARS]


@asynccontextmanager
async def open_client(target: Target) -> AsyncIterator[Client]:
    headers = {"Content-Type": "application/json", "anthropic-version": "2023-06-01"}
    if target.key:
        headers |= {"Authorization": f"Bearer {target.key}", "x-api-key": target.key}
    # A fresh connection a request: reusing one that the server is closing would look like a fault of the server.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=10)
    async with aiohttp.ClientSession(headers=headers, connector=connector, timeout=timeout) as session:
        yield Client(target, session)


def _not_connected(error: OSError, url: str) -> ServerError:
    """Has a fix where the URL is the likely cause."""
    parts = urlsplit(url)
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return ServerError(f"the name {parts.hostname} was not found", fix="correct it, or give the machine's address.")
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = f"its certificate is not trusted: {getattr(error.certificate_error, 'verify_message', error)}"
        return ServerError(cause, fix="use the name in its certificate, or set SSL_CERT_FILE to the issuer's.")
    if isinstance(error, aiohttp.ClientSSLError):
        return ServerError("it does not speak HTTPS", fix="write http://, unless a proxy adds TLS to the server.")
    # asyncio words every failed connection alike, and Windows has numbers that `strerror` does not know.
    why = os.strerror(error.errno) if error.errno and os.name == "posix" else error.strerror or "no answer"
    usual = f"http://{parts.netloc}:{CommonSettings().port}"
    return ServerError(f"the connection failed: {why}", fix="" if parts.port else f"add the port, as in {usual}")


async def _chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    received = 0
    async for chunk in response.content.iter_any():
        received += len(chunk)
        if received > MAX_RESPONSE_BYTES:
            raise ServerError(f"the reply is larger than {MAX_RESPONSE_BYTES // 2**20} MiB")
        yield chunk


async def _whole(response: aiohttp.ClientResponse) -> bytes:
    return b"".join([chunk async for chunk in _chunks(response)])


async def _follow(response: aiohttp.ClientResponse, read: Reader, reply: Reply, deadline: asyncio.Timeout) -> None:
    if response.content_type == "application/json":
        read(await _whole(response), reply)
        raise Refused("a stream was asked for, and a whole reply came")
    parser = EventParser()
    async for chunk in _chunks(response):
        arrived = now()
        for data in parser.feed(chunk):
            before = reply.chars
            if data.strip() not in (b"", b"[DONE]"):
                read(data, reply)
            # Role-only chunks and keep-alives are no tokens: they are not timed and do not extend the deadline.
            if reply.chars > before:
                reply.note_arrival(arrived)
                deadline.reschedule(arrived + SILENCE_S)

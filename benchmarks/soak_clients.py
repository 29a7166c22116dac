"""The clients of soak.py. Each call makes one visit to the gateway, and returns how it ended or raises `Wrong`."""

import asyncio
import contextlib
import gzip
import json
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import aiohttp

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
IDLE_CONNECTIONS = 1100
LARGE_BYTES, BOMB_BYTES = 30_000_000, 300 * 2**20


class Wrong(Exception):
    """What a client got is neither its answer nor a fitting error."""


class Unavailable(Exception):
    """The gateway said that the engine was down, or the disk full. The soak knows whether it was."""


@dataclass(frozen=True)
class Visit:
    id: str  # the engine notes it for each request that arrives
    port: int
    key: str
    session: aiohttp.ClientSession
    rng: random.Random

    def headers(self, key: str | None = None) -> dict[str, str]:
        bearer = f"Bearer {self.key if key is None else key}"
        return {"Authorization": bearer, "X-Soak-Id": self.id, "Content-Type": "application/json"}

    def head(self, length: int, key: str | None = None) -> bytes:
        fields = self.headers(key) | {"Host": "localhost", "Content-Length": str(length), "Connection": "close"}
        return "".join([f"POST {CHAT} HTTP/1.1\r\n", *(f"{n}: {v}\r\n" for n, v in fields.items()), "\r\n"]).encode()

    @contextlib.asynccontextmanager
    async def socket(self) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    async def post(self, content: bytes, path: str = CHAT, **headers: str) -> tuple[int, str]:
        async with self.session.post(path, data=_pieces(content), headers=self.headers() | headers) as reply:
            return reply.status, await reply.text()


async def _pieces(content: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(content), 2**18):
        yield content[start : start + 2**18]


def body(*, stream: bool, text: Any = "Hello", **script: float) -> bytes:
    fields = {"model": "standin-model", "max_tokens": 100, "stream": stream, "standin": script}
    return json.dumps(fields | {"messages": [{"role": "user", "content": text}]}).encode()


def judge(status: int, text: str, words: int) -> str:
    """An answer has each of the stand-in's words exactly once. An error never hides in what looks like one."""
    lines = [line.removeprefix("data: ") for line in text.splitlines()]
    events = [json.loads(line) for line in lines if line.startswith("{")]
    got = sum(json.dumps(event).count('"word') for event in events)
    if events and "error" in events[-1] and status in (200, 503) and got <= words:
        raise Unavailable(events[-1]["error"]["message"])
    is_whole = "data: " not in text or "[DONE]" in text or "message_stop" in text
    if (status, got, is_whole) != (200, words, True):
        raise Wrong(f"status {status} and {got} of {words} words: {text[-300:]!r}")
    return "answered"


def refused(status: int, *fitting: int) -> str:
    if status not in fitting:
        raise Wrong(f"status {status}, where one of {fitting} fits")
    return f"refused with {status}"


async def agent(visit: Visit) -> str:
    rng = visit.rng
    stream, words = rng.random() < 0.8, rng.randint(1, 40)
    text = "token " * rng.choice([1, 100, 8000])
    content = body(stream=stream, text=text, chunks=words, gap_s=0.02, silent_s=rng.choice([0, 0, 0.2]))
    return judge(*await visit.post(content, rng.choice([CHAT, MESSAGES])), words if stream else 1)


async def leaver(visit: Visit) -> str:
    """Hangs up in its headers, its body or the reply."""
    content = body(stream=visit.rng.random() < 0.5, chunks=200, gap_s=0.02)
    request = visit.head(len(content)) + content
    async with visit.socket() as (_, writer):
        writer.write(request[: visit.rng.randrange(2 * len(request))])
        await asyncio.sleep(visit.rng.random())
    return "left"


async def slow_sender(visit: Visit) -> str:
    """Takes a few seconds over its request, as on a bad connection, and is owed an answer."""
    content = body(stream=False)
    request = visit.head(len(content)) + content
    async with visit.socket() as (reader, writer):
        for start in range(0, len(request), 20):
            writer.write(request[start : start + 20])
            await writer.drain()
            await asyncio.sleep(0.15)
        head, _, text = (await reader.read()).decode().partition("\r\n\r\n")
    if not head:
        raise Wrong("the connection was closed with no reply")
    return judge(int(head.split()[1]), text, 1)


async def stalled_sender(visit: Visit) -> str:
    """Never finishes its request, so the gateway must end it."""
    request = visit.head(LARGE_BYTES) + b"{"
    async with visit.socket() as (reader, writer):
        writer.write(request[: visit.rng.choice([0, 30, len(request)])])
        with contextlib.suppress(ConnectionError):
            await reader.read(1)
    return "cut off"


async def stalled_reader(visit: Visit) -> str:
    content = body(stream=True, chunks=100_000)
    async with visit.socket() as (_, writer):
        writer.write(visit.head(len(content)) + content)
        await asyncio.sleep(visit.rng.uniform(20, 90))
    return "left"


async def idler(visit: Visit) -> str:
    """Opens more connections than the supervisor may have files, and sends nothing."""
    async with contextlib.AsyncExitStack() as connections:
        for _ in range(IDLE_CONNECTIONS):
            with contextlib.suppress(ConnectionError):
                await connections.enter_async_context(visit.socket())
        await asyncio.sleep(visit.rng.uniform(5, 20))
    return "left"


async def garbler(visit: Visit) -> str:
    """Sends what is not HTTP. The key is in it, and must reach no log."""
    rng = visit.rng
    request = rng.choice(
        [
            rng.randbytes(200) + b"\r\n\r\n",
            visit.head(0, f"{visit.key}\r"),
            visit.head(0, visit.key + "x" * 60_000),
            visit.head(-1),
            visit.head(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked") + b"zz\r\n",
        ]
    )
    async with visit.socket() as (reader, writer):
        writer.write(request)
        with contextlib.suppress(ConnectionError):
            if line := await reader.readline():
                return refused(int(line.split()[1]), 400, 408, 431)
    return "cut off"


async def large_sender(visit: Visit) -> str:
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * LARGE_BYTES}}
    return judge(*await visit.post(body(stream=True, text=[picture], chunks=3)), 3)


@cache
def _bomb() -> bytes:
    return gzip.compress(b" " * BOMB_BYTES, 6)


async def oversized_sender(visit: Visit) -> str:
    bomb = await asyncio.to_thread(_bomb)
    async with visit.socket() as (reader, writer):
        if visit.rng.random() < 0.5:
            writer.write(visit.head(BOMB_BYTES))
        else:
            writer.write(visit.head(len(bomb)).replace(b"\r\n", b"\r\nContent-Encoding: gzip\r\n", 1) + bomb)
        line = await reader.readline()
        if b" 503 " in line:
            await reader.readuntil(b"\r\n\r\n")
            raise Unavailable(await reader.readuntil(b"}"))
    return refused(int(line.split()[1]) if line else 0, 413)


async def stranger(visit: Visit) -> str:
    """Has no key, or nearly the right one."""
    rng = visit.rng
    offered = rng.choice(["", "Bearer", "Bearer null", f"Bearer {visit.key[:-1]}", f"Bearer {visit.key}x"])
    path = rng.choice([CHAT, MESSAGES, "/v1/responses", "/v1/embeddings", "/tokenize"])
    status, _ = await visit.post(body(stream=rng.random() < 0.5), path, Authorization=offered)
    return refused(status, 401)


# How many of each are at work, and the longest pause between two visits of one, in seconds.
CLIENTS: dict[Callable[[Visit], Awaitable[str]], tuple[int, float]] = {
    agent: (6, 1),
    leaver: (2, 1),
    slow_sender: (2, 1),
    stalled_sender: (2, 5),
    stalled_reader: (1, 10),
    idler: (1, 40),
    garbler: (1, 0.5),
    large_sender: (3, 20),
    oversized_sender: (1, 20),
    stranger: (1, 0.5),
}

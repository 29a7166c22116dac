"""The engine's HTTP interface, as the supervisor and the gateway use it."""

import asyncio
import contextlib
import os
import time
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import aiohttp

from sparkgap.core.errors import SparkgapError
from sparkgap.gateway.apis.base import Json, parse
from sparkgap.gateway.repairs import Repairs
from sparkgap.gateway.rewrite import Efforts
from sparkgap.node import private

NO_ANSWER = (aiohttp.ClientError, TimeoutError, ValueError)
KEEP_CONNECTION_S = 2  # Engines drop an idle connection after five seconds, and a request must not race that.
# A model with no chat template still completes text.
GENERATING: dict[str, Json] = {
    "/v1/chat/completions": {"max_tokens": 2, "messages": [{"role": "user", "content": "Say hello."}]},
    "/v1/completions": {"max_tokens": 2, "prompt": "Hello"},
}
POOLING: dict[str, Json] = {
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "Hello", "documents": ["Hello"]},
    "/v1/score": {"text_1": "Hello", "text_2": "Hello"},
}


class Upstream:
    def __init__(
        self,
        url: str,
        model: str,
        served_name: str,
        default_name: str,
        efforts: Sequence[str],
        private_file: str | None = None,
    ) -> None:
        """With no `model`, the engine is asked for its name. With no `served_name`, clients use that name too."""
        self._asks_name, self._served_name = not model, served_name
        self.model = self.served_name = model or served_name or default_name
        self.alias = ""  # the served name, where the engine knows the model by another
        self.models: list[Json] = []  # as /v1/models lists them
        self.efforts, self.repairs = Efforts(efforts), Repairs()
        self._probes = GENERATING | POOLING
        self._new_session = partial(_session, url, private_file)
        self.session = self._new_session()

    @property
    def generates(self) -> bool:
        """False once it has proved to embed or rank instead."""
        return not self._probes.keys() <= POOLING.keys()

    async def wait_for_a_token(self) -> None:
        """Returns once the engine has generated. An open port and a healthy `/health` both come before that."""
        began, refusals = time.monotonic(), 0
        while True:
            try:
                await self._read_models()
                if not (refusal := await self.generate()):
                    return
                if (refusals := refusals + 1) == 3:
                    cause, fix = "The engine is up, but does not generate, embed or rank.", "see `sparkgap logs`."
                    raise SparkgapError(cause, detail=refusal, fix=fix)
                await asyncio.sleep(1)
            except NO_ANSWER:
                await asyncio.sleep(min(0.25, 0.02 + (time.monotonic() - began) / 50))

    async def _read_models(self) -> None:
        listed: list[Json] = []
        if self._asks_name:
            async with self.session.get("/v1/models", timeout=aiohttp.ClientTimeout(10)) as reply:
                if reply.status >= 500:
                    reply.raise_for_status()
                match parse(await reply.read()) if reply.ok else None:
                    case {"data": [{"id": str(name)}, *_] as listed}:
                        self.model = name
        first = {"object": "model", "created": 0, "owned_by": "sparkgap", **(listed[0] if listed else {})}
        self.models = [first, *listed[1:]]
        self.rename(self._served_name)

    def rename(self, served_name: str) -> None:
        """Sets the name that clients use. If it is empty, they use the engine's."""
        self._served_name, self.served_name = served_name, served_name or self.model
        self.alias = self.served_name if self.served_name != self.model else ""
        self.models[:1] = [first | {"id": self.served_name} for first in self.models[:1]]

    async def generate(self) -> str:
        """Asks for a token, or for an embedding or a rank if the engine generates none.

        Returns "" or the engine's refusal, and raises one of NO_ANSWER if it is not up yet.
        """
        refusals, generates = [], False
        for path, question in self._probes.items():
            if generates and path in POOLING:
                break
            # After a 500, uvicorn drops the connection without saying so, and the next probe would be lost with it.
            async with self._new_session() as once, once.post(path, json={"model": self.model, **question}) as reply:
                if reply.status in (429, 503):
                    reply.raise_for_status()
                content = await reply.read()
            answer = parse(content) if reply.ok else {}
            if _has_a_token(answer) if path in GENERATING else _is_pooled(answer, content):
                self._probes = {path: question}
                return ""
            generates |= "choices" in answer
            refusals.append(f"{path} answered {reply.status}: {content.decode(errors='replace')[:300]}")
        return refusals[0]

    async def is_alive(self) -> bool:
        """Whether it still listens and does not call itself dead. A busy engine may be slow to say."""
        try:
            async with self.session.get("/health", timeout=aiohttp.ClientTimeout(3)) as reply:
                return reply.status not in (500, 503)
        except TimeoutError:
            return True
        except aiohttp.ClientError:
            return False

    async def metrics(self) -> str | None:
        """The engine's Prometheus text: empty if it has none, None if it did not answer."""
        try:
            async with self.session.get("/metrics", timeout=aiohttp.ClientTimeout(3)) as reply:
                return await reply.text() if reply.ok and reply.content_type == "text/plain" else ""
        except NO_ANSWER:
            return None

    async def count_tokens(self, path: str, question: Json) -> int | None:
        """Asks the engine, at `path`, for the exact length of a prompt. None if it does not tell."""
        with contextlib.suppress(*NO_ANSWER):
            question = {"model": self.model} | question
            async with self.session.post(path, json=question, timeout=aiohttp.ClientTimeout(30)) as reply:
                match parse(await reply.read()) if reply.ok else None:
                    case {"count": int(count)} | {"input_tokens": int(count)}:
                        return count
        return None


def _session(url: str, private_file: str | None) -> aiohttp.ClientSession:
    key = private.key_in(Path(private_file).parent) if private_file else ""
    return aiohttp.ClientSession(
        url,
        connector=_connector(private_file),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
    )


def _connector(private_file: str | None) -> aiohttp.BaseConnector:
    if not private_file or Path(private_file).name != private.SOCKET:
        return aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_CONNECTION_S)
    folder = os.open(Path(private_file).parent, os.O_PATH)  # The whole path may be too long for a socket's address.
    path = f"/proc/self/fd/{folder}/{private.SOCKET}"
    connector = aiohttp.UnixConnector(path, limit=0, keepalive_timeout=KEEP_CONNECTION_S)
    weakref.finalize(connector, os.close, folder)
    return connector


def _is_pooled(answer: Json, content: bytes) -> bool:
    return bool(answer.get("data") or answer.get("results")) or content.startswith(b"[{")  # SGLang ranks in a list


def _has_a_token(reply: Json) -> bool:
    try:
        message = reply["choices"][0].get("message") or reply["choices"][0]
        counted = (reply.get("usage") or {}).get("completion_tokens")
        return bool(counted or any(message.get(key) for key in ("content", "text", "reasoning", "reasoning_content")))
    except (LookupError, TypeError, AttributeError):
        return False

"""The engine's HTTP interface, as the supervisor and the gateway use it."""

import asyncio
import json
from typing import Any

import aiohttp

from sparkgap.core.errors import SparkgapError
from sparkgap.gateway.dialect import parse
from sparkgap.plan.launch import Plan

NO_ANSWER = (aiohttp.ClientError, TimeoutError, ValueError)


class Upstream:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.model = plan.engine_model
        self.models: list[dict[str, Any]] = []
        self.efforts: list[str] = list(plan.recipe.reasoning_efforts)
        self.rejected_efforts: set[str] = set()
        self.session = aiohttp.ClientSession(
            plan.engine_url,
            # Engines drop an idle connection after five seconds, and a request must not race that.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity"},
        )

    @property
    def served_name(self) -> str:
        return self.plan.served_name or self.model

    async def wait_for_a_token(self) -> None:
        """Return once the engine has generated. An open port and a healthy `/health` both come before that."""
        loop, refusals = asyncio.get_running_loop(), 0
        began = loop.time()
        while True:
            try:
                await self._read_models()
                if not (refusal := await self.generate()):
                    return
                if (refusals := refusals + 1) == 3:
                    cause, fix = "The engine is up, but does not generate.", "see `sparkgap logs`."
                    raise SparkgapError(cause, detail=refusal, fix=fix)
                await asyncio.sleep(1)
            except NO_ANSWER:
                await asyncio.sleep(min(0.25, 0.02 + (loop.time() - began) / 50))

    async def _read_models(self) -> None:
        listed: list[dict[str, Any]] = []
        if not self.plan.engine_model:
            async with self.session.get("/v1/models", timeout=aiohttp.ClientTimeout(10)) as reply:
                if reply.status >= 500:
                    reply.raise_for_status()
                match parse(await reply.read()) if reply.ok else None:
                    case {"data": [{"id": str(name)}, *_] as listed}:
                        self.model = name
        self.model = self.model or self.plan.served_name or self.plan.name
        first = {"object": "model", "created": 0, "owned_by": "sparkgap", **(listed[0] if listed else {})}
        self.models = [first | {"id": self.served_name}, *listed[1:]]

    async def generate(self) -> str:
        """Ask for a token. Returns the engine's refusal, or nothing; raises one of NO_ANSWER if it cannot say yet."""
        refusals = []
        # A model with no chat template still completes text.
        for path, prompt in (
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Say hello."}]}),
            ("/v1/completions", {"prompt": "Hello"}),
        ):
            async with self.session.post(path, json={"model": self.model, "max_tokens": 2, **prompt}) as reply:
                if reply.status in (429, 503):
                    reply.raise_for_status()
                text = await reply.text(errors="replace")
            if reply.ok and _has_a_token(text):
                return ""
            refusals.append(f"{path} answered {reply.status}: {text[:300]}")
        return refusals[0]

    async def metrics(self) -> str | None:
        """The engine's Prometheus text: empty if it has none, None if it did not answer."""
        try:
            async with self.session.get("/metrics", timeout=aiohttp.ClientTimeout(3)) as reply:
                return await reply.text() if reply.ok and reply.content_type == "text/plain" else ""
        except NO_ANSWER:
            return None

    async def count_tokens(self, path: str, body: dict[str, Any]) -> int | None:
        """The prompt's exact length, where the engine tells."""
        keys = ("messages", "system", "tools", "prompt", "chat_template_kwargs")
        question = {"model": self.model} | {key: body[key] for key in keys if key in body}
        route = "/v1/messages/count_tokens" if path == "/v1/messages" else "/tokenize"
        try:
            async with self.session.post(route, json=question, timeout=aiohttp.ClientTimeout(30)) as reply:
                match await reply.json(content_type=None) if reply.ok else None:
                    case {"count": int(count)} | {"input_tokens": int(count)}:
                        return count
        except NO_ANSWER:
            pass
        return None


def _has_a_token(text: str) -> bool:
    try:
        reply = json.loads(text)
        said = reply["choices"][0].get("message") or reply["choices"][0]
        counted = (reply.get("usage") or {}).get("completion_tokens")
        return bool(counted or any(said.get(key) for key in ("content", "text", "reasoning", "reasoning_content")))
    except (ValueError, LookupError, TypeError, AttributeError):
        return False

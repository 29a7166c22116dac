"""First contact: which model a server has, how long a prompt it takes, and which optional fields it accepts."""

import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from sparkgap.core.errors import UsageError
from sparkgap.measure.client import Client, Json, now, open_client, user
from sparkgap.measure.filler import filler
from sparkgap.measure.reply import Refused, Reply, ServerError
from sparkgap.measure.target import Target

ASSUMED_CONTEXT = 8192
CALIBRATION_CHARS = 1200
CHECK_SERVER = "check that the server is running and that the URL is right."


def thinking(on: bool) -> Json:
    """Templates disagree on the switch's name, and ignore the one they do not know."""
    return {"chat_template_kwargs": {"thinking": on, "enable_thinking": on}}


@dataclass
class Server:
    client: Client
    model: str
    stated_context: int | None
    engine: str
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    thinking_off: Json = field(default_factory=dict)
    always_thinks: bool = False
    _opened: float = field(default_factory=now)
    _template_tokens: int = 0
    _chars_per_token: float = 0

    @property
    def target(self) -> Target:
        return self.client.target

    @property
    def context(self) -> int:
        return self.stated_context or ASSUMED_CONTEXT

    def body(self, prompt: str | list[Json], max_tokens: int, **fields: Any) -> Json:
        messages = user(prompt) if isinstance(prompt, str) else prompt
        base = {"model": self.model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
        return base | self.thinking_off | fields

    async def chat(self, prompt: str | list[Json], max_tokens: int, **fields: Any) -> Reply:
        """A greedy reply with thinking off."""
        return await self.client.chat(self.body(prompt, max_tokens, **fields))

    async def greet(self) -> None:
        try:
            reply = await self.chat("Say hello.", 4, **thinking(False))
            self.thinking_off = thinking(False)
        except Refused:
            reply = await self.chat("Say hello.", 4)
        self.always_thinks, self._template_tokens = bool(reply.reasoning.strip()), reply.prompt_tokens

    async def accepts(self, fields: Json) -> bool:
        try:
            await self.chat("Say hello.", 1, stream=True, **fields)
        except Refused:
            return False
        return True

    async def fixed_length(self, tokens: int) -> Json:
        """The fields, if this server takes any, that make a reply run to `tokens`."""
        if await self.accepts({"ignore_eos": True, "min_tokens": 1}):
            return {"ignore_eos": True, "min_tokens": tokens}
        return {"ignore_eos": True} if await self.accepts({"ignore_eos": True}) else {}

    async def fresh_text(self, tokens: int) -> str:
        """Varied text that no cache has seen, sized so that a prompt of it comes to about `tokens`."""
        if not self._chars_per_token:
            sample = filler(CALIBRATION_CHARS, secrets.randbits(64))
            self.calibrate(sample, await self.chat(sample, 1))
        chars = (tokens - self._template_tokens) * self._chars_per_token
        return filler(max(64, round(chars)), secrets.randbits(64))

    def calibrate(self, prompt: str, reply: Reply) -> None:
        """Learn the tokenizer's density from a reply's usage. The longer the prompt, the better the next fits."""
        tokens = reply.prompt_tokens - self._template_tokens
        self._chars_per_token = min(len(prompt) / tokens, 8) if tokens > 0 else 4

    def stamp(self, command: str, **setup: Any) -> Json:
        """The fields that every stored run begins with."""
        known = self.target.deployment.setup
        found = {"url": self.target.url, "model": self.model, "engine": self.engine or known.engine}
        return {
            "id": f"{command}-{self.started:%Y%m%d-%H%M%S}-{self.started.microsecond // 1000:03}",
            "sparkgap": version("sparkgap"),
            "started": self.started,
            "seconds": round(now() - self._opened, 1),
            "setup": known.model_copy(update=found | setup),
        }


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Server]:
    async with open_client(target) as client:
        try:
            card = await _model_card(client)
        except ServerError as error:
            raise ServerError(f"Cannot use {target.url}: {error.cause}", fix=error.fix or CHECK_SERVER) from None
        context = min(filter(None, (target.context, await _context(client, card))), default=None)
        engine = [
            target.deployment.setup.engine or card.get("owned_by"),
            (await _ask(client, "/version")).get("version"),
        ]
        yield Server(client, card["id"], context, " ".join(str(part) for part in engine if part))


async def _model_card(client: Client) -> Json:
    wanted = client.target.model
    try:
        listed = _object(await client.fetch("/v1/models")).get("data")
    except Refused:
        listed = None
    cards = [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
    by_name = {card["id"]: card for card in cards if isinstance(card.get("id"), str)}
    if wanted:
        # Not refused when unlisted: some servers answer to aliases, or list only what they have on disk.
        return by_name.get(wanted, {"id": wanted})
    if not by_name:
        raise ServerError("it lists no model", fix="check the URL, or name the model with --model.")
    if len(by_name) > 1 and len({card.get("root") or name for name, card in by_name.items()}) > 1:
        names = ", ".join(list(by_name)[:8])
        raise UsageError(f"{client.target.url} has {len(by_name)} models: {names}.", fix="choose one with --model.")
    return next(iter(by_name.values()))


async def _context(client: Client, card: Json) -> int | None:
    """Each engine states it somewhere else: the model list, llama.cpp's /props, TensorFold's /tokenize."""
    stated = card.get("max_model_len") or card.get("context_length")
    if not stated and isinstance(settings := (await _ask(client, "/props")).get("default_generation_settings"), dict):
        stated = settings.get("n_ctx")
    if not stated:
        stated = (await _ask(client, "/tokenize", {"model": card["id"], "prompt": "a"})).get("max_model_len")
    return stated if isinstance(stated, int) and stated > 0 else None


async def _ask(client: Client, path: str, body: Json | None = None) -> Json:
    """What an optional route says; nothing if the server lacks it."""
    try:
        return _object(await client.fetch(path, body))
    except ServerError:
        return {}


def _object(data: bytes) -> Json:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}

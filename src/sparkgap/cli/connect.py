"""`connect` and `key`: what a client needs to use the server."""

import json
import shlex
import socket
import tomllib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.core.errors import UsageError
from sparkgap.core.text import suggest
from sparkgap.plan.launch import Plan
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import api_key, client_key
from sparkgap.state.status import Status, serving, usable_context

ASSUMED_CONTEXT = 131_072
SHORTEST_TIMEOUT_S = 1800
CLIENTS: dict[str, str] = tomllib.loads(Path(__file__).with_name("clients.toml").read_text())
QUOTE: dict[str, Callable[[str], str]] = {
    "sh": shlex.quote,
    "py": repr,
    "toml": lambda text: json.dumps(text, ensure_ascii=False),  # TOML has no surrogate pairs.
    "json": json.dumps,
}


@dataclass(frozen=True)
class Access:
    """What a client needs to know about the server."""

    url: str
    key: str
    model: str
    context: int
    timeout_s: int

    @classmethod
    def of(cls, plan: Plan, status: Status) -> "Access":
        common = plan.common
        url = f"http://{socket.gethostname()}:{common.port}" if common.host in ("0.0.0.0", "::") else plan.url
        context = usable_context(plan, status) or ASSUMED_CONTEXT
        # As long as the supervisor would wait for a full prompt's prefill.
        timeout_s = max(SHORTEST_TIMEOUT_S, round(context / common.prefill_tok_s))
        key = client_key(plan) or "unused"
        return cls(url, key, status.model or plan.served_name, context, timeout_s)

    def configuration(self, client: str) -> str:
        """Fills in the client's text from clients.toml."""
        values = asdict(self) | {
            "base_url": f"{self.url}/v1",
            "timeout_ms": self.timeout_s * 1000,
            "reply_tokens": min(32_000, self.context // 4),
            "aider_model": f"openai/{self.model}",
            "opencode_model": f"sparkgap/{self.model}",
        }
        quoted = {f"{name}_{language}": QUOTE[language](str(values[name])) for name in values for language in QUOTE}
        return Template(CLIENTS[client]).substitute(values | quoted)


def connect(
    client: Annotated[str | None, typer.Argument(help=", ".join(CLIENTS), show_default=False)] = None,
    as_json: options.Json = False,
) -> None:
    """Print ready configuration for a client or a coding agent."""
    if client and client not in CLIENTS:
        raise UsageError(f"Unknown client `{client}`.", fix=suggest(client, CLIENTS))
    plan, status = serving(Deployment())
    access = Access.of(plan, status)
    if not usable_context(plan, status):
        typer.echo(f"The engine does not report its context length; {ASSUMED_CONTEXT} tokens is a guess.", err=True)
    text = access.configuration(client or "cline")
    hint = "" if client else f"\n\nFor one client's own format: sparkgap connect {' | '.join(CLIENTS)}"
    options.answer(as_json, text + hint, **asdict(access) | {"url": f"{access.url}/v1"}, configuration=text)


def key(as_json: options.Json = False) -> None:
    """Print the API key."""
    stored = api_key()
    options.answer(as_json, stored, key=stored)

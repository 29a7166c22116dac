"""`connect` and `key`: what a client needs to use the server."""

import json
import shlex
import socket
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.cli.options import say
from sparkgap.core.errors import UsageError
from sparkgap.core.text import suggest
from sparkgap.plan.launch import Plan
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import api_key, client_key
from sparkgap.state.status import Status, serving, usable_context

ASSUMED_CONTEXT = 131_072
SHORTEST_TIMEOUT_S = 1800


@dataclass(frozen=True)
class Access:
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

    @property
    def reply_tokens(self) -> int:
        return min(32_000, self.context // 4)


def _exports(**variables: object) -> str:
    return "\n".join(f"export {name}={shlex.quote(str(value))}" for name, value in variables.items())


def _openai(a: Access) -> str:
    return f"""from openai import OpenAI

client = OpenAI(base_url={a.url + "/v1"!r}, api_key={a.key!r}, timeout={a.timeout_s})
messages = [{{"role": "user", "content": "Hello!"}}]
reply = client.chat.completions.create(model={a.model!r}, max_tokens=64, messages=messages)
print(reply.choices[0].message.content)"""


def _anthropic(a: Access) -> str:
    return f"""from anthropic import Anthropic

client = Anthropic(base_url={a.url!r}, api_key={a.key!r}, timeout={a.timeout_s})
messages = [{{"role": "user", "content": "Hello!"}}]
reply = client.messages.create(model={a.model!r}, max_tokens=64, messages=messages)
print("".join(block.text for block in reply.content if block.type == "text"))"""


def _open_webui(a: Access) -> str:
    variables = _exports(OPENAI_API_BASE_URL=f"{a.url}/v1", OPENAI_API_KEY=a.key, AIOHTTP_CLIENT_TIMEOUT=a.timeout_s)
    return f"# Before its first start; later, enter the URL and key under Admin Settings, Connections.\n{variables}"


def _claude_code(a: Access) -> str:
    tiers = {f"ANTHROPIC_DEFAULT_{tier}_MODEL": a.model for tier in ("OPUS", "SONNET", "HAIKU")}
    return _exports(
        ANTHROPIC_BASE_URL=a.url,
        ANTHROPIC_AUTH_TOKEN=a.key,
        ANTHROPIC_MODEL=a.model,
        **tiers,
        API_TIMEOUT_MS=a.timeout_s * 1000,
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=a.context,
        CLAUDE_CODE_MAX_OUTPUT_TOKENS=a.reply_tokens,
    )


def _codex(a: Access) -> str:
    return f"""# In ~/.codex/config.toml. Before running codex: {_exports(LOCAL_MODEL_KEY=a.key)}
model = {json.dumps(a.model, ensure_ascii=False)}
model_provider = "sparkgap"
model_context_window = {a.context}

[model_providers.sparkgap]
name = "sparkgap"
base_url = "{a.url}/v1"
env_key = "LOCAL_MODEL_KEY"
wire_api = "responses"
stream_idle_timeout_ms = {a.timeout_s * 1000}"""


def _opencode(a: Access) -> str:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{a.url}/v1", "apiKey": a.key, "timeout": a.timeout_s * 1000},
        "models": {a.model: {"limit": {"context": a.context, "output": a.reply_tokens}}},
    }
    config = {"model": f"sparkgap/{a.model}", "provider": {"sparkgap": provider}}
    return f"// In ~/.config/opencode/opencode.jsonc\n{json.dumps(config, indent=2)}"


def _aider(a: Access) -> str:
    model = f"openai/{a.model}"
    return _exports(OPENAI_API_BASE=f"{a.url}/v1", OPENAI_API_KEY=a.key, AIDER_MODEL=model, AIDER_TIMEOUT=a.timeout_s)


def _any_client(a: Access) -> str:
    rows = [["Base URL", f"{a.url}/v1"], ["API key", a.key], ["Model", a.model], ["Context", f"{a.context} tokens"]]
    return options.table([*rows, ["Time-out", f"{a.timeout_s} s"]])


CLIENTS: dict[str, Callable[[Access], str]] = {
    "openai": _openai,
    "anthropic": _anthropic,
    "open-webui": _open_webui,
    "claude-code": _claude_code,
    "codex": _codex,
    "opencode": _opencode,
    "aider": _aider,
    "cline": _any_client,  # It is set up in a form.
}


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
    text = CLIENTS.get(client or "", _any_client)(access)
    if as_json:
        options.print_json(**asdict(access) | {"url": f"{access.url}/v1"}, configuration=text)
    else:
        say(text if client else f"{text}\n\nFor one client's own format: sparkgap connect {' | '.join(CLIENTS)}")


def key(as_json: options.Json = False) -> None:
    """Print the API key."""
    if as_json:
        options.print_json(key=api_key())
    else:
        say(api_key())

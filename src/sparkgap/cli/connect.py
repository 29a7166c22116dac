"""`connect` and `key`: what a client needs to use the server."""

import json
import re
import shlex
import socket
import tomllib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Template
from typing import Annotated, Any

import typer

from sparkgap.checkpoint.shape import Shape
from sparkgap.cli import options
from sparkgap.core.errors import UsageError
from sparkgap.core.text import suggest
from sparkgap.plan.launch import Plan
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import api_key, client_key
from sparkgap.state.status import Status, serving, usable_context

ASSUMED_CONTEXT = 131_072
SHORTEST_TIMEOUT_S = 1800
RETRIES = 20  # A try that is not streamed waits 40 s for a restart.
# Models name their vision tower in many ways, so only a configuration with none of these words is surely text-only.
IMAGE_WORDS = re.compile(r"vision|visual|image|img_", re.IGNORECASE)
CLIENTS: dict[str, str] = tomllib.loads(Path(__file__).with_name("clients.toml").read_text())
QUOTE: dict[str, Callable[[str], str]] = {
    "sh": shlex.quote,
    "py": repr,
    "toml": lambda text: json.dumps(text, ensure_ascii=False),  # TOML has no surrogate pairs.
}


@dataclass(frozen=True)
class Access:
    """What a client needs to know about the server."""

    url: str
    key: str
    model: str
    context: int
    timeout_s: int
    images: bool = True  # unless the model is known to take none
    thinks: bool = False
    reasoning_efforts: tuple[str, ...] = ()

    @classmethod
    def of(cls, plan: Plan, status: Status) -> "Access":
        common, recipe, config = plan.common, plan.recipe, _model_config(plan)
        url = f"http://{socket.gethostname()}:{common.port}" if common.host in ("0.0.0.0", "::") else plan.url
        if not (context := usable_context(plan, status, otherwise=Shape(config).context)):
            context = ASSUMED_CONTEXT
            typer.echo(f"Neither the engine nor the model gives a context length; {context} is a guess.", err=True)
        # As long as the supervisor would wait for a full prompt's prefill.
        timeout_s = max(SHORTEST_TIMEOUT_S, round(context / common.prefill_tok_s))
        key = client_key(plan) or "unused"
        images = "images" in recipe.features or not config or bool(IMAGE_WORDS.search(json.dumps(config)))
        efforts = tuple(recipe.reasoning_efforts)
        thinks = "thinking" in recipe.features or bool(efforts)
        return cls(url, key, status.model or plan.served_name, context, timeout_s, images, thinks, efforts)

    def configuration(self, client: str) -> str:
        """Fills in the client's text from clients.toml."""
        reply_tokens = min(32_000, self.context // 4)
        aider = {"litellm_provider": "openai", "mode": "chat", "supports_vision": self.images}
        aider |= {"max_input_tokens": self.context, "max_output_tokens": reply_tokens}
        values = asdict(self) | {
            "base_url": f"{self.url}/v1",
            "timeout_ms": self.timeout_s * 1000,
            "reply_tokens": reply_tokens,
            "retries": RETRIES,
            "inputs": ["text", "image"] if self.images else ["text"],
            "takes_images": "yes" if self.images else "no",
            "aider_model": f"openai/{self.model}",
            "aider_metadata": {f"openai/{self.model}": aider},
            "opencode_model": f"sparkgap/{self.model}",
            "opencode_variants": {effort: {"reasoningEffort": effort} for effort in self.reasoning_efforts},
        }
        quoted = {f"{name}_{language}": QUOTE[language](str(values[name])) for name in values for language in QUOTE}
        quoted |= {f"{name}_json": json.dumps(value) for name, value in values.items()}
        return Template(CLIENTS[client]).substitute(values | quoted)


def _model_config(plan: Plan) -> dict[str, Any]:
    """The served model's config.json. Empty if it has none that can be read."""
    folder = plan.ranks[0].model_folder
    try:
        config = json.loads(Path(folder, "config.json").read_bytes()) if folder else {}
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def connect(
    client: Annotated[
        str | None, typer.Argument(help=", ".join(CLIENTS), show_default=False, autocompletion=lambda: [*CLIENTS])
    ] = None,
    name: options.Name = None,
    as_json: options.Json = False,
) -> None:
    """Print ready configuration for a client or a coding agent."""
    if client and client not in CLIENTS:
        raise UsageError(f"Unknown client `{client}`.", fix=suggest(client, CLIENTS))
    plan, status = serving(Deployment.find(name))
    access = Access.of(plan, status)
    text = access.configuration(client or "cline")
    hint = "" if client else f"\n\nFor one client's own format: sparkgap connect {' | '.join(CLIENTS)}"
    options.answer(as_json, text + hint, **asdict(access) | {"url": f"{access.url}/v1"}, configuration=text)


def key(as_json: options.Json = False) -> None:
    """Print the API key."""
    stored = api_key()
    options.answer(as_json, stored, key=stored)

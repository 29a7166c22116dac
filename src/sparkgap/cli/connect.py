"""`connect`: what a client needs to use the server."""

import json
import shlex
import socket
import tomllib
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.cli.agents import PROGRAMS, run_agent
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.core.text import printable, suggest
from sparkgap.plan.launch import Plan
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import client_key
from sparkgap.state.status import Abilities, Status, abilities_of, context_within, serving

ASSUMED_CONTEXT = 131_072
SHORTEST_TIMEOUT_S = 1800
RETRIES = 20  # A try that is not streamed waits 40 s for a restart.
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
        common, able = plan.common, abilities_of(plan)
        url = f"http://{socket.gethostname()}:{common.port}" if common.host in ("0.0.0.0", "::") else plan.url
        return cls._of(
            url, client_key(plan), status.model or plan.served_name, context_within(status, able.context), able
        )

    @classmethod
    def at(cls, url: str, key_env: str | None, model: str | None, name: str | None) -> "Access":
        """Asks the server at `url`. One that is not sparkgap's tells only its model and context."""
        from sparkgap.cli import remote  # Its HTTP client is slow to import.

        status = remote.status_if_sparkgap(server := remote.target(url, key_env, model), name)
        able = status.abilities if status else Abilities()
        model, context = (
            (status.model, context_within(status, able.context))
            if status and status.model
            else remote.listed_model(server)
        )
        return cls._of(server.url.removesuffix("/v1"), server.key, model, context, able)

    @classmethod
    def _of(cls, url: str, key: str, model: str, context: int | None, able: Abilities) -> "Access":
        if not context:
            context = ASSUMED_CONTEXT
            typer.echo(f"Neither the engine nor the model gives a context length; {context} is a guess.", err=True)
        # As long as the supervisor would wait for a full prompt's prefill.
        timeout_s = max(SHORTEST_TIMEOUT_S, round(context / able.prefill_tok_s))
        model = " ".join(printable(model).split("\n"))  # It may stand in a comment that a shell reads.
        return cls(url, key or "unused", model, context, timeout_s, able.images, able.thinks, able.reasoning_efforts)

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


def connect(
    client: Annotated[
        str | None, typer.Argument(help=", ".join(CLIENTS), show_default=False, autocompletion=lambda: [*CLIENTS])
    ] = None,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="For the agent of --run", show_default=False)
    ] = None,
    run: Annotated[bool, typer.Option("--run", help=f"Start {', '.join(PROGRAMS)} with it, and write no file")] = False,
    name: options.Name = None,
    url: options.Url = None,
    model: options.Model = None,
    key_env: options.KeyEnv = None,
    as_json: options.Json = False,
) -> None:
    """Print ready configuration for a client or a coding agent, or start the agent with it."""
    if client and client not in CLIENTS:
        raise UsageError(f"Unknown client `{client}`.", fix=suggest(client, CLIENTS))
    if run and (client not in PROGRAMS or as_json):
        raise UsageError("--run starts a coding agent.", fix=f"name one of {', '.join(PROGRAMS)}, with no --json.")
    if arguments and not run:
        raise UsageError("`connect` takes one client.", fix="to start it with these arguments, add --run.")
    access = Access.at(url, key_env, model, name) if url is not None else _local(name, model, key_env)
    text = access.configuration(client or "cline")
    if client and run:
        run_agent(client, text, arguments or [])
    hint = "" if client else f"\n\nFor one client's own format: sparkgap connect {' | '.join(CLIENTS)}"
    options.answer(as_json, text + hint, **asdict(access) | {"url": f"{access.url}/v1"}, configuration=text)


def _local(name: str | None, model: str | None, key_env: str | None) -> Access:
    from sparkgap.measure.target import key_from_environment

    by_model = {each.state().model: each for each in Deployment().all() if model and each.running_plan()}
    if model and model not in by_model:
        raise SparkgapError(f"No model {model} is being served.", fix="`sparkgap status` lists what runs.")
    access = Access.of(*serving(by_model[model] if model else Deployment.find(name)))
    return access if key_env is None else replace(access, key=key_from_environment(key_env))

"""`chat`: a streamed conversation with the running model."""

import contextlib
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from sparkgap.cli import options, remote
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.core.text import decode, printable
from sparkgap.measure.client import Json, open_client, user
from sparkgap.measure.reply import Reply, ServerError
from sparkgap.measure.target import Target, key_from_environment
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import client_key
from sparkgap.state.status import serving

with contextlib.suppress(ImportError):
    import readline  # noqa: F401 - gives `input` its line editing

PROMPT_LIMIT = 32 * 2**20


def chat(
    prompt: Annotated[str | None, typer.Argument(help="One question; without it, standard input or a dialogue")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply")] = None,
    name: options.Name = None,
    url: options.Url = None,
    model: options.Model = None,
    key_env: options.KeyEnv = None,
) -> None:
    """Talk to the running model. Its thinking goes to standard error."""
    if url is None:
        plan, now = serving(Deployment.find(name))
        key = client_key(plan) if key_env is None else key_from_environment(key_env)
        target, model = Target(f"{plan.url}/v1", key), model or now.model
    else:
        found = remote.status_if_sparkgap(target := remote.target(url, key_env, model), name)
        model = (found and found.model) or remote.listed_model(target)[0]
    body = {"model": model, "stream": True} | ({"max_tokens": max_tokens} if max_tokens else {})

    def ask(messages: list[Json]) -> str:
        return options.run(_answer(target, body | {"messages": messages}))

    if prompt is None and sys.stdin.isatty():
        options.say(f"Talking to {model}. Ctrl-C stops a reply; Ctrl-D leaves.")
        _dialogue(ask)
        return
    if not (text := _piped() if prompt is None else prompt).strip():
        raise UsageError("The prompt is empty.", fix='try `sparkgap chat "Hello!"`.')
    ask(user(text))


def _piped() -> str:
    if len(raw := sys.stdin.buffer.read(PROMPT_LIMIT + 1)) > PROMPT_LIMIT:
        raise UsageError(f"The prompt is over {PROMPT_LIMIT // 2**20} MiB.", fix="send less.")
    return decode(raw)


def _dialogue(ask: Callable[[list[Json]], str]) -> None:
    history: list[Json] = []
    while True:
        try:
            question = {"role": "user", "content": input("\n> ")}
        except (EOFError, KeyboardInterrupt):
            options.say()
            return
        try:
            if question["content"].strip():
                history += [question, {"role": "assistant", "content": ask([*history, question])}]
        except SparkgapError as error:
            print(printable(str(error)), file=sys.stderr)


class _PrintedReply(Reply):
    """Prints the thinking and the answer as they arrive."""

    _thinking_shown = _text_shown = 0

    def note_arrival(self, now: float) -> None:
        typer.secho(printable(self.reasoning[self._thinking_shown :]), err=True, nl=False, dim=True)
        if self.reasoning and self.text and not self._text_shown:
            print(file=sys.stderr)
        print(printable(self.text[self._text_shown :]), end="", flush=True)
        self._thinking_shown, self._text_shown = len(self.reasoning), len(self.text)


async def _answer(target: Target, body: Json) -> str:
    reply = _PrintedReply()
    try:
        async with open_client(target) as client:
            return (await client.chat(body, into=reply)).text
    except ServerError as error:
        fix = error.fix or "see `sparkgap status`."
        raise SparkgapError(f"The server did not answer: {error.cause}", fix=fix) from error
    finally:
        if reply.text or reply.reasoning:
            print(file=sys.stdout if reply.text else sys.stderr)

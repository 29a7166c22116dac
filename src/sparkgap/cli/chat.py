"""`chat`: a streamed conversation with the running model."""

import contextlib
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import aiohttp
import typer

from sparkgap.cli import options
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.core.sse import EventParser
from sparkgap.core.text import decode, printable
from sparkgap.gateway.apis.base import ApiError
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import client_key
from sparkgap.state.status import serving

PROMPT_LIMIT = 32 * 2**20
Messages = list[dict[str, str]]


def chat(
    prompt: Annotated[str | None, typer.Argument(help="One question; without it, standard input or a dialogue")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply")] = None,
) -> None:
    """Talk to the running model. Its thinking goes to standard error."""
    plan, now = serving(Deployment())
    headers = {"x-api-key": client_key(plan)}
    body = {"model": now.model, "stream": True} | ({"max_tokens": max_tokens} if max_tokens else {})

    def ask(messages: Messages) -> str:
        return options.run(_answer(f"{now.endpoint}/chat/completions", headers, body | {"messages": messages}))

    if prompt is None and sys.stdin.isatty():
        options.say(f"Talking to {now.model}. Ctrl-C stops a reply; Ctrl-D leaves.")
        _dialogue(ask)
        return
    if not (text := _piped() if prompt is None else prompt).strip():
        raise UsageError("The prompt is empty.", fix='try `sparkgap chat "Hello!"`.')
    ask([{"role": "user", "content": text}])


def _piped() -> str:
    if len(raw := sys.stdin.buffer.read(PROMPT_LIMIT + 1)) > PROMPT_LIMIT:
        raise UsageError(f"The prompt is over {PROMPT_LIMIT // 2**20} MiB.", fix="send less.")
    return decode(raw)


def _dialogue(ask: Callable[[Messages], str]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` its line editing

    history: Messages = []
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


class _Printer:
    def __init__(self) -> None:
        self.said, self._thought = "", False

    def show(self, chunk: dict[str, Any]) -> None:
        if error := chunk.get("error"):
            raise _refusal(error.get("message") if isinstance(error, dict) else error)
        delta = (chunk.get("choices") or [{}])[0].get("delta") or {}
        if thinking := delta.get("reasoning"):
            self._thought = True
            typer.secho(printable(thinking), err=True, nl=False, dim=True)
        if text := delta.get("content"):
            self._end_thought()
            self.said += text
            print(printable(text), end="", flush=True)

    def _end_thought(self) -> None:
        if self._thought:
            self._thought = False
            print(file=sys.stderr)

    def close(self) -> None:
        self._end_thought()
        if self.said:
            print()


def _refusal(message: object) -> SparkgapError:
    return SparkgapError(f"The server did not answer: {message}", fix="see `sparkgap status`.")


async def _answer(url: str, headers: dict[str, str], body: dict[str, Any]) -> str:
    session = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=None))
    parser = EventParser()
    with contextlib.closing(_Printer()) as printer:
        try:
            async with session, session.post(url, json=body) as reply:
                if not reply.ok:
                    raise _refusal(ApiError.from_engine(reply.status, await reply.read()).message)
                async for data in reply.content.iter_any():
                    for event in parser.feed(data):
                        printer.show(json.loads(event) if event.startswith(b"{") else {})
        except (aiohttp.ClientError, ValueError) as error:
            raise _refusal(error) from error
    return printer.said

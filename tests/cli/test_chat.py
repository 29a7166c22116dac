import asyncio
import io
import json
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer

from sparkgap.cli import chat
from sparkgap.core.errors import SparkgapError
from sparkgap.measure.target import Target


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_piped_prompt_is_the_text_that_was_saved(encoding, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Où est 東京?".encode(encoding))))
    assert chat._piped() == "Où est 東京?"


def answer_to(*events):
    """What `chat` returns from a stand-in server that streams these events."""

    async def stream(request):
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(f": keep-alive\n\n{text}data: [DONE]\n\n".encode())
        return response

    async def ask():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", stream)
        async with LoopbackServer(app) as server:
            return await chat._answer(Target(str(server.make_url("/v1"))), {"stream": True})

    return asyncio.run(ask())


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def test_thinking_goes_to_standard_error_and_no_control_character_is_shown(capsys):
    events = delta(reasoning="Let me "), delta(reasoning="see."), delta(content="Par\x1b"), delta("stop", content="is")
    assert answer_to(*events) == "Par\x1bis"
    assert capsys.readouterr() == ("Paris\n", "Let me see.\n")


@pytest.mark.parametrize(("last", "cause"), [({"error": {"message": "it died"}}, "it died"), ({}, "no finish reason")])
def test_an_answer_that_is_cut_short_is_shown_and_is_an_error(last, cause, capsys):
    with pytest.raises(SparkgapError, match=cause):
        answer_to(delta(content="Par"), last)
    assert capsys.readouterr().out == "Par\n"

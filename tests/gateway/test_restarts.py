"""Requests that meet a start, a crash or new settings."""

import asyncio
import json
import math
import os
import signal
from pathlib import Path

import pytest
from aiohttp import web

from sparkgap.config.request import Request
from sparkgap.config.saving import save
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.survey import survey_stock_sparks
from sparkgap.plan.planner import make_plan
from sparkgap.state.deployment import Deployment
from sparkgap.state.records import ORDER
from tests.bed.head import free_port
from tests.gateway.rig import CHAT, DONE, ROLE, WORD, answer, chat, head_of, streaming, until, with_rig

STREAM, WHOLE_STREAM = chat(stream=True), (ROLE + WORD + DONE).decode()


@with_rig(keepalive_s=0.05)
async def test_a_stream_is_kept_alive_until_the_engine_is_ready_and_a_whole_reply_for_hold_s(rig, monkeypatch):
    monkeypatch.setitem(rig.settings.__dict__, "hold_s", 0.01)  # as the default, which nobody set
    rig.stop_engine()
    async with rig.client.post(CHAT, json=STREAM) as reply:
        for _ in range(3):
            assert b"chatcmpl-keepalive" in await reply.content.readuntil(b"\n\n")
        assert (await rig.post(chat()))[0] == 503
        rig.start_engine()
        assert (await reply.text()).endswith(WHOLE_STREAM)


@with_rig(hold_s=0.01)
async def test_a_hold_s_that_was_set_counts_for_streams_too(rig):
    rig.stop_engine()
    assert (await rig.post(STREAM))[0] == 503


def test_a_hold_s_that_is_saved_with_its_default_value_counts_too(tmp_path, monkeypatch):
    def plan():
        spec = LaunchSpec.of(Request.of(str(recipe), []))
        return make_plan(asyncio.run(survey_stock_sparks(spec, Deployment())))

    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    (recipe := tmp_path / "mine.toml").write_text('engine = "command"\nargs = ["serve", "{engine_port}"]')
    before = plan()
    save({"hold_s": 30})
    after = plan()
    assert (before.common.stream_hold_s, after.common.stream_hold_s) == (math.inf, 30)
    assert not before.is_same_launch(after)


def test_a_plan_that_the_release_stored_knows_whether_hold_s_was_set(tmp_path):
    def stream_hold_s(value, **given):
        order = json.loads((Path(__file__).parents[1] / "deploy/format-1/state/order.json").read_text())
        order["plan"]["settings"]["hold_s"] = value
        order["plan"]["request"]["given"] |= given
        (tmp_path / "order.json").write_text(json.dumps(order))
        return ORDER.load(tmp_path / "order.json").plan.common.stream_hold_s

    assert [stream_hold_s(30.0), stream_hold_s(30.0, hold_s="30"), stream_hold_s(45.0)] == [math.inf, 30, 45]


@with_rig(keepalive_s=0.05)
async def test_a_held_stream_is_told_when_the_launch_fails_for_good(rig):
    rig.stop_engine()
    async with rig.client.post(CHAT, json=STREAM) as reply:
        rig.route.refuse("It gave up.")
        assert json.loads((await reply.text()).split("data: ")[-1])["error"]["message"] == "It gave up."


async def drops(request, _):
    response = await streaming(request, ROLE)
    request.transport.close()
    return response


async def hangs(request, _):
    await streaming(request, ROLE)
    await asyncio.Event().wait()


async def answers_500(request, _):
    return web.json_response({"error": {"message": "EngineCore encountered an issue"}}, status=500)


async def ends_in_an_error(request, _):
    return await streaming(request, ROLE, b'data: {"error": {"message": "EngineCore encountered an issue"}}\n\n', DONE)


@pytest.mark.parametrize("dying", [drops, hangs, answers_500, ends_in_an_error])
@pytest.mark.parametrize("crashes", [1, 2])
@with_rig()
async def test_a_request_with_no_token_yet_is_sent_again_once(rig, dying, crashes):
    rig.answer, rig.healthy, reply = dying, False, rig.send(STREAM)
    for crash in range(1, crashes + 1):
        await until(lambda: len(rig.seen) == crash)  # noqa: B023
        await asyncio.sleep(0.03)
        rig.stop_engine()
        await until(lambda: not rig.route.traffic.active)
        rig.start_engine()
        rig.answer, rig.healthy = (answer, True) if crash == crashes else (dying, False)
    status, text = await reply
    assert (status, text) == (200, WHOLE_STREAM) if crashes == 1 else (status, "stopped twice" in text) == (503, True)
    assert rig.seen == [rig.seen[0]] * 2


@with_rig()
async def test_a_living_engines_error_and_a_begun_reply_are_not_sent_again(rig):
    async def dies_later(request, _):
        response = await streaming(request, ROLE, WORD)
        await until(lambda: any(not usage.in_prefill for usage in rig.route.traffic.active))
        request.transport.close()
        return response

    rig.answer = answers_500
    assert (await rig.post(STREAM))[0] == 500
    rig.answer = dies_later
    text = (await rig.post(STREAM))[1]
    assert (text.count("word"), "stopped before it had answered" in text, len(rig.seen)) == (1, True, 2)


@with_rig(max_requests=1)
async def test_waiting_in_the_queue_through_crashes_is_not_being_dropped(rig):
    rig.answer, first = hangs, rig.send(chat("poison", stream=True))
    await until(lambda: rig.seen)
    second = rig.send(STREAM)
    for sent in (1, 2):
        await until(lambda: len(rig.seen) == sent and rig.route.admission.waiting)  # noqa: B023
        rig.stop_engine()
        await until(lambda: not rig.route.traffic.active)
        rig.answer = answer if sent == 2 else hangs
        rig.start_engine()
    assert [(await first)[0], await second] == [503, (200, WHOLE_STREAM)]


@with_rig()
async def test_the_key_is_judged_when_a_request_is_served(rig):
    body = json.dumps(chat()).encode()
    reader, writer = await rig.connect(head_of(len(body)))
    rig.stop_engine()
    held = rig.send(chat())
    await until(lambda: rig.route.live_status().requests.waiting)
    await rig.gateway.listen(rig.settings.model_copy(update={"api_key": "on"}), "sk-new")
    rig.start_engine()
    writer.write(body)
    assert ((await held)[0], (await reader.readline()).split()[1], rig.seen) == (401, b"401", [])


@with_rig()
async def test_a_move_closes_idle_connections_lets_replies_end_and_can_fail_without_harm(rig):
    moved = asyncio.Event()

    async def slowly(request, _):
        response = await streaming(request, ROLE, WORD)
        await moved.wait()
        await response.write(DONE)
        return response

    with pytest.raises(SparkgapError, match="already in use"):
        await rig.gateway.listen(rig.settings.model_copy(update={"port": int(rig.engine_url.split(":")[2])}), "")
    idle, _ = await rig.connect()
    rig.answer, reply = slowly, rig.send(STREAM)
    await until(lambda: rig.seen)
    await rig.gateway.listen(rig.settings.model_copy(update={"port": free_port()}), "")
    moved.set()
    assert (await idle.read(), await reply) == (b"", (200, WHOLE_STREAM))


@pytest.mark.xdist_group("gateway")  # where the client is imported already
def test_the_official_client_outlives_a_kill_before_its_first_token(head):
    import openai

    journal = head.folder / "journal"
    (rank,) = head.up(head.standin_recipe("--journal", journal), keepalive_s=0.1)["ranks"]
    client = openai.OpenAI(base_url=f"{head.url}/v1", api_key="x", max_retries=0)
    ask = chat() | {"model": "standin-model", "extra_body": {"standin": {"silent_s": 1}}}
    with client.chat.completions.stream(**ask, extra_headers={"X-Soak-Id": "mine"}) as stream:
        os.kill(rank["pid"], signal.SIGKILL)
        assert stream.get_final_completion().choices[0].message.content == "word word word "
    assert (journal.read_text().count("mine"), head.stored()["restarts"]) == (2, 1)

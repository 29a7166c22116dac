"""Whose request goes to the engine next, and how its prompt is counted."""

import asyncio
import json
import math
import mmap
import re

import pytest
from aiohttp import web

from sparkgap.engines.options import Options
from sparkgap.gateway import admission, tokens
from sparkgap.node import guard, runs
from sparkgap.state import keys
from tests.gateway.rig import CHAT, answer, chat, until, with_rig

GIB = 2**30
ASKING = {
    CHAT: chat,
    "/v1/messages": lambda text: chat(system=text),
    "/v1/completions": lambda text: {"prompt": [text]},
    "/v1/responses": lambda text: {"instructions": text[: len(text) // 2], "input": text[len(text) // 2 :]},
    "/v1/embeddings": lambda text: {"input": [text] * 3},
}


def with_tokenizer(rig, limit):
    """Gives the engine room for `limit` tokens, and a STAND-IN tokenizer: a token is a digit, or 32 spaces."""

    async def counting(request, body):
        if request.path not in ("/tokenize", "/v1/messages/count_tokens"):
            return await others(request, body)
        rig.seen.pop()
        counted.append(count := len(re.findall(r"\d| {32}", json.dumps(body))))
        return web.json_response({"count": count})

    others, rig.answer, counted = rig.answer, counting, []
    rig.route.admission.observe(0, int(2.5 * GIB + limit * 1024 * 1.1), 0)
    return counted


def one_by_one(rig):
    """Makes the engine answer a request for each release of the semaphore that it returns."""

    async def when_released(request, body):
        await released.acquire()
        return await answer(request, body)

    rig.answer, released = when_released, asyncio.Semaphore(0)
    return released


@pytest.mark.parametrize("path", ASKING)
@with_rig(prompt_kib=1)
async def test_the_tokenizer_decides_on_every_route(rig, path):
    counted = with_tokenizer(rig, 4000)
    assert (await rig.post(ASKING[path]("hi"), path))[0] == 200
    assert counted == []
    texts = ["7" * 5000, " " * 32 * 2000, "7" * 3900]
    assert [(await rig.post(ASKING[path](text), path))[0] for text in texts] == [400, 200, 200]


@with_rig(prompt_kib=1)
async def test_a_long_text_is_counted_in_pieces_and_no_further_than_needed(rig, monkeypatch):
    monkeypatch.setattr(tokens, "PIECE_CHARS", 1000)
    counted = with_tokenizer(rig, 4200)
    assert "context_length_exceeded" in (await rig.post(chat("7" * 10**6)))[1]
    assert counted == [1000] * 9


@with_rig(prompt_kib=1)
async def test_a_short_prompt_is_counted_before_it_is_made_to_wait(rig):
    released = one_by_one(rig)
    counted = with_tokenizer(rig, 4000)
    replies = [rig.send(chat("7" * 3900))]
    await until(lambda: rig.seen)
    replies.append(rig.send(chat(" " * 320)))
    await until(lambda: len(rig.seen) == 2)
    assert counted == [3900, 10]
    for _ in replies:
        released.release()
    await asyncio.gather(*replies)


@with_rig(max_requests=4)
async def test_with_64_requests_queued_under_one_key_another_keys_is_served_next(rig):
    batch, person = ({"Authorization": f"Bearer {keys.add_key(name)}"} for name in ("batch", "person"))
    released = one_by_one(rig)
    replies = [rig.send(chat("batch"), **batch) for _ in range(68)]
    await until(lambda: len(rig.route.admission.waiting) == 64 and len(rig.seen) == 4)
    replies.append(rig.send(chat("person"), **person))
    await until(lambda: len(rig.route.admission.waiting) == 65)
    released.release()
    await until(lambda: len(rig.seen) == 5)
    assert b"person" in rig.seen[4]
    replies.append(rig.send(chat(), "/tokenize", **batch))  # It needs no turn.
    await until(lambda: len(rig.seen) == 6)
    for _ in replies:
        released.release()
    assert {status for status, _ in await asyncio.gather(*replies)} == {200}


def test_the_gateway_sends_as_many_requests_as_the_engine_serves_at_once():
    lines = ["--max-num-seqs 4", "--max-num-seqs 4 -dp 2", "--max-running-requests 16", "--parallel 3", ""]
    assert [Options(["serve", *line.split()], {}).streams() for line in lines] == [4, 8, 16, 3, 0]


@with_rig()
async def test_large_bodies_reach_the_engine_in_turn_and_small_ones_pass_them(rig, monkeypatch):
    monkeypatch.setattr(admission, "BODY_LIMIT", 3 * 2**20)
    released = one_by_one(rig)
    replies = [rig.send(chat("a" * 2 * 2**20)) for _ in range(2)]
    await until(lambda: rig.route.admission.waiting and rig.seen)
    replies.append(rig.send(chat()))
    await until(lambda: len(rig.seen) == 2)
    assert len(rig.seen[1]) < 100
    for _ in replies:
        released.release()
    await asyncio.gather(*replies)


def test_another_programs_shared_or_private_memory_is_not_the_ranks():
    def held_after(**changes):
        memory = guard.meminfo() | base
        return runs._held_bytes(memory | {name: memory[name] + change for name, change in changes.items()}, 0, [])

    base = guard.meminfo()
    for kind in ("Inactive", "Active", "Unevictable", "Slab"):
        assert held_after(MemFree=-GIB, **{kind: GIB}) == held_after()
    assert held_after(MemFree=-GIB) == held_after() + GIB  # as the GPU's


@pytest.mark.alone
def test_really_shared_memory_of_another_program_is_not_the_ranks():
    def held():
        return runs._held_bytes(guard.meminfo(), guard.per_cpu_free_bytes(), [])

    before = held()
    with mmap.mmap(-1, 600 * 2**20, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE):
        assert held() - before < 200 * 2**20


def test_a_kill_is_not_blamed_on_a_prompt_although_the_culprit_has_ended():
    async def limit_after_a_kill():
        gate = admission.Admission(admission.CommonSettings(), 1)
        gate.observe(0, 13 * GIB, 0)
        async with gate.admit(admission.Usage(600), None):
            gate.observe(0, 2 * GIB, 0)
            gate.note_guard_kill(0, 13 * GIB)
        gate.note_new_launch()
        gate.observe(0, 13 * GIB, 0)
        return gate.limit()

    assert asyncio.run(limit_after_a_kill()) == math.inf


@pytest.mark.parametrize(
    ("path", "reply"),
    [("/v1/embeddings", {"data": [{"embedding": [1]}]}), ("/v1/rerank", {"results": [{"relevance_score": 1}]})],
)
@with_rig()
async def test_an_engine_that_only_embeds_or_ranks_is_ready_and_its_answers_are_progress(rig, path, reply):
    async def pooling(request, _):
        return web.json_response(reply, status=200 if request.path == path else 404)

    rig.answer = pooling
    await rig.route.upstream.wait_for_a_token()
    rig.seen.clear()
    assert (await rig.route.upstream.generate(), len(rig.seen)) == ("", 1)
    before = rig.route.traffic.last_progress
    assert (await rig.post({"input": "a"}, path))[0] == 200
    assert rig.route.traffic.last_progress > before


@with_rig()
async def test_embeddings_do_not_excuse_an_engine_that_generates_nothing(rig):
    async def mute(request, _):
        return web.json_response({"data": [1]} if request.path == "/v1/embeddings" else {"choices": [{"text": ""}]})

    rig.answer = mute
    assert "answered 200" in await rig.route.upstream.generate()

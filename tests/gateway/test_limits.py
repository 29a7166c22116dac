"""What one client can take of the gateway."""

import asyncio
import contextlib
import gc
import gzip
import json
import resource
import socket
import tracemalloc
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkgap.gateway import bodies, connections, stages
from sparkgap.gateway.bodies import MIB, Bodies, Body
from sparkgap.state import keys
from tests.bed.head import Head
from tests.gateway.rig import CHAT, WORD, answer, chat, head_of, streaming, until, with_rig

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
ODD_TEXT = st.lists(st.sampled_from('a"\\\n\0é😀\ud83d'), max_size=5).map("".join)


async def is_closed(reader):
    with contextlib.suppress(ConnectionResetError):
        await reader.read()
    return True


def test_idle_connections_lock_nobody_out_at_a_hard_limit_of_1024_files(tmp_path):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as stack:
        head = stack.enter_context(contextlib.closing(Head(tmp_path, prefix=["prlimit", "--nofile=1024"])))
        before = head.up(head.standin_recipe(), served_name="m")
        for count in range(1500):
            idle = stack.enter_context(socket.create_connection(("127.0.0.1", head.port)))
            idle.sendall([b"", b"POST /v1", head_of(100)][count % 3])
        assert head.http(CHAT, chat())[0] == 200
        assert head.get("/status.json")["supervisor_pid"] == before["supervisor_pid"]
    assert "Too many open files" not in (head.state / "supervisor.log").read_text()


@with_rig()
async def test_a_request_must_arrive_in_time(rig, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_S", 0.05)
    for first_bytes in (b"", b"POST /v1", HEALTH):
        assert await is_closed((await rig.connect(first_bytes))[0])
    monkeypatch.setattr(connections, "IDLE_S", 60)
    for limit in ("SILENT_S", "SEND_S"):
        with monkeypatch.context() as patch:
            patch.setattr(bodies, limit, 0.05)
            reader, _ = await rig.connect(head_of(100) + b"{")
            assert (await reader.readline()).split()[1] == b"408"


@with_rig()
async def test_endless_headers_end_the_connection(rig):
    reader, _ = await rig.connect(HEALTH[:-2] + b"".join(b"X-%d: %s\r\n" % (n, b"a" * 8000) for n in range(10)))
    assert await is_closed(reader)
    assert (await rig.post(chat("a" * 10**6), Cookie="a" * 8000))[0] == 200


@with_rig(max_requests=1)
async def test_a_client_that_stops_reading_loses_its_place(rig, monkeypatch):
    async def endless(request, _):
        rig.answer, response = answer, await streaming(request)
        while True:
            await response.write(WORD.replace(b"word", b"word" * 10**4))

    monkeypatch.setattr(connections, "UNREAD_S", 0.1)
    rig.answer, body = endless, json.dumps(chat(stream=True)).encode()
    await rig.connect(head_of(len(body)) + body)
    await until(lambda: rig.seen)
    assert (await rig.post(chat()))[0] == 200


@with_rig()
async def test_one_caller_cannot_take_every_connection(rig):
    rig.gateway._shared.connections.most = connections.SPARE_CONNECTIONS + 8
    rig.stop_engine()
    held = [rig.send(chat()) for _ in range(6)]
    await until(lambda: rig.route.live_status().requests.waiting == 6)
    assert "Too many requests" in (await rig.post(chat()))[1]
    for _ in range(40):
        await rig.connect()
    rig.start_engine()
    assert [status for status, _ in await asyncio.gather(*held)] == [200] * 6


@with_rig()
async def test_a_flood_of_connections_cuts_off_no_client_that_is_sending_or_waits_to_be_unpacked(rig):
    async def flood(first_bytes):
        for _ in range(3 * pool.most):
            await rig.connect(first_bytes)

    pool, body = rig.gateway._shared.connections, json.dumps(chat()).encode()
    pool.most, room = connections.SPARE_CONNECTIONS + 8, rig.gateway._shared.bodies
    keyed = head_of(len(body), f"Authorization: Bearer {keys.add_key('alice')}")
    async with room.large_turn:
        packed = rig.send(gzip.compress(body), **{"Content-Encoding": "gzip"})
        reader, writer = await rig.connect(keyed[:20])
        await until(lambda: room.by_caller.total() and pool._idle)
        await flood(b"")
        writer.write(keyed[20:] + body[:5])
        await until(lambda: room.by_caller["alice"])
        await flood(b"POST /v1")
    writer.write(body[5:])
    assert ((await reader.readline()).split()[1], (await packed)[0]) == (b"200", 200)
    assert (await rig.post(chat()))[0] == 200


@with_rig()
async def test_a_client_that_reads_only_after_sending_too_much_gets_its_413(rig, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_LIMIT", MIB)
    reader, writer = await rig.connect(head_of(20 * MIB) + bytes(20 * MIB))
    await writer.drain()
    assert (await reader.readline()).split()[1] == b"413"


@with_rig()
async def test_held_bodies_wait_on_disk_and_arrive_whole(rig, monkeypatch, tmp_path):
    monkeypatch.setattr(bodies, "IN_MEMORY", 2 * MIB)
    body = json.dumps(chat("é" * 300_000)).encode()

    async def pieces():
        for start in range(0, len(body), 2**15):
            yield body[start : start + 2**15]

    rig.stop_engine()
    tracemalloc.start()
    held = [rig.send(pieces()) for _ in range(10)]
    await until(lambda: rig.route.live_status().requests.waiting == 10)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 4 * MIB < 10 * len(body) / 4
    assert all(path.name.startswith("requests.db") for path in (tmp_path / "state").iterdir())
    rig.start_engine()
    await asyncio.gather(*held)
    assert rig.seen == [body] * 10
    room = rig.gateway._shared.bodies
    await until(lambda: room.in_memory == room.by_caller.total() == 0)


@with_rig()
async def test_with_no_room_for_a_large_body_small_ones_are_served(rig, monkeypatch):
    monkeypatch.setattr(bodies, "IN_MEMORY", 0)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "w+b"))  # noqa: SIM115
    assert "No space left" in (await rig.post(chat("a" * 10**5)))[1]
    monkeypatch.setattr(bodies, "FOR_A_CALLER", 10**5)
    monkeypatch.setattr(bodies, "IN_MEMORY", 9 * MIB)
    assert "Too many large requests" in (await rig.post(chat("a" * 10**6)))[1]
    assert (await rig.post(chat()))[0] == 200


@with_rig()
async def test_a_packed_body_is_unpacked_within_the_limit(rig, monkeypatch):
    async def status(data, coding="gzip"):
        return (await rig.post(data, **{"Content-Encoding": coding}))[0]

    monkeypatch.setattr(bodies, "BODY_LIMIT", 4 * MIB)
    body = json.dumps(chat("a" * 3 * MIB)).encode()
    assert await status(gzip.compress(body[:9]) + gzip.compress(body[9:])) == 200
    assert await status(zlib.compress(body), "deflate") == 200
    assert rig.seen == [body, body]
    assert await status(gzip.compress(bytes(MIB)) * 1000) == 413
    assert [await status(b"plain"), await status(gzip.compress(body)[:-9]), await status(b"x", "br")] == [400, 400, 415]


@with_rig()
async def test_a_refused_request_leaves_nothing_large_for_the_garbage_collector(rig, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_LIMIT", 2 * MIB)
    bomb = gzip.compress(bytes(3 * MIB))
    gc.disable()
    tracemalloc.start()
    try:
        assert [(await rig.post(bomb, **{"Content-Encoding": "gzip"}))[0] for _ in range(8)] == [413] * 8
        assert tracemalloc.get_traced_memory()[0] < 3 * MIB
    finally:
        tracemalloc.stop()
        gc.enable()


@with_rig()
async def test_a_body_of_countless_values_is_refused_and_a_text_of_commas_is_not(rig, monkeypatch):
    monkeypatch.setattr(bodies, "MOST_VALUES", 1000)
    assert (await rig.post(chat(x=[{}] * 600)))[0] == 413
    assert (await rig.post(chat('\\",{[' * 5000)))[0] == 200


@with_rig()
async def test_too_much_text_with_emoji_is_refused_and_a_picture_beside_an_emoji_is_not(rig, monkeypatch):
    monkeypatch.setattr(bodies, "MOST_WIDE", MIB)
    assert "texts with emoji" in (await rig.post(chat("a" * 2 * MIB + "😀")))[1]
    assert (await rig.post(chat("😀", picture="a" * 2 * MIB)))[0] == 200


@given(st.lists(st.text('\\",[{ud8é😀')), st.integers(1, 40), st.booleans())
def test_values_and_wide_texts_are_counted_however_the_body_is_cut(texts, piece, escaped):
    def encoded(value):
        return json.dumps(value, ensure_ascii=escaped).encode()

    body = Body(Bodies(), None)
    body.append(encoded({"a": texts, "end": 0}))
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(body):
        patch.setattr(bodies, "PIECE", piece)
        wide = sum(len(encoded(text)) - 2 for text in texts if "😀" in text)
        assert body._weigh() == (3 + max(0, len(texts) - 1), wide)


@given(st.dictionaries(ODD_TEXT, ODD_TEXT | st.integers() | st.floats(allow_nan=False), max_size=4))
def test_a_body_keeps_its_values_through_parsing_and_writing(value):
    with contextlib.closing(Body(Bodies(), None)) as body:
        body.append(sent := json.dumps(value).encode())
        assert json.loads(bodies.serialize(body.parse())) == json.loads(sent)


@with_rig()
async def test_no_key_or_text_of_a_client_is_logged(rig, monkeypatch, caplog, capsys):
    secret = "sk-" + "secret"
    for request in (
        head_of(0, f"Authorization: Bearer {secret}\r"),
        head_of(0, f"X-Long: {secret * 2000}"),
        f"{secret} {secret}\r\n\r\n".encode(),
        f"GET http://[{secret}/ HTTP/1.1\r\nHost: localhost\r\n\r\n".encode(),
        f"GET http://a:{secret}/ HTTP/1.1\r\nHost: localhost\r\n\r\n".encode(),
        HEALTH[:-2].replace(b"GET /health", b"POST /v1/a") + f"Transfer-Encoding: chunked\r\n\r\n{secret}\r\n".encode(),
        head_of(2, f"X-Odd: {secret}").replace(b"X-Odd: ", b"X-Odd: \xff") + b"{}",
    ):
        reader, _ = await rig.connect(request)
        assert (await reader.readline()).split()[1] in (b"200", b"400", b"403", b"404"), request
    assert caplog.text + capsys.readouterr().err == ""

    async def faulty(context):
        raise KeyError(context.body["messages"])

    monkeypatch.setattr(stages, "ATTEMPT", [faulty])
    assert (await rig.post(chat(secret)))[0] == 500
    logged = caplog.text + capsys.readouterr().err
    assert "in faulty" in logged and "KeyError" in logged and secret not in logged

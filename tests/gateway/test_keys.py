"""Named keys and the request log, through a real gateway and the real commands, with the stand-in engine."""

import http.client
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.bed.head import Head, eventually

pytestmark = pytest.mark.xdist_group("gateway")
SECRET = "my private words"
ASK = {"model": "served", "max_tokens": 9, "messages": [{"role": "user", "content": SECRET}]}
ENDLESS = ASK | {"stream": True, "standin": {"chunks": 10**6, "gap_s": 0.02}}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tmp_path_factory, warm):
    """A server on loopback, which asks for no key."""
    head = Head(tmp_path_factory.mktemp("keys"), warm=warm)
    head.up(head.standin_recipe(), served_name="served")
    head.keys = {"owner": head.run("key").stdout.strip()}
    head.keys |= {name: head.run("key", "add", name).stdout.strip() for name in ("alice", "bob")}
    yield head
    head.close()


def showing(key):
    return {"Authorization": f"Bearer {key}"}


def open_stream(head, key):
    connection = http.client.HTTPConnection("127.0.0.1", head.port, timeout=60)
    connection.request("POST", CHAT, json.dumps(ENDLESS), showing(key))
    reply = connection.getresponse()
    while b"word" not in reply.readline():
        pass
    return reply


def logged(head, key, count):
    return eventually(lambda: len(found := head.json("requests", "--key", key)["requests"]) == count and found)


def test_a_client_that_asks_for_no_usage_is_counted_and_is_shown_none(server):
    alice = showing(server.keys["alice"])
    unasked = server.http(CHAT, ASK | {"stream": True}, alice)[2]
    asked = server.http(CHAT, ASK | {"stream": True, "stream_options": {"include_usage": True}}, alice)[2]
    (usage,) = [event for event in asked.split("\n\n") if '"usage"' in event]
    assert unasked == asked.replace(f"{usage}\n\n", "")
    server.http(CHAT, ASK, {"x-api-key": server.keys["alice"]})
    server.http(CHAT, ASK | {"standin": {"status": 422}}, alice)

    first, *others = logged(server, "alice", 4)
    assert first.pop("time") > 0 and first.pop("first_token_s") > 0
    counts = {"prompt_tokens": 3, "cached_tokens": None, "completion_tokens": 3}
    assert first == {"key": "alice", "model": "served", "route": CHAT, "status": 200, **counts}
    assert [(each["status"], each["completion_tokens"]) for each in others] == [(200, 3), (200, 1), (422, None)]
    assert {"name": "alice", "requests": 4, "prompt_tokens": 9, "completion_tokens": 7} in server.json("key", "list")[
        "keys"
    ]
    stored = b"".join(path.read_bytes() for path in (server.folder / "home").rglob("*") if path.is_file())
    assert SECRET.encode() not in stored and server.keys["alice"].encode() not in stored


@pytest.mark.parametrize("path", ["/usage.json", "/metrics", "/status.json"])
def test_only_the_owner_sees_what_others_used(server, path):
    def names_seen(key):
        status, _, text = server.http(path, headers=showing(key))
        assert status == 200
        return {name for name in ("alice", "bob") if name in text}

    shown = set() if path == "/status.json" else {"alice", "bob"}
    seen = [names_seen(key) for key in (server.keys["owner"], server.keys["bob"], "none")]
    assert seen == [shown, shown - {"alice"}, set()]


def test_a_named_key_cannot_work_the_others_use_out_of_the_totals(server):
    bob = showing(server.keys["bob"])
    metrics = server.http("/metrics", headers=bob)[2]
    assert "sparkgap_ready 1" in metrics and "vllm:" not in metrics and "sparkgap_requests_total{" not in metrics
    assert json.loads(server.http("/usage.json", headers=bob)[2])["day"]["figures"] == {}


def test_removing_a_key_ends_its_stream_and_no_other(server):
    carol = server.json("key", "add", "carol")["key"]
    with open_stream(server, carol) as hers, open_stream(server, server.keys["owner"]) as owners:
        said = server.run("key", "remove", "carol").stderr
        assert (
            "also answers clients that have no key" in said and "sparkgap config apply" in said and "api_key=on" in said
        )
        assert b"has been removed" in hers.read()
        assert server.http(CHAT, ASK, showing(carol))[0] == 401
        eventually(lambda: server.get("/status.json")["requests"]["running"] == 1)
        assert b"error" not in owners.read(2000)
    (cut,) = logged(server, "carol", 1)
    assert (cut["status"], cut["completion_tokens"] > 0) == (401, True)
    assert logged(server, "owner", 1)[0]["status"] == 499
    assert "carol" not in server.run("key", "list").stdout


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "Via", "X-Real-IP"])
@pytest.mark.parametrize("host", ["localhost", "llm.example.org"])
def test_a_forwarded_request_needs_a_key_even_on_loopback(server, header, host):
    forwarded = {header: "203.0.113.7", "Host": host}
    assert server.http("/v1/models", headers=forwarded)[0] == 401
    for key in server.keys.values():
        assert server.http("/v1/models", headers=forwarded | showing(key))[0] == 200


def test_so_does_a_request_as_nginx_forwards_it_by_default(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.0\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n")
        assert b" 401 " in connection.recv(100)


def test_follow_prints_a_request_as_it_ends(server):
    with server.spawn("requests", "-f", "--key", "anonymous", "--last", "0", "--json") as follower:
        try:
            assert json.loads(follower.stdout.readline()) == {"requests": []}
            server.http("/v1/messages", ASK | {"stream": True})
            (request,) = json.loads(follower.stdout.readline())["requests"]
            assert (request["key"], request["route"], request["status"]) == ("anonymous", "/v1/messages", 200)
        finally:
            follower.terminate()


def test_the_log_and_the_keys_survive_a_killed_supervisor(server):
    server.http(CHAT, ASK, showing(server.keys["bob"]))
    eventually(
        lambda: json.loads(server.http("/usage.json", headers=showing(server.keys["bob"]))[2])["keys"][0]["requests"]
    )
    os.kill(server.get("/status.json")["supervisor_pid"], signal.SIGKILL)
    assert len(server.json("requests", "--key", "bob")["requests"]) == 1
    server.up(server.standin_recipe(), served_name="served")
    assert server.http(CHAT, ASK, showing(server.keys["bob"]))[0] == 200
    logged(server, "bob", 2)


def test_a_held_request_ends_when_its_key_is_removed_or_new_settings_ask_for_one(head):
    broken = head.folder / "broken"
    recipe = head.standin_recipe("--die-if", broken)
    (rank,) = head.up(recipe, served_name="served", hold_s=100)["ranks"]
    key = head.run("key", "add", "dave").stdout.strip()
    broken.touch()
    os.kill(rank["pid"], signal.SIGKILL)
    head.wait_for(phase="restarting")
    with ThreadPoolExecutor() as pool:
        named, keyless = (pool.submit(head.http, CHAT, ASK, headers) for headers in (showing(key), {}))
        eventually(lambda: head.get("/status.json")["requests"]["waiting"] == 2)
        head.run("key", "remove", "dave")
        assert (named.result(30)[0], keyless.done()) == (401, False)
        with head.spawn("restart", "--set", "api_key=on") as restart:
            assert keyless.result(30)[0] == 401
            restart.communicate()

"""The official clients through a real gateway, with the stand-in engine."""

import http.client
import json
import stat
import tomllib

import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from sparkgap.cli.connect import Access
from tests.bed.head import eventually
from tests.gateway.rig import CHAT, chat, with_rig

pytestmark = pytest.mark.xdist_group("gateway")
ASK = {"model": "served", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}


def script(**steps):
    return {**ASK, "extra_body": {"standin": steps}}


def last_request(head):
    return head.get("/v1/seen")["requests"][-1]


def test_keepalives_carry_the_openai_client_through_silence(openai_client):
    with openai_client.chat.completions.stream(**script(silent_before_headers_s=2.5, silent_s=1)) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", "word word word ")


def test_keepalives_carry_the_anthropic_client_through_silence(anthropic_client):
    with anthropic_client.messages.stream(**script(silent_s=2.5)) as stream:
        message = stream.get_final_message()
    assert (message.model, message.content[0].text) == ("served", "word word word ")


def test_an_early_error_keeps_its_status_and_a_late_one_its_words(openai_client, anthropic_client):
    import anthropic
    import openai

    with pytest.raises(openai.UnprocessableEntityError):
        openai_client.chat.completions.create(**script(status=422), stream=True)
    late = script(status=400, silent_before_headers_s=1.3)
    with pytest.raises(openai.APIError, match="the stand-in refuses"):
        list(openai_client.chat.completions.create(**late, stream=True))
    with pytest.raises(anthropic.APIError, match="the stand-in refuses"):
        list(anthropic_client.messages.create(**late, stream=True))


def test_a_route_that_the_engine_lacks_is_named_to_the_client(openai_client):
    import openai

    with pytest.raises(openai.NotFoundError, match="engine does not serve /v1/files"):
        openai_client.files.list()


@with_rig()
async def test_an_error_with_only_a_detail_gets_the_format_of_the_clients_api(rig):
    async def refuse(*_):
        return web.json_response({"detail": "No such model."}, status=400)

    rig.answer = refuse
    for path, kind in ((CHAT, None), ("/v1/messages", "error")):
        status, text = await rig.post(chat(), path)
        assert (status, json.loads(text).get("type")) == (400, kind)
        assert json.loads(text)["error"]["message"] == "No such model."


def test_a_stream_is_not_buffered_and_leaving_cancels_it(served, openai_client):
    before = served.get("/v1/seen")["cancelled"]
    with openai_client.chat.completions.create(**script(chunks=10**6, gap_s=0.05), stream=True) as stream:
        assert any(chunk.choices[0].delta.content for chunk in stream)
    eventually(lambda: served.get("/v1/seen")["cancelled"] == before + 1)
    assert served.get("/status.json")["requests"]["running"] == 0


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_thinking_has_both_names_and_the_model_has_one(openai_client, field):
    reply = openai_client.chat.completions.create(**script(thinking=field))
    chunks = list(openai_client.chat.completions.create(**script(thinking=field), stream=True))
    for said in (reply.choices[0].message, chunks[1].choices[0].delta):
        assert said.reasoning == said.reasoning_content == "hmm"
    listed = [*openai_client.models.list(), openai_client.models.retrieve("served")]
    assert {each.model for each in (reply, *chunks)} | {model.id for model in listed} == {"served"}


@pytest.mark.parametrize(("asked", "sent"), [("medium", "high"), ("minimal", "low"), ("low", "low")])
def test_an_effort_that_the_engine_rejects_becomes_one_it_takes(served, openai_client, asked, sent):
    openai_client.chat.completions.create(**ASK, reasoning_effort=asked)
    request = last_request(served)
    assert json.loads(request["raw"]) == ASK | {"model": "standin-model", "reasoning_effort": sent}
    assert "sk-of-the-client" not in str(request["headers"])


def test_a_request_that_needs_no_change_arrives_byte_for_byte(served):
    raw = '{ "messages": [{"role":"user",  "content":"\\u00e9 é"}], "model": "standin-model", "x": 1.50 }'
    assert served.http("/v1/chat/completions", raw.encode())[0] == 200
    assert last_request(served)["raw"] == raw


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/v1/models", {"Origin": "https://example.org"}, 403),
        ("/v1/models", {"Origin": "null"}, 403),
        ("/", {"Host": "example.org"}, 403),
        ("/health", {"Host": "127.0.0.1.example.org"}, 403),
        ("/v1/models", {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ("/v1/models", {"Host": "[::1]:1"}, 200),
        ("/sleep", {}, 404),
        ("/v1/../sleep", {}, 404),
        ("/v1/%2e%2e/sleep", {}, 404),
    ],
)
def test_only_this_machines_clients_reach_only_the_api(served, path, headers, status):
    assert served.http(path, headers=headers)[0] == status


def test_a_huge_body_is_refused_before_it_is_sent_and_a_million_tokens_are_not(served):
    connection = http.client.HTTPConnection("127.0.0.1", served.port)
    connection.request("POST", "/v1/chat/completions", headers={"Content-Length": str(2**30)})
    assert connection.getresponse().status == 413
    connection.close()
    assert (
        served.http("/v1/chat/completions", ASK | {"messages": [{"role": "user", "content": "token " * 10**6}]})[0]
        == 200
    )


def test_metrics_hold_the_engines_and_each_nodes(served):
    families = {family.name: family.samples for family in text_string_to_metric_families(served.http("/metrics")[2])}
    assert families["sparkgap_ready"][0].value == 1
    assert families["vllm:spec_decode_num_draft_tokens_total"][0].value == 100
    (memory,) = families["sparkgap_node_memory_available_bytes"]
    assert (memory.labels["rank"], memory.value > 0) == ("0", True)


def test_what_connect_prints_works(served, capsys):
    exec(served.run("connect", "openai").stdout)
    access = Access(served.url, "unused", "served", 65536, 60)
    exec(access.configuration("anthropic"))
    assert capsys.readouterr().out == "word\nword\n"
    assert tomllib.loads(access.configuration("codex"))["model_providers"]["sparkgap"]["base_url"] == f"{served.url}/v1"
    assert json.loads(access.configuration("opencode").partition("\n")[2])["model"] == "sparkgap/served"
    assert served.json("connect")["context"] == 65536


def test_with_a_key_required_only_its_holders_get_in_and_a_cut_stream_ends_in_an_error(head):
    import anthropic
    import openai

    head.up(head.standin_recipe(), api_key="on", served_name="served")
    key = head.run("key").stdout.strip()
    assert stat.S_IMODE((head.folder / "home/config/api-key").stat().st_mode) == 0o600
    assert [head.http(path)[0] for path in ("/v1/models", "/metrics", "/status.json", "/health")] == [
        401,
        401,
        401,
        200,
    ]
    assert head.http("/v1/models", headers={"Authorization": "Bearer é"})[0] == 401

    with pytest.raises(openai.APIError, match="stopped before it had answered"):
        client = openai.OpenAI(base_url=f"{head.url}/v1", api_key=key)
        list(client.chat.completions.create(**script(die_after=2), stream=True))
    head.wait_for(phase="ready", restarts=1)
    with pytest.raises(anthropic.APIError, match="overloaded_error"):
        list(anthropic.Anthropic(base_url=head.url, api_key=key).messages.create(**script(die_after=2), stream=True))
    head.run("down")
    assert not any(key.encode() in path.read_bytes() for path in head.state.rglob("*") if path.is_file())


def test_off_loopback_the_key_is_required_unasked(bed, cluster):
    cluster.up(cluster.standin_recipe(), host="0.0.0.0")
    cluster.url = f"http://{bed.hosts[0].address}:{cluster.port}"
    key = cluster.run("key").stdout.strip()
    with bed.on_head():
        assert [cluster.http("/v1/models", headers=headers)[0] for headers in ({}, {"x-api-key": key})] == [401, 200]

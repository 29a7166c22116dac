"""The gateway's pure parts."""

import asyncio
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkgap.gateway import admission
from sparkgap.gateway.admission import Admission, Usage
from sparkgap.gateway.apis import api_for
from sparkgap.gateway.apis.base import ApiError
from sparkgap.gateway.meter import read_figures
from sparkgap.gateway.rewrite import Efforts, rewrite_events
from sparkgap.gateway.stream import whole_events
from sparkgap.gateway.tokens import Prompt
from sparkgap.recipes.common import ADMISSION_MARGIN, CommonSettings
from sparkgap.state.keys import api_key

GIB = 2**30


@given(st.lists(st.sampled_from([b"data: a", b"\n", b"\r\n", b"\n\n", b"\r", b":"]), max_size=20))
def test_a_stream_is_passed_on_whole_and_only_between_events(reads):
    sent = pending = b""
    for data in reads:
        events, pending = whole_events(pending + data)
        assert not events or events.endswith((b"\n\n", b"\r\n\r\n"))
        assert b"\n\n" not in pending
        sent += events
    assert sent + pending == b"".join(reads)


@given(st.text(st.characters()))
def test_rewriting_a_reply_keeps_its_text(text):
    chunk = {"model": "inner", "choices": [{"delta": {"content": text}}]}
    event = rewrite_events(f"data: {json.dumps(chunk)}\r\n\r\n".encode(), "outer")
    assert json.loads(event[6:]) == json.loads(json.dumps(chunk | {"model": "outer"}))
    assert event.endswith(b"}\r\n\r\n")


def test_efforts_are_mapped_wherever_the_apis_put_them():
    body = {"reasoning_effort": "none", "reasoning": {"effort": "medium"}, "output_config": {"effort": "max"}}
    body["chat_template_kwargs"] = {"reasoning_effort": "minimal"}
    assert Efforts(["low", "high"]).adapt(body)
    assert list(body.values()) == ["none", {"effort": "high"}, {"effort": "high"}, {"reasoning_effort": "low"}]


def test_an_image_counts_as_an_image_and_not_as_its_base64():
    parts = [{"type": "text", "text": "a" * 4000}, {"type": "image_url", "image_url": {"url": "A" * 10**6}}]
    body = {"messages": [{"role": "user", "content": parts}]}
    assert Prompt.of(body, api_for("/v1/chat/completions")).estimate == pytest.approx(2024, abs=5)


@pytest.mark.parametrize(
    ("path", "prompt", "token", "end"),
    [
        ("/v1/chat/completions", "messages", {"delta": {"content": "a"}}, {"finish_reason": "stop"}),
        ("/v1/completions", "prompt", {"text": "a"}, {"finish_reason": "length"}),
        ("/v1/responses", "instructions", {"delta": "a"}, {"type": "response.completed"}),
        ("/v1/messages", "system", {"delta": {"partial_json": "{"}}, {"type": "message_stop"}),
    ],
)
def test_each_api_knows_its_prompt_its_tokens_and_its_end(path, prompt, token, end):
    api, token, end = api_for(path), json.dumps(token).encode(), json.dumps(end).encode()
    assert (api.path, Prompt.of({prompt: "a" * 400, "user": "b" * 400}, api).estimate) == (path, 100)
    events = [token, end, api.keepalive_event("model")]
    assert [bool(api.token_sign.search(event)) for event in events] == [True, False, False]
    assert [bool(api.end_sign.search(event)) for event in events] == [False, True, False]


def test_an_error_event_has_the_form_of_its_api():
    def event(path):
        name, _, data = api_for(path).error_event(ApiError(503, "code", "why")).partition(b"data: ")
        return name, json.loads(data)

    error = {"type": "server_error", "code": "code", "message": "why", "param": None}
    assert event("/v1/chat/completions") == event("/v1/embeddings") == (b"", {"error": error})
    assert event("/v1/responses") == (b"event: error\n", error | {"type": "error", "error": error})
    anthropic = (b"event: error\n", {"type": "error", "error": error | {"type": "overloaded_error"}})
    assert event("/v1/messages") == event("/v1/messages/count_tokens") == anthropic


def test_only_an_engine_with_no_listed_efforts_teaches_them():
    body, refusal = {"reasoning_effort": "max"}, b"Invalid reasoning_effort: max. Use low or high."
    assert not Efforts(["high", "max"]).learn(body, refusal)
    efforts = Efforts([])
    assert not efforts.learn(body, b"max_tokens is too large")
    assert not efforts.learn({"reasoning_effort": "high"}, refusal)
    assert efforts.learn(body, refusal) and efforts.adapt(body)
    assert body == {"reasoning_effort": "xhigh"}


def test_counters_add_up_over_their_labels():
    text = '# HELP vllm:prompt_tokens_total x\nvllm:prompt_tokens_total{a="} 9"} 1e3\nvllm:prompt_tokens_total 5\n'
    assert read_figures(text + "vllm:prompt_tokens_created 7\nvllm:num_requests_waiting NaN\n") == {"prompted": 1005}


class Node:
    """A node with 10.5 GiB available over the floor, told to an Admission as polls would tell it."""

    def __init__(self, **settings):
        self.admission, self.held, self.others = Admission(CommonSettings(**settings), 1), 0, 0
        self.poll()

    def poll(self):
        self.admission.observe(0, 13 * GIB - self.held - self.others, self.held)

    def serve(self, tokens, peak_gib, kept_gib=0, others_gib=0):
        async def request():
            async with self.admission.admit(Usage(tokens), None):
                self.held, self.others = int(peak_gib * GIB), others_gib * GIB
                self.poll()
            self.held = int(kept_gib * GIB)
            self.poll()

        asyncio.run(request())
        return self.admission.limit()


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(admission, "SETTLE_S", 0)


def test_the_recipes_figure_refuses_the_first_prompt_that_cannot_fit():
    with pytest.raises(ApiError) as refusal:
        Node(prompt_kib=1024).serve(10_000, 0)
    assert refusal.value.code == "context_length_exceeded"
    assert Node(prompt_kib=1024, admission=False).serve(10_000, 0) == math.inf


def test_a_warm_up_and_other_programs_are_not_blamed_on_prompts():
    assert Node().serve(1000, peak_gib=2, kept_gib=2) == math.inf
    assert Node().serve(1000, peak_gib=0, others_gib=5) == math.inf


def test_memory_that_the_engine_keeps_counts_where_it_grows_and_is_used_again():
    node = Node()
    node.serve(1000, peak_gib=3, kept_gib=3)
    assert node.serve(4000, peak_gib=6, kept_gib=6) == pytest.approx(8500 / ADMISSION_MARGIN)


def test_a_longer_prompt_corrects_what_a_short_one_suggested():
    node = Node()
    assert node.serve(1000, peak_gib=1) < 10_000 < 50_000 < node.serve(8000, peak_gib=1.2)


@pytest.mark.parametrize(("others_gib", "limit"), [(0, 50_000 / ADMISSION_MARGIN), (12, math.inf)])
def test_a_guard_kill_is_blamed_on_the_prompt_unless_others_took_the_memory(others_gib, limit):
    node = Node()

    async def fatal():
        async with node.admission.admit(Usage(50_000), None):
            node.admission.note_guard_kill(0, (13 - others_gib) * GIB)

    asyncio.run(fatal())
    node.admission.note_new_launch()
    node.poll()
    assert node.admission.limit() == pytest.approx(limit)


def test_memory_that_others_hold_is_a_reason_to_retry_and_not_to_compact():
    node = Node(prompt_kib=1024, hold_s=0)
    node.others = 8 * GIB
    node.poll()
    with pytest.raises(ApiError) as refusal:
        node.serve(5000, 0)
    assert refusal.value.status == 503


def test_a_long_prompt_is_not_passed_by_later_ones():
    node, order = Node(prompt_kib=1024), []

    async def request(tokens):
        async with node.admission.admit(Usage(tokens), None):
            order.append(tokens)
            await asyncio.sleep(0.01)

    async def requests():
        await asyncio.gather(*map(request, [3000, 8000, 3001, 10]))

    asyncio.run(requests())
    assert order == [3000, 10, 8000, 3001]


def test_a_key_file_that_an_editor_emptied_gets_a_new_key(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    first = api_key()
    (tmp_path / "config/api-key").write_text("\ufeff\r\n")
    assert api_key() not in ("", first)

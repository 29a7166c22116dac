"""The gateway's pure parts."""

import asyncio
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkgap.gateway import admission, dialect
from sparkgap.gateway.admission import Admission, PromptCost
from sparkgap.gateway.meter import read_figures
from sparkgap.gateway.stream import whole_events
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
    event = dialect.Replies("inner", "outer").events(f"data: {json.dumps(chunk)}\r\n\r\n".encode())
    assert json.loads(event[6:]) == json.loads(json.dumps(chunk | {"model": "outer"}))
    assert event.endswith(b"}\r\n\r\n")


def test_efforts_are_mapped_wherever_the_apis_put_them():
    body = {"reasoning_effort": "none", "reasoning": {"effort": "medium"}, "output_config": {"effort": "max"}}
    body["chat_template_kwargs"] = {"reasoning_effort": "minimal"}
    assert dialect.map_efforts(body, ["low", "high"])
    assert list(body.values()) == ["none", {"effort": "high"}, {"effort": "high"}, {"reasoning_effort": "low"}]


def test_an_image_counts_as_an_image_and_not_as_its_base64():
    parts = [{"type": "text", "text": "a" * 4000}, {"type": "image_url", "image_url": {"url": "A" * 10**6}}]
    assert dialect.estimate_tokens({"messages": [{"role": "user", "content": parts}]}) == pytest.approx(2024, abs=5)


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
            async with self.admission.admit(PromptCost(tokens)):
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
    with pytest.raises(dialect.ApiError) as refusal:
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
        async with node.admission.admit(PromptCost(50_000)):
            node.admission.note_guard_kill(0, (13 - others_gib) * GIB)

    asyncio.run(fatal())
    node.admission.note_new_launch()
    node.poll()
    assert node.admission.limit() == pytest.approx(limit)


def test_memory_that_others_hold_is_a_reason_to_retry_and_not_to_compact():
    node = Node(prompt_kib=1024, hold_s=0)
    node.others = 8 * GIB
    node.poll()
    with pytest.raises(dialect.ApiError) as refusal:
        node.serve(5000, 0)
    assert refusal.value.status == 503


def test_a_long_prompt_is_not_passed_by_later_ones():
    node, order = Node(prompt_kib=1024), []

    async def request(tokens):
        async with node.admission.admit(PromptCost(tokens)):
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

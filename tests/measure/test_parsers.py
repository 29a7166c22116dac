"""Whatever a server sends, and however it is split, it is read rightly or refused with a message."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from sparkgap.core.errors import UsageError
from sparkgap.core.sse import EventParser
from sparkgap.measure.counters import BY_POSITION, parse_counters
from sparkgap.measure.reply import Refused, Reply, ServerError
from sparkgap.measure.target import base_url
from sparkgap.measure.wire import failure, read_anthropic, read_openai

KEYS = "choices delta message content usage tool_calls function index type error content_block timings input"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(st.text()), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 9), st.sampled_from(["", "\ufeff"]))
def test_events_survive_any_split_and_line_ending(texts, end, size, bom):
    sent = [json.dumps(text, ensure_ascii=False) for text in texts]
    stream = (bom + "".join(f"data: {data}{end}event: x{end}{end}: ping{end}{end}" for data in sent)).encode()
    parser = EventParser()
    events = [event for start in range(0, len(stream), size) for event in parser.feed(stream[start : start + size])]
    assert [event.decode() for event in events] == sent


@given(JSON, st.sampled_from([read_openai, read_anthropic]))
def test_any_json_is_read_or_refused(value, read):
    reply = Reply()
    with suppress(ValidationError, ServerError):
        read(json.dumps(value).encode(), reply)
    assert isinstance(reply.text, str)
    assert isinstance(failure(500, json.dumps(value).encode()), ServerError)


@pytest.mark.parametrize(
    "extras",
    [
        {"speculative": {"rounds": 4, "drafted": 20, "accepted": 9}},
        {"sglext": {"spec_tokens_details": {"spec_num_proposed_drafts": 20, "spec_num_correct_drafts": 9}}},
        {"timings": {"draft_n": 20, "draft_n_accepted": 9}},
    ],
    ids=["tensorfold", "sglang", "llama.cpp"],
)
def test_draft_counts_are_read_from_each_engines_reply(extras):
    read_openai(json.dumps(extras).encode(), reply := Reply())
    assert (reply.drafted_tokens, reply.accepted_tokens) == (20, 9)


def test_thinking_under_both_names_counts_once():
    read_openai(b'{"choices": [{"delta": {"reasoning": "hm", "reasoning_content": "hm"}}]}', reply := Reply())
    assert reply.reasoning == "hm"


def test_a_too_long_prompt_is_a_refusal_even_inside_a_stream():
    with pytest.raises(Refused, match="too long"):
        read_openai(b'{"error": {"message": "too long", "code": "context_length_exceeded"}}', Reply())


def test_counters_are_summed_over_labels():
    counters = parse_counters(
        "# HELP vllm:num_requests_running x\r\n"
        'vllm:num_requests_running{engine="0"} 2.0\r\nvllm:num_requests_running{engine="1"} 1.0\n'
        f'vllm:spec_decode_num_accepted_tokens_total 7\n{BY_POSITION}{{engine="0",position="1"}} 5.0\n'
    )
    assert (counters.running, counters.accepted, counters.accepted_by_position) == (3, 7, {1: 5})


@given(st.text('{}="\\, #position019eNaInf+-', max_size=20))
def test_a_broken_metrics_line_costs_only_itself(rest):
    assert parse_counters(f"{BY_POSITION}{rest}\nsglang:num_running_reqs 4").running == 4


@pytest.mark.parametrize("typed", ["http://a:8/v1", " http://a:8/v1/ ", "a:8", "HTTP://a:8/v1/chat/completions"])
def test_urls_are_taken_as_people_type_them(typed):
    assert base_url(typed) == "http://a:8/v1"


@pytest.mark.parametrize(
    "typed", ["", "ftp://a/v1", "http://a:99999/v1", "a..b:8", "http://a/api", "http://me:secret@a/v1"]
)
def test_a_bad_url_is_refused_without_being_repeated(typed):
    with pytest.raises(UsageError) as refusal:
        base_url(typed)
    assert "secret" not in str(refusal.value)


@given(st.text("htps:/[]@?.av1 9%é", max_size=16))
def test_a_url_is_refused_or_settles_in_one_step(typed):
    with suppress(UsageError):
        assert base_url(url := base_url(typed)) == url

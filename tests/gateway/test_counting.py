"""What is read from a reply's `usage` in each API, and the live decode rate."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkgap.gateway.apis import api_for
from sparkgap.gateway.counting import count
from sparkgap.gateway.meter import Meter

OPENAI = {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 64}}
RESPONSES = {"input_tokens": 100, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 64}}
ANTHROPIC = {"input_tokens": 20, "cache_read_input_tokens": 64, "cache_creation_input_tokens": 16, "output_tokens": 7}
DECOY = {"usage": {"prompt_tokens": 1, "input_tokens": 1}}
JSON = st.recursive(st.none() | st.integers() | st.floats() | st.text(), lambda inner: st.lists(inner, max_size=2))


def tally_of(path, **body):
    """The filter that the stage makes, on a stand-in for a request's context."""
    api, upstream = api_for(path), SimpleNamespace(models=[], served_name="m")
    context = SimpleNamespace(api=api, body=body, generates=path == api.path, streamed=body.get("stream", False))
    vars(context).update(upstream=upstream, route=SimpleNamespace(meter=Meter()), filters=[], on_end=[], sent_at=0)
    asyncio.run(count(context))
    return context.filters[0]


def events(*data, end="\n\n"):
    return "".join(f"data: {json.dumps(each)}{end}" for each in data).encode()


def counts(tally):
    return tally.prompt_tokens, tally.cached_tokens, tally.completion_tokens


@pytest.mark.parametrize(
    ("path", "usage", "stream"),
    [
        ("/v1/chat/completions", OPENAI, [{"choices": [], "usage": OPENAI}]),
        ("/v1/completions", OPENAI, [{"choices": [{"finish_reason": "stop"}], "usage": OPENAI}]),
        ("/v1/responses", RESPONSES, [{"response": {"usage": None}}, {"response": {"usage": RESPONSES, "x": DECOY}}]),
        (
            "/v1/messages",
            ANTHROPIC,
            [{"message": {"usage": ANTHROPIC | {"output_tokens": 1}}}, {"usage": {"output_tokens": 7}}],
        ),
    ],
)
def test_each_api_gives_the_same_counts_whole_and_streamed(path, usage, stream):
    whole, streamed = tally_of(path), tally_of(path, stream=True)
    whole.whole(json.dumps({"usage": usage, "content": [{"input": DECOY}]}).encode())
    streamed.events(events(*stream, {"delta": json.dumps(DECOY)}))
    assert counts(whole) == counts(streamed) == (100, 64, 7)


def test_embeddings_are_counted():
    tally = tally_of("/v1/embeddings")
    tally.whole(json.dumps({"data": [{"embedding": [0.5] * 9000}], "usage": {"prompt_tokens": 5}}).encode())
    assert counts(tally) == (5, None, None)


@pytest.mark.parametrize("end", ["\n\n", "\r\n\r\n"])
def test_only_the_chunk_that_the_client_did_not_ask_for_is_hidden(end):
    last = events({"choices": [{"delta": {"content": json.dumps(DECOY)}}], "usage": OPENAI}, end=end)
    sent = last + events({"choices": [], "usage": OPENAI}, end=end) + b"data: [DONE]\n\n"
    assert tally_of("/v1/chat/completions", stream=True).events(sent) == last + b"data: [DONE]\n\n"
    assert tally_of("/v1/chat/completions", stream=True, stream_options={"include_usage": True}).events(sent) == sent


@given(st.dictionaries(st.sampled_from([*OPENAI, *RESPONSES, *ANTHROPIC]), JSON), JSON)
def test_no_usage_or_option_however_odd_gives_anything_but_counts(usage, options):
    tally = tally_of("/v1/chat/completions", stream=True, stream_options=options)
    tally.events(events({"usage": usage}))
    assert all(each is None or 0 <= each < 2**34 for each in counts(tally))


def decode_rates(replies, seconds):
    """The rate at each whole second, while each reply of (start, tokens) is written at 50 tokens a second."""
    clock = SimpleNamespace(now=0)
    meter, rates = Meter(lambda: clock.now), []
    for tick in range(seconds * 50):
        clock.now = tick / 50
        for start, tokens in replies:
            if (number := tick - round(start * 50)) == 0:
                meter.begin_reply()
            meter.chunks += 0 <= number < tokens
            if number == tokens - 1:
                meter.end_reply()
        if tick % 50 == 0:
            meter.record("")
            rates.append(round(meter.rates().decode_tok_s))
    return rates, meter, clock


def test_a_short_reply_reads_as_fast_as_a_long_one_and_two_add_up():
    assert decode_rates([(0.3, 10)], 8)[0] == [0, 50, 50, 50, 50, 50, 0, 0]
    assert set(decode_rates([(0.98, 105)], 10)[0]) == {0, 50}
    assert decode_rates([(0.1, 999), (0.1, 999)], 8)[0][-1] == 100


def test_an_engine_that_freezes_or_stops_answering_loses_its_rate():
    _, meter, clock = decode_rates([(0.1, 999)], 6)
    for _ in range(7):
        clock.now += 1
        meter.record("")
    assert meter.rates().decode_tok_s == 0
    clock.now += 4
    assert meter.rates().decode_tok_s is None

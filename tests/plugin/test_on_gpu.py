"""Whole models with real widths on one GPU, with vLLM 0.36.0 beside pytest. `boots.py` says what they need."""

import json
import re
import shlex
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparkgap.measure.verify.images import with_picture
from tests.bed.head import NO_PROXY
from tests.plugin.boots import Boots
from tests.plugin.comparison import FAULTS, TOLERANCE, differences, row_errors
from tests.plugin.one_gpu import late_kernels, recipe_for_one_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.timeout(3600)]
needs = pytest.mark.boots


@pytest.fixture(scope="module")
def boots(request, tmp_path_factory, plugin_metadata):
    marks = (mark for item in request.session.items for mark in item.iter_markers("boots"))
    names = dict.fromkeys(name for mark in marks for name in mark.args)
    with Boots(tmp_path_factory.mktemp("six-layers"), plugin_metadata).running(names) as boots:
        yield boots


@pytest.fixture(autouse=True)
def command_from_this_python(tmp_path, monkeypatch):
    """With `pip install --target` there is no `sparkgap` beside the interpreter."""
    (program := tmp_path / "sparkgap").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m sparkgap "$@"\n')
    program.chmod(0o755)
    monkeypatch.setattr("tests.bed.head.SPARKGAP", str(program))


def ask(head, path, **body):
    """With patience, since a request may be the first to need several kernels."""
    data = json.dumps({"model": "m", "temperature": 0, "max_tokens": 32, "ignore_eos": True, **body}).encode()
    request = urllib.request.Request(head.url + path, data, {"Content-Type": "application/json"})
    try:
        return NO_PROXY.open(request, timeout=600).read().decode()
    except urllib.error.HTTPError as error:
        pytest.fail(error.read().decode())


def test_up_serves_four_streams_a_long_prompt_and_an_image(head, boots):
    try:
        flags = "--gpu-memory-utilization", "0.05", "--jit-monitor-verbose"  # Other boots share the GPU.
        head.up(head.recipe(**recipe_for_one_gpu(boots.folder / "exl3", boots.folder / "engram", *flags)))
        for length in (20, 50, 300, 3000):
            ask(head, "/v1/completions", prompt=list(range(length, 2 * length)), temperature=1)

        def stream(number):
            return ask(head, "/v1/completions", prompt=[1000 + number] * 9, stream=True, max_tokens=128)

        with ThreadPoolExecutor(4) as pool:
            assert all('"length"' in text and "[DONE]" in text for text in pool.map(stream, range(4)))

        late = late_kernels(head.run("logs").stdout)  # Each count of logprobs, as below, has a kernel of its own.

        long = json.loads(ask(head, "/v1/completions", prompt=list(range(1000, 1000 + 2**15)), logprobs=1))
        assert (long["usage"]["prompt_tokens"], long["usage"]["completion_tokens"]) == (2**15, 32)
        assert all(-20 < value <= 0 for value in long["choices"][0]["logprobs"]["token_logprobs"])

        def seen(colour):
            reply = json.loads(ask(head, "/v1/chat/completions", messages=with_picture(colour, "?"), logprobs=True))
            assert reply["usage"]["prompt_tokens"] > 100
            return reply["choices"][0]["logprobs"]["content"][0]["logprob"]

        assert seen("red") != seen("blue")
        drafted = re.search(r"^vllm:spec_decode_num_draft_tokens_total\S* (\S+)", head.http("/metrics")[2], re.M)
        assert drafted and float(drafted[1]) > 0
        assert head.json("status")["restarts"] == 0
    finally:
        (boots.folder / "up.log").write_text(log := head.spawn("logs").communicate()[0])
        print(re.sub(r".*GET /(metrics|health).*\n", "", log)[-6000:])
    assert "Graph capturing finished" in log and "sparkgap: Engram rows are read from" in log
    assert log.index("mHC kernels were ready") < log.index("EXL3 matrices.") and "ll_bf16 router" not in log
    assert "Kernel JIT monitor activated" in log and late == []


@needs("twin", "on_disk")
def test_exl3_agrees_with_stock_vllm_on_the_decoded_weights(boots):
    found, twin = boots["on_disk"], boots["twin"]
    assert "FULL" in found["graphs"]
    for part, exact in twin["trace"].items():
        print(f"{part:10} size {exact.std():.2f}, off by {row_errors(found['trace'][part], exact).median():.4f}")
    assert max(differences(found["plain"], twin["plain"]).values()) <= TOLERANCE


@needs("twin", "on_disk")
@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_fails_that_comparison(boots, fault):
    assert differences(boots["on_disk"][fault], boots["twin"]["plain"])["all"] > 2 * TOLERANCE


@needs("in_memory", "on_disk", "repacked", "read_before_step")
def test_logits_keep_every_bit_however_the_rows_are_read(boots):
    runs = [(boot, "running_ahead") for boot in ("on_disk", "repacked", "read_before_step")]
    exact = boots["in_memory"]["running_ahead"]
    assert len(exact.unique()) > 1000
    for boot, run in (*runs, ("on_disk", "with_slow_reader")):
        assert boots[boot][run].equal(exact), (boot, run)


@needs("on_disk")
def test_host_queues_a_step_without_waiting_for_its_rows(boots):
    assert boots["on_disk"]["with_reader_paused"]


@needs("on_disk", "repacked")
@pytest.mark.parametrize(("boot", "run"), [("on_disk", "with_failing_disk"), ("repacked", "with_dead_reader")])
def test_rows_that_cannot_come_stop_the_engine_before_their_token(boots, boot, run):
    error, steps = boots[boot][run]
    assert steps <= 2 and re.search("device-side assert|sparkgap: cannot read", error)  # Two steps were under way.


@needs("read_before_step")
def test_changed_hash_arguments_stop_the_engine_from_inside_a_graph(boots):
    assert "the model asked for other Engram rows" in boots["read_before_step"]["with_changed_hash_arguments"]


@needs("twin", "two_ranks")
def test_two_ranks_agree_with_stock_vllm_on_one(boots):
    assert max(differences(boots["two_ranks"]["plain"], boots["twin"]["plain"]).values()) <= TOLERANCE
    assert "or more work in place" in (boots.folder / "rank-0.log").read_text()  # which the long prompt below tries


@needs("twin", "on_disk", "two_ranks")
def test_indexers_choose_as_stock_vllms_do_in_a_long_prompt(boots):
    runs = [("on_disk", "with_reversed_indexers"), ("on_disk", "after_long_prompt"), ("two_ranks", "after_long_prompt")]
    exact = boots["twin"]["after_long_prompt"]
    faulty, *sound = (row_errors(boots[boot][run], exact).median().item() for boot, run in runs)
    print(f"one rank and two: {sound}; reversed: {faulty}")
    assert max(sound) <= TOLERANCE and faulty > 2 * TOLERANCE


@needs("on_disk", "in_memory", "native", "native_on_disk")
@pytest.mark.parametrize(("on_disk", "in_memory"), [("on_disk", "in_memory"), ("native_on_disk", "native")])
def test_engram_on_disk_gives_the_logits_of_engram_in_memory(boots, on_disk, in_memory):
    noise = differences(boots[on_disk]["again"], boots[on_disk]["plain"])  # from vLLM's native kernels
    found = differences(boots[on_disk]["plain"], boots[in_memory]["plain"])
    assert all(found[phase] <= max(1e-3, 2 * noise[phase]) for phase in found)


@needs("native", "experts_only")
def test_pack_of_experts_only_is_native_up_to_its_first_experts(boots):
    found, native = boots["experts_only"], boots["native"]
    attention, experts = (row_errors(found["trace"][part], native["trace"][part]) for part in ("0.attn", "0.ffn"))
    assert attention.median() <= TOLERANCE < experts.median()  # vLLM's native kernels vary from run to run.
    assert all(logits.isfinite().all() for logits in found["plain"].values())


@needs("on_disk")
def test_loading_takes_little_host_memory(boots):
    print(f"{(taken := boots['on_disk']['loading_bytes']) / 2**30:.2f} GiB above the idle engine")
    assert 0 < taken <= 2 * 2**30

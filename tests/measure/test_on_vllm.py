"""`verify`, `bench` and `tune` on real vLLM with n-gram speculation, in one deployment."""

import json

import pytest

from tests.bed.engines import TEXT_MODEL, serving_vllm

pytestmark = pytest.mark.engine

# The model's words differ by CPU, but JSON always repeats single tokens, so some drafts are accepted.
SPECULATION = '{"method": "ngram", "num_speculative_tokens": {draft}, "prompt_lookup_min": 1, "prompt_lookup_max": 3}'
SMALL = ["--kinds=json", "--streams=1", "--prefill=none"]


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    # With a reasoning parser and without enable_in_reasoning, vLLM accepts a schema and does not enforce it.
    flags = ["--reasoning-parser", "olmo3", "--speculative-config", SPECULATION]
    settings = {"draft": {"default": 3, "tune": [1]}}
    with serving_vllm(tmp_path_factory.mktemp("vllm"), TEXT_MODEL, *flags, settings=settings) as head:
        yield head


def test_verify_catches_both_effects_of_the_wrong_reasoning_parser_and_blames_nothing_else(vllm):
    checks = json.loads(vllm.run("verify", "--only=answers,usage,json-schema,tools-auto", "--json", status=1).stdout)[
        "checks"
    ]
    failures = {check["name"]: check["detail"] for check in checks if check["result"] == "fail"}
    assert set(failures) == {"json-schema", "answers-streamed"}
    assert "accepted and ignored" in failures["json-schema"]
    assert "came as thinking" in failures["answers-streamed"]


def test_tune_tries_a_draft_length_and_bench_sees_the_one_left_serving(vllm):
    tuning = vllm.json("tune", "--yes", "--quick", *SMALL, "--tokens=16", "--repeats=2")
    (decision,) = tuning["decisions"]
    assert tuning["finished"]
    assert decision["ratio"]["ratio"] > 0
    assert tuning["best"] == {"draft": "1" if decision["verdict"] == "kept" else "3"}
    run = vllm.json("bench", *SMALL, "--tokens=48", "--repeats=1")
    drafts = run["decode"][0]["speculation"]
    assert drafts["tokens_per_step"] > 1
    assert len(drafts["acceptance_by_position"]) == int(tuning["best"]["draft"])
    assert run["setup"]["revisions"]["model"] == TEXT_MODEL[1]


def test_bench_times_a_rewrite_and_prompts_that_arrive_together(vllm):
    workload = ["--kinds=rewrite", "--streams=1", "--tokens=32", "--prefill=512", "--prompts=2", "--repeats=1"]
    run = vllm.json("bench", *workload)
    (rewrite,), (prefill,) = run["decode"], run["prefill"]
    assert rewrite["kind"] == "rewrite"
    assert rewrite["speculation"]["tokens_per_step"] > 1
    assert prefill["prompts"] == 2
    assert prefill["tokens"] == pytest.approx(512, rel=0.3)

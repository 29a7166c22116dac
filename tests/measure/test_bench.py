"""`bench` against the stand-in server, whose true speeds are known. The clock is simulated."""

import ast

import pytest

from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.measure.bench.prompts import KINDS, MOST_REWRITE_TOKENS, prompts
from sparkgap.measure.bench.workloads import FULL, QUICK, adjusted
from sparkgap.measure.results import Reference, Setup
from sparkgap.measure.target import NodeMemory, ServerInfo
from tests.measure.scripted import Script, ScriptedServer
from tests.measure.simulation import benched, changed

ONE_CELL = changed(kinds=("prose",), streams=(1,), prefill_sizes=(), repeats=1)


@pytest.mark.parametrize(("first_chunk_tokens", "tokens"), [(1, 129), (4, 128)])
def test_speed_comes_from_usage_however_many_tokens_a_chunk_holds(first_chunk_tokens, tokens):
    script = Script(step_s=0.04, tokens_per_step=4, first_chunk_tokens=first_chunk_tokens, prefill_tok_s=1e6)
    one, sixteen = benched(script, changed(ONE_CELL, streams=(1, 16), reply_tokens=tokens)).decode
    assert (one.per_stream_tok_s, one.total_tok_s) == pytest.approx((100, 100), rel=0.01)
    assert (sixteen.per_stream_tok_s, sixteen.total_tok_s) == pytest.approx((100, 1600), rel=0.01)
    assert (one.gap_p50_ms, one.gap_p99_ms) == pytest.approx((40, 40))


def test_streams_that_queue_add_nothing_to_the_total():
    (row,) = benched(Script(slots=1, prefill_tok_s=1e6), changed(ONE_CELL, streams=(4,))).decode
    assert (row.per_stream_tok_s, row.total_tok_s) == pytest.approx((100, 100), rel=0.01)


def test_step_time_and_acceptance_come_from_the_engines_counters():
    drafts = benched(Script(step_s=0.03, tokens_per_step=4), ONE_CELL).decode[0].speculation
    assert (drafts.step_ms, drafts.tokens_per_step, drafts.acceptance) == pytest.approx((30, 4, 0.75))
    assert drafts.acceptance_by_position == (1, 1, 1, 0)
    assert benched(Script(tokens_per_step=1), ONE_CELL).decode[0].speculation is None


def test_prefill_is_timed_to_the_first_real_token_on_text_that_no_cache_has_seen():
    server = ScriptedServer(Script(prefill_tok_s=2000))
    run = benched(server, changed(kinds=(), prefill_sizes=(1024, 8192)))
    assert [row.tokens for row in run.prefill] == pytest.approx([1024, 8192], rel=0.02)
    assert [row.tok_s for row in run.prefill] == pytest.approx([2000, 2000], rel=0.001)
    openings = [text[:16] for body in server.requests if len(text := body["messages"][0]["content"]) > 1000]
    assert len(set(openings)) == len(openings) > 6


@pytest.mark.parametrize(("slots", "tok_s"), [(1, 2000), (2, 4000)], ids=["in turn", "two at a time"])
def test_prompts_that_are_sent_together_are_timed_until_the_last_has_its_first_token(slots, tok_s):
    workload = changed(kinds=(), prefill_sizes=(8192,), prefill_prompts=(1, 4))
    run = benched(Script(prefill_tok_s=2000, slots=slots), workload)
    assert run.speeds == pytest.approx({"prefill 8K": 2000, "prefill 8K in 4 prompts": tok_s}, rel=0.01)
    assert [row.tokens for row in run.prefill] == pytest.approx([8192, 8192], rel=0.02)


def test_prefill_stays_inside_the_context():
    run = benched(Script(context=4096), changed(kinds=(), prefill_sizes=(1024, 4096, 16384), repeats=1))
    assert [row.size for row in run.prefill] == [1024, 4096]
    assert "beyond the context of 4,096" in run.notes[0]


def test_a_prefill_that_stands_in_for_longer_ones_is_named():
    run = benched(Script(context=4096), changed(kinds=(), prefill_sizes=(16384,), repeats=1))
    assert [row.size for row in run.prefill] == [2048]
    assert "Half the context" in run.notes[1]


def test_a_rewrite_that_outgrows_the_context_is_refused_before_any_request():
    workload = changed(ONE_CELL, kinds=("rewrite",), reply_tokens=1024)
    server = ScriptedServer(Script(context=2048))
    with pytest.raises(UsageError, match="has 2,048"):
        benched(server, workload)
    assert not server.requests
    assert benched(Script(context=3 * 1024), workload).decode[0].kind == "rewrite"


def test_replies_that_outgrow_the_context_are_not_blamed_on_the_server():
    with pytest.raises(SparkgapError) as raised:
        benched(Script(context=2048), changed(ONE_CELL, reply_tokens=4096))
    assert "fewer --tokens" in raised.value.fix


def test_a_refused_prompt_ends_the_prefill_and_keeps_the_rest():
    script = Script(context=2048, lacks={"stated-context"})
    run = benched(script, changed(ONE_CELL, prefill_sizes=(1024, 4096, 8192), repeats=2))
    assert [(row.size, len(row.samples)) for row in run.prefill] == [(1024, 2)]
    assert run.notes == ("Prefill of 4K was refused (HTTP 400: This model's maximum context length is 2048 tokens.).",)


def test_a_server_that_dies_midway_leaves_the_figures_up_to_there():
    run = benched(Script(faults={"dies-when-long"}), changed(ONE_CELL, prefill_sizes=(1024, 8192)))
    assert list(run.speeds) == ["prose, 1 stream", "prefill 1K"]
    assert run.failure == "The benchmark stopped at round 1 of 1, prefill 8K: HTTP 500: the engine died"


def test_prefill_stops_before_the_guards_floor():
    server = ScriptedServer(Script())

    def memory():
        return [NodeMemory("head", 6, 6 - server.longest_prompt_tokens / 2048, floor_gib=2.5)]

    workload = changed(kinds=(), prefill_sizes=(1024, 4096, 8192), repeats=2)
    run = benched(server, workload, deployment=ServerInfo(read_memory=memory))
    assert [row.size for row in run.prefill] == [1024, 4096]
    assert "stopped before 8K" in run.notes[0]


def test_a_result_records_its_setup_and_flags_a_missing_fast_path():
    deployment = ServerInfo(
        setup=Setup(recipe="two-sparks", image="engine:1", revisions={"model": "abc"}),
        expect_log=("all-reduce ready", "kernels armed"),
        published=(Reference(label="prose, 1 stream", tok_s=80, source="its authors"),),
        read_log=lambda: ["[rank 0] all-reduce ready: world=2"],
        read_clocks=lambda: {"head": 2200},
    )
    run = benched(Script(), ONE_CELL, deployment=deployment)
    assert (run.setup.recipe, run.setup.image, run.setup.revisions) == ("two-sparks", "engine:1", {"model": "abc"})
    assert (run.setup.gpu_clocks_mhz, run.published) == ({"head": 2200}, deployment.published)
    assert run.warnings == ("A fast path may be off: the log lacks 'kernels armed'.",)


def test_other_peoples_requests_are_flagged_and_their_drafts_not_counted():
    run = benched(Script(faults={"other-users"}), ONE_CELL)
    assert "someone else" in run.warnings[0]
    assert run.decode[0].speculation is None


def test_a_strict_server_is_measured_without_the_fields_that_it_refuses():
    server = ScriptedServer(Script(lacks={"min_tokens", "chat_template_kwargs", "return_spec_tokens_details"}))
    assert benched(server, ONE_CELL).decode[0].total_tok_s == pytest.approx(100)
    assert server.requests[-1]["ignore_eos"]


def test_a_server_without_token_counts_is_refused_rather_than_measured_by_chunks():
    with pytest.raises(SparkgapError, match="no token counts"):
        benched(Script(faults={"no-usage"}), ONE_CELL)


def test_quick_includes_one_stream_and_repeats_less_on_a_slow_server():
    fast, slow = benched(Script(), QUICK), benched(Script(step_s=1), QUICK)
    assert fast.decode[0].streams == 1
    assert (len(fast.decode[0].total_samples), len(slow.decode[0].total_samples)) == (5, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_no_two_streams_share_a_prompt(kind):
    assert len(set(prompts(kind, 40, 256))) == 40


@pytest.mark.parametrize("reply_tokens", [8, 256, MOST_REWRITE_TOKENS])
def test_a_file_to_rewrite_is_python_that_has_the_name_and_outlasts_the_reply(reply_tokens):
    sources = [prompt.split("```")[1].removeprefix("python") for prompt in prompts("rewrite", 16, reply_tokens)]
    modules = [ast.parse(source) for source in sources]
    assert len({module.body[0].name for module in modules}) == 16
    for source, module in zip(sources, modules, strict=True):
        assert any("due" in (getattr(node, "attr", ""), getattr(node, "id", "")) for node in ast.walk(module))
        assert 5 * reply_tokens <= len(source) < 5 * reply_tokens + 1500


def test_reading_the_files_to_rewrite_does_not_slow_the_first_round():
    script = Script(prefill_tok_s=200)
    _, row = benched(script, changed(ONE_CELL, kinds=("prose", "rewrite"), streams=(4,), repeats=3)).decode
    assert row.total_samples == pytest.approx([row.total_tok_s] * 3, rel=0.001)


def test_options_change_a_workload():
    workload = adjusted(FULL, kinds="Code, rewrite", streams="16,1", prefill="4k 1M", prompts="4,1")
    assert (workload.kinds, workload.streams) == (("code", "rewrite"), (1, 16))
    assert (workload.prefill_sizes, workload.prefill_prompts) == ((4096, 2**20), (1, 4))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kinds": "poetry"}, "called 'poetry'"),
        ({"streams": "0"}, "--streams cannot"),
        ({"streams": "1;2"}, "--streams cannot"),
        ({"prefill": "4G"}, "--prefill cannot"),
        ({"prompts": "0"}, "--prompts cannot"),
        ({"prompts": "none"}, "--prompts cannot"),
        ({"prefill": "1K,64K", "prompts": "5"}, "under 256 tokens"),
        ({"prefill": "none", "prompts": "2"}, "no prefill to split"),
        ({"kinds": "none", "prefill": "none"}, "Nothing is left"),
        ({"kinds": "code,rewrite", "tokens": MOST_REWRITE_TOKENS + 1}, "too short"),
        *(({option: " "}, f"--{option} is empty") for option in ("kinds", "streams", "prefill", "prompts")),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(UsageError, match=words):
        adjusted(FULL, **options)

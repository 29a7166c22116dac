"""Drafts under vLLM 0.36.0's scheduler and model runner, on a stand-in for a GPU and for attention."""

import contextlib
import os
import subprocess

import pytest

from tests.bed.head import CHECKOUT, free_port
from tests.bed.vllm_source import VllmProcess, installed
from tests.plugin.comparison import TOLERANCE
from tests.plugin.draft_proofs import drafting, errors, per_step, rows_a_stream

pytestmark = pytest.mark.engine
RECORD = "tests.plugin.inside.drafting_on_cpu:record"
ROWS = {"prose": {6}, "three": {6, 16}}
WRONG_ROW = 0.1
LEVERS = drafting(markov_screen=False)  # It would take half of each step in Triton's interpreter.


@pytest.fixture(scope="module")
def engines(plugin_metadata):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(VllmProcess(plugin_metadata))) for _ in range(2)]


@pytest.fixture(scope="module")
def recorded(engines, exl3, tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("drafts"), [*ROWS, "unscripted"]
    engines[0].begin(RECORD, [*exl3, *LEVERS], folder / "found.pt", [*runs, "masks_differ", "raw_drafts"])
    engines[1].begin(RECORD, exl3, folder / "exact.pt", runs)
    return [engine.result() for engine in engines]


@pytest.fixture(scope="module")
def kernel(engines):
    return lambda name, *args, **more: engines[0].call(f"tests.plugin.inside.draft_kernels:{name}", *args, **more)


@pytest.mark.parametrize("run", ROWS)
def test_logits_are_those_without_drafts(recorded, run):
    found, exact = (each[run] for each in recorded)
    assert (spread := errors(found, exact)).median <= TOLERANCE / 10 and spread.worst < WRONG_ROW
    assert rows_a_stream(found) >= ROWS[run] and per_step(found, "tokens") > per_step(exact, "tokens")
    assert any(step["live_rows"] < step["rows"] for step in found["steps"])


def test_the_models_own_reply_and_logprobs_are_those_without_drafts(recorded):
    found, exact = (each["unscripted"] for each in recorded)
    assert found["tokens"] == exact["tokens"] and found["logprobs"] == pytest.approx(exact["logprobs"], abs=0.05)
    assert rows_a_stream(found) == {6, 32} and per_step(found, "tokens") > 1


def test_planted_faults_in_the_masks_are_seen(recorded):
    found, exact = recorded
    assert errors(found["masks_differ"], exact["prose"]).worst > WRONG_ROW
    assert "out of range" in found["raw_drafts"]


def test_predicted_and_accepted_drafts_are_counted(recorded):
    found, _ = recorded
    counts, (steps,) = found["prose"]["counts"]["dspark"], found["prose"]["steps"]
    assert 0 < counts["predicted"] < counts["verified"] and 0 < counts["accepted"] <= steps["accepted"]
    assert found["three"]["counts"]["copied"]["accepted"] > 15
    drafted, accepted = (found["counters"][f"vllm:spec_decode_num_{name}_tokens"] for name in ("draft", "accepted"))
    assert 0 < accepted < drafted


def test_two_ranks_take_the_same_steps_whatever_their_own_confidences(recorded, engines, exl3, tmp_path):
    port, runs = free_port(), ["ranks_differ", "own_confidences"]
    for rank, engine in enumerate(engines):
        engine.begin(f"{RECORD}_as_rank", [*exl3, *LEVERS], tmp_path / f"{rank}.pt", runs, rank, port)
    first, second = (engine.result() for engine in engines)
    assert first["ranks_differ"]["steps"] == second["ranks_differ"]["steps"] == recorded[0]["prose"]["steps"]
    assert errors(first["ranks_differ"], recorded[1]["prose"]).median <= TOLERANCE
    assert first["own_confidences"]["steps"] != second["own_confidences"]["steps"]


@pytest.mark.parametrize("levers", [{}, {"copy_drafts": 15, "confident_drafts": False}, {"copy_drafts": 0}])
def test_the_kernels_choose_as_the_plain_policy_does(kernel, levers):
    pairs = kernel("chosen_and_expected", 0, 6, **levers)
    assert all(chosen == expected for chosen, expected in pairs)
    assert len({sum(token >= 0 for token in chosen) for chosen, _ in pairs}) > 1


def test_drafts_are_as_long_as_they_are_likely(kernel):
    confidences = [[0.99] * 5, [0.5] * 5, [0.9, 0.9, 0.1, 1, 1], [0.05, 1, 1, 1, 1], [float("nan")] * 5]
    assert kernel("lengths_for", confidences) == [5, 2, 2, 0, 0]


def test_the_markov_screen_finds_the_exact_drafts(kernel):
    assert kernel("markov_chains", 1000, 64, 17) == (1, True)


def test_the_kernels_compile_for_gb10():
    argv = [installed()[1], "-m", "tests.plugin.inside.draft_compile", "121"]
    env = os.environ | {"PYTHONPATH": f"{CHECKOUT / 'src'}:{CHECKOUT}"}
    compiled = subprocess.check_output(argv, env=env, text=True).split()
    assert set(compiled[::2]) == {"_search", "_choose", "_add", "_screen", "_rescore", "_pick"}


def test_a_ring_must_hold_a_whole_wide_step(kernel):
    assert kernel("wrong_pairs", 32, (1, 2, 32, 1)) == 0 < kernel("wrong_pairs", 8, (1, 2))

"""Drafts in six layers at the real widths on one GPU, with real attention and CUDA graphs. See `boots.py`."""

import importlib

import pytest

from sparkgap_vllm.synthetic import Form
from tests.plugin.boots import Boots
from tests.plugin.comparison import TOLERANCE
from tests.plugin.draft_proofs import Errors, drafting, errors, per_step, rows_a_stream
from tests.plugin.ranks import DSPARK

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.timeout(3600)]
ROWS = {"prose": {6}, "rewrite": {6, 32}, "long": {6, 32}, "two": {6, 32}, "four": {6, 16}, "constrained": {6, 32}}
WRONG_PAIR = 0.4


class DraftBoots(Boots):
    recorder = "tests.plugin.inside.drafting"

    def no_drafts(self):
        return self._record("no-drafts", ROWS, self._plugin(Form.EXL3))

    def dspark(self):
        return self._record("dspark", ROWS, [*self._plugin(Form.EXL3), *DSPARK])

    def levers(self):
        runs = [*ROWS, "masks_differ", "shared_ring"]
        return self._record("levers", runs, [*self._plugin(Form.EXL3), *drafting()])

    def two_ranks(self):
        return self._record_two_ranks(["ranks_differ", "rewrite", "four"], [*self._plugin(Form.EXL3), *drafting()])


@pytest.fixture(scope="module")
def boots(tmp_path_factory, plugin_metadata):
    names = "no_drafts", "dspark", "levers", "two_ranks"
    with DraftBoots(tmp_path_factory.mktemp("drafts"), plugin_metadata).running(names) as boots:
        yield boots


def stock_noise(boots, run):
    """vLLM picks kernels by a step's rows. Its own DSpark has as many as a wide step only with several streams."""
    both = [errors(boots["dspark"][name], boots["no_drafts"][name]) for name in (run, "four")]
    return Errors(*map(max, *both))


@pytest.mark.parametrize("run", ROWS)
def test_logits_are_as_near_to_those_without_drafts_as_stock_dsparks_are(boots, run):
    found, exact = boots["levers"][run], boots["no_drafts"][run]
    ours, noise = errors(found, exact), stock_noise(boots, run)
    assert ours.median <= 1.25 * noise.median and ours.ninth_decile <= 1.25 * noise.ninth_decile
    assert errors(found, exact, "pairs").worst < WRONG_PAIR
    assert rows_a_stream(found) >= ROWS[run]


def test_a_grammar_masks_the_same_tokens_as_without_drafts(boots):
    found, exact = (boots[name]["constrained"]["logits"].isfinite() for name in ("levers", "no_drafts"))
    assert found.equal(exact) and found.sum(1).max() < 100


def test_dead_rows_read_no_experts_inside_a_graph(boots):
    (steps,) = boots["levers"]["prose"]["steps"]
    experts = {live: each["distinct_experts"] for live, each in steps["by_live_rows"].items()}
    assert experts[1] == 6 < experts[max(experts)] and all(count <= 6 * live for live, count in experts.items())


def test_a_rewrite_takes_fewer_steps(boots):
    assert per_step(boots["levers"]["rewrite"], "tokens") > 1.6 * per_step(boots["dspark"]["rewrite"], "tokens")


def test_a_row_that_is_accepted_without_its_experts_fails_that_comparison(boots):
    exact = boots["no_drafts"]["prose"]
    faulty, noise = errors(boots["levers"]["masks_differ"], exact), stock_noise(boots, "prose")
    assert faulty.ninth_decile > max(TOLERANCE, 3 * noise.ninth_decile)


def test_a_ring_that_streams_share_fails_that_comparison(boots):
    assert errors(boots["levers"]["shared_ring"], boots["no_drafts"]["two"], "pairs").worst > WRONG_PAIR


@pytest.mark.parametrize(("run", "exact"), [("ranks_differ", "prose"), ("rewrite", "rewrite"), ("four", "four")])
def test_two_ranks_take_the_same_steps_and_agree_with_one_without_drafts(boots, run, exact):
    first, second = (rank[run] for rank in boots["two_ranks"])
    assert first["steps"] == second["steps"] and rows_a_stream(first) >= ROWS[exact]
    assert errors(first, boots["no_drafts"][exact]).median <= TOLERANCE


@pytest.fixture(scope="module")
def kernels():
    return importlib.import_module("tests.plugin.inside.draft_kernels")  # It imports vLLM.


@pytest.mark.parametrize("source", ["greedy", "sampled", "copied"])
def test_sampling_keeps_its_distribution(kernels, source):
    assert kernels.sampling_error(40_000, source) < 4


def test_dropping_a_sampled_draft_for_its_own_token_changes_the_distribution(kernels):
    assert kernels.sampling_error(40_000, "sampled", looks_ahead=True) > 8


def test_the_kernels_choose_as_the_plain_policy_does_in_a_long_context(kernels):
    assert all(chosen == expected for chosen, expected in kernels.chosen_and_expected(1, 40, padding=70_000))


def test_the_markov_screen_finds_the_exact_drafts_in_the_whole_vocabulary(kernels):
    exact, has_right_embeddings = kernels.markov_chains(129_280, 256, 200)
    assert exact >= 0.995 and has_right_embeddings

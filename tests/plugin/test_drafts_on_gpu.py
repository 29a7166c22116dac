"""Drafts in six layers at the real widths on one GPU, with real attention and CUDA graphs. See `boots.py`."""

import importlib
from statistics import median

import pytest

from sparkgap_vllm.synthetic import Form
from tests.plugin.boots import Boots
from tests.plugin.comparison import TOLERANCE, row_errors
from tests.plugin.draft_proofs import drafting, errors, per_step, rows_a_stream
from tests.plugin.one_gpu import DENSE_INDEXERS
from tests.plugin.ranks import DSPARK

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.timeout(3600)]
ROWS = {"prose": {6}, "rewrite": {6, 32}, "long": {6, 32}, "two": {6, 32}, "four": {6, 16}, "constrained": {6, 32}}
EXACT_ROWS = {"one_chunk": {6, 32}, "four_chunks": {6, 16}}
AS_WIDE = {"prose": "prose", "rewrite": "rewrite_among_four", "long": "long_among_four", "four": "four"}
WRONG_PAIR = 0.4
SAME_KERNELS = "tests.plugin.inside.same_kernels"


class DraftBoots(Boots):
    recorder = "tests.plugin.inside.drafting"

    def _plugin(self, form):
        """All engines must cut the prompts alike, or their keys differ before the first draft."""
        return [*super()._plugin(form), "--max-num-batched-tokens", "2048", "--max-num-scheduled-tokens", "1000"]

    def no_drafts(self):
        return self._record("no-drafts", ROWS, self._plugin(Form.EXL3))

    def dspark(self):
        return self._record("dspark", [*AS_WIDE.values(), "rewrite"], [*self._plugin(Form.EXL3), *DSPARK])

    def levers(self):
        runs = [*ROWS, "both_passes", "masks_differ", "shared_ring"]
        return self._record("levers", runs, [*self._plugin(Form.EXL3), *drafting()])

    def same_kernels(self):
        return self._record("same-kernels", EXACT_ROWS, [*self._plugin(Form.EXL3), *drafting()], SAME_KERNELS)

    def replayed_metadata(self):
        flags = [*self._plugin(Form.EXL3), *drafting(), DENSE_INDEXERS]
        return self._record("replayed-metadata", EXACT_ROWS, flags, SAME_KERNELS)

    def same_kernels_no_drafts(self):
        return self._record("same-kernels-no-drafts", EXACT_ROWS, self._plugin(Form.EXL3), SAME_KERNELS)

    def two_ranks(self):
        return self._record_two_ranks(["ranks_differ", "rewrite", "four"], [*self._plugin(Form.EXL3), *drafting()])


@pytest.fixture(scope="module")
def boots(tmp_path_factory, plugin_metadata):
    names = "no_drafts", "dspark", "levers", "two_ranks", "same_kernels", "replayed_metadata", "same_kernels_no_drafts"
    with DraftBoots(tmp_path_factory.mktemp("drafts"), plugin_metadata).running(names) as boots:
        yield boots


def test_in_steps_of_six_rows_the_logits_are_stock_dsparks_bit_for_bit(boots):
    found = boots["levers"]["prose"]
    assert found["logits"].equal(boots["dspark"]["prose"]["logits"]) and per_step(found, "live_rows") < 5


@pytest.mark.parametrize("boot", ["same_kernels", "replayed_metadata"])
@pytest.mark.parametrize("run", EXACT_ROWS)
def test_with_the_same_kernels_at_every_width_the_logits_are_those_without_drafts_bit_for_bit(boots, boot, run):
    found, exact = (boots[name][run] for name in (boot, "same_kernels_no_drafts"))
    assert errors(found, exact).worst == 0 and found["logits"].equal(exact["logits"])
    assert rows_a_stream(found) >= EXACT_ROWS[run]


def test_attentions_metadata_is_replayed_at_every_width(boots):
    assert boots["replayed_metadata"]
    assert "building it eagerly" not in (boots.folder / "replayed-metadata.log").read_text()


def test_every_result_of_every_fused_layer_is_near_that_of_vllms_own_layer(boots):
    medians = {result: round(median(rows), 5) for result, rows in boots["levers"]["both_passes"].items()}
    print(medians)
    assert {layer for layer, _ in medians} == set(range(9)) and any(name == "mean" for _, name in medians)
    assert max(medians.values()) < 0.015


def stock_noise(boots, run):
    """Each token's error with vLLM's own DSpark, in steps about as wide as ours, which it has only with four streams.

    vLLM's attention splits a row's keys by the step's rows, and each way rounds differently.
    """
    work = run if run in AS_WIDE else "four"
    exact = boots["no_drafts"][work]["logits"]
    return row_errors(boots["dspark"][AS_WIDE[work]]["logits"][: len(exact)], exact)


@pytest.mark.parametrize("run", ROWS)
def test_logits_are_as_near_to_those_without_drafts_as_stock_dsparks_are(boots, run):
    found, exact = boots["levers"][run], boots["no_drafts"][run]
    ours, noise = row_errors(*(each["logits"].nan_to_num(neginf=0) for each in (found, exact))), stock_noise(boots, run)
    # A near tie in a router sends about a tenth of the tokens to another expert, so a decile would jump by chance.
    rerouted, by_stock = ((each > 3 * noise.median()).float().mean() for each in (ours, noise))
    print(f"medians {ours.median():.4f} and {noise.median():.4f}; rerouted {rerouted:.3f} and {by_stock:.3f}")
    share = (rerouted + by_stock) / 2
    assert ours.median() <= 1.25 * noise.median()
    assert rerouted - by_stock <= 3 * (share * (1 - share) * (1 / len(ours) + 1 / len(noise))).sqrt()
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
    assert faulty.ninth_decile > max(TOLERANCE, 3 * noise.quantile(0.9))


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

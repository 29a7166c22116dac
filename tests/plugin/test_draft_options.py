"""The options of the plugin's drafts, and its policy replayed with the scripted drafter."""

import random

import numpy as np
import pytest

from benchmarks import draft_replay, scripted_text
from sparkgap_vllm.adapter.v41.drafts.options import MOST_ROWS, DraftOptions
from sparkgap_vllm.errors import Refusal
from tests.recipes.offline import flags_of, plan_of


@pytest.mark.parametrize(
    ("given", "block", "named"),
    [
        ({"copy_drafts": 7}, 5, "copy_drafts cannot be 7"),
        ({"confident_drafts": "no"}, 5, "confident_drafts cannot be 'no'"),
        ({"draft_row_cost": -1}, 5, "draft_row_cost cannot be -1"),
        ({"draft_row_cost": float("nan")}, 5, "draft_row_cost cannot be nan"),
        ({"copy": 15}, 5, "The keys of speculator_options are confident_drafts, copy_drafts"),
        ({}, 31, "num_speculative_tokens cannot be 31"),
    ],
)
def test_a_wrong_option_is_refused_by_its_name(given, block, named):
    with pytest.raises(Refusal, match=named):
        DraftOptions.parse(given, block)


def test_the_recipes_defaults_are_the_plugins_and_its_settings_reach_it():
    def options(*settings):
        (spec,) = flags_of(plan_of("deepseek-v4.1-flash-vllm", *settings).ranks[1].argv)["--speculative-config"]
        return DraftOptions.parse(spec["speculator_options"], spec["num_speculative_tokens"])

    assert options() == DraftOptions(block=5)
    changed = options("drafts=3", "confident_drafts=off", "copy_drafts=0", "markov_screen=off", "draft_row_cost=1")
    assert changed == DraftOptions(
        block=3, confident_drafts=False, copy_drafts=0, markov_screen=False, draft_row_cost=1
    )


@pytest.mark.parametrize("streams", range(1, 11))
def test_every_width_has_a_graph_and_stays_within_the_safe_rows(streams):
    options = DraftOptions(block=5)
    for length in range(32):
        width = options.width_for(streams, [0, length])
        assert streams * (width + 1) <= MOST_ROWS and options.graphs(10)[width + 1] >= streams
        assert width >= length or width == {1: 31, 2: 31, 3: 15, 4: 15}.get(streams, 5)
    assert options.width_for(streams, [5]) == 5


@pytest.mark.parametrize("kind", ["prose", "code"])
def test_the_scripted_drafter_is_right_as_often_as_published_and_knows_when(kind):
    reply, rates = list(range(0, 20000, 2)), scripted_text.ACCEPTANCE[kind]
    tokens, confidences = scripted_text.drafter(reply, rates, seed=0)
    is_right = tokens % 2 == 0
    assert is_right.mean(0) == pytest.approx(rates, abs=0.02)
    assert np.array_equal(tokens[7] & ~1, reply[7:12])
    assert is_right[confidences < 0.3].mean() == pytest.approx(confidences[confidences < 0.3].mean(), abs=0.03)


def test_each_lever_pays_on_its_own_text_and_costs_nothing_on_the_other():
    def speeds(kind, text):
        levers = draft_replay.LEVERS.items()
        return {name: draft_replay.project(kind, [text], "gb10", each)["projected_tok_s"] for name, each in levers}

    file = random.Random(0).choices(range(300), k=1500)
    prose = speeds("prose", ([1], file))
    assert prose["copy 31"] == prose["confident"] > 1.1 * prose["off"]
    rewrite = speeds("rewrite", (file, [token + (n % 300 == 299) for n, token in enumerate(file)]))
    assert rewrite["copy 31"] > rewrite["copy 15"] > 1.3 * rewrite["off"]

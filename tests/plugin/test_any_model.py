"""EXL3 packs of other architectures inside vLLM's real Python code. The oracle is stock vLLM on the decoded weights."""

import functools

import pytest

from tests.plugin import architectures
from tests.plugin.checkpoints import with_plugin
from tests.plugin.ranks import error

pytestmark = pytest.mark.engine

TOLERANCE = 0.02  # A whole pass, in which the twin's weights and both sides' activations are rounded to BF16.
FLAGS = {"glm4_moe": ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}']}
DECODED = {
    "qwen2": ["model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.q_proj"],
    "glm4_moe": ["model.layers.1.eh_proj"],
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def written(architecture):
        architectures.write(folder := tmp_path_factory.mktemp(architecture.__name__), architecture)
        return folder

    return written


@pytest.mark.parametrize("architecture", architectures.ARCHITECTURES)
def test_logits_are_those_of_the_decoded_weights_on_one_rank_and_on_two(ranks, folder_of, architecture):
    folder, flags = folder_of(architecture), FLAGS.get(architecture.__name__, [])
    exl3 = [*with_plugin(folder / "exl3"), *flags]
    ranks.begin(0, "any_model:describe", exl3)
    ranks.begin(1, "any_model:describe", [folder / "decoded", *flags])
    alone, stock = ranks.both_results()
    for found in (alone, *ranks.two("any_model:describe", exl3)):
        print(error(found["logits"], stock["logits"]))
        assert error(found["logits"], stock["logits"]) < TOLERANCE
        assert found["decoded"] == DECODED.get(architecture.__name__, [])

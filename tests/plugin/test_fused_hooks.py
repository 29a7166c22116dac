"""`fused_decode` and `in_place` inside vLLM's real Python code, with the classes that it picks for a GB10."""

from itertools import groupby

import pytest

from sparkgap_vllm.synthetic import TINY, Form, write_checkpoint
from tests.bed.standin_gpu import GB10, HOPPER
from tests.plugin.checkpoints import with_plugin
from tests.plugin.ranks import DSPARK, TOLERANCE, error

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def fused(models):
    return with_plugin(models / "exl3", engram=models / "engram", fused_decode=True)


def test_one_kernel_runs_between_two_multiplications_and_none_compiles_late(ranks, fused):
    attention = "mix_streams normalize_inputs * normalize_latents * embed_queries rotate_heads * rotate_through *"
    experts = "mix_streams normalize_inputs * project_router choose_experts rotate_inputs * gate_experts * sum_experts"
    for rank in ranks.two("fused:launches", [*fused, *DSPARK]):
        kernels = ["*" if name == "decode" else name for name, _ in groupby(rank["kernels"])]
        assert (rank["layers"], rank["compiled late"]) == (9, [])
        assert kernels == 9 * f"{attention} rotate_outputs {experts}".split()


def test_a_pack_with_native_matrices_keeps_vllms_own_pass(ranks, models):
    assert ranks.one("fused:launches", [*with_plugin(models / "experts", fused_decode=True), *DSPARK])["layers"] == 0


def test_the_kernels_get_the_same_layouts_on_gb10_as_on_hopper_where_they_have_run(ranks, fused):
    hopper, gb10 = (ranks.one("fused:launches", [*fused, *DSPARK], gpu=gpu) for gpu in (HOPPER, GB10))
    assert gb10["layouts"] == hopper["layouts"] != []


def test_layers_that_share_a_look_up_attend_to_the_keys_that_vllm_finds_for_each(ranks, fused):
    steps = [([6], []), ([6], []), ([1, 6], [9]), ([], [4, 5])]
    shared, stock = ranks.one("gb10_attention:selected", fused, steps=steps)
    assert shared["slots"] == stock["slots"]
    # Four layers attend to chosen keys, and three choose. A stream and a prompt are looked up apart.
    assert (stock["look-ups"], shared["look-ups"]) == (5 * 4, 5 * 3)


def test_a_long_step_in_place_gives_vllms_own_output(ranks, models, tmp_path):
    # As on a Spark, FlashInfer needs no padding for a rank's heads. Only then are the queries turned where they lie.
    write_checkpoint(tmp_path, TINY | {"num_attention_heads": 8}, Form.EXL3)
    found = ranks.one("gb10_attention:long_step", with_plugin(tmp_path, engram=models / "engram"))
    assert error(found["in place"], found["stock"]) < TOLERANCE and found["keys stored"] == 1

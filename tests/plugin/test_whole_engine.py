"""The plugin under vLLM 0.36.0's scheduler and model runner, on a stand-in for a GPU and for attention."""

import contextlib
import json

import pytest

from sparkgap.node.repack import repack
from tests.bed.vllm_source import VllmProcess
from tests.plugin.checkpoints import with_plugin
from tests.plugin.comparison import FAULTS, TOLERANCE, differences

pytestmark = pytest.mark.engine

# A random drafter's tokens would all be rejected.
DSPARK = {"method": "dspark", "num_speculative_tokens": 5}
DSPARK |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
CHANGED_HASH = "with_changed_hash_arguments"


@pytest.fixture(scope="module")
def call(plugin_metadata):
    with contextlib.closing(VllmProcess(plugin_metadata)) as process:
        yield lambda function, *args: process.call(f"tests.plugin.inside.traffic:{function}", *args)


def test_every_step_gets_the_rows_that_the_model_asks_for(call, models, tmp_path):
    """They are read beside the step, from repacked tables."""
    list(repack(tmp_path / "repacked", models / "engram", models / "exl3"))
    exl3 = with_plugin(models / "exl3", engram=tmp_path / "repacked", engram_overlap=True)
    counters, agreed = call("serve", [*exl3, "--speculative-config", json.dumps(DSPARK)], models / "engram")
    assert agreed and all(agreed)
    assert 0 < counters["vllm:spec_decode_num_accepted_tokens"] < counters["vllm:spec_decode_num_draft_tokens"]
    assert all(counters[f"vllm:{name}"] for name in ("prefix_cache_hits", "num_preemptions", "mm_cache_queries"))


def test_logits_are_those_of_the_decoded_weights_unless_a_fault_is_planted(call, models, exl3, tmp_path):
    found = call("record_logits", exl3, tmp_path / "exl3.pt", ["plain", "trace", *FAULTS, CHANGED_HASH])
    stock = [models / "decoded", "--engram-config", '{"cpu_offload":false}']
    twin = call("record_logits", stock, tmp_path / "twin.pt", ["plain", "trace"])
    assert found["trace"].keys() == twin["trace"].keys() >= {"0.attn", "1.engram", "5.ffn"}
    assert max(differences(found["plain"], twin["plain"]).values()) <= TOLERANCE
    assert "the model asked for other Engram rows than the plugin read" in found[CHANGED_HASH]
    for fault in ("wrong_row_offset", "stale_rows"):  # The kernels' stand-in does not read the slices that are swapped.
        assert differences(found[fault], twin["plain"])["decode"] > 2 * TOLERANCE

"""The tail skip, full steps and the KV cache on disk under vLLM 0.36.0's engine, on a stand-in for a GPU."""

import contextlib

import pytest

from tests.bed.vllm_source import VllmProcess
from tests.plugin.checkpoints import FULL_STEPS, with_disk_cache, with_plugin

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def exl3(models):
    return with_plugin(models / "exl3", engram=models / "engram", tail_skip=True, full_steps=True, bulk_load=True)


@pytest.fixture(scope="module")
def call(plugin_metadata):
    with contextlib.closing(VllmProcess(plugin_metadata)) as process:
        yield lambda function, *args: process.call(f"tests.plugin.inside.prompts_on_cpu:{function}", *args)


def test_two_ranks_find_a_prompt_on_their_own_disks_and_compute_what_is_lost(call, exl3, tmp_path):
    found = call("on_two_disks", [*exl3, *with_disk_cache(tmp_path, 0.1), "--max-num-batched-tokens", "128"], tmp_path)
    assert found == {"cold": 0, "restarted": 256, "salted": 0, "damaged": 0, "mended": 256, "lost": 0, "cleared": 0}


def test_only_text_skips_rows_and_only_streams_keep_steps_short(call, exl3):
    found = call(
        "steps", [*exl3, *FULL_STEPS, "--max-num-batched-tokens", "400", "--long-prefill-token-threshold", "150"]
    )
    rows = {name: (served["chunks"], served["late_rows"]) for name, served in found.items()}
    # Only a prompt's last 256 rows are wanted in the late layers, but a request with an image keeps 128 of each chunk.
    assert rows["text"] == ([[400], [400], [100]], [1, 128, 100])
    assert rows["beside an image"] == ([[150, 250], [150, 250], [7, 250], [50]], [1 + 128, 1 + 128, 7 + 128, 50])
    assert rows["beside a stream"] == ([[3, 250], [150], [150], [50]], [3 + 1, 1 + 56, 1 + 128, 50])

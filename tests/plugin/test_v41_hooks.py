"""Engram, the rebound names, the cache and the contract inside vLLM's real Python code, on a stand-in for a GPU."""

import os
import subprocess

import pytest
import torch

from sparkgap_vllm.synthetic import FORTY_LAYERS, SIX_LAYERS, TINY, Form, files
from tests.bed import engines
from tests.bed.head import CHECKOUT
from tests.bed.standin_gpu import GB10, HOPPER
from tests.bed.vllm_source import Refused
from tests.plugin.checkpoints import with_plugin
from tests.plugin.draft_proofs import drafting
from tests.plugin.one_gpu import DENSE_INDEXERS, FITTED_CACHES
from tests.plugin.ranks import TABLES_ON_DEVICE, TOLERANCE, each_worker, error
from tests.recipes.offline import plan_of

pytestmark = pytest.mark.engine


@each_worker
def test_engram_on_disk_gives_the_rows_of_engram_in_memory_at_every_step(described, worker):
    for found, exact in zip(described[worker]["steps"], described["stock"]["steps"], strict=True):
        assert torch.equal(found["rows"], exact["rows"]), exact["name"]
        assert error(found["projected"], exact["projected"]) < TOLERANCE, exact["name"]


@each_worker
def test_every_chunk_of_a_prompt_is_read_ahead(described, worker):
    waited_for = {step["name"]: step["reads waited for"] for step in described[worker]["steps"]}
    assert [name for name, reads in waited_for.items() if reads] == ["decode", "decode after rejected drafts"]


@pytest.mark.parametrize(
    ("worker", "attention", "state"),
    [
        ("Hopper", "DeepseekV41HopperAttention", "DeepseekV41MetadataGraphModelState"),
        ("first GB10", "DeepseekV4FlashInferSM120Attention", "DeepseekV41ModelState"),
    ],
)
def test_plugin_extends_the_classes_that_vllm_picks_for_the_gpu(described, worker, attention, state):
    assert described[worker]["classes"][:3] == [attention, "StagingModelState", state]


def test_nothing_stays_rebound_for_the_next_model(ranks, models, exl3):
    assert ranks.one("loading:load", [*exl3, "--language-model-only"]) == ["SlicedWoA", "DiskEngram"]
    assert ranks.one("loading:load", [models / "decoded", *TABLES_ON_DEVICE]) == ["DeepseekV4GroupedWoA", "Engram"]


@pytest.mark.parametrize(
    ("streams", "drafts", "copies", "most_streams"),
    [(1, 5, 31, {6: 1, 16: 1, 32: 1}), (4, 4, 0, {5: 4}), (4, 5, 31, {6: 4, 16: 4, 32: 2}), (7, 0, 31, {1: 7})],
)
def test_recipe_gets_cuda_graphs_for_its_busiest_decode_steps(ranks, tmp_path, streams, drafts, copies, most_streams):
    files.write_description(tmp_path, SIX_LAYERS, Form.EXL3)
    settings = f"parallel={streams}", f"drafts={drafts}", f"copy_drafts={copies}"
    flags = plan_of("deepseek-v4.1-flash-vllm", *settings).ranks[0].argv[3:]
    found = ranks.processes[0].call("tests.plugin.inside.engine:graph_sizes", [tmp_path, *flags])
    assert found == most_streams


def test_attentions_metadata_gets_a_graph_for_every_width_of_step(ranks, exl3):
    stock, ours = ranks.processes[0].call("tests.plugin.inside.hooks:steps_with_metadata_graphs", [*exl3, *drafting()])
    assert stock == {(1, 32), (2, 32)}
    assert ours == stock | {(streams, rows) for streams in (1, 2, 3, 4) for rows in (6, 16)}


def test_with_dense_indexers_all_of_hoppers_metadata_can_be_recorded(ranks, exl3):
    argv = [*exl3, *drafting(), DENSE_INDEXERS]
    builders = ranks.one("hooks:metadata_builders", argv, gpu=HOPPER)
    assert "HopperIndexerMetadataBuilder" in builders and all(builders.values()), builders


def test_the_fitted_cache_holds_the_context_by_vllms_own_count(ranks, tmp_path):
    narrow = {name: TINY[name] for name in ("vocab_size", "hidden_size", "n_routed_experts", "dspark_noise_token_id")}
    files.write_description(tmp_path, FORTY_LAYERS | narrow, Form.DECODED)
    argv = [tmp_path, "--load-format", "dummy", "--max-num-batched-tokens", "8192", *TABLES_ON_DEVICE, *drafting()]
    found = ranks.one("cache:fitted", argv, cases=list(FITTED_CACHES))
    assert [size / 2**30 for size, _ in found] == pytest.approx(list(FITTED_CACHES.values()), abs=0.01)
    assert all(requests >= 1 for _, requests in found)


def test_the_indexers_buffer_is_one_context_for_the_plugins_model_alone(ranks, models, exl3):
    assert ranks.one("hooks:indexer_buffers", exl3) == {"layers": 256, "metadata": 256}
    assert ranks.one("hooks:indexer_buffers", [models / "decoded", *TABLES_ON_DEVICE])["layers"] == 40 * 256


def test_mhc_is_compiled_before_the_weights_take_the_memory(ranks, exl3):
    assert ranks.one("hooks:order_of_a_start", exl3) == ["mHC", "weights"]


@pytest.mark.parametrize(("gpu", "is_compiled"), [(HOPPER, True), (GB10, False)])
def test_router_kernels_are_compiled_only_where_they_are_called(ranks, exl3, gpu, is_compiled):
    assert ranks.one("hooks:router_kernels_compiled", exl3, gpu=gpu) is is_compiled


def test_a_vllm_that_builds_past_a_rebound_name_is_refused(ranks, exl3):
    with pytest.raises(Refused, match="built the attention's output projection and the head and the Engram layers"):
        ranks.one("hooks:load_without_rebinding", exl3)


def test_fit_cache_is_refused_beside_a_cache_that_vllm_resizes(ranks, models):
    with pytest.raises(Refused, match="Add `--no-enable-extensible-kv-cache`"):
        ranks.one("loading:load", with_plugin(models / "exl3", engram=models / "engram", fit_cache=True))


def test_a_later_vllm_is_let_in_unless_it_lacks_part_of_the_contract(ranks):
    warning, refusal = ranks.processes[0].call("tests.plugin.inside.hooks:as_a_later_release")
    assert "tested with vLLM 0.36.0, not 0.99.0" in warning
    for lost in ("Engram.prepare_embeddings(self,hash_ids)", "InputBatch.is_prefilling_np", "Worker._maybe_activate"):
        assert lost in refusal
    assert refusal.count(" in vllm.") == 3 and refusal.endswith("Use vLLM 0.36.0, or a later sparkgap.")


def test_an_older_vllm_is_told_what_it_lacks_and_otherwise_works(plugin_metadata):
    script = """
import sys
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.plugins import load_general_plugins
load_general_plugins()
assert "sparkgap" not in sys.modules and "sparkgap_vllm.exl3" not in sys.modules
print(type(get_model_loader(LoadConfig())).__name__)
get_model_loader(LoadConfig(load_format="sparkgap"))
"""
    env = os.environ | {"PYTHONPATH": f"{CHECKOUT / 'src'}:{plugin_metadata}", "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run([engines.vllm().with_name("python"), "-c", script], env=env, capture_output=True, text=True)
    assert "DefaultModelLoader" in done.stdout, done.stderr
    assert "sparkgap: vLLM 0.32.0 lacks what the plugin needs: " in done.stderr.splitlines()[-1]

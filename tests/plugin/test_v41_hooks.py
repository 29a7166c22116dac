"""Engram, the rebound classes and the version check inside vLLM's real Python code, on a stand-in for a GPU."""

import os
import subprocess

import pytest
import torch

from sparkgap_vllm.synthetic import SIX_LAYERS, Form, files
from tests.bed import engines
from tests.bed.head import CHECKOUT
from tests.plugin.ranks import TABLES_ON_DEVICE, TOLERANCE, each_worker, error
from tests.recipes.offline import plan_of

pytestmark = pytest.mark.engine


@each_worker
def test_engram_on_disk_gives_the_rows_of_engram_in_memory_at_every_step(described, worker):
    for found, exact in zip(described[worker]["steps"], described["stock"]["steps"], strict=True):
        assert torch.equal(found["rows"], exact["rows"]), exact["name"]
        assert error(found["projected"], exact["projected"]) < TOLERANCE, exact["name"]


@each_worker
def test_a_prompts_next_chunk_is_read_ahead(described, worker):
    waited_for = {step["name"]: step["reads waited for"] for step in described[worker]["steps"]}
    assert waited_for["first chunk"] > 0 and waited_for["decode"] > 0
    assert waited_for["chunk that ends inside an image"] == 0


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


@pytest.mark.parametrize(("streams", "drafts"), [(1, 5), (4, 4), (4, 5), (7, 0)])
def test_recipe_gets_a_cuda_graph_for_its_busiest_decode_step(ranks, tmp_path, streams, drafts):
    files.write_description(tmp_path, SIX_LAYERS, Form.EXL3)
    flags = plan_of("deepseek-v4.1-flash-vllm", f"parallel={streams}", f"drafts={drafts}").ranks[0].argv[3:]
    sizes = ranks.processes[0].call("tests.plugin.inside.engine:graph_sizes", [tmp_path, *flags])
    assert sizes == (streams, streams * (drafts + 1))


def test_another_vllm_is_told_the_supported_versions_and_otherwise_works(plugin_metadata):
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
    assert "sparkgap: this plugin supports vLLM 0.36.0, not 0.32.0" in done.stderr.splitlines()[-1]

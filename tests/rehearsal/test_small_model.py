"""What stands in for the real model, and which of its errors count against the real launch."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkgap.checkpoint.contents import Contents
from sparkgap.checkpoint.files import Checkpoint, from_folder
from sparkgap.checkpoint.shape import Shape
from sparkgap.checks.context import RecipeContext
from sparkgap.checks.explain import explain
from sparkgap.checks.known_errors import known_errors
from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import Skipped, SparkgapError
from sparkgap.deploy.rehearsal import files
from sparkgap.deploy.rehearsal.blame import blame
from sparkgap.deploy.rehearsal.cutting import cut_down, for_generator
from sparkgap.deploy.rehearsal.knowledge import knowledge
from sparkgap.deploy.rehearsal.offer import first_download_bytes
from sparkgap.deploy.rehearsal.small import SmallModel
from sparkgap.deploy.survey import on_stock_sparks
from sparkgap.engines.options import Options
from sparkgap.node import repack
from sparkgap.node.partial import ModelFile
from sparkgap.plan.jobs import Download, find_jobs
from sparkgap.plan.planner import make_plan
from sparkgap_vllm.synthetic import FORTY_LAYERS, SIX_LAYERS, TINY, Form
from sparkgap_vllm.synthetic.files import write_description
from sparkgap_vllm.synthetic.fill import fill

V41 = {"model_type": "deepseek_v41", "text_config": FORTY_LAYERS, "vision_config": {"num_hidden_layers": 32}}
V4 = {"model_type": "deepseek_v4", "num_hidden_layers": 43, "num_hash_layers": 3, "n_routed_experts": 256}
V4 |= {"compress_ratios": [0, 0, *[4, 128] * 20, 4, 0, 0, 0], "dspark_target_layer_ids": [40, 41, 42]}
DESCRIPTION = {"config.json": 3000, "tokenizer.json": 6 * 10**6, "encoding/encode.py": 10**4}
REST = {"model-00001-of-00001.safetensors": 10**11, "model.safetensors.index.json": 10**6, "assets/plot.png": 10**6}
REST["quantization_config.json"] = 4 * 10**7


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path / "home"))


def listed(model, sizes):
    return Checkpoint(model=model, revision="c0ffee", files=[ModelFile(*each, blob="0" * 40) for each in sizes.items()])


def rehearsed(recipe, config, *assignments, inputs=DESCRIPTION | REST):
    """The small model, and the survey and plan of its launch, on stock Sparks."""
    spec = LaunchSpec.of(Request.of(str(recipe), list(assignments)))
    sources = {name: listed(each.hub, inputs) for name, each in spec.recipe.inputs.items() if each.hub}
    real = on_stock_sparks(spec, "owner", sources | {"model": listed(spec.recipe.model, DESCRIPTION | REST)}, {})
    small = SmallModel.of(RecipeContext(real, make_plan(real), Contents(config=config)))
    kept = {name: sources[name] for name in sources.keys() - small.moved.keys()}
    survey = on_stock_sparks(small.launch(9999), "other", kept | {"model": Checkpoint(model=small.folder)}, {})
    return small, survey, make_plan(survey)


def own_recipe(folder, **keys):
    (path := folder / "mine.toml").write_text(tomlkit.dumps({"engine": "vllm", "model": "org/model", **keys}))
    return path


PLACES = ["--port", "--master-port", "--dist-init-addr", "--model-path", "--model-loader-extra-config.engram"]
CATALOG = {
    "deepseek-v4.1-flash-vllm": (V41, "deepseek-v4.1-flash-exl3-2.9bpw.config.RECONSTRUCTED.json", 6),
    "deepseek-v4.1-flash-3x": (V41, "deepseek-v4.1-flash.config.json", 6),
    "deepseek-v4.1-flash-4x": (V41, "deepseek-v4.1-flash.config.json", 6),
    "deepseek-v4-flash": (V4, "deepseek-v4-flash-0731.config.json", 4),
    "deepseek-v4-flash-sglang": (V4, "deepseek-v4-flash-0731.config.json", 4),
    "deepseek-v4-flash-vision": (V4, "deepseek-v4-flash-vision-exp.config.json", 4),
}


@pytest.mark.parametrize("name", loading.catalog_names())
def test_a_catalog_recipe_keeps_its_flags_and_downloads_only_the_description(name):
    if name not in CATALOG:
        with pytest.raises(Skipped, match="engine cannot serve a model with random weights"):
            rehearsed(name, V41)
        return
    small, survey, plan = rehearsed(name, CATALOG[name][0])
    assert {file.name for file in small.files[""].files} == DESCRIPTION.keys()
    assert not [job for job in find_jobs(survey, plan) if isinstance(job, Download) or job.size > 41e9]
    for real, rank in zip(small.real.plan.ranks, plan.ranks, strict=True):
        before, after = (set(Options(each.argv, {}).flags) for each in (real, rank))
        assert {flag.name for flag in before ^ after} <= {*small.flags, *PLACES}
        assert real.env.keys() - rank.env.keys() <= {"DSV41_PACKED_DIR"}
        assert Options(rank.argv, {}).text("--load-format") == ("sparkgap" if survey.recipe.plugin else "dummy")
        (kernel_cache,) = (word for word in real.command if word.endswith(":/root/.cache:rw"))
        assert kernel_cache in rank.command
    assert (plan.common.host, plan.common.needs_key, plan.common.memguard_gib) == ("127.0.0.1", True, 2.5)


@pytest.mark.parametrize("name", CATALOG)
def test_a_published_configuration_keeps_its_widths_and_every_kind_of_layer(name, shared):
    config = json.loads((shared / "data/configs" / CATALOG[name][1]).read_text())
    real, small = Shape(config).text, Shape(rehearsed(name, config)[0].config).text
    layers = small["num_hidden_layers"]
    assert layers == CATALOG[name][2] and len(small["compress_ratios"]) == layers + 3
    assert set(small["compress_ratios"][:layers]) == set(real["compress_ratios"])
    assert small["dspark_target_layer_ids"] == [layers - 3, layers - 2, layers - 1]
    may_differ = {*knowledge().cuts["deepseek_v41"], "text_config"}
    if name.endswith("vllm"):
        may_differ |= {"n_routed_experts", "dspark_n_routed_experts", "vision_config"}
    assert {key for key in real if real[key] != small[key]} <= may_differ


def test_v41_is_cut_to_the_model_that_the_plugin_is_tested_with():
    assert knowledge().cuts["deepseek_v41"].items() <= SIX_LAYERS.items()


@pytest.mark.parametrize(
    ("keys", "layers", "changed"),
    [
        ({}, 2, {}),
        ({"first_k_dense_replace": 3}, 4, {}),
        ({"layer_types": ["linear", "linear", "full"] * 8}, 3, {"layer_types": ["linear", "linear", "full"]}),
        ({"hybrid_override_pattern": "MEM*EM" * 4}, 4, {"hybrid_override_pattern": "MEM*"}),
        ({"attn_layer_indices": [4, 12, 20]}, 5, {"attn_layer_indices": [4]}),
        (
            {"moe_layers": list(range(24)), "no_rope_layers": [1, 1, 0] * 8},
            3,
            {"moe_layers": [0, 1, 2], "no_rope_layers": [1, 1, 0]},
        ),
        ({"per_layer_config": {"01": {}, "09": {}}}, 2, {"per_layer_config": {"01": {}}}),
        ({"num_kv_shared_layers": 10}, 24, {}),
    ],
)
def test_the_first_layers_are_kept_until_every_kind_has_appeared(keys, layers, changed):
    text = {"num_hidden_layers": 24, "eos_token_id": list(range(24)), **keys}
    wanted = text | changed | {"num_hidden_layers": layers}
    assert cut_down(text, 2) == wanted and cut_down({"text_config": text}, 2) == {"text_config": wanted}


ODD = st.recursive(st.none() | st.integers(-2, 40) | st.text("ab", max_size=9), lambda each: st.lists(each, max_size=9))
KEYS = ["layer_types", "x_layer_ids", "x_pattern", "moe_layer_freq", "per_layer_config", "text_config", "model_type"]


@settings(max_examples=25)
@given(st.integers(1, 12), st.dictionaries(st.sampled_from(KEYS), ODD))
def test_any_configuration_is_cut_to_some_of_its_layers(layers, keys):
    assert 1 <= Shape(cut_down({**keys, "num_hidden_layers": layers}, 2)).layers <= layers


def test_a_draft_model_gives_only_its_description(tmp_path):
    args = ["--speculative-config", '{"model": "{draft}"}', "--load_format=fastsafetensors", "--kv", "{kv_folder}"]
    recipe = own_recipe(tmp_path, args=args, inputs={"draft": {"hub": "org/eagle3"}, "unused": {"hub": "org/other"}})
    small, survey, plan = rehearsed(recipe, {"num_hidden_layers": 80})
    options = Options(plan.ranks[0].argv, {})
    assert options.table("--speculative-config") == {"model": f"{small.folder}/draft/eagle3"}
    assert [flag.text for flag in options.flags if flag.name == "--load-format"] == ["dummy"]
    assert small.files.keys() == {"", "draft/eagle3"} and small.layers == 8
    assert (0, options.text("--kv")) in files.leftovers(small.real.survey, survey)
    assert options.text("--kv") != survey.kv_folder(0)


@pytest.mark.parametrize(
    ("keys", "config", "why"),
    [
        ({"args": ["--lora-modules", "a={a}"], "inputs": {"a": {"hub": "org/lora"}}}, V4, "needs all of org/lora"),
        ({"args": ["--x", "{a}"], "steps": {"a": {"start_from": ["model"], "size_gb": 9}}}, V4, "the real weights"),
        ({"args": ["--load-format", "sparkgap"], "plugin": True}, V4, "only for DeepSeek-V4.1"),
        ({}, {}, "could not be read from a config.json"),
    ],
)
def test_a_launch_that_needs_real_weights_is_skipped_with_the_reason(tmp_path, keys, config, why):
    with pytest.raises(Skipped, match=why):
        rehearsed(own_recipe(tmp_path, **keys), config, inputs=REST)


def test_the_generator_and_the_blank_tables_suit_the_repacking(tmp_path):
    write_description(generated := tmp_path / "generated", TINY, Form.EXL3)
    config = for_generator(json.loads((generated / "config.json").read_text()))
    config["vision_config"] |= {"hidden_size": 64, "intermediate_size": 64}
    (generated / "config.json").write_text(json.dumps(config))
    with ThreadPoolExecutor(1) as pool:
        fill(generated, pool)
    (blank := tmp_path / "blank").mkdir()
    files._write_blank_engram(blank, Shape(config))
    columns = [[each.name for each in repack.columns_of(folder, generated, 0, 2)] for folder in (generated, blank)]
    assert columns[0] == columns[1] and len(columns[0]) == 24
    assert "model.safetensors.index.json" in [file.name for file in from_folder(str(generated), []).files]


REFUSAL = "pydantic_core._pydantic_core.ValidationError: 1 validation error for VllmConfig"
IN_DUMMY_LOADER = '  File "/vllm/model_executor/model_loader/dummy_loader.py", line 40, in load_weights'


@pytest.mark.parametrize(
    ("log", "dummy", "generated"),
    [
        (["vllm: error: unrecognized arguments: --fast"], "certain", "certain"),
        (["vllm serve: error: argument --dtype: invalid choice: 'fp3'"], "certain", "certain"),
        (["RuntimeError: CUDA error: no kernel image is available for execution on the device"], "certain", "certain"),
        (["ValueError: Failed to find a kernel that can implement the ScaledMM linear layer"], "certain", "certain"),
        (["RuntimeError: CUDA error: an illegal memory access was encountered"], "unsure", "certain"),
        ([REFUSAL, "  Value error, torch.float32 is not supported for quantization method fp8."], "certain", "certain"),
        ([REFUSAL, "  Value error, the drafter reads layer 30, which is not there."], "unsure", "unsure"),
        (["IndexError: list index out of range"], "unsure", "unsure"),
        (["torch.OutOfMemoryError: CUDA out of memory"], "unsure", "unsure"),
        ([], "unsure", "unsure"),
        (["vllm: error: unrecognized arguments: --kv-cache-memory-bytes 4"], "own", "own"),
        (["ValueError: Load format `dummy` is not supported"], "own", "own"),
        ([IN_DUMMY_LOADER, "TypeError: fill() got an unexpected keyword argument 'low'"], "own", "own"),
        ([IN_DUMMY_LOADER, '  File "/vllm/_custom_ops.py"', "RuntimeError: '_OpNamespace' '_C'"], "certain", "certain"),
        (["FileNotFoundError: [Errno 2] No such file or directory: '/small/scales.pt'"], "own", "own"),
        (["ValueError: `num_hidden_layers` (2) must be a multiple of 4"], "own", "own"),
        (["ValueError: No available memory for the cache blocks."], "own", "own"),
    ],
)
def test_only_an_error_that_the_real_model_would_meet_is_certain(log, dummy, generated):
    found, changed = explain((0, line) for line in log), {"flags": ["--kv-cache-memory-bytes"], "folders": ["/small"]}
    assert [blame(found, log, generated=each, **changed) for each in (False, True)] == [dummy, generated]


def test_every_error_that_is_judged_by_its_id_exists():
    assert {*knowledge().certain, *knowledge().certain_if_generated, *knowledge().own} <= known_errors().keys()


@pytest.mark.parametrize(
    ("fallback", "words"),
    [
        ({"settings": {"api_key": "off"}}, "cannot change `api_key`"),
        ({"settings": {"draft": 0}}, "did you mean `drafts`"),
        ({"settings": {"drafts": "none"}}, "a whole number"),
        ({"settings": {"drafts": 0}, "when": ["boot"]}, "start"),
        ({"settings": {}}, "at least 1"),
    ],
)
def test_a_wrong_fallback_is_refused_with_the_recipe(tmp_path, fallback, words):
    with pytest.raises(SparkgapError) as refusal:
        loading.load(str(own_recipe(tmp_path, settings={"drafts": 3}, args=["{drafts}"], fallbacks=[fallback])))
    assert words in str(refusal.value)


def test_a_fallback_can_name_another_image_and_is_no_part_of_the_launch():
    spec = LaunchSpec.of(Request.of("deepseek-v4.1-flash-vllm", []))
    assert spec.with_settings(spec.recipe.fallbacks[0].settings).image_name == f"{spec.image_name}-aarch64"
    assert spec.with_recipe_keys(fallbacks=[]).recipe.as_written() == spec.recipe.as_written()


@pytest.mark.parametrize(("size", "here", "offered"), [(51e9, 7e6, True), (49e9, 0, False), (400e9, 1e9, False)])
def test_only_a_large_download_that_has_not_begun_gets_the_offer(size, here, offered):
    survey = SimpleNamespace(sources={"model": listed("org/model", {"shard": int(size)})})
    found = SimpleNamespace(survey=survey, jobs=[Download(0, "", "model", size=int(size - here))])
    assert bool(first_download_bytes(found)) == offered

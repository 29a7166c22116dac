import asyncio
import re

import pytest

from sparkgap.checkpoint.contents import Contents, Group
from sparkgap.checkpoint.files import from_folder
from sparkgap.checkpoint.reading import read_contents
from sparkgap.checks.run import check_recipe
from sparkgap.gateway.admission import Admission
from tests.checks import inventory
from tests.checks.cases import dspark, finding, severities
from tests.data import configs
from tests.plugin.one_gpu import FITTED_CACHES

GIB = 2**30
ON_DISK = ["--load-format", "sparkgap"]
NO_GPU, H100 = {"gpus": []}, {"gpus": ["NVIDIA H100 80GB HBM3"]}


def contents_of(folder):
    return asyncio.run(read_contents(from_folder(str(folder), []), dry=True))


def test_the_exl3_pack_takes_its_published_size_on_two_sparks(desk, tmp_path):
    folder = inventory.write("exl3", tmp_path / "pack")
    recipe = desk.recipe(
        *ON_DISK, *dspark(5), "--kv-cache-memory-bytes", "4G", "--max-num-batched-tokens=4096", model=str(folder)
    )
    memory = desk.check(recipe, "--sparks", 2, status=0)["memory"]
    assert memory["weights_bytes_per_rank"] / GIB == pytest.approx(98.9, rel=0.02)
    assert memory["fits"] and memory["engram_on_disk"]
    text = desk.run("check", recipe, "--sparks", 2, status=0)
    assert re.search(r"Weights +99\.2 +experts 91\.5", text)
    assert "4.3 GB on each rank, so 273 GB/s allows one stream 63 tok/s" in text
    assert "With 5 drafts it reads 11.7 GB" in text


def plan_of_the_plugins_recipe(desk, *settings):
    return check_recipe(desk.case("deepseek-v4.1-flash-vllm", inventory.contents("exl3"), settings))


@pytest.mark.parametrize(("context", "given"), FITTED_CACHES)
def test_the_plugins_cache_is_planned_as_the_plugin_fits_it(desk, context, given):
    report = plan_of_the_plugins_recipe(desk, f"context={context}", f"kv_cache={given or ''}")
    assert report.memory.kv_bytes / GIB == pytest.approx(FITTED_CACHES[context, given], abs=0.01)
    assert not any(each.id.startswith(("kv-", "memory-", "prompts-")) for each in report.findings)


def test_the_plugins_recipe_has_room_for_a_million_tokens_on_two_sparks(desk):
    memory = plan_of_the_plugins_recipe(desk).memory
    assert (memory.context, memory.prompt_tokens, memory.fits) == (2**20, None, True)
    # From an H200's figures, one rank takes about 111.7 GiB. The head of two adds a process and NCCL.
    planned = memory.weights_bytes_per_rank + memory.kv_bytes + memory.workspace_bytes
    assert planned / GIB == pytest.approx(111.7 + 1.5, abs=0.3)


def test_longer_steps_are_planned_and_take_less_in_place(desk):
    settings = "step_tokens=4096", "step_tokens=8192", "in_place=off"
    short, usual, copying = (plan_of_the_plugins_recipe(desk, each).memory for each in settings)
    assert (usual.kv_bytes - short.kv_bytes) / GIB == pytest.approx(0.23, abs=0.01)
    assert (usual.workspace_bytes - short.workspace_bytes) / GIB == pytest.approx(0.39, abs=0.01)
    assert (copying.workspace_bytes - usual.workspace_bytes) / GIB == pytest.approx(0.70, abs=0.01)


@pytest.mark.parametrize(("context", "mib"), [(2**18, 84), (2**20, 216)])  # An H200 took 82 MiB more at the first.
def test_copy_drafts_are_planned(desk, context, mib):
    settings = "copy_drafts=31", "copy_drafts=0", "draft_sampling=probabilistic"
    on, off, sampled = (plan_of_the_plugins_recipe(desk, f"context={context}", each).memory for each in settings)
    assert on.workspace_bytes - off.workspace_bytes == mib * 2**20 and sampled == off
    assert on.weights_by_part["drafter"] and on.step_rows == 6


def test_engrams_row_cache_is_planned(desk):
    none, some = (plan_of_the_plugins_recipe(desk, f"engram_cache_mib={size}").memory for size in (0, 512))
    assert some.workspace_bytes - none.workspace_bytes == GIB / 2


@pytest.mark.parametrize(("context", "stock_gib"), [(2**18, 1.29), (2**20, 2.06)])
def test_the_plugin_shrinks_the_indexers_workspace_to_one_context(desk, context, stock_gib):
    def indexer_gib(*args):
        contents, flag = inventory.contents("exl3"), "--max-model-len"
        long, short = (desk.judge(contents, *args, flag, n).memory.workspace_bytes for n in (context, 1))
        return (long - short) / GIB

    assert indexer_gib() == pytest.approx(stock_gib, abs=0.01)
    assert indexer_gib(*ON_DISK) == pytest.approx(132 * context / GIB, abs=0.001)


@pytest.mark.parametrize(
    ("args", "keys", "ways"),
    [
        ([], {}, "4 nodes with Engram on disk; the 2.9-bit EXL3 pack"),
        (ON_DISK, {}, "4 nodes; the 2.9-bit EXL3 pack"),
        (["serve", "{engine_port}"], {"engine": "command"}, "4 nodes; the 2.9-bit EXL3 pack"),
        ([], {"required_nodes": 4}, "fit: Engram on disk"),
        (
            ["--load-format", "sparkgap", "--model-loader-extra-config", '{"engram_in_memory": true}'],
            {"required_nodes": 4},
            "fit: Engram on disk",
        ),
    ],
)
def test_native_v41_is_refused_with_what_would_fit(desk, args, keys, ways):
    refusal = finding(desk.judge(inventory.contents("v41"), *dspark(5), *args, **keys), "memory-does-not-fit")
    assert refusal.severity == "error" and ways in refusal.fix


@pytest.mark.parametrize(("model", "ranks"), [("exl3", 2), ("v41", 2), ("v41", 4), ("v4", 2), ("vision", 4)])
def test_the_split_is_the_one_that_the_inventory_lists(desk, model, ranks):
    listed = [entry for entry in inventory.read(model)[0]["tensors"] if entry["tp"] != "hash_columns"]
    expected = sum(entry["bytes"] / (1 if entry["tp"] == "replicated" else ranks) for entry in listed)
    memory = desk.judge(inventory.contents(model), *dspark(5), required_nodes=ranks).memory
    assert memory.weights_bytes_per_rank == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("args", "loaded_gib"), [([], 44.9), (dspark(5), 52.4)])
def test_six_layers_of_v41_take_what_vllm_loaded_on_an_h100(desk, args, loaded_gib):
    # That model's layers are of the same kinds as these of the whole one.
    kept = re.compile(r"(?!layers\.)|layers\.(0|1|14|20|24|25)\.")
    groups = [group for group in inventory.contents("v41").groups if kept.match(group.name)]
    # With fewer layers than 26, the last ones would pass for draft layers.
    config = configs.V41 | {"text_config": configs.V41_TEXT | {"num_hidden_layers": 26}}
    contents = Contents(config=config, groups=groups, complete=True)
    report = desk.judge(contents, "--language-model-only", *args, required_nodes=1, facts=H100)
    assert report.memory.weights_bytes_per_rank / GIB == pytest.approx(loaded_gib, rel=0.05)
    assert report.memory.headroom_bytes is None and not report.errors


def test_a_context_that_would_cross_the_guards_floor_is_told_a_shorter_one(desk):
    def judge(context):
        args = ["serve", "{engine_port}", "--context", context]
        unguarded = {"prompt_kib": 8.0, "admission": False}
        return desk.judge(inventory.contents("exl3"), *args, engine="command", settings=unguarded)

    assert "a context of 524,288 tokens" in finding(judge(2**20), "memory-tight").fix
    assert not judge(2**19).findings


def admitted_tokens(plan, idle_gib):
    admission = Admission(plan.common, 1)
    admission.observe(0, int(idle_gib * GIB), 100 * GIB)
    return admission.limit()


def test_the_plan_and_the_gateway_agree_on_the_longest_prompt(desk):
    # Of a Spark's 117 GiB, the weights take 16, the pool 86 and the workspace 8, so the idle server leaves 7.
    # Above the floor of 2.5 GiB, at 8 KiB a token and a tenth more, that is 4.5 * 2**30 / 9,011.2 tokens.
    contents = Contents(groups=[Group("lm_head.weight", "BF16", (2**17, 2**16), 1)], complete=True)
    args = ["--kv-cache-memory-bytes", "86G", "--max-model-len", "1M"]
    case = desk.case(desk.recipe(*args, required_nodes=1, settings={"prompt_kib": 8.0}), contents)
    assert check_recipe(case).memory.prompt_tokens == int(admitted_tokens(case.plan, 7)) == 536_203


def test_the_tensorfold_recipe_admits_the_prompts_that_its_source_bore(desk):
    case = desk.case("deepseek-v4.1-flash", inventory.contents("exl3"))
    verdict = check_recipe(case)
    assert severities(verdict) == {"prompts-limited": "info"} and verdict.memory.fits
    # The source's head had 6.5 GiB after loading. It bore 261K tokens well, and 479K only just.
    assert 400_000 < admitted_tokens(case.plan, 6.5) < 479_000


@pytest.mark.parametrize(("recipe", "model", "reported"), [("", "v4", 407_775), ("-vision", "vision", 413_967)])
def test_v4s_pool_stays_calibrated_to_its_owners_reports(desk, recipe, model, reported):
    """`b12x_bytes` was fitted to the first figure, so only the second is a check of the plan."""
    case = desk.case(f"deepseek-v4-flash{recipe}", inventory.contents(model), ["context=262144"])
    assert check_recipe(case).memory.kv_tokens == pytest.approx(reported, rel=0.1)


def test_a_pool_must_hold_a_requests_windows_too(desk):
    def judge(context):
        return desk.judge(inventory.contents("v4"), "--kv-cache-memory-bytes", "7G", "--max-model-len", context)

    short = finding(judge("1M"), "kv-pool-too-small")
    assert short.severity == "warning"
    assert "kv-pool-too-small" not in severities(judge(re.search(r"context to (\d+)", short.fix)[1]))


@pytest.fixture
def llama(home, tmp_path):
    """15.0 GiB, and 128 KiB of KV cache a token."""
    return contents_of(inventory.write_llama(tmp_path / "llama", layers=32))


@pytest.mark.parametrize(
    ("args", "facts", "expected"),
    [
        (["--gpu-memory-utilization", 0.8], {}, {}),
        (["--gpu-memory-utilization", 0.1], {}, {"memory-fraction-too-low": "error"}),
        (["--gpu-memory-utilization", 0.1, "--quantization", "fp8"], {}, {"memory-fraction-too-low": "warning"}),
        (["--gpu-memory-utilization", 0.1, "--kv-cache-memory-bytes", "16G"], {}, {}),
        (["--gpu-memory-utilization", 0.2], {}, {"kv-pool-too-small": "warning"}),
        (["--gpu-memory-utilization", 0.95], {}, {"memory-tight": "warning"}),
        (["--kv-cache-memory-bytes", "1G", "--max-model-len", 8192], {}, {}),
        (["--kv-cache-memory-bytes", "1G", "--max-model-len", 8193], {}, {"kv-pool-too-small": "error"}),
        (["--kv-cache-memory-bytes", "1G", "--max-model-len", "16K", "--kv-cache-dtype", "fp8"], {}, {}),
        (["--kv-cache-memory-bytes", "1G", "--max-model-len", "auto"], {}, {}),
        (["--kv-cache-memory-bytes", "110G"], {}, {"memory-does-not-fit": "error"}),
        ([], NO_GPU | {"total_bytes": 8 * GIB, "available_bytes": 7 * GIB}, {"memory-does-not-fit": "error"}),
        ([], H100 | {"total_bytes": 8 * GIB, "available_bytes": 7 * GIB}, {}),
        (["--gpu-memory-utilization", 0.8], {"available_bytes": 5 * GIB}, {"memory-tight": "warning"}),
        (["--gpu-memory-utilization", 0.8], {"available_bytes": 5 * GIB, "has_ranks": True}, {}),
    ],
    ids=str,
)
def test_only_known_sizes_make_an_error(desk, llama, args, facts, expected):
    assert severities(desk.judge(llama, *args, required_nodes=1, facts=facts)) == expected


def test_a_suggested_fraction_or_pool_does_fit(desk, llama):
    for flag, value in (("--gpu-memory-utilization", 0.95), ("--kv-cache-memory-bytes", "98G")):
        fix = finding(desk.judge(llama, flag, value, required_nodes=1), "memory-tight").fix
        suggested = re.search(r"(?:fraction of|bytes) (0\.\d+|\d+M)", fix)[1]
        assert not desk.judge(llama, flag, suggested, required_nodes=1).findings


def test_weights_follow_the_type_the_stages_and_copied_kv_heads(desk, llama):
    def weights(*args, nodes=1, **keys):
        return desk.judge(llama, *args, required_nodes=nodes, **keys).memory.weights_bytes_per_rank

    assert weights("--dtype", "float32") == 2 * weights() == 2 * sum(group.size for group in llama.groups)
    assert weights(nodes=2, pipeline_parallel_size=2) == weights() / 2
    copied = sum(group.size for group in llama.groups if re.search("[kv]_proj", group.name))
    assert weights(nodes=16) == pytest.approx((weights() + copied) / 16, rel=1e-3)


def test_a_loader_that_stages_shards_is_warned_of_when_weights_fill_a_spark(desk):
    for model, expected in (("exl3", "warning"), ("v4", None)):
        report = desk.judge(inventory.contents(model), "--load-format", "fastsafetensors")
        assert severities(report).get("loader-staging") == expected

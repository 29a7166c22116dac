"""The catalog's vLLM and SGLang recipes, against their sources and against the engines' own parsers."""

import functools
import re
import tomllib

import pytest

from sparkgap.checks.rules.recipe.drafts import streams_with_a_graph, vllm_graph_sizes
from sparkgap.config import loading
from sparkgap.core.errors import UsageError
from sparkgap.deploy.tuning import candidates
from sparkgap.engines.options import Options
from tests.bed import sglang_source, vllm_source
from tests.data import DATA
from tests.recipes.offline import flags_of, plan_of

ON_VLLM = ["deepseek-v4-flash", "deepseek-v4-flash-vision", "deepseek-v4.1-flash-vllm"]
ON_THREE = "deepseek-v4.1-flash-3x"
ON_SGLANG = ["deepseek-v4-flash-sglang", "deepseek-v4.1-flash-4x"]
ABSENT = None
RDMA = {"NCCL_NET": "IB"}
# The model's own values, spelt out so that a setting can change them.
SAMPLING = {"--override-generation-config.temperature": [1.0], "--override-generation-config.top_p": [1.0]}
DSPARK = {"method": "dspark", "draft_sample_method": "probabilistic", "attention_backend": "B12X"}
GRAPHS = {"cudagraph_mode": "FULL_AND_PIECEWISE", "custom_ops": ["all"]}


def differences(ours, theirs):
    return {name: ours.get(name) for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)}


def against(name, source):
    """What differs from a public recipe in the flags and in the variables, which must be the same on every rank."""
    ours, theirs = plan_of(name), plan_of(source, f"served_name={plan_of(name).served_name}")
    assert ours.recipe.model == theirs.recipe.model
    found = []
    for our, their in zip(ours.ranks, theirs.ranks, strict=True):
        assert our.argv[:2] == their.argv[:2]
        found.append((differences(flags_of(our.argv), flags_of(their.argv)), differences(our.env, their.env)))
    assert all(flags == found[0][0] and env.keys() == found[0][1].keys() for flags, env in found)
    return found[0]


def test_v4_flash_has_the_flags_of_eugrs_recipe(shared):
    flags, env = against("deepseek-v4-flash", shared / "data/recipes/eugr--deepseek-v4-flash-0731.yaml")
    # This copy is older than the image. These five are as eugr's recipe has them since, with no mod.
    assert env == RDMA | {"VLLM_USE_MEGA_AOT_ARTIFACT": "1"}
    assert flags == SAMPLING | {
        "--load-format": ["b12x"],
        "--attention-backend": ["B12X"],
        "--speculative-config": [DSPARK | {"num_speculative_tokens": 5}],
        "--max-cudagraph-capture-size": [48],
        "--compilation-config": [GRAPHS | {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 24, 32, 40, 48]}],
    }


def test_v4_flash_vision_has_the_flags_of_eugrs_recipe(shared):
    flags, env = against("deepseek-v4-flash-vision", shared / "data/recipes/eugr--deepseek-v4-flash-vision-exp.yaml")
    assert env == RDMA
    assert flags == SAMPLING | {
        "--load-format": ["b12x"],
        "--speculative-config": [DSPARK | {"num_speculative_tokens": 3}],
        "--max-cudagraph-capture-size": [8 * (3 + 1)],
        "--compilation-config": [GRAPHS | {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 24, 32]}],
        "--limit-mm-per-prompt": [{"image": 256}],
    }


def test_the_three_spark_recipe_has_the_flags_of_eugrs_recipe(shared):
    flags, env = against(ON_THREE, shared / "data/recipes/eugr--3x-deepseek-v4.1-flash.yaml")
    assert env == RDMA
    assert flags == {
        "--limit-mm-per-prompt": [{"image": 256}],
        "--default-chat-template-kwargs.reasoning_effort": ["high"],
    }


def test_the_four_spark_recipe_has_the_image_flags_and_variables_of_its_source(shared):
    source = shared / "data/recipes/sparkrun--deepseek-v4.1-flash-b12x-dspark-sglang-tp4.yaml"
    ours, theirs = (loading.load(str(each)).recipe for each in ("deepseek-v4.1-flash-4x", source))
    assert (ours.docker_image, ours.model_revision) == (theirs.docker_image, theirs.model_revision)
    flags, env = against("deepseek-v4.1-flash-4x", source)
    assert flags == {
        "--model-type": ABSENT,  # It spares a look at the hub, and the model is a folder here.
        # These are from the launcher of the image's source, which this recipe bypasses.
        "--fp8-gemm-backend": ["flashinfer_cutlass"],
        "--watchdog-timeout": [1800],
        "--min-free-slots-delay": [1],
        "--sleep-on-idle": [],
    }
    suspects = ("SPEC_SYNC_FREE", "SPLIT_COMPACT_GATHER", "L2_PREFETCH_WOA", "EAGER_GLUE")
    assert [env.pop(f"DSV41_{name}") for name in (*suspects, "MXFP8_BACKEND")] == [ABSENT] * 4 + ["b12x"]
    folders = ("DSV41_PACKED_DIR", "STATE_PATH", "B12X_ROCE_CACHE_DIR", "B12X_COMPILE_CACHE_DIR")
    assert all(env.pop(name).startswith("/") for name in folders)
    # Only the source's mod reads these.
    dropped = dict.fromkeys(("EP_SIZE", "DATA_PARALLEL", "PIPELINE_PARALLEL", "CONTEXT_LENGTH"))
    defaults = {"SGLANG_DEFAULT_THINKING": "false", "SGLANG_DSV41_REASONING_EFFORT": "high"}
    assert env == dropped | defaults | RDMA | {"DSV41_MAX_NEW_TOKENS": "32768", "NCCL_CROSS_NIC": "1"}


def test_the_two_spark_sglang_recipe_has_the_image_flags_and_variables_of_its_source():
    source = tomllib.loads((DATA / "v4-flash-on-sglang.toml").read_text())
    for rank in (plan := plan_of("deepseek-v4-flash-sglang")).ranks:
        assert rank.image.startswith(f"{source['image']}@sha256:")
        assert rank.env.items() >= source["env"].items()
        assert differences(flags_of(rank.argv), source["flags"]) == {
            "--model-path": [rank.model_folder],
            "--served-model-name": ["deepseek-v4-flash"],
            "--host": ["127.0.0.1"],
            "--port": [plan.engine_port],
            "--tp-size": [2],
            "--pp-size": [1],
            "--nnodes": [2],
            "--node-rank": [rank.rank],
            "--dist-init-addr": [f"{plan.ranks[0].env['SGLANG_HOST_IP']}:{plan.rendezvous_port}"],
            "--enable-metrics": [],
            "--enable-cache-report": [],
            **({} if rank.rank else {"--config": ["/run/sparkgap/api-key.yaml"]}),
            "--tool-call-parser": ["deepseekv4"],
            "--speculative-dspark-block-size": [5],  # the checkpoint's own
            # The source's launch script has these; its README leaves them out.
            "--trust-remote-code": [],
            "--reasoning-parser": ["deepseek-v4"],
            "--default-chat-template-kwargs": [{"thinking": False}],
        }


@pytest.mark.parametrize("name", [*ON_VLLM, ON_THREE, *ON_SGLANG])
def test_a_recipe_is_pinned_listens_everywhere_and_says_where_it_is_from(name):
    plan = plan_of(name)
    recipe = plan.recipe
    revisions = [recipe.model_revision, *(each.revision for each in recipe.inputs.values())]
    assert all(re.fullmatch("[0-9a-f]{40}", revision) for revision in revisions)
    assert re.search("@sha256:[0-9a-f]{64}$" if not recipe.plugin else r":v0\.36\.0$", recipe.docker_image)
    assert (plan.common.host, plan.common.needs_key) == ("0.0.0.0", True)
    assert recipe.source and recipe.run_on and (recipe.published or recipe.plugin)
    assert recipe.settings.keys() >= {"context", "parallel", "thinking", "reasoning_effort", "drafts"}


@pytest.mark.parametrize("name", ["deepseek-v4-flash", "deepseek-v4-flash-vision"])
def test_vllms_graphs_follow_the_streams_and_drafts(name):
    flags = flags_of(plan_of(name, "parallel=7", "drafts=4", "context=65536").ranks[1].argv)
    assert (flags["--max-cudagraph-capture-size"], flags["--max-model-len"]) == ([35], [65536])
    assert flags["--compilation-config"][0]["cudagraph_capture_sizes"] == [1, 2, 4, 8, 16, 24, 32, 35]
    flags = flags_of(plan_of(name, "parallel=7", "drafts=0").ranks[1].argv)
    assert (flags["--max-cudagraph-capture-size"], "--speculative-config" in flags) == ([7], False)


def test_the_four_spark_images_adapters_follow_the_flags():
    for rank in plan_of("deepseek-v4.1-flash-4x", "parallel=6", "drafts=4").ranks:
        flags = flags_of(rank.argv)
        assert [flags["--cuda-graph-max-bs-decode"], flags["--speculative-dspark-block-size"]] == [[6], [4]]
        assert [rank.env["CUDA_GRAPH_MAX_BS_DECODE"], rank.env["DSPARK_BLOCK_SIZE"]] == ["6", "4"]


@pytest.mark.engine
@pytest.mark.parametrize("name", ON_VLLM)
def test_vllms_own_parser_reads_the_flags_as_meant(name):
    """eugr's image has a fork of vLLM, but of its flags only some values are the fork's own."""
    given = ["thinking=off", "reasoning_effort=low", "temperature=0.6", "top_p=0.9", "top_k=20", "max_tokens=4096"]
    plan = plan_of(name, *given, "context=65536", "parallel=3", "drafts=4")
    for rank in plan.ranks:
        parsed = vllm_source.parse_serve_arguments(rank.argv[2:])
        wanted = {"model_tag": rank.model_folder, "served_model_name": [plan.served_name], "headless": rank.rank > 0}
        wanted |= {"tensor_parallel_size": 2, "nnodes": 2, "node_rank": rank.rank, "master_port": plan.rendezvous_port}
        wanted |= {"master_addr": plan.ranks[0].env["VLLM_HOST_IP"], "distributed_executor_backend": "mp"}
        wanted |= {"max_model_len": 65536, "max_num_seqs": 3}
        wanted["default_chat_template_kwargs"] = {"thinking": False, "reasoning_effort": "low"}
        wanted["override_generation_config"] = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "max_new_tokens": 4096}
        assert {key: parsed[key] for key in wanted} == wanted
        assert parsed["speculative_config"]["num_speculative_tokens"] == 4
    assert vllm_source.parse_serve_arguments(plan_of(name).ranks[0].argv[2:])["enable_prefix_caching"]


@pytest.mark.engine
@pytest.mark.parametrize("drafts", [0, 3, 4, 5])
def test_vllm_captures_the_graphs_that_the_recipe_and_the_rule_expect(drafts):
    for streams in (1, 3, 6, 7, 8, 45):
        flags = flags_of(plan_of("deepseek-v4-flash", f"parallel={streams}", f"drafts={drafts}").ranks[0].argv)
        (rows,), (config,) = flags["--max-cudagraph-capture-size"], flags["--compilation-config"]
        captured = functools.partial(vllm_source.streams_with_a_graph, streams, drafts, max_cudagraph_capture_size=rows)
        assert captured(cudagraph_capture_sizes=config["cudagraph_capture_sizes"]) == streams
        for mode in ("balanced", "interactivity"):
            options = Options([f"--max-cudagraph-capture-size={rows}", f"--performance-mode={mode}"], {})
            assert captured(mode) == streams_with_a_graph(vllm_graph_sizes(options), drafts)


@pytest.mark.engine
def test_the_plugins_recipe_gives_vllm_what_the_plugin_needs():
    (_, rank) = plan_of("deepseek-v4.1-flash-vllm").ranks
    parsed = vllm_source.parse_serve_arguments(rank.argv[2:])
    assert (parsed["load_format"], parsed["quantization"]) == ("sparkgap", None)
    assert parsed["model_loader_extra_config"]["engram"] in rank.local_folders
    assert parsed["kernel_config"]["sparse_indexer_topk_backend"] == "per_row"
    assert parsed["model_loader_extra_config"]["fit_cache"] and parsed["enable_extensible_kv_cache"] is False
    assert (parsed["max_model_len"], parsed["kv_cache_memory_bytes"]) == (2**20, None)
    changed = plan_of("deepseek-v4.1-flash-vllm", "kv_cache=3G", "warm_up=off", "draft_sampling=probabilistic").ranks[1]
    changed = vllm_source.parse_serve_arguments(changed.argv[2:])
    assert (changed["kv_cache_memory_bytes"], changed["kernel_config"]["enable_jit_warmup"]) == (3 * 2**30, False)
    assert changed["speculative_config"]["draft_sample_method"] == "probabilistic"
    assert parsed["reasoning_effort_map"] == {"minimal": "low", "medium": "high"}
    assert 0 < parsed["long_prefill_token_threshold"] < parsed["max_num_batched_tokens"]
    levers = "unpack_dense", "tail_skip", "in_place", "bulk_load", "fused_decode"
    assert all(parsed["model_loader_extra_config"][key] is True for key in levers)
    assert parsed["encoder_cache_size"] < parsed["max_num_batched_tokens"]
    assert parsed["kv_transfer_config"] is None
    (_, rank) = plan_of("deepseek-v4.1-flash-vllm", "disk_cache=16").ranks
    kept = vllm_source.parse_serve_arguments(rank.argv[2:])["kv_transfer_config"]["kv_connector_extra_config"]
    assert kept["gib"] == 16 and f"{kept['folder']}:{kept['folder']}:rw" in rank.command


@pytest.mark.engine
@pytest.mark.parametrize("name", ON_SGLANG)
def test_sglangs_own_parser_reads_the_flags_as_meant(name):
    argv = plan_of(name, "context=65536", "parallel=3", "drafts=4").ranks[1].argv[2:]
    assert flags_of(argv).keys() <= sglang_source.flags().keys()
    # Only the preview image has that backend.
    parsed = sglang_source.parse(["auto" if word == "b12x" else word for word in argv])
    wanted = {"context_length": 65536, "max_running_requests": 3, "cuda_graph_max_bs_decode": 3, "node_rank": 1}
    wanted |= {"speculative_algorithm": "DSPARK", "speculative_dspark_block_size": 4}
    assert {key: parsed[key] for key in wanted} == wanted


def test_tune_can_turn_off_every_setting_of_the_speed_page():
    off = """engram_overlap=false engram_repack=false engram_threads=1 engram_cache_mib=0 unpack_dense=false
        tail_skip=false step_tokens=4096 in_place=false full_steps=false fast_start=false disk_cache=0
        fused_decode=false confident_drafts=false copy_drafts=0 markov_screen=false""".split()  # noqa: SIM905
    space = candidates(plan_of("deepseek-v4.1-flash-vllm"), off)
    assert [f"{name}={value}" for name, (value,) in space.items()] == off


def test_tune_tries_all_the_values_of_a_setting_that_is_named_twice():
    space = candidates(plan_of("deepseek-v4.1-flash-vllm"), ["drafts=1", "drafts=2", "drafts"])
    assert space == {"drafts": ["1", "2", "3", "4", "5"]}


@pytest.mark.parametrize(
    ("wanted", "fix"),
    [
        ("kv_cache=3G", "only its own numbers, switches and choices"),
        ("disk_cach=16", "did you mean `disk_cache`"),
        ("fast_start", "--try fast_start=true,false"),
        ("draft_sampling", "probabilistic"),
    ],
)
def test_tune_says_what_to_try_instead(wanted, fix):
    with pytest.raises(UsageError) as raised:
        candidates(plan_of("deepseek-v4.1-flash-vllm"), [wanted])
    assert fix in raised.value.fix


def test_each_node_repacks_its_own_engram_columns_once_whatever_the_pack():
    def folders(*settings):
        plan = plan_of("deepseek-v4.1-flash-vllm", *settings)
        return [flags_of(rank.argv)["--model-loader-extra-config.engram"][0] for rank in plan.ranks]

    head, worker = folders()
    assert head != worker and "/derived/repacked-" in head and folders("pack=org/other@main") == [head, worker]
    assert all("models--deepseek-ai--" in folder for folder in folders("engram_repack=off"))

import asyncio
import json
import re
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sparkgap.checkpoint.contents import Contents, Group
from sparkgap.checks.run import check_recipe, run_checks
from sparkgap.config.loading import catalog_names
from sparkgap.engines.options import QUANTITIES, spellings
from sparkgap.plan.jobs import find_jobs
from tests.bed.head import CHECKOUT
from tests.checks import inventory
from tests.checks.cases import dspark, finding, severities

SGLANG = {"engine": "sglang"}
IMAGE = {"docker_image": "org/image:1"}
PLUGIN, ENGRAM = ["--load-format", "sparkgap"], ["--model-loader-extra-config", '{"engram": "/nvme/tables"}']
V4_PARSERS = ["--tool-call-parser", "deepseek_v4", "--enable-auto-tool-choice", "--reasoning-parser", "deepseek_v4"]


@pytest.mark.parametrize(
    ("args", "keys", "expected"),
    [
        ([], {}, {}),
        ([], {"tensor_parallel_size": 4}, {"ranks-exceed-gpus": "error"}),
        (["--gpu-memory-utilization", "85"], {}, {"value-out-of-range": "error"}),
        (["--gpu_memory_utilization=0"], {}, {"value-out-of-range": "error"}),
        (["--max-num-seqs", "-4"], {}, {"value-out-of-range": "error"}),
        (["--max-num-seqs", "--enforce-eager"], {}, {"value-out-of-range": "error"}),
        (["--max-num-seqs", "64", "--max-num-batched-tokens", "32"], {}, {"value-out-of-range": "error"}),
        (dspark(0), {}, {"value-out-of-range": "error"}),
        (["--max-model-len", "-1", "--kv-cache-memory-bytes", "0.5g"], {}, {}),
        (["--kv-cache-memory-bytes", "16.1g"], {}, {}),
        (["--kv-cache-memory-bytes", "16.1G"], {}, {"value-out-of-range": "error"}),
        (["--context-length", "128Ki", "--max-total-tokens", "1.5M"], SGLANG, {}),
        (["--override-generation-config.top_p=2"], {}, {"value-out-of-range": "warning"}),
        (["--enable-auto-tool-choice", "--tool-call", "hermes"], {}, {}),
        (["--max-model-len", "auto", "--max-num-batched-tokens", "8K"], {}, {}),
        ([], SGLANG | {"env": {"MEM_FRACTION_STATIC": "1.5"}}, {"value-out-of-range": "warning"}),
        ([], SGLANG | {"env": {"TP_SIZE": "4"}}, {"values-disagree": "warning"}),
        (["--context-length", "4096"], SGLANG | {"env": {"CONTEXT_LENGTH": "8192"}}, {"values-disagree": "warning"}),
        (["--max-num-seqs", "4", "--max_num_seqs=8"], {}, {"flag-repeated": "warning"}),
        (["--enable-prefix-caching", "--no-enable-prefix-caching"], {}, {"flag-repeated": "warning"}),
        (["--trust-remote-code", "--trust-remote-code"], {}, {"flag-repeated": "info"}),
        (["--middleware", "a.A", "--middleware", "b.B", "-cc.mode=0", "-cc.backend=eager"], {}, {}),
        (["\u2013max-model-len", "8192"], {}, {"typographic-dash": "error"}),
        (["--max\u2011model\u2011len=8192"], {}, {"typographic-dash": "error"}),
        (["-\u2014tp", "2"], SGLANG, {"typographic-dash": "error"}),
        (["--greeting", "\u2014 hello", "--name", "a\u2013b", "--x=\u2013y", "-\u00e9"], {}, {}),
        (["--moe-backend", "b12x", "-ep"], {}, {"backend-refuses-layout": "warning"}),
        (["--enable-expert-parallel"], {"env": {"VLLM_USE_B12X_MOE": "1"}}, {"backend-refuses-layout": "warning"}),
        (["--attention-backend", "B12X", "--moe-backend", "marlin", "-ep"], {}, {}),
        (["--moe-backend", "b12x", "--enable-expert-parallel"], SGLANG, {}),
        (["--enable-auto-tool-choice"], {}, {"tool-parser-needed": "error"}),
        (["--tool-call-parser", "hermes"], {}, {"tool-choice-off": "warning"}),
        (["--limit-mm-per-prompt", '{"image":4}'], {}, {"few-images": "info"}),
        ([], {"docker_image": "host:5000/image"}, {"moving-tag": "warning"}),
        ([], {"docker_image": "org/image:latest"}, {"moving-tag": "warning"}),
        ([], {"docker_image": "org/image:nightly-20261006"}, {"moving-tag": "info"}),
        ([], {"docker_image": f"org/image:latest@sha256:{'0' * 64}"}, {}),
        ([], {"model": "org/model"}, {"moving-revision": "info"}),
        (["--max-num-seqs", 6, "--max-cudagraph-capture-size", 24, *dspark(3)], {}, {}),
        (["--max-num-seqs", 6, "--max-cudagraph-capture-size", 24, *dspark(5)], {}, {"graphs-too-small": "warning"}),
        (["--max-num-seqs", 6, "--max-cudagraph-capture-size", 36, *dspark(5)], {}, {"graphs-too-small": "warning"}),
        (["--max-num-seqs", 6, "--max-cudagraph-capture-size", 32, *dspark(4)], {}, {"graphs-too-small": "warning"}),
        (["--max-num-seqs", 6, "--max-cudagraph-capture-size", 40, *dspark(5)], {}, {}),
        (["--max-num-seqs", 6, "-cc", '{"cudagraph_capture_sizes":[8,36]}', *dspark(5)], {}, {}),
        (["--max-num-seqs", 6, "-cc", '{"cudagraph_capture_sizes":[1,2,4]}'], {}, {"graphs-too-small": "warning"}),
        (["--max-running-requests", 16, "--cuda-graph-max-bs", 8], SGLANG, {"graphs-too-small": "warning"}),
    ],
    ids=str,
)
def test_what_a_recipe_alone_shows(desk, args, keys, expected):
    assert severities(desk.judge(None, *args, **keys)) == expected


def test_only_the_user_can_turn_the_key_off(desk):
    recipe = desk.recipe(settings={"host": "0.0.0.0", "api_key": "off"})
    for asked, needs_key, found in (([], True, {"key-stays-on": "warning"}), (["api_key=off"], False, {})):
        case = desk.case(recipe, settings=asked)
        assert (case.plan.common.needs_key, severities(check_recipe(case))) == (needs_key, found)
    tuned = desk.recipe(settings={"api_key": {"default": "on", "tune": ["off"]}})
    assert "cannot be tuned" in desk.run("check", tuned, "--sparks", 2, status=1)
    foreign = (
        "model: a/b\ndefaults: {api_key: 'off', host: 0.0.0.0}\ncommand: vllm serve a/b --host {host} -x {api_key}"
    )
    (path := desk.folder / "foreign.yaml").write_text(foreign)
    assert desk.case(path, settings=["host=0.0.0.0"]).plan.common.needs_key


def test_ranks_that_are_told_different_values_are_found(desk):
    report = desk.judge(None, "serve", "{engine_port}", "--streams", "1{rank}", engine="command")
    assert "--streams 10 and --streams 11" in finding(report, "values-disagree").message


def test_the_family_is_known_by_name_when_the_hub_is_out_of_reach(desk):
    report = desk.judge(None, *V4_PARSERS[:3], model="deepseek-ai/DeepSeek-V4.1-Flash")
    assert finding(report, "parser-mismatch").fix == "use --tool-call-parser deepseek_v41."
    assert finding(report, "parser-missing").fix == "add --reasoning-parser deepseek_v41."


FOUR, THREE = {"required_nodes": 4}, {"required_nodes": 3}
MHC = {"env": {"VLLM_USE_B12X_MHC": "1"}}
EXPANDABLE = {"env": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}}
LONG = ["--max-model-len", 2**20 + 1]


@pytest.mark.parametrize(
    ("model", "args", "keys", "name", "severity"),
    [
        ("v4", [], THREE, "heads-not-divisible", "error"),
        ("v4", [], THREE | {"pipeline_parallel_size": 3}, "heads-not-divisible", None),
        ("v41", ["--attention-backend", "b12x"], THREE, "heads-not-divisible", "warning"),
        ("v4", ["--hf-overrides", '{"num_attention_heads":72,"o_groups":9}'], THREE, "heads-not-divisible", None),
        ("v4", ["--enable-expert-parallel"], THREE, "experts-not-divisible", "error"),
        ("v41", ["--ep-size", 3], THREE | SGLANG, "experts-not-divisible", None),
        ("v41", ["-ep", *dspark(5)], THREE, "experts-not-divisible", "warning"),
        ("exl3", [], FOUR, "exl3-block-split", "error"),
        ("exl3", [], {}, "exl3-block-split", None),
        ("v41", [], FOUR, "exl3-block-split", None),
        ("exl3", [], {}, "engram-missing", "warning"),
        ("exl3", PLUGIN, {}, "engram-missing", "warning"),
        ("exl3", [*PLUGIN, *ENGRAM], {}, "engram-missing", None),
        ("exl3", [*PLUGIN, ENGRAM[0], '{"engram": "/tables", "engram_in_memory": true}'], {}, "engram-missing", None),
        ("exl3", PLUGIN, {}, "plugin-incomplete", "warning"),
        ("exl3", [], {"plugin": True}, "plugin-incomplete", "warning"),
        ("exl3", PLUGIN, {"plugin": True}, "plugin-incomplete", None),
        ("exl3", PLUGIN, {"pipeline_parallel_size": 2}, "plugin-pipeline", "error"),
        ("exl3", [], {"pipeline_parallel_size": 2}, "plugin-pipeline", None),
        ("exl3", [*PLUGIN, "--block-size", 128], {}, "plugin-block-size", "warning"),
        ("exl3", [*PLUGIN, "--block-size", 64], {}, "plugin-block-size", None),
        ("exl3", [*PLUGIN, *ENGRAM], {}, "engram-not-mounted", None),
        ("exl3", [*PLUGIN, *ENGRAM], IMAGE, "engram-not-mounted", "warning"),
        ("exl3", [*PLUGIN, *ENGRAM], IMAGE | {"container_options": ["-v", "/a:/nvme:ro"]}, "engram-not-mounted", None),
        ("v4", ["--max-model-len", "1M"], {}, "context-too-long", None),
        ("v4", LONG, {}, "context-too-long", "error"),
        ("v4", LONG, {"env": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}}, "context-too-long", "warning"),
        ("v4", [*LONG, "--hf-config-path", "/other"], {}, "context-too-long", "warning"),
        ("v4", ["--config", "/more.yaml"], THREE, "heads-not-divisible", "warning"),
        ("v41", [], SGLANG | {"env": {"CONTEXT_LENGTH": "2000000"}}, "context-too-long", "error"),
        ("v4", V4_PARSERS, {}, "parser-mismatch", None),
        ("v41", V4_PARSERS, {}, "parser-mismatch", "warning"),
        ("v4", V4_PARSERS[:2], SGLANG, "parser-mismatch", "warning"),
        ("vision", [], MHC, "mhc-epsilon", "warning"),
        ("vision", [], MHC | {"docker_image": "org/b12x:nightly-20260904"}, "mhc-epsilon", "warning"),
        ("vision", [], MHC | {"docker_image": "org/b12x:nightly-20261006"}, "mhc-epsilon", "info"),
        ("vision", [], {"env": {"VLLM_USE_B12X_MHC": "0"}}, "mhc-epsilon", None),
        ("v4", [], MHC, "mhc-epsilon", None),
        ("v41", [], SGLANG | EXPANDABLE, "expandable-segments", "warning"),
        ("v4", [], SGLANG | EXPANDABLE, "expandable-segments", None),
        ("vision", dspark(5), {}, "draft-length", "warning"),
        ("vision", dspark(3), {}, "draft-length", None),
        ("v4", dspark(5), {}, "draft-length", None),
        ("v4", dspark(7), {}, "draft-length", "warning"),
        ("v4", dspark(3), {}, "draft-length", "warning"),
        ("v41", dspark(5), {}, "draft-length", None),
        ("v4", [*dspark(5), "--max-num-seqs", 11], {}, "verify-batch-hang", "warning"),
        ("v4", [*dspark(7), "--max-num-seqs", 8], {}, "verify-batch-hang", None),
        ("vision", dspark(3, enable_adaptive_verification=True), {}, "adaptive-verification", "warning"),
        ("exl3", dspark(5), {}, "drafter-types", None),
    ],
    ids=str,
)
def test_what_the_checkpoint_shows(desk, model, args, keys, name, severity):
    assert severities(desk.judge(inventory.contents(model), *args, **keys)).get(name) == severity


@pytest.mark.parametrize(
    ("expert_width", "args", "expected"),
    [
        (1408, PLUGIN, set()),
        (128, PLUGIN, {"exl3-block-split"}),
        (1408, [], {"exl3-block-split", "plugin-incomplete"}),
    ],
)
def test_the_plugin_cuts_other_models_unevenly(desk, expert_width, args, expected):
    trellis = next(group for group in inventory.contents("exl3").groups if group.name.endswith(".trellis"))
    widths = {"mlp.up_proj": 11008 + 128, "mlp.experts.0.up_proj": expert_width}
    groups = [trellis._replace(name=f"model.layers.0.{n}.trellis", shape=(256, w // 16, 48)) for n, w in widths.items()]
    config = {"model_type": "glm4_moe", "quantization_config": {"quant_method": "exl3"}}
    found = severities(desk.judge(Contents(config=config, groups=groups), *args, plugin=True))
    assert found.keys() & {"exl3-block-split", "plugin-incomplete"} == expected


def test_a_drafter_that_was_dropped_or_widened_is_found(desk):
    whole = inventory.contents("exl3")
    dropped = [group for group in whole.groups if not group.name.startswith("mtp.")]
    widened = [group._replace(dtype="F32") if "mtp.0.ffn.gate" in group.name else group for group in whole.groups]
    for groups, name, severity in ((dropped, "drafter-missing", "error"), (widened, "drafter-types", "warning")):
        changed = replace(whole, groups=groups)
        assert finding(desk.judge(changed, *dspark(5)), name).severity == severity
        assert name not in severities(desk.judge(changed))


def test_a_pack_that_the_published_image_cannot_convert_is_refused_before_its_download(desk):
    stock = inventory.contents("exl3")
    bf16 = replace(stock, groups=[g._replace(dtype="BF16") if "weights_proj" in g.name else g for g in stock.groups])
    reports = [
        check_recipe(desk.case("deepseek-v4.1-flash", contents, settings))
        for contents, settings in ((bf16, []), (stock, []), (bf16, ["image=me/later:1"]))
    ]
    assert [severities(report).get("pack-not-convertible") for report in reports] == ["error", None, None]
    suggested = re.search(r"room for ([\d,]+) prompt", finding(reports[1], "prompts-limited").message)[1]
    assert int(suggested.replace(",", "")) % 4096 == 0


def test_a_context_that_rope_scaling_extends_is_no_error(desk):
    contents = Contents(config={"text_config": {"max_position_embeddings": 262144}})
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 262144}
    extended = ["--hf-overrides", json.dumps({"text_config": {"rope_parameters": rope}})]
    assert severities(desk.judge(contents, "--max-model-len", "512K")) == {"context-too-long": "error"}
    assert severities(desk.judge(contents, "--max-model-len", "512K", *extended)) == {}
    by_layer = Contents(config={"max_position_embeddings": 262144, "rope_parameters": {"full_attention": rope}})
    assert severities(desk.judge(by_layer, "--max-model-len", "512K")) == {}


def test_a_million_is_what_the_engine_takes_it_for(desk):
    contents = Contents(config={"max_position_embeddings": 1_010_000})
    assert severities(desk.judge(contents, "--context-length", "1M", **SGLANG)) == {}
    assert severities(desk.judge(contents, "--max-model-len", "1M")) == {"context-too-long": "error"}


def test_deeply_nested_overrides_are_borne(desk):
    nested = '{"a":' * 700 + "1" + "}" * 700
    assert not desk.judge(Contents(config=json.loads(nested)), "--hf-overrides", nested).findings


def checkpoint_of(name):
    """The stock checkpoint that a recipe's model is, or is a copy of."""
    kinds = {"exl3|tensorfold": "exl3", r"v4\.1": "v41", "vision-exp": "vision", "deepseek-v4": "v4"}
    kind = next((kind for sign, kind in kinds.items() if re.search(sign, name.lower())), None)
    return kind and inventory.contents(kind)


@pytest.mark.parametrize("name", catalog_names())
def test_a_catalog_recipe_gives_no_error_on_healthy_sparks(desk, name):
    assert desk.check(name, "--sparks", 4, status=0)["ok"]
    report = check_recipe(desk.case(name, checkpoint_of(desk.case(name).recipe.model)))
    assert not report.errors
    assert report.memory or name == "starter"


def test_a_recipe_may_repeat_the_engines_socket_in_one_word(desk):
    plain = desk.judge(None, docker_image="a/b:1")
    assert desk.judge(None, "--uds=/run/sparkgap/socket", docker_image="a/b:1").findings == plain.findings


def test_no_public_recipe_gives_a_false_error(desk, shared):
    paths = [path for path in sorted((shared / "data/recipes").iterdir()) if path.suffix != ".tsv"]
    assert len(paths) == 34
    for path in paths:
        if "llama-cpp" in path.name or "tensorfold" in path.name:  # runtimes that are not imported
            assert "cannot be imported" in desk.check(path, "--sparks", 8, status=1)["findings"][0]["message"]
            continue
        case = desk.case(path)
        case = replace(case, contents=checkpoint_of(case.recipe.model) or Contents())
        errors = (
            asyncio.run(run_checks(case.survey, case.plan, find_jobs(case.survey, case.plan), [], False, None)).errors
            + check_recipe(case).errors
        )
        # Those that need a mod or a build of their launcher's truly cannot start.
        assert set(errors) <= set(case.survey.recipe_file.unsupported), path.name


def test_a_recipe_that_says_it_is_blocked_is_a_warning(desk, shared):
    case = desk.case(shared / "data/recipes/launcher--dsv4-flash-vision-eugr.toml", inventory.contents("vision"))
    warnings = {each.id: each.message for each in check_recipe(case).findings if each.severity == "warning"}
    assert warnings.keys() == {"recipe-blocked", "adaptive-verification"}
    assert "`aligner`" in warnings["recipe-blocked"]


SOURCES = "".join(path.read_text() for path in (CHECKOUT / "src/sparkgap/checkpoint").glob("s*.py"))
ODD = st.sampled_from([0, -1, 1, 3, 64, 10**30, 0.5, 1e308, True, None, "", "x", [], [1], {}, {"factor": 1e308}])
KEYS = st.sampled_from(sorted(set(re.findall(r'"([a-z]+_[a-z_]+)"', SOURCES)) | {"layer_types", "kv_lora_rank"}))
SPELLINGS = st.sampled_from([word for each in QUANTITIES for word in spellings(each) if "." in word or "max" in word])


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(KEYS, ODD, max_size=12), st.dictionaries(SPELLINGS, ODD, max_size=4))
def test_no_configuration_or_value_ends_in_a_traceback(desk, config, flags):
    groups = [
        Group("layers.0.ffn.experts.N.w1.trellis", "I16", (8, 8, 48), 4),
        Group("x.k_proj.weight", "F32", (0, 0), 1),
    ]
    args = [f"{flag}={json.dumps(value)}" for flag, value in flags.items()]
    report = desk.judge(Contents(config=config, groups=groups, complete=True), *args)
    assert all(each.message and each.fix for each in report.findings)
    assert report.memory.weights_bytes_per_rank > 0


@pytest.mark.parametrize("sparks", [2, 3])
def test_a_dry_run_says_when_its_stock_sparks_share_a_switch(desk, sparks):
    shown = desk.run("up", desk.recipe(required_nodes=sparks), "--dry-run", f"--sparks={sparks}", status=0)
    assert ("share a switch" in shown) == (sparks == 3)


def test_a_yaml_recipe_is_told_to_pin_its_own_key(desk):
    for digest, fixes in (("", ["add its digest to `container`, as NAME:TAG@sha256:..."]), (f"@sha256:{'0' * 64}", [])):
        (path := desk.folder / "a.yaml").write_text(f"model: a/b\ncontainer: o/i:1{digest}\ncommand: vllm serve a/b")
        assert [each.fix for each in check_recipe(desk.case(path)).findings if each.id == "moving-tag"] == fixes

"""Recipes that are built for a model: from real lists of tensors, on stock Sparks, in this process."""

import json
import tomllib
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkgap.checkpoint.contents import Contents, Group
from sparkgap.checkpoint.files import Checkpoint
from sparkgap.checks.context import RecipeContext
from sparkgap.checks.run import check_recipe
from sparkgap.cluster.stock import stock_spark
from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.builder.build import build
from sparkgap.deploy.builder.knowledge import first_match, knowledge
from sparkgap.deploy.builder.model import Model
from sparkgap.deploy.survey import on_stock_sparks
from sparkgap.node.partial import ModelFile
from sparkgap.plan.planner import make_plan
from tests.bed import vllm_source
from tests.checks import inventory
from tests.recipes.offline import flags_of

GIB = 2**30
SPARK = stock_spark(0)
LAPTOP = replace(SPARK, gpus=[], total_bytes=16 * GIB, available_bytes=15 * GIB)
OPENS = "{% if add_generation_prompt %}assistant"
HERMES = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
QWEN_RANKER = {"modules.json": "LogitScore", "chat_template.jinja": "<Query> <Document>"}


def hub_model(contents, name="org/model", texts=None):
    return Model(name, Checkpoint(model=name, revision="c" * 40), contents, texts or {})


def llama(gib=15, name="org/model", texts=None, template=OPENS, **changes):
    """A token of its cache takes 128 KiB."""
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 4096, "vocab_size": 1000}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 32}
    config |= {"max_position_embeddings": 131072, **changes}
    groups = [Group("model.layers.0.mlp.up_proj.weight", "BF16", (1024, int(gib * GIB) // 2048), 1)]
    texts = {"tokenizer_config.json": json.dumps({"chat_template": template})} | (texts or {})
    return hub_model(Contents(config, groups, complete=True), name, texts)


def built(model, nodes=4, *assignments, machine=SPARK):
    """The recipe, its plan, and what `check` makes of them."""
    request = Request.of(model.source, list(assignments))
    recipe_file = build(request, model, machine, nodes)
    inputs = {name: Checkpoint(model=each.hub, revision="1") for name, each in recipe_file.recipe.inputs.items()}
    survey = on_stock_sparks(LaunchSpec.of(request, recipe_file), "", {"model": model.checkpoint} | inputs, {})
    plan = make_plan(survey)
    return recipe_file, plan, check_recipe(RecipeContext(survey, plan, model.contents))


def flags(model, *more, **machine):
    return flags_of(built(model, *more, **machine)[1].ranks[0].argv)


def complaints(report):
    return [each.id for each in report.findings if each.severity != "info"]


@pytest.mark.parametrize(
    ("checkpoint", "like"),
    [
        ("exl3", "deepseek-v4.1-flash-vllm"),
        ("v41", "deepseek-v4.1-flash-3x"),
        ("v4", "deepseek-v4-flash"),
        ("vision", "deepseek-v4-flash-vision"),
    ],
)
def test_a_published_checkpoint_gets_the_catalogs_nodes_and_image_and_passes_check(checkpoint, like):
    model, theirs = hub_model(inventory.contents(checkpoint), "me/Mine-1017"), loading.load(like).recipe
    recipe_file, plan, report = built(model)
    ours = recipe_file.recipe
    assert (ours.nodes, ours.docker_image, ours.plugin) == (theirs.nodes, theirs.docker_image, theirs.plugin)
    assert (complaints(report), report.memory.fits, recipe_file.unsupported) == ([], True, [])
    assert (plan.served_name, ours.model_revision, ours.published) == ("me/Mine-1017", "c" * 40, [])
    assert "--trust-remote-code" not in plan.ranks[0].argv
    with pytest.raises(SparkgapError, match=f"needs {theirs.nodes} Sparks, and the cluster has {theirs.nodes - 1}"):
        built(model, theirs.nodes - 1)


def test_a_context_that_three_sparks_cannot_hold_takes_the_recipe_for_four():
    recipe_file, _, report = built(hub_model(inventory.contents("v41")), 4, "context=1048576")
    assert (recipe_file.recipe.engine, recipe_file.recipe.nodes, report.errors) == ("sglang", 4, [])


@pytest.mark.parametrize(
    ("name", "card", "release", "warned"),
    [
        ("me/DeepSeek-V4.1-Flash-exl3", "", "DeepSeek-V4.1-Flash", False),
        ("me/pack", "---\nbase_model:\n- deepseek-ai/DeepSeek-V4.1-Flash-1017\n", "DeepSeek-V4.1-Flash-1017", False),
        ("me/pack", "", "DeepSeek-V4.1-Flash-1017", True),
    ],
)
def test_a_pack_gets_the_engram_tables_of_its_own_release(name, card, release, warned):
    recipe_file = built(hub_model(inventory.contents("exl3"), name, {"README.md": card}))[0]
    assert recipe_file.recipe.inputs["engram"].hub == f"deepseek-ai/{release}"
    assert bool(recipe_file.unsupported) == warned


def test_a_pack_with_its_own_tables_and_no_drafter_downloads_none_and_drafts_nothing():
    pack, native = inventory.contents("exl3"), inventory.contents("v41")
    groups = [group for group in pack.groups if not group.name.startswith("mtp")]
    groups += [group for group in native.groups if ".engram.embed." in group.name]
    recipe_file, plan, report = built(hub_model(replace(pack, groups=groups)))
    assert (recipe_file.recipe.inputs, plan.settings["drafts"], complaints(report)) == ({}, 0, [])


@pytest.mark.parametrize(
    ("gib", "cluster", "tensor", "stages"), [(15, 4, 1, 1), (150, 4, 2, 1), (250, 4, 4, 1), (250, 3, 1, 3)]
)
def test_a_model_takes_the_fewest_nodes_and_a_pipeline_only_if_it_must(gib, cluster, tensor, stages):
    recipe_file, plan, report = built(llama(gib), cluster)
    assert (plan.recipe.tensor_ranks, plan.recipe.pipeline_parallel_size, complaints(report)) == (tensor, stages, [])
    assert tomllib.loads(recipe_file.file.text)["model"] == "org/model"


def test_the_context_is_the_longest_that_the_memory_plan_allows():
    _, plan, report = built(llama(95), 1)
    assert 0.9 * report.memory.kv_tokens < plan.settings["context"] <= report.memory.kv_tokens < 131072
    assert built(llama(95), 2, "context=131072")[1].recipe.nodes == 2
    with pytest.raises(SparkgapError, match="needs 2 Sparks for a context of 131,072"):
        built(llama(95), 1, "context=131072")
    with pytest.raises(SparkgapError, match="at most 131072"):
        built(llama(95), 1, "context=2000000")


def test_a_short_context_is_taken_only_if_there_is_no_further_node():
    assert built(llama(102), 1)[1].settings["context"] == 12288
    assert built(llama(102), 2)[1].settings["context"] == 131072


def test_a_scaled_context_is_not_stretched_past_what_vllm_accepts():
    rope = {"rope_type": "llama3", "factor": 32, "original_max_position_embeddings": 8192}
    assert flags(llama(2, rope_scaling=rope))["--max-model-len"] == [131072]


def test_a_small_model_leaves_room_and_a_smaller_spark_is_not_overfilled():
    assert built(llama(2, max_position_embeddings=8192))[2].memory.headroom_bytes > 90 * GIB
    small = replace(SPARK, total_bytes=58 * GIB, available_bytes=53 * GIB)
    assert 0.7 < flags(llama(15), 1, machine=small)["--gpu-memory-utilization"][0] <= (53 - 7.5) / 58


def test_a_model_that_cannot_fit_is_refused_with_the_sparks_that_it_needs():
    with pytest.raises(SparkgapError, match="needs 7 Sparks, and the cluster has 2"):
        built(llama(700), 2)
    with pytest.raises(SparkgapError, match=r"needs 1 Spark, and this machine has no GPU and only 16\.0 GiB"):
        built(llama(40), 1, machine=LAPTOP)
    with pytest.raises(SparkgapError, match="no GPU, which its awq weights need"):
        built(llama(1, quantization_config={"quant_method": "awq"}), 1, machine=LAPTOP)


def test_an_exl3_pack_gets_the_plugin_and_never_a_pipeline():
    exl3 = {"quantization_config": {"quant_method": "exl3"}}
    recipe_file, plan, report = built(llama(150, **exl3))
    assert recipe_file.recipe.plugin and flags_of(plan.ranks[1].argv)["--load-format"] == ["sparkgap"]
    assert complaints(report) == []
    with pytest.raises(SparkgapError, match="needs 4 Sparks"):
        built(llama(250, **exl3), 3)


@pytest.mark.parametrize(("gib", "dtype"), [(2, "float32"), (9, "bfloat16")])
def test_with_no_gpu_the_starters_engine_serves_in_the_precision_that_fits(gib, dtype):
    recipe = built(llama(gib), 1, machine=LAPTOP)[0].recipe
    assert (recipe.engine, recipe.requirements) == ("transformers", loading.load("starter").recipe.requirements)
    assert recipe.settings["dtype"].default == dtype


@pytest.mark.parametrize("machine", [SPARK, LAPTOP])
def test_a_model_with_no_chat_template_is_not_expected_to_chat(machine):
    assert "answers" in built(llama(1, template=""), 1, machine=machine)[0].recipe.known_limits


def test_on_another_gpu_vllm_fits_the_context():
    assert flags(llama(), 2, machine=replace(SPARK, gpus=["NVIDIA H100"]))["--max-model-len"] == ["auto"]


@pytest.mark.parametrize(
    ("model_type", "template", "tools", "thinking"),
    [
        ("qwen3", f"{HERMES} {OPENS}<think></think>", "hermes", "qwen3"),
        ("qwen3", f"{HERMES} drop <think> from earlier turns {OPENS}", "hermes", None),
        ("qwen3_5_moe", f"<tool_call><function=f><parameter=p> {OPENS}<think>", "qwen3_xml", "qwen3"),
        ("glm4_moe", f"<tool_call><arg_key> {OPENS}<think>", "glm47", "glm45"),
        ("qwen2", f"{OPENS}<think>", None, "deepseek_r1"),
        ("llama", [{"name": "tool_use", "template": HERMES}], "hermes", None),
        ("deepseek_v4", "", "deepseek_v4", "deepseek_v4"),
        ("llama", OPENS, None, None),
    ],
)
def test_the_parsers_follow_the_family_and_the_template(model_type, template, tools, thinking):
    found = flags(llama(template=template, model_type=model_type))
    assert [found.get(flag, [None])[0] for flag in ("--tool-call-parser", "--reasoning-parser")] == [tools, thinking]
    assert ("--enable-auto-tool-choice" in found) == bool(tools)


@pytest.mark.parametrize(
    ("architecture", "more", "task"),
    [
        ("BertModel", {}, "embedding"),
        ("Qwen3ForCausalLM", {"texts": {"modules.json": "Pooling"}}, "embedding"),
        ("BertForSequenceClassification", {"id2label": {"0": "score"}}, "ranking"),
        ("Qwen3ForCausalLM", {"texts": QWEN_RANKER, "model_type": "qwen3"}, "ranking"),
        ("GPT2LMHeadModel", {}, "chat"),
    ],
)
def test_embedding_and_ranking_models_are_told_from_chat_models(architecture, more, task):
    model = llama(1, architectures=[architecture], **more)
    assert (model.task, "--runner" in flags(model)) == (task, task != "chat")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (llama(architectures=["BertForSequenceClassification"], id2label={"0": "no", "1": "yes"}), "no chat, embed"),
        (llama(architectures=["T5ForConditionalGeneration"], is_encoder_decoder=True), "no chat, embed"),
        (llama(name="org/Gemma-Reranker"), "by what prompt"),
        (llama(texts={"tokenizer_config.json": "{"}), "tokenizer_config.json is not a JSON object"),
    ],
)
def test_a_model_that_would_be_served_wrongly_is_refused(model, words):
    with pytest.raises(SparkgapError, match=words):
        built(model)


@pytest.mark.parametrize("machine", [SPARK, LAPTOP])
def test_a_models_own_code_runs_only_if_the_user_says_so(machine):
    for model in (llama(1, auto_map={}), llama(1, auto_map={}, architectures=["BertModel"], template="")):
        recipe_file, plan, _ = built(model, 1, machine=machine)
        assert "--trust-remote-code" not in plan.ranks[0].argv and "trust_remote_code=on" in recipe_file.reasons[0]
        assert "--trust-remote-code" in flags(model, 1, "trust_remote_code=on", machine=machine)


def test_a_folders_name_stays_text():
    folder = '/models/a"\nengine = "command"\n{rank}'
    model = replace(llama(1, architectures=["BertModel"]), source=folder, checkpoint=Checkpoint(model=folder))
    for machine in (SPARK, LAPTOP):
        assert folder in built(model, 1, machine=machine)[1].ranks[0].argv


ODD = st.none() | st.integers(-1, 2**41) | st.text(max_size=3) | st.lists(st.integers(), max_size=1) | st.just({})
KEYS = ["architectures", "max_position_embeddings", "num_attention_heads", "num_hidden_layers", "quantization_config"]


@settings(max_examples=15)
@given(st.dictionaries(st.sampled_from([*KEYS, "model_type", "text_config", "id2label"]), ODD))
def test_any_configuration_gives_a_recipe_or_a_message(changes):
    model = llama(1, **changes)
    try:
        assert build(Request(recipe=model.source), model, SPARK, 1).recipe.nodes == 1
    except SparkgapError as error:
        assert error.fix


def test_a_name_is_a_model_only_if_it_is_no_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("starter", "org/here"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "org/mine.toml").touch()
    models = {"org/Qwen3.5-4B": "org/Qwen3.5-4B", "org/m@v1": "org/m@v1", "https://huggingface.co/org/m": "org/m"}
    models |= dict.fromkeys(["hf.co/org/m", "huggingface.co/org/m/", "https://hf.co/org/m"], "org/m")
    models |= {"org/here/": f"{tmp_path}/org/here", "./starter": f"{tmp_path}/starter"}
    recipes = dict.fromkeys(["starter", "strater", "org/mine", "org/gone.toml", "org/gone.YAML", "./gone", "/a/b"], "")
    assert {name: loading.model_named(name) for name in models | recipes} == models | recipes


@pytest.mark.engine
def test_vllm_has_every_parser_and_reads_the_flags_as_meant(tmp_path):
    source, _ = vllm_source.installed()
    for entries, package in ((knowledge().tools, "tool_parsers"), (knowledge().thinking, "reasoning")):
        registry = (source / f"vllm/{package}/__init__.py").read_text()
        assert [entry.parser for entry in entries if f'"{entry.parser}": (' not in registry] == []

    def parsed(model):
        return vllm_source.parse_serve_arguments(built(model)[1].ranks[0].argv[2:])

    chat = parsed(llama(250, template=HERMES))
    assert (chat["tensor_parallel_size"], chat["max_model_len"], chat["tool_call_parser"]) == (4, 131072, "hermes")
    embedding = parsed(llama(1, architectures=["BertModel"]))
    assert (embedding["runner"], embedding["convert"], embedding["max_model_len"]) == ("pooling", "embed", -1)
    ranker = llama(1, texts=QWEN_RANKER, model_type="qwen3")
    (tmp_path / "chat_template.jinja").touch()
    ranker = replace(ranker, source=str(tmp_path), checkpoint=Checkpoint(model=str(tmp_path)))
    assert parsed(ranker)["hf_overrides"] == first_match(knowledge().rankers, ranker).overrides


@pytest.mark.parametrize("machine", [SPARK, LAPTOP])
def test_a_chat_model_has_its_control_tokens_guarded_if_they_can_be_read(machine):
    files = [ModelFile(name="tokenizer.json", size=1)]
    model = replace(bare := llama(1), checkpoint=bare.checkpoint.model_copy(update={"files": files}))
    assert [built(each, 1, machine=machine)[1].repairs for each in (model, bare)] == [["control_tokens"], []]

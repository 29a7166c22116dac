import json
import re
import shlex
import subprocess
from collections import Counter

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkgap.config import loading
from sparkgap.config.foreign import script
from sparkgap.core.errors import SparkgapError
from sparkgap.plan.container import client_env
from tests.recipes.offline import dry_run, flags_of, plan_of

EUGR = """\
recipe_version: "1"
name: Mine
model: org/model
container: org/image:1
defaults:
  port: 8000
  host: 0.0.0.0
  tensor_parallel: 2
  k: 3
env:
  LEVEL: 1
command: |
  vllm serve org/model \\
    --host {host} --port {port} \\
    -tp {tensor_parallel} \\
    --speculative-config '{{"method":"mtp","num_speculative_tokens":{k}}}'
"""
# sparkgap places the ranks itself, whatever a recipe says.
PLACED = {"--host", "--port", "-tp", "-pp", "--tp", "--tp-size", "--tensor-parallel-size", "--pipeline-parallel-size"}
PLACED |= {"--distributed-executor-backend", "--model-path"}


@pytest.fixture
def sparkrun(write):
    def sparkrun(command="vllm serve {model}", name="mine.yaml", **keys):
        return write(yaml.safe_dump({"model": "org/model", "command": command, **keys}, sort_keys=False), name)

    return sparkrun


def unsupported(path):
    return {each.id: each for each in loading.load(str(path)).unsupported}


def errors(path):
    return {id for id, each in unsupported(path).items() if each.severity == "error"}


def as_its_launcher_would(written):
    """A public recipe's words, by other means than sparkgap's: `str.format` and `shlex`."""
    command = written["command"]
    if "{{" in command:
        command = re.sub(r"""'\{(".*)\}'""", r"'{{\1}}'", command)  # One recipe mixes both kinds of braces.
    return shlex.split(command.format(model=written["model"], **written["defaults"]).replace("\\\n", ""))


def test_every_public_recipe_gives_its_own_flags_or_the_reason_why_not(shared, write, tmp_path):
    outcomes = []
    for path in sorted((shared / "data/recipes").glob("*--*")):
        written = yaml.safe_load(path.read_text()) if path.suffix == ".yaml" else {}
        for mod in written.get("mods") or []:
            write("true", f"theirs/{mod}/run.sh")  # a stand-in for the mod
        try:
            found = dry_run(path, f"mods_dir={tmp_path}/theirs")
        except SparkgapError as error:
            outcomes.append(re.search(r"the runtime `(.*)` cannot be imported", error.cause)[1])
            continue
        outcomes.append(",".join(f"{path.stem}: {finding.id}" for finding in found.report.errors) or "runs")
        if written:
            _compare(written, found.plan)
    assert Counter(outcomes) == {"runs": 32, "llama-cpp": 1, "tensorfold-dsv41": 1}


def _compare(written, plan):
    assert [mod.name for mod in plan.mods] == [mod.removeprefix("mods/") for mod in written.get("mods") or []]
    sizes = [written["defaults"].get(f"{kind}_parallel", 1) for kind in ("tensor", "pipeline")]
    assert len(plan.ranks) == sizes[0] * sizes[1]
    plain = {name: str(value) for name, value in (written.get("env") or {}).items() if "{config" not in str(value)}
    words = as_its_launcher_would(written) if "command" in written else []
    wanted = {flag: values for flag, values in flags_of(words).items() if flag not in PLACED}
    for rank in plan.ranks:
        assert f"models--{written['model'].replace('/', '--')}/" in " ".join(rank.argv[:5])
        assert rank.env.items() >= {name: value for name, value in plain.items() if "{launch" not in value}.items()
        # A draft model is named by its folder.
        argv = [re.sub(r'/[^"]*models--([^/]*)--([^/]*)/snapshots/\w+', r"\1/\2", word) for word in rank.argv]
        assert {flag: flags_of(argv).get(flag) for flag in wanted} == wanted


def test_the_commands_take_a_yaml_file(head, write):
    path = write(EUGR + "mods: [mods/fix-template]\n", "mine.yaml")
    head.env |= {"HF_HUB_OFFLINE": "1"}
    (shown,) = head.json("recipes", path)["recipes"]
    assert (shown["engine"], shown["nodes"], shown["settings"]["k"]["value"]) == ("vllm", 2, 3)
    dry = head.run("up", path, "--dry-run", "--sparks", "2").stdout
    assert "--node-rank 1" in dry
    assert "mine.yaml:17" in dry.partition("A real run would stop here")[2]
    checked = json.loads(head.run("check", path, "--sparks", "2", "--json", status=1).stdout)
    assert "mods/fix-template" in next(each["message"] for each in checked["findings"] if each["id"] == "mod")


def test_a_missing_mod_stops_a_real_launch(head, sparkrun, write, tmp_path):
    write("{}", "model/config.json")
    refused = head.run("up", sparkrun(model=f"{tmp_path}/model", mods=["drop-caches"]), "--yes", status=1)
    assert "drop-caches" in refused.stderr
    assert not head.stored().get("launch")


def test_defaults_become_settings_but_the_address_and_sizes_do_not(write):
    plan = plan_of(write(EUGR, "mine.yml"), "k=7")
    flags = flags_of(plan.ranks[0].argv)
    assert flags["--speculative-config"] == [{"method": "mtp", "num_speculative_tokens": 7}]
    assert (flags["--host"], flags["--port"]) == (["127.0.0.1"], [plan.engine_port])
    assert (plan.url, plan.recipe.settings.keys(), plan.served_name) == ("http://127.0.0.1:8888", {"k"}, "org/model")


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + EUGR.replace("\n", "\r\n").encode(),
        EUGR.encode("utf-16"),
        EUGR.replace("\n", "  \n"),
        f"---\n{EUGR}mods:\n#  - mods/none\n---\n",
        EUGR.replace('"1"', "1").replace("k: 3", "k: '3'").rstrip() + " \\",
    ],
)
def test_other_ways_to_save_a_recipe_mean_the_same(write, saved):
    plain, other = plan_of(write(EUGR, "a/mine.yaml")), plan_of(path := write(saved, "b/mine.yaml"))
    assert (other.ranks, errors(path)) == (plain.ranks, set())


@pytest.mark.parametrize(
    ("text", "defaults", "words"),
    [
        ("""'{"a":{"b":{n}}}'""", {"n": 2}, ['{"a":{"b":2}}']),
        ("""'{{"a":{{"b":{n}}}}}'""", {"n": 2}, ['{"a":{"b":2}}']),
        ("'{json}'", {"json": '{"a": {"b": {n}}}', "n": 2}, ['{"a": {"b": 2}}']),
        ("'{map}'", {"map": {"a": [1, True]}}, ['{"a":[1,true]}']),
        ("{sizes}", {"sizes": "1 2  4"}, ["1", "2", "4"]),
        ("'{{rank}}' '${rank}'", {}, ["{rank}", "${rank}"]),
        ("{rank} {workers} {api-name}", {"rank": 9, "workers": "w", "api-name": "n"}, ["9", "w", "n"]),
        ("{on} {empty} end # a remark", {"on": True, "empty": ""}, ["true", "end"]),
        ("/cache/huggingface/x /my/cache/runtime", {}, ["/root/.cache/huggingface/x", "/my/cache/runtime"]),
    ],
)
def test_templates_are_filled_by_sparkruns_rule(sparkrun, text, defaults, words):
    argv = plan_of(sparkrun(f"vllm serve {{model}} --x {text}", defaults=defaults)).ranks[0].argv
    assert argv[argv.index("--x") + 1 :] == words


def test_a_script_gives_its_variables_and_its_server(sparkrun):
    command = """
        set -euo pipefail
        export A="one two" VLLM_HOST_IP=${NODE_IP}
        # vllm serve org/other
        B=2 exec /opt/bin/vllm serve --model={model} --tensor_parallel_size=2 --host $ADDRESS --headless
    """
    plan = plan_of(path := sparkrun(command))
    first, second = plan.ranks
    assert (first.argv[:2], errors(path)) == (["/opt/bin/vllm", "serve"], set())
    assert "--headless" not in first.argv
    assert second.env.items() >= {"A": "one two", "B": "2"}.items()
    assert first.env["VLLM_HOST_IP"] == flags_of(second.argv)["--master-addr"][0] != second.env["VLLM_HOST_IP"]


def test_with_no_command_the_defaults_give_the_flags(sparkrun):
    defaults = {"tensor_parallel": 2, "max_model_len": 4096, "cuda_graph_bs": "1 2", "enforce_eager": False}
    defaults |= {"enable_prefix_caching": False, "trust_remote_code": True, "port": 8000}
    env = {"LENGTH": "{config.max_model_len}", "AT": "{launch.node_rank}/{launch.num_nodes} {{launch.x}} {rank}"}
    own = {"--cuda-graph-bs": [1, 2], "--trust-remote-code": []}
    for runtime, named in (
        ("vllm", {"--max-model-len": [9], "--no-enable-prefix-caching": []}),
        ("sglang", {"--context-length": [9]}),
    ):
        plan = plan_of(sparkrun(None, runtime=runtime, defaults=defaults, env=env), "max_model_len=9")
        rank = plan.ranks[1]
        assert flags_of(rank.argv[-len(plan.recipe.args) :]) == own | named
        assert (rank.argv[0], rank.env["LENGTH"], rank.env["AT"]) == (runtime, "9", "1/2 {launch.x} {rank}")


@pytest.mark.parametrize(("engine", "nodes"), [("vllm", 1), ("vllm", 2), ("sglang", 1), ("sglang", 2)])
def test_a_recipe_gets_the_variables_that_sparkrun_gives_it_unless_it_has_its_own(sparkrun, engine, nodes):
    names = ("CUTE_DSL_ARCH", "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK", "OMP_NUM_THREADS")
    usual = ["sm_121a", "0" if (engine, nodes) == ("sglang", 2) else None, None]
    for env, wanted in (({}, usual), (dict.fromkeys(names, "own"), ["own"] * 3)):
        for rank in plan_of(sparkrun(None, runtime=engine, min_nodes=nodes, env=env)).ranks:
            assert [rank.env.get(name) for name in names] == wanted


def test_v41_on_sglang_is_not_given_the_allocator_that_makes_it_answer_nan(sparkrun):
    for model, wanted in (("deepseek-ai/DeepSeek-V4.1-Flash", None), ("org/other", "expandable_segments:True")):
        assert (
            plan_of(sparkrun(None, runtime="sglang", model=model)).ranks[0].env.get("PYTORCH_CUDA_ALLOC_CONF") == wanted
        )


@pytest.mark.parametrize("served", ["{model}", "{resolved_model_path}", "org/model"])
@pytest.mark.parametrize("placed", [False, True])
def test_the_weights_folder_can_be_named_and_the_hub_id_stays_the_served_name(
    sparkrun, write, tmp_path, served, placed
):
    write("{}", "my weights/config.json")
    keys = {"cluster_config": {"resolved_model_path": f"{tmp_path}/my weights"}} if placed else {}
    keys |= {"defaults": {"template": "{resolved_model_path}/t"}, "env": {"AT": "{config.resolved_model_path}"}}
    plan = plan_of(sparkrun(f"vllm serve {served} --chat-template {{template}} --tokenizer {{model}}", **keys))
    folder, flags = (rank := plan.ranks[0]).model_folder, flags_of(rank.argv)
    assert folder == f"{tmp_path}/my weights" if placed else "models--org--model" in folder
    assert (rank.argv[2], rank.env["AT"], plan.served_name) == (folder, folder, "org/model")
    assert (flags["--chat-template"], flags["--tokenizer"]) == ([f"{folder}/t"], [folder])


def test_every_model_that_the_command_names_is_fetched(sparkrun):
    pins = {"additional_models": [{"name": "org/draft", "revision": "abc"}]}
    command = "vllm serve /cache/huggingface/hub/models--org--real/snapshots/f00d --speculative-config '{spec}'"
    path = sparkrun(
        f"{command} --tokenizer=org/words", defaults={"spec": '{"model": "org/draft"}'}, distribution_config=pins
    )
    plan = plan_of(path)
    assert (plan.recipe.model, plan.recipe.model_revision) == ("org/real", "f00d")
    draft, words = plan.recipe.inputs.values()
    assert (draft.hub, draft.revision, draft.files, words.hub) == ("org/draft", "abc", [], "org/words")
    assert "*.json" in words.files
    assert flags_of(plan.ranks[0].argv)["--speculative-config"][0]["model"].startswith("/")


def test_a_base_recipe_and_the_overrides_for_a_spark_are_applied(sparkrun, write):
    overrides = [
        {"when": {"arch": ["sm_121"], "tp": {"gte": 2}, "config": {"a": 1}}, "defaults": {"a": 2}, "container": "c:2"},
        {"when": {"accelerator": "h100"}, "defaults": {"a": 3}},
        {"when": {"capability": "rdma"}, "defaults": {"a": 4}},
    ]
    defaults, env = {"a": 1, "b": 1, "tensor_parallel": 2}, {"KEPT": 1, "GONE": 1}
    sparkrun("vllm serve {model} --a {a} --b {b}", "base.yaml", defaults=defaults, env=env, overrides=overrides)
    later = [{"when": {"config": {"a": 1}}, "env": {"LATE": 1}}]
    own = {"include": "base", "defaults": {"b": 5}, "env": {"GONE": None}, "overrides": later}
    path = write(yaml.safe_dump(own), "mine.yaml")
    rank = plan_of(path).ranks[1]
    assert (rank.argv[-4:], rank.image) == (["--a", "2", "--b", "5"], "c:2")
    assert rank.env.keys() & {"KEPT", "GONE", "LATE"} == {"KEPT", "LATE"}
    assert "`capability`" in unsupported(path)["override"].message


@pytest.mark.parametrize(
    ("keys", "id", "severity", "named"),
    [
        ({"post_exec": ["warm-up"]}, "hook", "error", "post_exec"),
        ({"resolved_model_path": "/srv/w"}, "unknown-key", "error", "other weights"),
        ({"cluster_config": {"resolved_modelpath": "/srv/w"}}, "unknown-key", "error", "other weights"),
        ({"cluster_config": {"remote_cache_dir": "/srv"}}, "unknown-key", "warning", "cluster_config.remote_cache_dir"),
        ({"post_commands": ["rm -rf ~"]}, "hook", "error", "in a shell on the head"),
        ({"container": "vllm-node", "build_args": ["--vllm-ref", "x"]}, "source-build", "error", "--vllm-ref x"),
        ({"container": "vllm-node", "build_args": ["--exp-b12x"]}, "moving-image", "info", "spark-vllm-b12x:latest"),
        ({"executor": "local"}, "executor", "error", "local"),
        ({"executor_config": {"volumes": ["/:/host"]}}, "volume", "error", "volumes"),
        ({"executor_config": {"privileged": True}}, "container-option", "warning", "privileged"),
        ({"defaults": {"data_parallel": 2}}, "replicas", "error", "data parallelism"),
        ({"min_nodes": 4, "defaults": {"tensor_parallel": 2}}, "node-count", "warning", "2 node"),
        ({"command": "pip install x && vllm serve {model}"}, "script", "error", "`pip`"),
        ({"command": "vllm serve {model}\n  --lost 1"}, "script", "error", "`--lost`"),
        ({"command": 'vllm serve {model} --x "${Y:-1}"'}, "shell", "error", "${Y:-1}"),
        ({"command": "vllm serve {model} | tee log"}, "shell", "error", "`|`"),
        ({"command": "./serve.sh"}, "runtime", "error", "vllm serve"),
        ({"runtime": "vllm-ray"}, "ray", "warning", "Ray"),
        ({"env": {"PLACE": "$HOME/x"}}, "variable", "warning", "PLACE"),
        ({"modz": ["fix"]}, "unknown-key", "warning", "did you mean `mods`"),
    ],
)
def test_what_cannot_be_honoured_is_named(sparkrun, keys, id, severity, named):
    ((found_id, found),) = unsupported(sparkrun(**keys)).items()
    assert (found_id, found.severity) == (id, severity)
    assert named in found.message + found.fix
    assert re.search(r"mine\.yaml:\d+: ", found.message)


def test_a_repeated_key_is_named_and_the_last_counts(write):
    path = write(EUGR.replace("  k: 3", "  k: 3\n  k: 4"), "mine.yaml")
    assert "mine.yaml:10: `defaults.k`" in unsupported(path)["repeated-key"].message
    assert plan_of(path).settings["k"] == 4


def test_nothing_of_a_recipe_gets_out_of_its_container(sparkrun, monkeypatch):
    monkeypatch.setenv("SECRET", "of-this-machine")
    config = {"privileged": True, "volumes": ["/:/host"], "devices": ["/dev/sda"], "cap_add": ["SYS_ADMIN"]}
    config |= {"ulimit": ["stack=67108864", "--privileged"], "security_opt": ["label=disable"], "entrypoint": "sh"}
    path = sparkrun(
        "touch /tmp/owned; vllm serve {model} --x $(id) '$SECRET' --load-format b12x",
        executor="local",
        executor_config=config,
        env={"LEAK": "${SECRET}", "LD_PRELOAD": "/x.so \n"},
        post_commands=["touch /tmp/owned"],
    )
    plan = plan_of(path, "waive=script,shell,hook,executor,volume")
    (rank,) = plan.ranks
    assert plan.recipe.container_options == ["--ulimit", "stack=67108864", "--security-opt", "seccomp=unconfined"]
    assert rank.command[:2] == ["docker", "run"]
    assert rank.command[-len(rank.argv) - 2 :] == ["--entrypoint", "vllm", rank.image, *rank.argv[1:]]
    assert (rank.env["LEAK"], client_env(rank.env)) == ("${SECRET}", {})
    assert "LD_PRELOAD=/x.so \n" in rank.command
    assert not re.search("owned|of-this-machine", plan.model_dump_json())


def test_keys_and_tokens_in_a_recipe_go_no_further(sparkrun):
    command = (
        "export HF_TOKEN=s3cret\nhf auth login --token s3cret\nvllm serve {model} --api-key {key} --hf-token s3cret"
    )
    path = sparkrun(command, defaults={"key": "s3cret"}, env={"VLLM_API_KEY": "s3cret"})
    plan = plan_of(path)
    assert plan.common.needs_key
    assert "s3cret" not in plan.model_dump_json() + str(unsupported(path))


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(18))
DOUBLING = "".join(f"  d{n}: '{{d{n + 1}}}{{d{n + 1}}}{{d{n + 1}}}'\n" for n in range(15)) + "  d15: a b\n"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "not a recipe"),
        ("- model: a/b", "not a recipe"),
        ("name: registry\nrecipes: x", "neither `model` nor `command`"),
        ("model: a/b\n---\nmodel: c/d", "not one recipe"),
        ("model: a/b\ndefaults:\n\tk: 1", r"(?s)yaml:3: .*indent with spaces"),
        ("model: !!python/object/apply:os.system [id]", "yaml:1: this is not valid YAML"),
        ("model: a/b\nx: 2026-13-45", "not valid YAML"),
        ("model: a/b\nx:\n" + "- " * 2000, "far larger or deeper"),
        ('model: a/b\nname: "\\0engine_port\\0"', "yaml:2: this is not text"),
        (f"model: a/b\n{ALIASES}", "far larger"),
        ("model: a/b\nx: &x [*x]", "far larger"),
        (f"model: a/b\ndefaults:\n{DOUBLING}", "grows past"),
        ("model: a/b\ndefaults: {a: '{b}', b: '{a}'}", "defined by itself"),
        ("model: a/b\ninclude: mine", "include one another"),
        ("model: a/b\ninclude: ../secret", "same folder"),
        ("model: a/b\ninclude: base", "no base beside"),
        ("model: a/b\ncontainer: --privileged", "yaml:2: `container` has the wrong value"),
        ("model: a/b\nenv: [A=1]", "yaml:2: `env` has the wrong value"),
        ("model: a/b\nenv:\n  A B: 1", "yaml:3: that cannot name a variable"),
        ("model: a/b\nenv:\n  A: '{launch.rank}'", "node_rank"),
        ("model: a/b c", "yaml:1: `model` has the wrong value"),
        ("command: vllm serve", "names no model"),
        ("model: a/b\ncluster_config: {resolved_model_path: weights}", "yaml:2: .*resolved_model_path"),
        (
            "model: a/b\ncluster_config: {resolved_model_path: /w}\ncommand: vllm serve c/d",
            "yaml:2: .*the command another",
        ),
        (EUGR.replace("{k}", "{kk}"), r"(?s)yaml:12: `\{kk\}` has no value.*did you mean `k`"),
        (EUGR.replace("parallel: 2", "parallel: two"), "yaml:8: `tensor_parallel` cannot be 'two'"),
        (EUGR.replace('"mtp",', '"mtp"'), "yaml:12: this argument is not valid JSON"),
        (EUGR.replace("}}}'", "}}}"), "yaml:12: in the command, a ' is never closed"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_file_gets_its_line_and_the_cause(write, text, said):
    with pytest.raises(SparkgapError) as refusal:
        loading.load(write(text, "mine.yaml"))
    assert re.search(said, str(refusal.value))


PIECES = [
    "a",
    "é",
    "-",
    " ",
    "\t",
    "'",
    '"',
    "\\\\",
    '\\"',
    "\\'",
    "\\\n",
    "\\$",
    "#",
    "{",
    "}",
    "=",
    "'a $b;'",
    '"a\\b"',
]


@given(
    st.lists(st.sampled_from(PIECES), max_size=12).map("".join).filter(lambda text: "#" not in text or "\n" not in text)
)
def test_words_are_split_as_bash_splits_them(text):
    line = f"printf '%s\\0' x {text}"
    bash = subprocess.run(["bash", "--noprofile", "-f", "+B", "-c", line], capture_output=True, text=True)
    try:
        found = script.statements(line)
    except ValueError:
        assert "unexpected EOF" in bash.stderr
        return
    if len(found) == 1 and script.NEEDS_SHELL not in "".join(found[0]):
        assert found[0][2:] == bash.stdout.split("\0")[:-1]


TEXTS = ["", "{a}", "{{", "org/x", "vllm serve {model} {a}", "sglang serve '{a}'", "{config.a}", "sglang", "1"]
KEYS = [
    "a",
    "name",
    "when",
    "tp",
    "in",
    "config",
    "defaults",
    "env",
    "models",
    "entries",
    "ulimit",
    "tensor_parallel",
    1,
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.dates() | st.sampled_from(TEXTS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)
TOP = ["command", "defaults", "env", "overrides", "executor_config", "distribution_config", "mods", "build_args"]
TOP += ["runtime", "metadata", "include", "readiness", "min_nodes", "recipe_version", "model"]


@settings(max_examples=25)
@given(st.dictionaries(st.sampled_from(TOP), VALUES, max_size=3))
def test_any_yaml_gives_a_container_or_a_message(tmp_path_factory, keys):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.safe_dump({"model": "org/model"} | keys, sort_keys=False))
    try:
        plan = plan_of(path)
    except SparkgapError as error:
        assert error.fix
    else:
        assert all(rank.container for rank in plan.ranks)

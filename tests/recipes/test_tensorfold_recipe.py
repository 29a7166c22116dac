"""The catalog's TensorFold recipe."""

from dataclasses import replace

import pytest

from sparkgap.config.spec import default_recipe
from sparkgap.core.errors import SparkgapError
from sparkgap.plan.jobs import find_jobs
from sparkgap.recipes.recipe_file import CATALOG
from tests.recipes.offline import flags_of, plan_of, survey_of

NAME = "deepseek-v4.1-flash"
RAILS = "rocep1s0f1,roceP2p1s0f1"
BOTH = {"HF_HUB_OFFLINE": "1", "TF_DS_REPLAY_FLOOR": "1", "TF_DS_STREAMS": "4", "TF_DS_PREFILL_INTERLEAVE_MS": "250"}
BOTH |= {"TF_DS_CACHE_PLACEMENT": "1"}
BOTH |= {"NCCL_SOCKET_IFNAME": "enp1s0f1np1", "NCCL_IB_HCA": RAILS, "NCCL_IB_GID_INDEX": "3", "TF_RDMA_GID_INDEX": "3"}


def variables(rank):
    return {name: value for name, value in rank.env.items() if name.startswith(("TF_", "NCCL", "TENS", "HF_HUB_OFF"))}


def test_both_ranks_commands_match_a_snapshot():
    """The words were taken once from the source's launch script, with its folders replaced by ours."""
    plan = plan_of(NAME)
    head, worker = plan.ranks
    kit, engram, token_map = (head.env[f"TF_DS_{name}"] for name in ("KIT", "ENGRAM", "TOKEN_MAP"))
    assert " ".join(head.argv[:2] + head.argv[3:]) == (
        f"tensorfold-native serve --host 127.0.0.1 --port {plan.engine_port} --api-key-file /run/sparkgap/api-key"
        " --name DeepSeek-V4.1-Flash-1017 --backend cuda --context 1048576 --parallel 4 --max-tokens 32768"
        " --temperature 1.0 --top-p 0.95 --top-k 20 --thinking"
    )
    assert variables(head) == BOTH | {
        "TF_TP_WORLD": "2",
        "TF_TP_MASTER": "192.0.2.1",
        "TF_TP_PORT": str(plan.rendezvous_port),
        "TF_DS_RANK_CACHE": head.env["TF_DS_RANK_CACHE"],
        "TF_DS_KIT": kit,
        "TENSORFOLD_CUDA_KERNELS": f"{kit}/aot",
        "TF_DS_ENGRAM": engram,
        "TF_DS_TOKEN_MAP": token_map,
        "TF_RDMA_DEVICES": RAILS,
        **dict.fromkeys(("TF_DS_GRAPHS", "TF_DS_HC_SIDE", "TF_DS_L2_PREFETCH", "TF_DS_ENGRAM_AIO"), "1"),
    }
    assert engram.endswith("DeepSeek-V4.1-Flash-1017/snapshots/1bae0e1088993b9b82de08f59de5be5a34e42170")

    program, model, weights, *rest = worker.argv[:8]
    assert (program, rest) == ("tf-dsv41-lanes", ["1", "2", "192.0.2.1", str(plan.rendezvous_port), kit])
    assert model.endswith("45ee5d0fd106c94a3d77f721e09cbb2f50e5a16b") and weights != head.env["TF_DS_RANK_CACHE"]
    assert flags_of(worker.argv) == {
        "--engram": [engram],
        "--token-map": [token_map],
        "--pool": [1048576],
        "--streams": [4],
        "--rdma": [RAILS],
        **{flag: [1] for flag in ("--drafts", "--graphs", "--side", "--prefetch", "--aio")},
    }
    assert variables(worker) == BOTH
    for rank in plan.ranks:
        command = " ".join(rank.command)
        options = ("--gpus all", "--ipc host", "--network host", "memlock=-1", "stack=67108864", "--cap-add IPC_LOCK")
        assert all(option in command for option in (*options, "--device /dev/infiniband"))
        assert "--entrypoint" not in command and "--privileged" not in command


def test_one_setting_reaches_both_ranks():
    changes = "context=524288 parallel=8 drafts=off side_stream=0 rdma=no interleave_ms=0 thinking=off"
    head, worker = plan_of(NAME, *changes.split(), "reasoning_effort=low", "thinking_budget=900").ranks
    ours = {"--context": [524288], "--parallel": [8], "--no-drafts": [], "--no-thinking": []}
    assert flags_of(head.argv).items() >= (ours | {"--reasoning-effort": ["low"], "--thinking-budget": [900]}).items()
    assert (
        flags_of(worker.argv).items() >= {"--pool": [524288], "--streams": [8], "--drafts": [0], "--side": [0]}.items()
    )
    assert (head.env["TF_DS_HC_SIDE"], head.env["TF_DS_STREAMS"], worker.env["TF_DS_STREAMS"]) == ("0", "8", "8")
    assert not {"--thinking", "--rdma", "TF_RDMA_DEVICES", "TF_DS_PREFILL_INTERLEAVE_MS"} & {
        *head.argv,
        *worker.argv,
        *head.env,
    }


@pytest.mark.parametrize(("context", "nearest"), [(400000, 401408), (4097, 4096), (1048575, 1048576)])
def test_with_graphs_the_context_must_be_one_that_the_kit_has_kernels_for(context, nearest):
    with pytest.raises(SparkgapError, match=f"make it {nearest}, or turn `graphs` off"):
        plan_of(NAME, f"context={context}")
    assert flags_of(plan_of(NAME, f"context={nearest}").ranks[1].argv)["--pool"] == [nearest]
    assert flags_of(plan_of(NAME, f"context={context}", "graphs=off").ranks[1].argv)["--pool"] == [context]


def test_every_effort_reaches_the_engine_and_the_template_is_the_sources_own():
    recipe = plan_of(NAME).recipe
    assert recipe.reasoning_efforts == ["minimal", "low", "medium", "high", "xhigh", "max"]
    assert recipe.inputs["template"].url.startswith("https://raw.githubusercontent.com/MiaAI-Lab/")
    assert all(each.sha256 for each in recipe.inputs.values() if each.url)


def test_a_second_context_is_refused(write):
    text = (CATALOG / f"{NAME}.toml").read_text().replace('"--backend",', '"--context=4096", "--backend",')
    with pytest.raises(SparkgapError, match="--context exactly once"):
        plan_of(write(text))


@pytest.mark.parametrize(
    ("changes", "served", "weights"),
    [
        ([], "f47b27842a03", "caeaa70dacd8"),
        (["context=8192", "port=9000"], "f47b27842a03", "caeaa70dacd8"),
        (["image=me/later:1"], "f47b27842a03", "51d4c9b2de2f"),
        (["pack=me/other@v2"], "74fc8c7bc736", "71879e183b5a"),
    ],
)
def test_a_setting_redoes_only_the_steps_that_depend_on_it(changes, served, weights):
    """The weights' names are those that the last release gave."""
    head = plan_of(NAME, *changes).ranks[0]
    assert head.argv[2].endswith(f"/derived/served-{served}")
    assert head.env["TF_DS_RANK_CACHE"].endswith(f"/derived/weights-{weights}")
    assert head.env["TF_DS_ENGRAM"] == plan_of(NAME).ranks[0].env["TF_DS_ENGRAM"]


def test_nodes_that_the_last_release_prepared_need_only_the_new_template():
    on_both = ["kit-1af28f1d9a4c", "token_map-080dc6520670"]
    on_head = ["weights-caeaa70dacd8", "template-8895b64250b4", "served-ee041bb0e868"]
    survey = survey_of(NAME)
    nodes = [
        replace(node, made={f"{node.facts.cache_folder}/derived/{name}" for name in (*on_both, *own)})
        for node, own in zip(survey.nodes, (on_head, ["weights-1abdb693fcbd"]), strict=True)
    ]
    jobs = find_jobs(replace(survey, nodes=nodes), plan_of(NAME))
    assert [(job.node, job.derived.name, job.runs_code) for job in jobs] == [
        (0, "template", False),
        (0, "served", False),
    ]


@pytest.mark.parametrize(("sparks", "name"), [(1, "starter"), (2, NAME), (3, NAME), (4, f"{NAME}-4x")])
def test_a_bare_up_goes_by_the_number_of_sparks(sparks, name):
    assert default_recipe([], sparks) == name


@pytest.mark.parametrize(
    ("gpu", "workers", "name"), [("GB10", "b", NAME), ("GB10", "", "starter"), ("H100", "b", "starter")]
)
def test_only_machines_with_a_gb10_count_as_sparks(monkeypatch, gpu, workers, name):
    monkeypatch.setattr("sparkgap.config.spec.gpus", lambda: [f"NVIDIA {gpu}"])
    assert default_recipe([f"workers={workers}", "context=8192"]) == name

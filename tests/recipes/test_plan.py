import asyncio
import json
import subprocess
import sys
import tomllib
from dataclasses import replace
from ipaddress import IPv4Interface

import pytest

from sparkgap.checks.rules import preflight
from sparkgap.cluster import fabric
from sparkgap.cluster.stock import stock_spark
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.survey import survey_stock_sparks
from sparkgap.engines.base import flag_values
from sparkgap.node.network import Interface
from sparkgap.plan.planner import make_plan
from sparkgap.state.deployment import Deployment


@pytest.fixture
def survey(write, tmp_path):
    write("{}", "model/config.json")

    def survey(extra="", *assignments):
        recipe = write(f'engine = "vllm"\nmodel = "{tmp_path}/model"\nrequired_nodes = 2\n{extra}')
        return asyncio.run(survey_stock_sparks(LaunchSpec.of(Request.of(recipe, list(assignments))), Deployment()))

    return survey


def test_the_launcher_recipe_runs_as_written_with_no_hub(head, shared):
    (path,) = shared.glob("data/recipes/launcher--*.toml")
    head.env["HF_HUB_OFFLINE"] = "1"
    plan, written = head.json("up", path, "--dry-run", "--sparks", "2"), tomllib.loads(path.read_text())
    for rank in plan["ranks"]:
        assert rank["image"] == written["docker_image"]
        assert rank["argv"][:2] == written["entrypoint"]
        assert rank["argv"][-len(written["args"]) :] == [word.strip("'") for word in written["args"]]
        assert json.loads(*flag_values(rank["argv"], "--limit-mm-per-prompt")) == {"image": 8}
        assert flag_values(rank["argv"], "--distributed-executor-backend") == ["mp"]
        assert rank["env"].items() >= written["env"].items()
    assert "hub cannot be reached" in plan["unchecked"][0]
    assert not (head.folder / "home").exists()


def test_vllm_ranks_get_their_own_places(survey):
    first, second = make_plan(survey()).ranks
    assert [flag_values(rank.argv, "--node-rank") for rank in (first, second)] == [["0"], ["1"]]
    assert flag_values(second.argv, "--master-addr") == [first.env["VLLM_HOST_IP"]] != [second.env["VLLM_HOST_IP"]]
    assert flag_values(first.argv, "--tensor-parallel-size") == ["2"]
    assert flag_values(first.argv, "--host") == ["127.0.0.1"]
    assert ("--headless" in first.argv, "--headless" in second.argv) == (False, True)


@pytest.mark.parametrize("flag", ['"--port", "8000"', '"-tp=4"', '"--tensor_parallel_size", "1"'])
def test_a_flag_that_contradicts_the_launch_is_refused(survey, flag):
    with pytest.raises(SparkgapError, match="remove that flag"):
        make_plan(survey(f"args = [{flag}]"))


@pytest.mark.parametrize(("runtime", "gpus"), [("docker", "--gpus all"), ("podman", "--device nvidia.com/gpu=all")])
def test_a_container_on_a_spark_gets_gpu_and_rdma_but_no_value_in_argv(survey, runtime, gpus):
    plan = make_plan(survey('docker_image = "a/b:1"\nenv.TOKEN = "secret"', f"container_runtime={runtime}"))
    command = " ".join(plan.ranks[1].command)
    assert command.startswith(f"{runtime} run")
    assert all(part in command for part in (gpus, "/dev/infiniband", "memlock=-1", f"{plan.ranks[1].model_folder}:ro"))
    assert "secret" not in command


def test_a_launch_is_another_when_a_setting_or_a_weight_changes(survey, write):
    first = make_plan(survey()).identity
    assert make_plan(survey("# a comment", "port=8888")).identity == first
    assert make_plan(survey("", "port=8889")).identity != first
    write("{ }", "model/config.json")
    assert make_plan(survey()).identity != first


def test_every_problem_is_found_in_one_run(survey):
    found = survey('docker_image = "a/b:1"', "min_avail_gib=112")
    trouble = {"available_bytes": 96 * 2**30, "largest_processes": ["old-vllm (pid 7, 21.0 GiB)"], "runtime": ""}
    trouble |= {"runtime_complaint": "docker: permission denied"}
    worker = replace(found.nodes[1], facts=replace(stock_spark(1), **trouble))
    docker, memory = (str(f.as_error()) for f in preflight.findings(replace(found, nodes=[found.nodes[0], worker])))
    assert "usermod" in docker
    assert memory.startswith("worker spark-2: 96.0 GiB of memory available, 112 needed.\n  Held by: old-vllm")


def node(rank, ssh=None, **addresses):
    interfaces = [
        Interface(name=name, address=IPv4Interface(cidr), rdma=name == "roce") for name, cidr in addresses.items()
    ]
    return replace(stock_spark(rank), interfaces=interfaces, ssh_addresses=ssh)


@pytest.mark.parametrize(("roce", "chosen"), [("192.0.2.2/24", "roce"), ("203.0.113.2/24", "lan")])
def test_ranks_use_rdma_where_all_share_it_and_else_the_way_of_ssh(roce, chosen):
    nodes = [
        node(0, docker0="172.17.0.1/16", wifi="10.0.0.1/24", lan="198.51.100.1/24", roce="192.0.2.1/24"),
        node(1, ("198.51.100.1", "198.51.100.2"), wifi="10.0.0.2/24", lan="198.51.100.2/24", roce=roce),
    ]
    assert [ports.interface.name for ports in fabric.derive(nodes).ports_by_rank] == [chosen] * 2


def test_nodes_joined_only_by_a_tunnel_are_refused():
    nodes = [node(0, lo="127.0.0.1/8"), node(1, ("127.0.0.1", "127.0.0.1"), lo="127.0.0.1/8")]
    with pytest.raises(SparkgapError, match="share no IPv4 subnet"):
        fabric.derive(nodes)


def test_planning_and_supervising_import_nothing_heavy():
    probe = "import sys, sparkgap.cli.up; a = set(sys.modules); import sparkgap.supervisor.supervisor;"
    probe += "print(*(a & {'aiohttp'} | set(sys.modules) & {'torch', 'huggingface_hub', 'numpy'}))"
    assert subprocess.run([sys.executable, "-c", probe], capture_output=True, check=True).stdout.split() == []

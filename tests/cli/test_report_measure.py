"""`report --measure`: what it runs, what it leaves alone, and what it takes out of the file."""

import asyncio
import getpass
import json
import re
import socket
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from sparkgap.cli import app
from sparkgap.cli.terminal import TerminalUi
from sparkgap.cluster.node import HEAD, Node
from sparkgap.cluster.stock import stock_spark
from sparkgap.config.request import Request
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy import measuring
from sparkgap.deploy.anonymous import Anonymizer
from sparkgap.deploy.measuring import why_no_kernels
from sparkgap.deploy.report import bug_report
from sparkgap.node import kernel_benchmark
from sparkgap.state.deployment import Deployment
from tests.bed import containers

# A STAND-IN for the benchmark, which needs a GPU.
BENCHMARK = "import sys; open(sys.argv[1], 'a').write('a row\\n'); sys.exit('an illegal memory access')"


@pytest.fixture
def anonymous(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(socket, "gethostname", lambda: "spark-1a2b")
    return Anonymizer([["head", "spark-1a2b"], ["bob@lower.example.org", "gx10-77ff"], ["cy@10.0.0.3"]]).data


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("worker bob@lower.example.org: no answer", "worker <mail-1>: no answer"),
        ("ssh lower; GX10-77ff.example.org; cy@10.0.0.3", "ssh <host-2>; <host-2>; <user-3>@<host-3>"),
        ("/home/ann/x /home/dora/y, said dora", "/home/<user-1>/x /home/<user-4>/y, said <user-4>"),
        ("old-name:12:34 [0] NCCL INFO spark-1a2b", "<host-4>:12:34 [0] NCCL INFO <host-1>"),
        (
            "tcp://192.168.1.5:29500 192.168.1.5/24 to 10.1.1.1.",
            "tcp://<address-1>:29500 <address-1>/24 to <address-2>.",
        ),
        ("[fe80::1%eth0]:22 ::ffff:10.9.9.9 4c:bb:47:00:11:22", "[<address-1>%eth0]:22 <address-2> <hardware-1>"),
        ("pull nas.lan:5000/vllm", "pull <domain-1>:5000/vllm"),
        ("ssh: connect to host gpu.acme.com port 22: No route", "ssh: connect to host <host-4> port 22: No route"),
        ("ssh: Could not resolve hostname attic: Name", "ssh: Could not resolve hostname <host-4>: Name"),
        ("eve@attic: Permission denied (publickey).", "<user-4>@<host-4>: Permission denied (publickey)."),
        ("/srv/home/cache, the KV cache", None),
        (
            "annual slower 127.0.0.1 0.0.0.0 ::1 12:10:34 c10::Error cublas==13.1.0.3 threading.local() a/b@sha256:ab",
            None,
        ),
    ],
)
def test_names_and_addresses_become_labels_and_all_else_stays(anonymous, text, expected):
    assert anonymous({text: [text, 1]}) == {expected or text: [expected or text, 1]}


def test_a_worker_that_only_the_command_line_names_is_removed_though_there_is_no_plan(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    request, checked = Request.of("starter", ["workers=eve@attic"]), "worker eve@attic: it is unreachable."
    report = bug_report(request, Deployment(), None, checked, None, {"Measured": "nothing"})
    assert re.search(r"worker <user-\d>@<host-\d>: it is unreachable", report)


def test_a_folder_that_cannot_take_the_file_is_refused_before_anything_is_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    monkeypatch.setattr("os.access", lambda *_: False)  # A stand-in for the refusal, which root never meets.
    words = ["report", "absent.toml", "--measure", "-o", str(tmp_path / "report.md")]
    with pytest.raises(SparkgapError, match="cannot be written to"):
        CliRunner().invoke(app, words, catch_exceptions=False)


def test_the_kernel_benchmark_never_runs_beside_a_server():
    idle = replace(stock_spark(0), engine_present=True)
    assert not why_no_kernels(idle, serving=False)
    assert "A server is running" in why_no_kernels(idle, serving=True)
    for busy in ({"has_ranks": True}, {"rank_bytes": {"another home": 1}}, {"available_bytes": 3 * 2**30}):
        assert why_no_kernels(replace(idle, **busy), serving=False)


@pytest.mark.parametrize(("name", "line"), [("verify", "FAIL Verify"), ("bench", "FAIL Measure")])
def test_a_part_that_fails_says_so_as_it_ends_and_keeps_what_it_measured(monkeypatch, capsys, name, line):
    async def failing(*_, **__):  # A stand-in for the measurement.
        return SimpleNamespace(failures=[SimpleNamespace(name="answers")], failure="answers", model_dump=dict)

    monkeypatch.setattr(measuring, "find_target", lambda _: None)
    monkeypatch.setattr(measuring, name, failing)
    part = asyncio.run(measuring._part(name, lambda: getattr(measuring, f"_{name}")(None, TerminalUi(), False)))
    assert (part.result, "answers" in part.reason, part.found) == ("fail", True, {"mode": "json"})
    assert capsys.readouterr().err.splitlines()[-1].startswith(line)


def benchmark(folder, *where):
    (folder / "__init__.py").touch()
    (folder / "benchmark.py").write_text(BENCHMARK)

    async def run():
        async with Node(0, HEAD) as node:
            return await node.follow(print, kernel_benchmark.run, str(folder), *where, [], sys.executable, {})

    return asyncio.run(run())


def test_a_kernel_benchmark_that_fails_keeps_its_rows(tmp_path):
    assert benchmark(tmp_path, "", "") == kernel_benchmark.Table("a row\n", "an illegal memory access")


@pytest.mark.engine
def test_the_kernel_benchmark_runs_in_an_image_that_lacks_the_plugin(tmp_path, monkeypatch):
    if reason := containers.why_not():
        pytest.skip(reason)
    with containers.podman_store() as env:
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        assert benchmark(tmp_path, "podman", containers.IMAGE).text == "a row\n"
        assert not containers.names(env)


@pytest.mark.engine
def test_on_two_hosts_it_measures_and_leaves_things_as_they_were(cluster):
    recipe, path = cluster.standin_recipe(required_nodes=2, env={"MY_TOKEN": "swordfish"}), cluster.folder / "report.md"

    def measured(*words):
        parts = cluster.json("report", "--measure", "-o", path, "--yes", *words)["measured"]
        return {part["name"]: (part["result"], part["reason"]) for part in parts}

    parts = measured(recipe)
    assert parts["kernels"] == ("skip", "The head has no GPU.") and cluster.stored()["phase"] == "stopped"
    assert "answers" in parts["verify"][1]  # The stand-in knows none.
    report = path.read_text()
    sections = dict(re.findall(r"(?ms)^## (\w+)\n\n`+\n(.*?)\n```", report))
    assert json.loads(sections["Rehearsal"])["steps"] and json.loads(sections["Verify"])["checks"]
    assert sections["Bench"]  # figures, or why the stand-in's replies were too short to time
    assert "<host-" in report and not re.search(r"worker1|10\.77\.|swordfish", report)

    pids = [rank["pid"] for rank in cluster.up(recipe)["ranks"]]
    assert "answers" in measured()["verify"][1]
    assert (cluster.stored()["phase"], cluster.stored()["pids"]) == ("ready", pids)

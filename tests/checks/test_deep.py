"""`check --deep`, between hosts in namespaces. The collective runs over Gloo: there is no GPU to run NCCL on."""

import asyncio
import json
import socket
from dataclasses import replace

import pytest

from sparkgap.checks.rules import deep
from sparkgap.node import gauges
from tests.bed import engines
from tests.checks.launches import launch, lay

MEASURED = ("disk-reads", "link-speed", "collective")
SPARK = {"device": "cuda", "small_us": 30, "gbyte_s": 22.5, "tflops": 85}


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path / "home"))


@pytest.mark.engine
def test_disks_link_and_a_collective_are_measured_between_two_hosts(bed, cluster):
    lay(cluster.folder, {"model/config.json": "{}"})
    keys = {"model": str(cluster.folder / "model"), "entrypoint": [str(engines.vllm()), "serve"]}
    found = json.loads(
        cluster.run("check", cluster.recipe(engine="vllm", required_nodes=2, **keys), "--deep", "--json").stdout
    )
    figures = [(each["id"], each["message"]) for each in found["findings"] if each["id"] in MEASURED]
    assert [name for name, _ in figures] == ["disk-reads", "disk-reads", "link-speed", "collective"], found
    assert ("over fab0" in figures[2][1], "Gloo" in figures[3][1]) == (True, True)
    assert {each["severity"] for each in found["findings"] if each["id"] in MEASURED} == {"info"}
    bed.assert_nothing_runs()


def test_reads_are_timed_where_a_folder_will_be_and_nothing_is_left(tmp_path):
    found = gauges.time_reads(str(tmp_path / "not/yet"), 0.02)
    assert found.slow_us >= found.median_us > 0
    assert list(tmp_path.iterdir()) == []


def test_a_link_that_carries_nothing_is_reported_by_both_ends(monkeypatch):
    monkeypatch.setattr(gauges, "SOCKET_TIMEOUT_S", 0.05)
    port = gauges.open_link("127.0.0.1")
    assert gauges.receive("127.0.0.1").why_not == "nothing arrived"
    assert gauges.send("127.0.0.1", "127.0.0.1", port, 0.01).why_not == "Connection refused"


def test_only_the_peer_is_measured():
    port = gauges.open_link("127.0.0.1")
    for _ in range(gauges.STREAMS):
        socket.create_connection(("127.0.0.1", port)).close()
    assert "another address" in gauges.receive("127.0.0.2").why_not


def test_nothing_is_measured_beside_a_running_server(tmp_path):
    found, plan = launch(tmp_path)
    nodes = [replace(node, facts=replace(node.facts, has_ranks=True)) for node in found.nodes]
    findings, (unchecked,) = asyncio.run(deep.measure(replace(found, nodes=nodes), plan, [None, None]))
    assert (findings, "running server" in unchecked) == ([], True)


@pytest.mark.parametrize(
    ("head", "worker", "warned"),
    [
        ({}, {}, []),
        ({"gbyte_s": 1.6}, {}, ["collective"]),
        ({}, {"tflops": 25}, ["gpu-speed"]),
        ({}, {"why_not": "NCCL error: unhandled system error"}, ["collective"]),
    ],
)
def test_a_slow_link_a_slow_gpu_and_a_failure_are_warnings(tmp_path, head, worker, warned):
    answers = [gauges.Measurement(**SPARK | each) for each in (head, worker)]
    findings = deep.collective_outcomes(launch(tmp_path)[0], ["head", "worker b"], answers)
    assert [finding.id for finding in findings if finding.severity == "warning"] == warned

"""The host rules on made-up Sparks, and the reading of this machine with a stand-in for nvidia-smi."""

import asyncio
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from sparkgap.checks.rules import host
from sparkgap.checks.rules.host_state import Host, read_host
from sparkgap.cluster.node import HEAD, connect
from sparkgap.deploy.survey import survey_nodes
from sparkgap.node import host as node_host
from sparkgap.node.host import HostState
from sparkgap.plan.planner import make_plan
from sparkgap.state.deployment import Deployment
from tests.checks.launches import launch, lay, severities, spec

GIB = 2**30
MEMORY = {"MemFree": 112 * GIB, "AnonPages": 2 * GIB, "CmaTotal": 131072 * 1024, "CmaFree": 69320 * 1024}
HEALTHY = {
    "kernel": "6.17.0-1032-nvidia",
    "driver": "580.142",
    "meminfo": MEMORY,
    "interface_names": ["lo", "enP7s7", "enp1s0f1np1", "enP2p1s0f1np1"],
    "gpus": [{"clock_mhz": 2405, "ceiling_mhz": 3003, "busy_percent": 0}],
    "gpu_users": [{"pid": 9, "name": "gnome-shell", "mib": 120}],
    "containers": {"open-webui": "ghcr.io/open-webui/open-webui:main"},
    "filesystems": {"/engram": "ext4", "/cache": "xfs"},
}
BROKEN_CMA = {"kernel": "7.0.0-1019-nvidia", "meminfo": MEMORY | {"CmaTotal": 0, "CmaFree": 940604 * 1024}}


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path / "home"))


@pytest.fixture
def judged(tmp_path):
    def judged(state=None, facts=None, missing=False, **keys):
        """The findings for a healthy head and a worker that differs so."""
        found, plan = launch(tmp_path, docker_image="a/b:1", args=["--gpu-memory-utilization", "0.91"], **keys)
        head, worker = found.nodes
        model = replace(worker.sources["model"], missing=found.model.files * missing)
        worker = replace(worker, facts=replace(worker.facts, **facts or {}), sources={"model": model})
        found, states = replace(found, nodes=[head, worker]), [HEALTHY, HEALTHY | (state or {})]
        ranks = [rank.model_copy(update={"local_folders": ["/engram"]}) for rank in plan.ranks]
        return host.check_hosts(
            [Host(found, rank, TypeAdapter(HostState).validate_python(states[rank.rank])) for rank in ranks]
        )

    return judged


def test_healthy_sparks_give_no_finding(judged, tmp_path):
    assert judged() == []
    assert judged({"gpus": [{"clock_mhz": 2554, "ceiling_mhz": 3003, "busy_percent": 96}]}) == []
    assert judged({"gpus": [{"clock_mhz": 208, "busy_percent": 0}], "kernel": "9.1.0", "driver": "610.43.02"}) == []
    assert asyncio.run(host.findings(*launch(tmp_path, docker_image="a/b:1"), [])) == []


@pytest.mark.parametrize(
    ("state", "name", "severity"),
    [
        ({"gpu_toolkit": False}, "nvidia-runtime", "warning"),
        ({"meminfo": MEMORY | {"MemFree": 3 * GIB}}, "page-cache", "info"),
        ({"gpu_users": [{"pid": 7, "name": "VLLM::Worker_TP0", "mib": 104277}]}, "gpu-in-use", "warning"),
        ({"containers": {"old": "eugr/spark-vllm-b12x:nightly"}}, "stale-rank", "warning"),
        ({"containers": {"sparkgap-0123-rank1": "a/b:1"}}, "stale-rank", "warning"),
        ({"other_owners": ["0123"]}, "stale-rank", "warning"),
        ({"earlyoom": True}, "earlyoom", "warning"),
        (BROKEN_CMA, "rdma-kernel-regression", "error"),
        ({"kernel": "7.0.0-31-generic"}, "rdma-kernel-regression", "warning"),
        ({"kernel": "6.17.0-1008-nvidia"}, "bad-kernel", "warning"),
        ({"boot_options": ["kho=off"]}, "bad-kernel", "warning"),
        ({"kernel": "6.11.0-1016-nvidia", "driver": "580.95.05"}, "bad-kernel", "warning"),
        ({"driver": "590.48.01"}, "bad-driver", "warning"),
        ({"gpus": [{"clock_mhz": 700, "busy_percent": 96}]}, "gpu-clock-stuck", "warning"),
        ({"gpus": [{"clock_mhz": 2190, "ceiling_mhz": 3003}]}, "gpu-clocks-differ", "warning"),
        ({"gpus": [{"ceiling_mhz": 2200}]}, "gpu-clocks-differ", "warning"),
        ({"filesystems": {"/engram": "nfs4"}}, "data-on-network", "error"),
        ({"filesystems": {"/cache": "fuse.sshfs"}}, "cache-on-network", "warning"),
        ({"unwritable": ["/hub/.locks"]}, "cache-not-writable", "info"),
        ({"interface_names": ["lo", "eth0"]}, "interface-missing", "error"),
    ],
)
def test_each_fault_gives_its_finding_and_no_other(judged, state, name, severity):
    (finding,) = judged(state)
    assert (finding.id, finding.severity) == (name, severity)
    assert "worker spark-2" in finding.message + finding.evidence


def test_the_reported_cure_of_the_rdma_fault_is_accepted(judged):
    assert judged(BROKEN_CMA | {"boot_options": ["kho=off"]}) == []
    assert severities(judged(BROKEN_CMA, env={"NCCL_IB_DISABLE": "1"})) == {"rdma-kernel-regression": "warning"}


def test_a_machine_that_looks_idle_but_lacks_memory_is_explained(judged):
    assert list(severities(judged(facts={"available_bytes": int(109.53 * GIB)}))) == ["memory-fraction"]
    kept = judged({"gpu_users": []}, {"available_bytes": 38 * GIB})
    assert list(severities(kept)) == ["memory-fraction", "memory-kept-by-driver"]


def test_our_own_running_ranks_are_not_held_against_a_restart(judged, tmp_path):
    ours = {"containers": {launch(tmp_path, docker_image="a/b:1")[1].ranks[1].container.name: "vllm/vllm-openai"}}
    ours["gpu_users"] = [{"pid": 7, "name": "VLLM::Worker_TP1", "mib": 109270}]
    assert judged(ours, {"available_bytes": 3 * GIB, "has_ranks": True}) == []


def test_an_unwritable_cache_stops_only_a_launch_that_must_fetch(judged):
    (finding,) = judged({"unwritable": ["/my hub/.locks"]}, missing=True)
    assert (finding.severity, "chown -R $USER: '/my hub/.locks'" in finding.fix) == ("error", True)


def test_what_stopped_a_launch_before_has_an_id(tmp_path):
    found, plan = launch(tmp_path, docker_image="a/b:1", settings={"min_avail_gib": 112})
    trouble = {"available_bytes": GIB, "runtime": "", "runtime_complaint": "permission denied"}
    nodes = [replace(node, facts=replace(node.facts, **trouble)) for node in found.nodes]
    nodes[0] = replace(nodes[0], facts=replace(found.nodes[0].facts, port_errors={8888: "EADDRINUSE"}))
    findings = asyncio.run(host.findings(replace(found, nodes=nodes), plan, []))
    assert severities(findings) == dict.fromkeys(["cannot-listen", "docker-access", "memory-available"], "error")


NVIDIA_SMI = """#!/bin/sh
case $1 in
--query-gpu=name) echo 'NVIDIA GB10' ;;
--query-gpu=clocks*) echo '700, [N/A], 96' ;;
--query-compute-apps=*) echo '7, /usr/bin/a, b, [N/A]'; echo 'No running processes found' ;;
esac
"""


def test_this_machine_is_read(tmp_path, monkeypatch):
    lay(tmp_path, {"bin/nvidia-smi": NVIDIA_SMI}).joinpath("bin/nvidia-smi").chmod(0o755)
    (tmp_path / "bin/earlyoom").symlink_to("/bin/sleep")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    async def read():
        async with connect([HEAD]) as nodes:
            found = await survey_nodes(
                spec(tmp_path, required_nodes=1, env={"X_CACHE_DIR": "/proc/x"}), Deployment(), nodes, dry=True
            )
            return await read_host(found, make_plan(found), nodes[0])

    with subprocess.Popen(["earlyoom", "60"]) as standin:
        try:
            seen = asyncio.run(read())
        finally:
            standin.kill()
    assert (seen.state.kernel, seen.state.filesystems) == (os.uname().release, {"/proc/x": "proc"})
    assert list(severities(host.check_hosts([seen]))) == ["gpu-in-use", "earlyoom", "gpu-clock-stuck"]


@given(st.text("ab \t\\é", min_size=1))
def test_the_nearest_and_latest_mount_holds_a_path(name):
    escaped = "".join(f"\\{ord(letter):03o}" if letter in " \t\\" else letter for letter in name)
    mounts = f"sda / ext4 rw 0 0\nauto /m/{escaped} autofs rw 0 0\nhead:/x /m/{escaped} nfs4 rw 0 0\n"
    assert node_host.filesystem(f"/m/{name}/deep", mounts) == "nfs4"
    assert node_host.filesystem(f"/m/{name}x", mounts) == "ext4"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can leave a root-owned folder")
def test_a_root_owned_folder_in_a_users_cache_is_found():
    with tempfile.TemporaryDirectory() as cache:
        Path(cache, ".locks").mkdir(0o755)
        os.chown(cache, 65534, 65534)
        os.setresuid(65534, 65534, 0)
        try:
            found = [node_host.unwritable(Path(cache, name)) for name in (".locks/models--a--b", "models--a--b/blobs")]
        finally:
            os.setresuid(0, 0, 0)
    assert found == [f"{cache}/.locks", ""]

"""The fabric, on real links between the bed's hosts. Their RDMA devices are a stand-in sysfs."""

import contextlib
import json
import os
import signal

import pytest
import yaml

from tests.bed import hosts, rails
from tests.bed.awkward import received
from tests.bed.hosts import run

BOTH = "rocep1s0f1,roceP2p1s0f1"
MODEL_BYTES = 4 * 2**20


def planned(cluster, *more, nodes=2):
    recipe = cluster.standin_recipe("{head}", "{rails}", required_nodes=nodes)
    plan = cluster.json("up", recipe, "--dry-run", *more)
    return [rank["env"] for rank in plan["ranks"]], {each["id"]: each for each in plan["findings"]}, plan


def test_both_rails_are_found_though_ssh_goes_over_management_and_each_node_has_its_own_gid(bed, cluster):
    rails.cable_twins(bed, gids=[3, 5])
    envs, findings, plan = planned(cluster)
    assert [(env["NCCL_IB_HCA"], env["NCCL_IB_GID_INDEX"]) for env in envs] == [(BOTH, "3"), (BOTH, "5")]
    assert plan["ranks"][1]["argv"][-2:] == ["10.78.0.1", BOTH]
    assert not [name for name in findings if name.startswith("fabric")]

    # A restart by the supervisor reads the index again.
    pid = cluster.up(str(cluster.folder / "standin.toml"))["ranks"][1]["pid"]
    for twin, address in zip(rails.TWINS, ("10.78.0.2", "10.79.0.2"), strict=True):
        rails.write_device(rails.sys_class(bed.hosts[1]), *twin, address, gid_index=7)
    os.kill(pid, signal.SIGKILL)
    cluster.wait_for(phase="ready", restarts=1)
    assert received(cluster, 1)[1]["NCCL_IB_GID_INDEX"] == "7"


def test_a_machine_that_is_named_twice_is_neither_saved_nor_launched(cluster):
    assert "Ranks 0 and 1 are the same machine, head" in cluster.run("init", "head", "worker1", status=1).stderr
    assert not (cluster.folder / "home/config/config.toml").exists()
    finding = planned(cluster, "--set=workers=worker1,10.77.0.2", nodes=3)[1]["node-named-twice"]
    assert (finding["severity"], "Ranks 1 and 2" in finding["message"]) == ("error", True)


def test_a_rail_that_is_down_or_silent_is_dropped_and_init_prints_netplan(bed, cluster):
    rails.cable_twins(bed)
    worker = bed.hosts[1]
    run("ip", "-n", bed.tag, "link", "set", "worker1-78", "nomaster")
    envs, findings, _ = planned(cluster)
    assert [env["NCCL_IB_HCA"] for env in envs] == ["roceP2p1s0f1"] * 2
    assert "enp1s0f1np1 does not answer" in findings["fabric-one-rail"]["evidence"]

    run("ip", "-n", bed.tag, "link", "set", "worker1-78", "master", "rail78")
    run("ip", "-n", worker.namespace, "link", "set", "enP2p1s0f1np1", "down")
    run("ip", "-n", worker.namespace, "link", "set", "enp1s0f1np1", "mtu", 1500)
    rails.write_device(rails.sys_class(worker), *rails.TWINS[1], state="1: DOWN")
    envs, findings, _ = planned(cluster)
    assert [env["NCCL_IB_HCA"] for env in envs] == ["rocep1s0f1"] * 2
    assert findings["fabric-one-rail"]["evidence"] == "worker1: enP2p1s0f1np1 is down."
    assert "enp1s0f1np1 has 1500" in findings["fabric-mtu"]["evidence"]

    rails.write_device(rails.sys_class(worker), *rails.TWINS[1])
    files = [yaml.safe_load(text)["network"]["ethernets"] for text in cluster.json("init")["netplan"]]
    assert [{name: (port["addresses"], port["mtu"]) for name, port in file.items()} for file in files] == [
        {"enp1s0f1np1": ([f"10.78.0.{n}/24"], 9000), "enP2p1s0f1np1": ([f"10.79.0.{n}/24"], 9000)} for n in (1, 2)
    ]


@contextlib.contextmanager
def loop_of(count, folder, warm):
    """Bare hosts with no switch, set up by the files that `init` prints. Yields them, the head, and a recipe."""
    if reason := hosts.why_not():
        pytest.skip(reason)
    (model := folder / "model").mkdir()
    (model / "weights.bin").write_bytes(os.urandom(MODEL_BYTES))
    with hosts.Bed(folder / "bed", count, private=[folder], sshd_settings=hosts.QUICK_LOGIN) as bed:
        rails.cable_loop(bed)
        with contextlib.closing(bed.head(folder / "head", warm)) as head:
            for host, text in zip(bed.hosts, head.json("init")["netplan"], strict=True):
                rails.apply_netplan(host, text)
            yield bed, head, head.standin_recipe("{model}", "{head}", model=str(model), required_nodes=count)
        bed.assert_nothing_runs()


def arrived(host, twins):
    return sum(rails.received_bytes(host, twin[0]) for twin in twins)


def test_three_hosts_with_no_switch_go_from_bare_to_a_reply_and_recover(tmp_path, warm):
    with loop_of(3, tmp_path, warm) as (bed, head, recipe):
        found = head.json("init")
        assert (found["fabric"], found["findings"], found["netplan"]) == ("mesh", [], [])
        pid = head.up(recipe)["ranks"][2]["pid"]
        assert min(arrived(bed.hosts[1], rails.TWINS), arrived(bed.hosts[2], rails.FIRST_TWINS)) > MODEL_BYTES
        assert max(rails.received_bytes(worker, "fab0") for worker in bed.hosts[1:]) < MODEL_BYTES
        for rank in range(3):
            words, env = received(head, rank)
            assert (words[-1], env["NCCL_IB_HCA"]) == (b"10.77.0.1", f"rocep1s0f0,roceP2p1s0f0,{BOTH}")
            assert env["NCCL_IB_SUBNET_AWARE_ROUTING"] == "1"

        os.kill(pid, signal.SIGKILL)
        head.wait_for(phase="ready", restarts=1)
        with bed.on_head():
            request = {"model": head.get("/v1/models")["data"][0]["id"], "messages": []}
            assert json.loads(head.http("/v1/chat/completions", request)[2])["choices"][0]["message"]["content"]


def test_the_far_host_of_a_ring_gets_its_files_through_a_neighbour(tmp_path, warm):
    with loop_of(4, tmp_path, warm) as (bed, head, recipe):
        assert "patched" in head.run("prepare", recipe).stderr
        assert arrived(bed.hosts[2], rails.TWINS) > MODEL_BYTES > rails.received_bytes(bed.hosts[2], "fab0")

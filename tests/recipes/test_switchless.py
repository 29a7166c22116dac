"""Meshes and rings, from the nodes' facts alone."""

from dataclasses import replace
from ipaddress import IPv4Interface
from itertools import pairwise

import pytest
import yaml

from sparkgap.checks.rules.fabric import check_fabric
from sparkgap.cluster import link, netplan
from sparkgap.cluster.fabric import derive
from sparkgap.cluster.stock import stock_spark
from sparkgap.core.errors import SparkgapError
from sparkgap.node.network import Interface, RdmaPort

PORTS = [
    RdmaPort(f"en{domain}p1s0f{n}np{n}", f"roce{domain}p1s0f{n}", f"01:00.{n}", up=True)
    for n in (0, 1)
    for domain in ("", "P2")
]


def addressed(node, port, address, **fields):
    fields = {"rdma": True, "mtu": 9000, "device": port.device, "socket": port.socket, "gid_index": 3} | fields
    return replace(node, interfaces=[*node.interfaces, Interface(port.name, IPv4Interface(address), **fields)])


def bare(count):
    lans = [Interface("enP7s7", IPv4Interface(f"10.0.0.{rank + 1}/24")) for rank in range(count)]
    return [replace(stock_spark(rank), interfaces=[lan], rdma_ports=PORTS) for rank, lan in enumerate(lans)]


def applied(files, **fields):
    nodes = bare(len(files))
    for rank, text in enumerate(files):
        for port in PORTS:
            (address,) = yaml.safe_load(text)["network"]["ethernets"][port.name]["addresses"]
            nodes[rank] = addressed(nodes[rank], port, address, **fields)
    return nodes


def loop(count, **fields):
    return applied(netplan.files(bare(count)), **fields)


def changed(nodes, rank, port, **fields):
    own = [replace(each, **fields) if each.name == PORTS[port].name else each for each in nodes[rank].interfaces]
    return [*nodes[:rank], replace(nodes[rank], interfaces=own), *nodes[rank + 1 :]]


def found(nodes, **settings):
    return {each.id: each for each in check_fabric(derive(nodes, **settings), nodes, stock_nccl=True)}


def test_a_mesh_meets_on_the_slow_network_and_gives_nccl_all_four_devices():
    fabric = derive(nodes := changed(loop(3), 2, 1, gid_index=5))
    assert (fabric.shape, found(nodes), len(fabric.rails)) == ("mesh", {}, 6)
    assert len({rail[0].address.network for _, rail in fabric.rails}) == 6
    for ports in fabric.ports_by_rank:
        assert ports.interface.name == "enP7s7"
        assert ports.env == {
            "NCCL_IB_HCA": "rocep1s0f0,roceP2p1s0f0,rocep1s0f1,roceP2p1s0f1",
            "NCCL_NET_PLUGIN": "none",
            "NCCL_IB_SUBNET_AWARE_ROUTING": "1",
            "NCCL_IB_MERGE_NICS": "0",
        }


def test_two_nodes_of_a_mesh_are_a_pair_on_their_own_cable():
    fabric = derive(loop(3)[:2])
    assert [ports.devices for ports in fabric.ports_by_rank] == ["rocep1s0f0,roceP2p1s0f0", "rocep1s0f1,roceP2p1s0f1"]


def test_the_cable_between_the_workers_is_tried_too_and_a_silent_rail_leaves_one_on_every_cable():
    assert {rank: len(links) for rank, links in link.to_ping(loop(3)).items()} == {0: 4, 1: 2}
    assert link.to_ping([stock_spark(rank) for rank in range(4)]).keys() == {0}
    nodes = changed(loop(3), 2, 3, answers=False)
    assert {ports.devices for ports in derive(nodes).ports_by_rank} == {"rocep1s0f0,rocep1s0f1"}
    assert found(nodes)["fabric-one-rail"].evidence == "spark-3: enP2p1s0f1np1 does not answer a full-sized ping."
    assert found(nodes, max_rails=1) == {}


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1], [0, 1, 2, 3], [0, 2, 1, 3]])
def test_the_files_keep_addresses_that_work_whatever_the_order_of_the_workers(order):
    files = netplan.files(bare(len(order)))
    nodes = [applied(files, mtu=1500)[rank] for rank in order]
    assert list(map(yaml.safe_load, netplan.files(nodes))) == [yaml.safe_load(files[rank]) for rank in order]


def test_files_for_the_wrong_order_are_noticed_and_the_other_order_gets_new_ones():
    head, b, c = nodes = loop(3, answers=False)
    assert "as the cables run" in found(nodes)["fabric-silent"].fix
    rails = derive(applied(netplan.files([head, c, b]))).links[0, 1]
    assert [end.name for end in rails[0]] == ["enp1s0f0np0", "enp1s0f1np1"]


def test_one_subnet_on_every_port_of_a_triangle_is_replaced():
    nodes = bare(3)
    for rank in range(3):
        for number, port in enumerate(PORTS):
            nodes[rank] = addressed(nodes[rank], port, f"169.254.{rank}.{number + 1}/16", answers=not rank)
    assert derive(applied(netplan.files(nodes))).shape == "mesh"


def test_two_cables_to_a_switch_or_between_two_nodes_get_no_files():
    on_a_switch = [addressed(node, PORTS[0], f"192.0.2.{rank + 1}/24") for rank, node in enumerate(bare(3))]
    assert netplan.files(on_a_switch) == netplan.files(bare(2)) == []


def test_a_cable_between_the_same_ports_is_named():
    nodes = bare(3)
    for subnet, ends in enumerate([((0, 0), (1, 0)), ((1, 2), (2, 0)), ((2, 2), (0, 2))]):
        for rank, port in ends:
            nodes[rank] = addressed(nodes[rank], PORTS[port], f"10.1.{subnet}.{rank + 1}/24")
    evidence = found(nodes)["fabric-wiring"].evidence.splitlines()
    assert evidence == ["spark-1: enp1s0f0np0 to spark-2: enp1s0f0np0", "spark-1: enp1s0f1np1 to spark-3: enp1s0f1np1"]


def test_a_mesh_with_no_network_to_meet_on_is_told_to_get_one():
    with pytest.raises(SparkgapError, match="10G ports"):
        derive([replace(node, interfaces=node.interfaces[1:]) for node in loop(3)])


def test_a_ring_is_told_what_nccl_needs_and_what_order_it_has():
    a, b, c, d = nodes = loop(4)
    assert derive(nodes).ports_by_rank[2].env["NCCL_ALGO"] == "Ring"
    assert {name: each.severity for name, each in found(nodes).items()} == {"fabric-ring": "error"}
    assert found([a, c, b, d])["fabric-wiring"].fix.endswith("spark-2, spark-3, spark-4.")
    assert "a part of a ring" in found([a, b, c])["fabric-no-rdma"].fix


@pytest.mark.parametrize("count", [3, 4, 6])
def test_copies_take_the_shortest_way_along_the_cables(count):
    fabric = derive(nodes := loop(count))
    for rank in range(1, count):
        paths = fabric.paths_to(rank)
        assert [(len(path), path[-1][0]) for path in paths] == [(min(rank, count - rank), rank)] * 2
        for (before, _), (hop, address) in pairwise([(0, ""), *paths[1]]):
            (end,) = (each for each in nodes[hop].interfaces if str(each.address.ip) == address)
            assert end.rdma and end.address.network in {each.address.network for each in nodes[before].interfaces}

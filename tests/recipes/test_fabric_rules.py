from dataclasses import replace
from ipaddress import IPv4Interface

import pytest

from sparkgap.checks.rules.fabric import check_fabric
from sparkgap.cluster.fabric import derive
from sparkgap.cluster.stock import stock_spark
from sparkgap.core.errors import SparkgapError
from sparkgap.node.network import Interface


def interface(address, **fields):
    return Interface(address=IPv4Interface(address), **fields)


def sparks(count=2, twin=lambda rank: {}, first=lambda rank: {}):
    """`first` and `twin` give the changes to each rail of a rank; None takes the rail's address away."""
    nodes = []
    for rank in range(count):
        rails = zip(stock_spark(rank).interfaces, (first(rank), twin(rank)), strict=True)
        kept = [interface(**vars(rail) | change) for rail, change in rails if change is not None]
        lan = interface(name="enP7s7", address=f"10.0.0.{rank + 1}/24")
        nodes.append(replace(stock_spark(rank), interfaces=[lan, *kept]))
    return nodes


def outcome(nodes, **settings):
    fabric = derive(nodes, **settings)
    return (
        fabric.shape,
        [len(end.rails) for end in fabric.ports_by_rank],
        [f.id for f in check_fabric(fabric, nodes, stock_nccl=True)],
    )


def test_four_sparks_on_a_switch_use_both_rails():
    assert outcome(sparks(4)) == ("switch", [2] * 4, [])
    assert outcome(sparks(4), max_rails=1) == ("switch", [1] * 4, [])


def test_twins_on_one_subnet_are_paired_with_each_other():
    fabric = derive(sparks(twin=lambda rank: {"address": f"192.0.2.{rank + 11}/24"}))
    assert [[end.name for end in rail] for _, rail in fabric.rails] == [["enp1s0f1np1"] * 2, ["enP2p1s0f1np1"] * 2]


@pytest.mark.parametrize("flaw", [None, {"gid_index": 5}, {"address": "203.0.113.2/24"}, {"answers": False}])
def test_a_twin_that_one_node_cannot_use_is_used_by_none(flaw):
    assert outcome(sparks(twin=lambda rank: flaw if rank else {})) == ("pair", [1, 1], ["fabric-one-rail"])


def test_an_unknown_gid_is_left_unset_and_not_empty():
    nodes = sparks(first=lambda rank: {"gid_index": None}, twin=lambda rank: {"gid_index": None})
    assert "NCCL_IB_GID_INDEX" not in derive(nodes).ports_by_rank[0].env
    assert set(outcome(nodes)[2]) == {"fabric-gid"}


def test_cabled_sparks_with_no_addresses_fall_back_to_tcp_with_a_warning():
    assert outcome(sparks(first=lambda rank: None, twin=lambda rank: None)) == ("tcp", [0, 0], ["fabric-no-rdma"])


def test_the_fabric_setting_chooses_the_subnet():
    assert derive(sparks(), "198.51.100.2").ports_by_rank[0].devices == "roceP2p1s0f1,rocep1s0f1"
    assert outcome(sparks(), addresses="10.0.0.2")[0] == "tcp"
    with pytest.raises(SparkgapError, match="not every node has an address"):
        outcome(sparks(), addresses="172.16.0.2")


def test_a_link_that_is_also_the_lan_is_said_to_be_open():
    def with_lan(nodes):
        return [replace(n, interfaces=[replace(n.interfaces[0], default_route=True), *n.interfaces[1:]]) for n in nodes]

    assert outcome(with_lan(sparks()))[2] == outcome(with_lan(sparks(1)))[2] == []
    assert outcome(with_lan(sparks()), addresses="10.0.0.2")[2] == ["fabric-no-rdma", "fabric-not-private"]

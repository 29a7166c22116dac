"""Rails between the bed's hosts. The links are real; their RDMA devices are a STAND-IN, a sysfs tree of plain files."""

import ipaddress
import json

import yaml

from tests.bed.hosts import run

# A Spark's two sockets, as each appears in its two PCI domains.
FIRST_TWINS = [("enp1s0f0np0", "rocep1s0f0", "0000:01:00.0"), ("enP2p1s0f0np0", "roceP2p1s0f0", "0002:01:00.0")]
TWINS = [("enp1s0f1np1", "rocep1s0f1", "0000:01:00.1"), ("enP2p1s0f1np1", "roceP2p1s0f1", "0002:01:00.1")]


def write_device(sys_class, interface, device, pci, address=None, gid_index=3, state="4: ACTIVE"):
    (sys_class / "pci" / pci / "net" / interface).mkdir(parents=True, exist_ok=True)
    port = sys_class / "infiniband" / device / "ports/1"
    if not port.exists():
        for folder in ("gids", "gid_attrs/types"):
            (port / folder).mkdir(parents=True)
        (port.parents[1] / "device").symlink_to(f"../../pci/{pci}")
    (port / "state").write_text(f"{state}\n")
    table = dict.fromkeys((0, 1), "fe80::ff:fe00:11")
    table |= dict.fromkeys((gid_index - 1, gid_index), f"::ffff:{address}") if address else {}
    for index in range(12):
        packed = ipaddress.IPv6Address(table.get(index, "::")).packed
        (port / f"gids/{index}").write_text(f"{packed.hex(':', 2)}\n")
        (kind := port / f"gid_attrs/types/{index}").unlink(missing_ok=True)
        if index in table:
            kind.write_text("RoCE v2\n" if index in (1, gid_index) else "IB/RoCE v1\n")


def sys_class(host):
    if not (folder := host.disk / "sys-class").exists():
        folder.mkdir()
        run(*host.enter, "mount", "--bind", "/srv/sys-class", "/sys/class")
    return folder


def cable(bed, hosts, twin, subnet, gids=None, mtu=9000):
    """Join the hosts on 10.SUBNET.0.0/24, each by the same twin or by its own."""
    switch = f"rail{subnet}"
    run("ip", "-n", bed.tag, "link", "add", switch, "up", "mtu", mtu, "type", "bridge")
    for place, host in enumerate(hosts):
        interface, device, pci = twin[place] if isinstance(twin, list) else twin
        pair = ["type", "veth", "peer", "name", interface, "mtu", mtu, "netns", host.namespace]
        run("ip", "-n", bed.tag, "link", "add", f"{host.name}-{subnet}", "master", switch, "up", "mtu", mtu, *pair)
        address = f"10.{subnet}.0.{bed.hosts.index(host) + 1}"
        run("ip", "-n", host.namespace, "address", "add", f"{address}/24", "dev", interface)
        run("ip", "-n", host.namespace, "link", "set", interface, "up")
        write_device(sys_class(host), interface, device, pci, address, gids[place] if gids else 3)


def cable_twins(bed, gids=None):
    for subnet, twin in zip((78, 79), TWINS, strict=True):
        cable(bed, bed.hosts, twin, subnet, gids)


def cable_loop(bed):
    """Port 0 of each host to port 1 of the next, with no switch and no addresses."""
    for host, peer in zip(bed.hosts, [*bed.hosts[1:], bed.hosts[0]], strict=True):
        for own, end in zip(FIRST_TWINS, TWINS, strict=True):
            run("ip", "-n", host.namespace, "link", "add", own[0], "up", "type", "veth", "peer", "name", "end")
            run("ip", "-n", host.namespace, "link", "set", "end", "netns", peer.namespace, "name", end[0], "up")
            write_device(sys_class(host), *own)
            write_device(sys_class(peer), *end)


def apply_netplan(host, text):
    """A STAND-IN for `netplan apply`."""
    twins = {twin[0]: twin for twin in (*FIRST_TWINS, *TWINS)}
    for name, port in yaml.safe_load(text)["network"]["ethernets"].items():
        (address,) = port["addresses"]
        run("ip", "-n", host.namespace, "link", "set", name, "mtu", port["mtu"])
        run("ip", "-n", host.namespace, "address", "add", address, "dev", name)
        write_device(sys_class(host), *twins[name], address.partition("/")[0])


def received_bytes(host, interface):
    return json.loads(run("ip", "-n", host.namespace, "-s", "-j", "link", "show", interface))[0]["stats64"]["rx"][
        "bytes"
    ]

"""What the head needs to know about a machine. Reading it changes nothing."""

import errno
import fcntl
import os
import shutil
import socket
import struct
from pathlib import Path
from typing import Any

from sparkgap.node import containers, guard, processes, runs, software
from sparkgap.node.disk import free_bytes, hub_cache, own_folder

SIOCGIFFLAGS, SIOCGIFADDR, SIOCGIFNETMASK = 0x8913, 0x8915, 0x891B
IFF_RUNNING = 0x40


def read(owner: str, needs: dict[str, Any], ports: list[tuple[str, int]]) -> dict[str, Any]:
    ssh = os.environ.get("SSH_CONNECTION", "").split()
    return {
        "hostname": socket.gethostname(),
        "gpus": gpus(),
        "interfaces": _interfaces(),
        "ssh_addresses": ssh[0:3:2] or None,
        "cache_folder": str(own_folder("cache")),
        "hub_cache": str(hub_cache()),
        "cache_free_bytes": free_bytes(own_folder("cache")),
        "hub_free_bytes": free_bytes(hub_cache()),
        "has_ranks": runs.active(owner),
        "port_errors": {port: error for host, port in ports if (error := _bind_error(host, port))},
        **memory_use(),
        **_software(**needs),
    }


def memory_use() -> dict[str, Any]:
    memory = guard.meminfo()
    available = memory["MemAvailable"] + guard.parked_bytes()
    return {"total_bytes": memory["MemTotal"], "available_bytes": available, "largest_processes": processes.largest(3)}


def _software(image: str, runtimes: list[str], requirements: list[str], program: str, path: str) -> dict[str, Any]:
    if image:
        return _container_runtime(image, runtimes)
    if requirements:
        return {"engine_present": software.is_built(software.environment_folder(own_folder("cache"), requirements))}
    return {"engine_present": bool(program and shutil.which(program, path=path or None))}


def _container_runtime(image: str, runtimes: list[str]) -> dict[str, Any]:
    complaints = []
    for runtime in filter(shutil.which, runtimes):
        present = containers.ask(runtime, "image", "inspect", "--format", "{{.Id}}", image)[0]
        works, complaint = (True, "") if present else containers.ask(runtime, "ps", "--quiet")
        if works:
            return {"runtime": runtime, "engine_present": present}
        complaints.append(f"{runtime}: {complaint}")
    return {"runtime_complaint": "\n".join(complaints), "engine_present": False}


def gpus() -> list[str]:
    # nvidia-smi can block for minutes on a machine that is short of memory.
    answered, names = containers.ask("nvidia-smi", "--query-gpu=name", "--format=csv,noheader", timeout_s=10)
    return names.splitlines() if answered else []


def clocks() -> list[int]:
    """Each GPU's clock in MHz. One stuck low is a common cause of a slow cluster."""
    query = "--query-gpu=clocks.sm", "--format=csv,noheader,nounits"
    answered, lines = containers.ask("nvidia-smi", *query, timeout_s=10)
    return [int(word) for word in lines.split() if answered and word.isdecimal()]


def _interfaces() -> list[dict[str, Any]]:
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            request = struct.pack("256s", os.fsencode(name))
            try:
                flags, address, mask = (
                    fcntl.ioctl(handle, question, request) for question in (SIOCGIFFLAGS, SIOCGIFADDR, SIOCGIFNETMASK)
                )
            except OSError:
                continue  # no IPv4 address
            if struct.unpack_from("H", flags, 16)[0] & IFF_RUNNING:
                cidr = f"{socket.inet_ntoa(address[20:24])}/{int.from_bytes(mask[20:24], 'big').bit_count()}"
                rdma = any(Path("/sys/class/net", name, "device/infiniband").glob("*"))
                found.append({"name": name, "address": cidr, "rdma": rdma})
    return found


def _bind_error(host: str, port: int) -> str:
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET):
            return ""
    except OSError as error:
        return errno.errorcode.get(error.errno or 0, "EADDRNOTAVAIL")

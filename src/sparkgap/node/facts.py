"""What the head needs to know about a machine. Reading it changes nothing."""

import errno
import os
import shutil
import socket
from pathlib import Path
from typing import Any

from sparkgap.node import containers, guard, images, network, processes, runs, software
from sparkgap.node.disk import disk_of, hub_cache, own_folder


def read(owner: str, needs: dict[str, Any], ports: list[tuple[str, int]]) -> dict[str, Any]:
    ssh, engine = os.environ.get("SSH_CONNECTION", "").split(), _software(**needs)
    return {
        "hostname": socket.gethostname(),
        "gpus": gpus(),
        "machine": os.uname().machine,
        "interfaces": network.interfaces(),
        "rdma_ports": network.rdma_ports(),
        "ssh_addresses": ssh[0:3:2] or None,
        "cache_folder": str(own_folder("cache")),
        "hub_cache": str(hub_cache()),
        "disks": _disks(engine),
        "has_ranks": runs.active(owner),
        "port_errors": {port: error for host, port in ports if (error := _bind_error(host, port))},
        **memory_use(),
        **engine,
    }


def memory_use() -> dict[str, Any]:
    memory = guard.meminfo()
    available = memory["MemAvailable"] + guard.parked_bytes()
    return {"total_bytes": memory["MemTotal"], "available_bytes": available, "largest_processes": processes.largest(3)}


def _software(
    images: list[str], runtimes: list[str], requirements: list[str], program: str, path: str
) -> dict[str, Any]:
    if images:
        return _container_runtime(images, runtimes)
    if requirements:
        return {"engine_present": software.is_built(software.environment_folder(own_folder("cache"), requirements))}
    return {"engine_present": bool(program and shutil.which(program, path=path or None))}


def _container_runtime(names: list[str], runtimes: list[str]) -> dict[str, Any]:
    complaints = []
    for runtime in filter(shutil.which, runtimes):
        found = {name: image for name in names if (image := images.inspect(runtime, name))}
        works, complaint = (True, "") if found else containers.ask(runtime, "ps", "--quiet")
        if works:
            return {"runtime": runtime, "engine_present": bool(found), "images": found}
        complaints.append(f"{runtime}: {complaint}")
    return {"runtime_complaint": "\n".join(complaints), "engine_present": False}


def _disks(engine: dict[str, Any]) -> dict[str, Any]:
    folders = {"cache": own_folder("cache"), "hub": hub_cache()}
    if engine.get("runtime") and not engine["images"] and (store := images.store_folder(engine["runtime"])):
        folders["images"] = Path(store)
    return {kind: disk_of(folder) for kind, folder in folders.items()}


def gpus() -> list[str]:
    # nvidia-smi can block for minutes on a machine that is short of memory.
    answered, names = containers.ask("nvidia-smi", "--query-gpu=name", "--format=csv,noheader", timeout_s=10)
    return names.splitlines() if answered else []


def clocks() -> list[int]:
    """Each GPU's clock in MHz. One stuck low is a common cause of a slow cluster."""
    query = "--query-gpu=clocks.sm", "--format=csv,noheader,nounits"
    answered, lines = containers.ask("nvidia-smi", *query, timeout_s=10)
    return [int(word) for word in lines.split() if answered and word.isdecimal()]


def _bind_error(host: str, port: int) -> str:
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET):
            return ""
    except OSError as error:
        return errno.errorcode.get(error.errno or 0, "EADDRNOTAVAIL")

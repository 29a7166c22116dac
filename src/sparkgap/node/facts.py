"""What the head needs to know about a machine. Reading it changes nothing."""

import errno
import os
import resource
import shutil
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sparkgap.node import guard, images, network, processes, programs, runs, software
from sparkgap.node.calls import call
from sparkgap.node.disk import hub_cache, nearest_existing, own_folder
from sparkgap.node.images import Image
from sparkgap.node.network import Interface, RdmaPort


@dataclass(frozen=True)
class Disk:
    folder: str
    device: int
    free_bytes: int


@dataclass(frozen=True, kw_only=True)
class Memory:
    total_bytes: int
    available_bytes: int
    largest_processes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Facts(Memory):
    hostname: str
    machine: str = "aarch64"
    gpus: list[str]
    interfaces: list[Interface]
    rdma_ports: list[RdmaPort] = field(default_factory=list)
    # The head's and this node's end of the SSH connection.
    ssh_addresses: tuple[str, str] | None = None
    cache_folder: str
    hub_cache: str
    disks: dict[str, Disk] = field(default_factory=dict)  # of `cache`, `hub` and, while the image is absent, `images`
    kv_folder_bytes: int = 0
    has_ranks: bool = False
    rank_bytes: dict[str, int] = field(default_factory=dict)  # what the ranks of each other owner hold
    beside: dict[str, int] = field(default_factory=dict)  # The head adds what each of its other deployments takes.
    port_errors: dict[int, str] = field(default_factory=dict)
    # The image, environment or program that the recipe names.
    engine_present: bool
    images: dict[str, Image] = field(default_factory=dict)
    runtime: str = ""
    runtime_complaint: str = ""
    most_open_files: int = 2**20  # the user's hard limit

    @property
    def bytes_left_by_others(self) -> int:
        """The node's memory, less what the other deployments take."""
        return max(0, self.total_bytes - sum(self.beside.values()))


@dataclass(frozen=True)
class EngineNeeds:
    """What to look for: one of `images`, else an environment with `requirements`, else `program` on `path`."""

    images: Sequence[str] = ()
    runtimes: Sequence[str] = ()
    requirements: Sequence[str] = ()
    program: str = ""
    path: str = ""


@call(timeout_s=90)
def read(owner: str, needs: EngineNeeds, ports: list[tuple[str, int]]) -> Facts:
    """Reads this machine's facts. `ports` are the addresses that a launch would listen on."""
    ssh = os.environ.get("SSH_CONNECTION", "").split()
    runtime, found, complaint = _container_runtime(needs) if needs.images else ("", {}, "")
    folders = {"cache": own_folder("cache"), "hub": hub_cache()}
    if runtime and not found and (store := images.store_folder(runtime)):
        folders["images"] = Path(store)
    return Facts(
        **vars(memory()),
        hostname=socket.gethostname(),
        gpus=gpus(),
        machine=os.uname().machine,
        interfaces=network.interfaces(),
        rdma_ports=network.rdma_ports(),
        ssh_addresses=(ssh[0], ssh[2]) if ssh else None,
        cache_folder=str(folders["cache"]),
        hub_cache=str(folders["hub"]),
        disks={kind: _disk(folder) for kind, folder in folders.items()},
        kv_folder_bytes=sum(file.lstat().st_size for file in (folders["cache"] / runs.KV_FOLDER).glob("*")),
        has_ranks=runs.active(owner),
        rank_bytes=runs.bytes_of_others(owner),
        port_errors={port: error for host, port in ports if (error := _bind_error(host, port))},
        engine_present=bool(found) if needs.images else _is_installed(needs),
        images=found,
        runtime=runtime,
        runtime_complaint=complaint,
        most_open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    )


@call()
def memory() -> Memory:
    meminfo = guard.meminfo()
    available = meminfo["MemAvailable"] + guard.per_cpu_free_bytes()
    return Memory(total_bytes=meminfo["MemTotal"], available_bytes=available, largest_processes=processes.largest(3))


def _is_installed(needs: EngineNeeds) -> bool:
    if needs.requirements:
        return software.is_built(software.environment_folder(own_folder("cache"), needs.requirements))
    return bool(needs.program and shutil.which(needs.program, path=needs.path or None))


def _container_runtime(needs: EngineNeeds) -> tuple[str, dict[str, Image], str]:
    """Returns the first runtime that works and the images that it has, or else every runtime's error message."""
    complaints = []
    for runtime in filter(shutil.which, needs.runtimes):
        found = {name: image for name in needs.images if (image := images.find(runtime, name))}
        works, complaint = (True, "") if found else programs.run(runtime, "ps", "--quiet")
        if works:
            return runtime, found, ""
        complaints.append(f"{runtime}: {complaint}")
    return "", {}, "\n".join(complaints)


def _disk(folder: Path) -> Disk:
    nearest = nearest_existing(folder)
    return Disk(str(folder), nearest.stat().st_dev, shutil.disk_usage(nearest).free)


def gpus() -> list[str]:
    # nvidia-smi can block for minutes on a machine that is short of memory.
    answered, names = programs.run("nvidia-smi", "--query-gpu=name", "--format=csv,noheader", timeout_s=10)
    return names.splitlines() if answered else []


def _bind_error(host: str, port: int) -> str:
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET):
            return ""
    except OSError as error:
        return errno.errorcode.get(error.errno or 0, "EADDRNOTAVAIL")

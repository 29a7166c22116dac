"""The state of a machine that the host rules judge: kernel, driver, GPU, mounts and leftovers. It changes nothing."""

import os
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from sparkgap.node import guard, processes, programs, runs
from sparkgap.node.calls import call
from sparkgap.node.disk import nearest_existing, own_folder, read_text

NVIDIA_HOOKS = ("nvidia-container-runtime-hook", "nvidia-container-runtime", "nvidia-ctk")
CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")


@dataclass(frozen=True)
class Gpu:
    clock_mhz: int | None = None
    ceiling_mhz: int | None = None
    busy_percent: int | None = None


@dataclass(frozen=True)
class GpuUser:
    pid: int
    name: str
    mib: int | None = None


@dataclass(frozen=True)
class HostState:
    """The defaults stand for a node that was not read, and cause no finding."""

    kernel: str = ""
    boot_options: list[str] = field(default_factory=list)
    driver: str = ""
    meminfo: dict[str, int] = field(default_factory=dict)
    earlyoom: bool = False
    interface_names: list[str] = field(default_factory=list)
    gpu_toolkit: bool = True
    gpus: list[Gpu] = field(default_factory=list)
    gpu_users: list[GpuUser] = field(default_factory=list)
    containers: dict[str, str] = field(default_factory=dict)  # the image of each that runs
    filesystems: dict[str, str] = field(default_factory=dict)
    unwritable: list[str] = field(default_factory=list)
    other_owners: list[str] = field(default_factory=list)


@call()
def read(owner: str, has_gpu: bool, runtime: str, local: list[str], written: list[str]) -> HostState:
    """Reads the state. `local` are folders that should be on a local disk, `written` those that a launch may fill."""
    with ThreadPoolExecutor() as pool:  # Each of these waits for another program.
        running = pool.submit(_running_containers, runtime)
        gpus, gpu_users = pool.submit(read_gpus if has_gpu else list), pool.submit(_gpu_users if has_gpu else list)
        mounts = read_text("/proc/self/mounts")
        return HostState(
            kernel=os.uname().release,
            boot_options=[word for word in read_text("/proc/cmdline").split() if word.startswith("kho=")],
            driver=driver(),
            meminfo=guard.meminfo(),
            earlyoom=any(process.name == "earlyoom" for process in processes.everything()),
            interface_names=[name for _, name in socket.if_nameindex()],
            gpu_toolkit=_has_gpu_toolkit(runtime),
            filesystems={folder: filesystem(os.path.realpath(folder), mounts) for folder in local},
            unwritable=sorted({blocked for folder in written if (blocked := unwritable(Path(folder)))}),
            other_owners=_other_owners(owner),
            containers=running.result(),
            gpus=gpus.result(),
            gpu_users=gpu_users.result(),
        )


@call()
def driver() -> str:
    return read_text("/sys/module/nvidia/version")


def _table(*command: str) -> list[list[str]]:
    answered, lines = programs.run(*command, timeout_s=10)
    return [[cell.strip() for cell in line.split(",")] for line in lines.splitlines()] if answered else []


def _number(cell: str) -> int | None:
    return int(cell) if cell.isdecimal() else None  # A GB10 gives `[N/A]` for many fields.


@call()
def read_gpus() -> list[Gpu]:
    rows = _table("nvidia-smi", "--query-gpu=clocks.sm,clocks.max.sm,utilization.gpu", "--format=csv,noheader,nounits")
    return [Gpu(*map(_number, row)) for row in rows if len(row) == 3]


def _gpu_users() -> list[GpuUser]:
    rows = _table("nvidia-smi", "--query-compute-apps=pid,name,used_memory", "--format=csv,noheader,nounits")
    return [
        GpuUser(int(row[0]), row[1].rpartition("/")[2], _number(row[-1]))
        for row in rows
        if len(row) > 2 and row[0].isdecimal()
    ]


def _running_containers(runtime: str) -> dict[str, str]:
    rows = _table(runtime, "ps", "--format", "{{.Names}},{{.Image}}") if runtime else []
    return {row[0]: row[-1] for row in rows if len(row) > 1}


def _has_gpu_toolkit(runtime: str) -> bool:
    """Whether containers can use a GPU. Podman needs a CDI file; Docker also takes NVIDIA's hook."""
    described = any("nvidia.com/gpu" in read_text(path) for each in CDI_FOLDERS for path in Path(each).glob("*"))
    return described or (runtime == "docker" and any(map(shutil.which, NVIDIA_HOOKS)))


def mounted(mounts: str) -> dict[str, str]:
    """The type of the filesystem at each mount point, given the text of /proc/self/mounts."""
    kinds = {}
    for fields in (line.split(" ") for line in mounts.split("\n")):
        if len(fields) > 2:  # A later mount hides an earlier one.
            kinds[re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[1])] = fields[2]
    return kinds


def filesystem(path: str, mounts: str) -> str:
    """The type of the filesystem that holds `path`."""
    kinds = mounted(mounts)
    return next((kinds[folder] for folder in map(str, (Path(path), *Path(path).parents)) if folder in kinds), "")


def unwritable(folder: Path) -> str:
    """Returns the folder, or its nearest existing parent, if this user cannot write there. Else an empty string."""
    nearest = nearest_existing(folder)
    return "" if os.access(nearest, os.W_OK | os.X_OK) else str(nearest)


def _other_owners(owner: str) -> list[str]:
    others = (folder.name for folder in (own_folder("state") / "runs").glob("*") if folder.name != owner)
    return sorted(filter(runs.active, others))

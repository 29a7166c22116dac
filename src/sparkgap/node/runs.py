"""Starts, watches and stops ranks. Each has a folder, `runs/OWNER/RUN`; an owner is one head's state folder.

TCP can deliver a call that was sent into a cut link after the head has given up on it, and after a newer connection's
calls. So a start needs a reservation, which a stop takes away, and a stop names the runs that it means.
"""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from sparkgap.node import containers, guard, neighbours, private, processes
from sparkgap.node.calls import CallError, call
from sparkgap.node.disk import own_folder, read_json, read_text, write_whole
from sparkgap.node.logfile import Log
from sparkgap.node.values import SECRET, Container

MARK = "_SPARKGAP_RUN"
ENV_FILE = "rank.env"
CONTAINER_CACHE, KV_FOLDER = "containers", "kv-cache"
STOP_S = 240
KEEPER = "import sys; sys.path.insert(0, sys.argv[1]); from sparkgap.node.keeper import main; main()"
# These hold all of any program's memory but the GPU's, be it private, shared, locked or the kernel's on its behalf.
LISTED_MEMORY = ("MemFree", "Active", "Inactive", "Unevictable", "Hugetlb", "Slab", "PageTables", "KernelStack")
COMPILERS = {"nvcc", "cicc", "ptxas", "cudafe++", "cc1", "cc1plus", "clang", "clang++", "ninja"}


@dataclass(frozen=True)
class RankSpec:
    """What a keeper runs. It is stored as spec.json, which a later release must still read: ranks outlive upgrades."""

    command: list[str]
    env: dict[str, str]
    container: Container | None
    environment: str | None
    guard: guard.Limits
    private_file: str | None = None


@dataclass(frozen=True)
class Exit:
    code: int | None
    killed_for: str
    at: float
    seconds_ago: float


@dataclass(frozen=True)
class RankStatus:
    """The state of a rank, and of its node's memory."""

    pid: int | None
    guard_pid: int | None
    exit: Exit | None
    total_bytes: int
    available_bytes: int
    usable_bytes: int
    held_bytes: int
    low_water_bytes: int
    dips: int
    compiling: bool
    log_end: int


def container_name(owner: str, rank: int | str) -> str:
    return f"sparkgap-{owner}-rank{rank}"


def plain_environment() -> dict[str, str]:
    """This process's environment, without the variables that may hold secrets."""
    return {name: value for name, value in os.environ.items() if not SECRET.search(name.upper())}


def _folder(owner: str, run: str = "") -> Path:
    return own_folder("state") / "runs" / owner / run


def _keeper_pid(folder: Path) -> int | None:
    if identity := read_json(folder / "keeper.json").get("identity"):
        return processes.alive(identity)
    return next((keeper.pid for keeper in processes.in_folder(folder)), None)  # The file is damaged.


def active(owner: str) -> bool:
    return any(_keeper_pid(folder) or _orphans(folder) for folder in _folder(owner).glob("*"))


@call()
def reserve(owner: str, run: str) -> None:
    _folder(owner, run).mkdir(mode=0o700, parents=True)


@call()
def start(owner: str, run: str, spec: RankSpec, env_file: str) -> None:
    """Starts a keeper, which starts the rank. `env_file` is the text of a container's --env-file."""
    if not (folder := _folder(owner, run)).exists():
        raise CallError("the launch was stopped before this rank started.", fix="start it again.")
    neighbours.mark_sizes(neighbours.running(folder.parents[1]))
    shutil.copyfile(sys.path[0], folder / "node.zip")  # the node program, as the head sent it
    env = spec.env | {MARK: run}
    if spec.private_file:
        private.prepare(Path(spec.private_file), folder)
    if spec.container:
        write_whole(folder / ENV_FILE, env_file)
        (own_folder("cache") / CONTAINER_CACHE).mkdir(parents=True, exist_ok=True)
        (own_folder("cache") / KV_FOLDER).mkdir(mode=0o700, exist_ok=True)  # or Docker would make it, for root
    elif spec.environment:
        env["PATH"] = f"{spec.environment}/bin:{env.get('PATH') or os.environ.get('PATH', os.defpath)}"
        env.setdefault("PYTHONDONTWRITEBYTECODE", "")  # It was installed with no bytecode, so each start would compile.
    write_whole(folder / "spec.json", json.dumps(asdict(spec) | {"env": env}))
    with (folder / "keeper.log").open("wb") as log:
        keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", KEEPER, folder / "node.zip", folder],
            env=plain_environment(),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    write_whole(folder / "keeper.json", json.dumps({"identity": processes.identify(keeper.pid)}))


@call()
def mark_sizes() -> None:
    """Where several ranks share this node, their growth counts from now."""
    if len(keepers := neighbours.running(_folder(""))) > 1:
        neighbours.mark_sizes(keepers)


def bytes_of_others(owner: str) -> dict[str, int]:
    keepers = {folder: pid for folder, pid in neighbours.running(_folder("")).items() if folder.parent.name != owner}
    return {folder.parent.name: size.total for folder, size in neighbours.sizes(keepers).items()}


@call(timeout_s=5)
def poll(owner: str, run: str) -> RankStatus:
    folder = _folder(owner, run)
    keeper = _keeper_pid(folder)  # before the status: a keeper writes its last one, then exits
    status = read_json(folder / "status.json")
    ended = status.get("exit") or (None if keeper else {"code": None, "killed_for": "", "at": time.monotonic()})
    tree = _process_tree(status["pid"], int(time.monotonic() / 2)) if keeper and status.get("pid") else []
    memory = guard.meminfo()
    usable = memory["MemAvailable"] + guard.per_cpu_free_bytes()
    if private.is_closed_to_us(folder) and (container := read_json(folder / "spec.json").get("container")):
        private.open_to_us(**container)
    return RankStatus(
        pid=status.get("pid"),
        guard_pid=keeper,
        exit=Exit(**ended, seconds_ago=time.monotonic() - ended["at"]) if ended else None,
        total_bytes=memory["MemTotal"],
        available_bytes=memory["MemAvailable"],
        usable_bytes=usable,
        held_bytes=_held_bytes(memory, usable - memory["MemAvailable"], tree),
        low_water_bytes=min(memory["MemAvailable"], status.get("low_water") or memory["MemAvailable"]),
        dips=status.get("dips", 0),
        compiling=any(process.name in COMPILERS and process.state != "T" for process in tree),
        log_end=Log(folder / "log").end(),
    )


def _held_bytes(memory: dict[str, int], parked: int, tree: list[processes.Process]) -> int:
    """The rank's own pages, and those that the kernel lists nowhere: no process is charged for GPU memory."""
    unlisted = memory["MemTotal"] - parked - sum(memory.get(name, 0) for name in LISTED_MEMORY)
    return unlisted + sum(processes.own_bytes(process.pid) for process in tree)


@functools.lru_cache(maxsize=1)
def _process_tree(pid: int, period: int) -> list[processes.Process]:
    """The process and its descendants. Reading all of /proc is slow, so the result is cached until `period` changes."""
    return [*filter(None, [processes.find(pid)]), *processes.descendants(pid)]


@call(timeout_s=10)
def read_log(owner: str, run: str, offset: int) -> tuple[int, str]:
    """As `Log.read`, with the bytes as Latin-1 text, since JSON cannot carry bytes."""
    offset, data = Log(_folder(owner, run) / "log").read(offset)
    return offset, data.decode("latin-1")


def _orphans(folder: Path) -> list[processes.Process]:
    """The rank's processes that outlived a killed keeper: those in its session, or with MARK in their environment."""
    status = read_json(folder / "status.json")
    session = status.get("session", "")
    if not session.endswith(processes.boot_id()):  # The node has restarted, or the file is damaged.
        return [process for process in processes.everything() if _is_marked(process, folder.name)]
    leader = int(session.partition(":")[0])
    still_ours = "exit" not in status and processes.identify(leader) in ("", session)
    return [p for p in processes.everything() if (still_ours and p.session == leader) or _is_marked(p, folder.name)]


def _is_marked(process: processes.Process, run: str) -> bool:
    return f"{MARK}={run}" in read_text(f"/proc/{process.pid}/environ").split("\0")


@call(timeout_s=STOP_S)
def names(owner: str) -> list[str]:
    """Returns every run that this owner has reserved here, and has not forgotten."""
    return sorted(folder.name for folder in _folder(owner).glob("*"))


@call(timeout_s=STOP_S)
def stop(owner: str, runs: list[str]) -> None:
    folders = [_folder(owner, run) for run in runs]
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()  # It is empty only as a reservation.
    for keeper in filter(None, map(_keeper_pid, folders)):
        processes.send(keeper, signal.SIGTERM)
        processes.send(keeper, signal.SIGCONT)
    deadline = time.monotonic() + 90
    while any(map(_keeper_pid, folders)) and time.monotonic() < deadline:
        time.sleep(0.02)
    for folder in folders:
        _clear(folder)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _clear(folder: Path) -> None:
    if keeper := _keeper_pid(folder):
        processes.send(keeper, signal.SIGKILL)
    spec = read_json(folder / "spec.json")
    if not spec and (folder / ENV_FILE).exists():  # It is damaged, and was a container's.
        for runtime in ("docker", "podman"):
            containers.remove(runtime, container_name(folder.parent.name, folder.name.rpartition("-rank")[2]))
    if (container := spec.get("container")) and (problem := containers.remove(**container)):
        raise CallError("could not remove a rank's container.", detail=problem, fix="run `sparkgap down` again.")
    if left := processes.kill_all(lambda: _orphans(folder), 10):
        raise CallError(
            f"process {left[0].pid} ({left[0].name}) does not die when killed.",
            fix="it is probably stuck in the GPU driver; reboot that machine.",
        )


@call()
def forget(owner: str, runs: list[str]) -> None:
    """Deletes the folders of stopped ranks, once the head has their logs."""
    for run in runs:
        shutil.rmtree(_folder(owner, run), ignore_errors=True)
    with contextlib.suppress(OSError):
        _folder(owner).rmdir()

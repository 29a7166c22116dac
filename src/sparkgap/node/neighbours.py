"""Ranks of several deployments on one node: how much memory each holds, and which of them the guard kills."""

import fcntl
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sparkgap.node import processes, programs
from sparkgap.node.disk import read_json, write_whole

CONDEMN = signal.SIGUSR1  # tells a keeper to kill its rank
LEAST_GROWTH = 64 * 2**20
PATIENCE_S, GPU_ANSWER_S = 10, 0.5
GPU_QUERY = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]


class Size(NamedTuple):
    pages: int
    gpu: int | None  # None if the driver did not tell

    @property
    def total(self) -> int:
        return self.pages + (self.gpu or 0)

    def growth_since(self, mark: "Size") -> int:
        return self.pages - mark.pages if self.gpu is None or mark.gpu is None else self.total - mark.total


def running(runs: Path) -> dict[Path, int]:
    """The folder of each rank on this node, and its keeper's pid."""
    pids = {path.parent: processes.alive(read_json(path).get("identity", "")) for path in runs.glob("*/*/keeper.json")}
    return {folder: pid for folder, pid in pids.items() if pid}


def sizes(keepers: dict[Path, int], gpu_answer_s: float = 10) -> dict[Path, Size]:
    on_gpu, found = _gpu_bytes(gpu_answer_s) if keepers else None, {}
    for folder, keeper in keepers.items():
        # A container's first process may be a daemon's child, and not the keeper's.
        roots = filter(None, [keeper, read_json(folder / "status.json").get("pid")])
        pids = {pid for root in roots for pid in (root, *(each.pid for each in processes.descendants(root)))}
        gpu = None if on_gpu is None else sum(on_gpu.get(pid, 0) for pid in pids)
        found[folder] = Size(sum(map(processes.own_bytes, pids)), gpu)
    return found


def _gpu_bytes(limit_s: float) -> dict[int, int] | None:
    """By pid. It asks in a thread, since nvidia-smi can block beyond any kill when memory is short."""
    answers: list[tuple[bool, str]] = []
    (asking := threading.Thread(target=lambda: answers.append(programs.run(*GPU_QUERY)), daemon=True)).start()
    asking.join(limit_s)
    if not (answers and answers[0][0]):
        return None
    rows = (line.replace(" ", "").partition(",") for line in answers[0][1].splitlines())
    return {int(pid): int(mib) * 2**20 for pid, _, mib in rows if pid.isdecimal() and mib.isdecimal()}


def mark_sizes(keepers: dict[Path, int]) -> None:
    """Stores the sizes from which growth is counted. A rank with no mark counts from nothing."""
    for folder, size in sizes(keepers).items():
        write_whole(folder / "size.json", json.dumps(size._asdict()), durable=False)


def victim(now: dict[Path, Size]) -> Path:
    """The rank that has grown most. If none has grown, the smallest, which is the quickest to start again."""

    def blame(folder: Path) -> tuple[int, int]:
        mark = read_json(folder / "size.json")
        growth = now[folder].growth_since(Size(mark.get("pages", 0), mark.get("gpu", 0)))
        return growth if growth >= LEAST_GROWTH else 0, -now[folder].total

    return max(now, key=blame)


def spare(folder: Path, is_short: Callable[[], bool]) -> bool:
    """For a keeper that would kill its rank. Returns True if another has died in its place, or the shortage is over.

    One keeper at a time judges. It holds the lock until the victim is gone, so that one shortage costs one rank.
    """
    if len(keepers := running(runs := folder.parents[1])) < 2:
        return False

    def wait_until(done: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + PATIENCE_S
        while is_short() and not done():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    lock = os.open(runs, os.O_RDONLY)
    if _take(lock):
        # The signal would end a keeper of an earlier release, and leave its rank running.
        heeding = {each: pid for each, pid in keepers.items() if read_json(each / "status.json").get("heeds_others")}
        if (chosen := victim(sizes(heeding | {folder: os.getpid()}, GPU_ANSWER_S))) == folder:
            return False  # The lock goes with this process.
        processes.send(keepers[chosen], CONDEMN)
        spared = wait_until(lambda: not processes.find(keepers[chosen]))
    else:
        spared = wait_until(lambda: _take(lock))
    os.close(lock)
    return spared


def _take(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

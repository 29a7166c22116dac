"""Finds and ends a rank's processes through /proc, never by name."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    session: int
    started: int
    resident_bytes: int


def find(pid: int) -> Process | None:
    """The live process of that id. A zombie is not one, unless other threads of it still hold its memory."""
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            before, _, after = file.read().rpartition(")")
    except OSError:
        return None
    field = after.split()
    if not field or (field[0] in "ZX" and int(field[17]) <= 1):
        return None
    resident = int(field[21]) * os.sysconf("SC_PAGE_SIZE")
    return Process(pid, before.partition("(")[2], field[0], int(field[1]), int(field[3]), int(field[19]), resident)


def everything() -> list[Process]:
    return [process for name in os.listdir("/proc") if name.isdigit() and (process := find(int(name)))]


def identify(pid: int) -> str:
    """A name for a live process that a later one with the same id will not have, or nothing."""
    process = find(pid)
    return f"{pid}:{process.started}:{boot_id()}" if process else ""


def alive(identity: str) -> int | None:
    """The id of the process that `identify` named, while it lives."""
    pid = int(identity.partition(":")[0] or 0)
    return pid if identity and identify(pid) == identity else None


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def descendants(root: int) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in everything():
        children.setdefault(process.parent, []).append(process)
    found = children.pop(root, [])
    for process in found:
        found += children.pop(process.pid, [])
    return found


def private_bytes(pid: int) -> int:
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    except (OSError, ValueError):
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def send(pid: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_all(members: Callable[[], list[Process]], timeout_s: float) -> list[Process]:
    """Kill until none is left, since one may fork meanwhile. Returns those that would not die."""
    deadline = time.monotonic() + timeout_s
    while (left := members()) and time.monotonic() < deadline:
        for process in left:
            send(process.pid, signal.SIGKILL)
        time.sleep(0.02)
    return left


def largest(count: int) -> list[str]:
    ranked = sorted(everything(), key=lambda process: -process.resident_bytes)[:count]
    return [f"{process.name} (pid {process.pid}, {process.resident_bytes / 2**30:.1f} GiB)" for process in ranked]

"""Finds and ends a rank's processes through /proc, never by name."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sparkgap.node.disk import read_text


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
    before, _, after = read_text(f"/proc/{pid}/stat").rpartition(")")
    field = after.split()
    if not field or (field[0] in "ZX" and int(field[17]) <= 1):
        return None
    resident = int(field[21]) * os.sysconf("SC_PAGE_SIZE")
    return Process(pid, before.partition("(")[2], field[0], int(field[1]), int(field[3]), int(field[19]), resident)


def everything() -> list[Process]:
    return [process for name in os.listdir("/proc") if name.isdigit() and (process := find(int(name)))]


def identify(pid: int) -> str:
    """Returns a name that no later process with the same id will have. It is empty if the process has ended."""
    process = find(pid)
    return f"{pid}:{process.started}:{boot_id()}" if process else ""


def alive(identity: str) -> int | None:
    """The id of the process that `identify` named, while it lives."""
    pid = identity.partition(":")[0]
    return int(pid) if pid.isdecimal() and identify(int(pid)) == identity else None


def in_folder(folder: Path) -> list[Process]:
    """The processes whose last argument is this folder, and which also run in it, as a keeper does."""
    found = []
    for process in everything():
        with contextlib.suppress(OSError):
            named = Path(f"/proc/{process.pid}/cmdline").read_bytes().endswith(b"\0%s\0" % bytes(folder))
            if named and folder.samefile(f"/proc/{process.pid}/cwd"):
                found.append(process)
    return found


def boot_id() -> str:
    return read_text("/proc/sys/kernel/random/boot_id")


def descendants(root: int) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in everything():
        children.setdefault(process.parent, []).append(process)
    found = children.pop(root, [])
    for process in found:
        found += children.pop(process.pid, [])
    return found


def own_bytes(pid: int) -> int:
    """The process's resident memory that no file backs. It is 0 if the process has ended."""
    sizes = re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+)", read_text(f"/proc/{pid}/status"), re.MULTILINE)
    return 1024 * sum(map(int, sizes))


def send(pid: int, number: signal.Signals) -> bool:
    """Signals a process, if it lives. Returns False if it is another user's, which this one may not signal."""
    try:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    except PermissionError:
        return False
    return True


def kill_all(members: Callable[[], list[Process]], timeout_s: float) -> list[Process]:
    """Kills until `members` lists none, since one may fork meanwhile. Returns those that would not die."""
    deadline = time.monotonic() + timeout_s
    while (left := members()) and time.monotonic() < deadline:
        for process in left:
            send(process.pid, signal.SIGKILL)
        time.sleep(0.02)
    return left


def largest(count: int) -> list[str]:
    ranked = sorted(everything(), key=lambda process: -process.resident_bytes)[:count]
    return [f"{process.name} (pid {process.pid}, {process.resident_bytes / 2**30:.1f} GiB)" for process in ranked]


def run_by_systemd() -> bool:
    """Whether this very process is a unit's command. Its children inherit the variable."""
    return os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())

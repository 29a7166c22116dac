"""Keeps a server on two hosts under good and bad clients while its ranks die, its link drops and its disks fill.

    python -m benchmarks.soak [--minutes 30] [--seed 1]

Run it as root from the checkout. The hosts are network namespaces with real sshd, and the engine is the tests'
stand-in, which boots in a second. It prints one JSON object, and exits with 1 if `problems` is not empty.
The seed fixes the faults and what each client sends, though not how they interleave.
"""

import argparse
import asyncio
import contextlib
import errno
import itertools
import json
import math
import os
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks import soak_clients, soak_faults
from benchmarks.soak_clients import Unavailable, Visit, Wrong
from benchmarks.soak_faults import Cluster
from tests.bed import hosts

MIB = 2**20
PART_S = 180  # after each part the clients stop, and the server is measured at rest
LONGEST_VISIT_S = 180
# What may be added between the first rest and the last. The allocator's slack and the pooled connections vary.
ALLOWED_GROWTH = {"supervisor_mib": 20, "other_mib": 10, "descriptors": 10, "processes": 0, "logs_mib": 1}
# These may be waiting for a time limit when a part ends. All others are owed a reply.
OPEN_ENDED = (soak_clients.stalled_sender, soak_clients.stalled_reader, soak_clients.idler)

Client = Callable[[Visit], Awaitable[str]]


class Soak:
    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.cluster, self.seed = cluster, seed
        self.faults: Counter[str] = Counter()
        self.outcomes: Counter[str] = Counter()
        self.problems: list[str] = []
        self.rests: list[dict[str, float]] = []
        self._down_until = -math.inf  # when new ranks last took the place of lost ones
        self._rng = random.Random(seed)
        self._schedule = soak_faults.schedule(self._rng)

    async def run(self, seconds: float) -> None:
        parts = max(2, round(seconds / PART_S))
        for part in range(parts):
            await self._run_part(part, time.monotonic() + seconds / parts)
            await asyncio.sleep(2)
            self.rests.append(self._measure())
            print(f"{self.faults.total()} faults, {self.outcomes.total()} visits: {self.rests[-1]}", file=sys.stderr)

    async def _run_part(self, part: int, end: float) -> None:
        port, connector = self.cluster.head.port, aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
            faults = asyncio.create_task(asyncio.to_thread(self._cause_faults, end))
            clients = {
                asyncio.create_task(self._keep_visiting(client, f"{part}.{number}", session, faults)): client
                for client, (count, _) in soak_clients.CLIENTS.items()
                for number in range(count)
            }
            await faults
            for task in (task for task, client in clients.items() if client in OPEN_ENDED):
                task.cancel()
            for task in clients:
                with contextlib.suppress(asyncio.CancelledError):
                    await task

    def _cause_faults(self, end: float) -> None:
        while time.monotonic() < end:
            time.sleep(self._rng.uniform(1, 5))
            fault, pids = next(self._schedule), set(self.cluster.pids())
            self.faults[fault.__name__] += 1
            if fault in soak_faults.MISHAPS:
                fault(self.cluster, self._rng)
                self.cluster.wait_until_serving(without=set())
                if set(self.cluster.pids()) != pids:
                    self.problems.append(f"the ranks were restarted for {fault.__name__}")
            else:
                self._down_until = math.inf
                fault(self.cluster, self._rng)
                self.cluster.wait_until_serving(without=pids)
                self._down_until = time.monotonic()

    async def _keep_visiting(
        self, client: Client, name: str, session: aiohttp.ClientSession, faults: asyncio.Task[None]
    ) -> None:
        rng = random.Random(f"{self.seed} {client.__name__} {name}")
        for number in itertools.count():
            await asyncio.wait([faults], timeout=rng.uniform(0, soak_clients.CLIENTS[client][1]))
            if faults.done():
                return
            visit = Visit(f"{client.__name__}.{name}.{number}", self.cluster.head.port, self.cluster.key, session, rng)
            self.outcomes[f"{client.__name__}: {await self._outcome(client, visit)}"] += 1

    async def _outcome(self, client: Client, visit: Visit) -> str:
        began = time.monotonic()
        try:
            return await asyncio.wait_for(client(visit), LONGEST_VISIT_S)
        except Unavailable as error:
            is_of_disk = os.strerror(errno.ENOSPC) in str(error)
            if began < (self.cluster.full_until if is_of_disk else self._down_until):
                return "told of a full disk" if is_of_disk else "told of a crash"
            self.problems.append(f"{visit.id} was told {str(error)!r}, which was not so")
        except (Wrong, TimeoutError, OSError, aiohttp.ClientError) as error:
            self.problems.append(f"{visit.id}: {error!r}")
        return "wrong"

    def _measure(self) -> dict[str, float]:
        """Everything on both hosts but the engine, which is not ours, and this benchmark."""
        cluster = self.cluster
        pids = {pid for host in cluster.bed.hosts for pid in host.pids()} - {*cluster.pids(), psutil.Process().pid}
        pids = set(filter(psutil.pid_exists, pids))  # `ip`, which listed them, lists itself
        others = [psutil.Process(pid) for pid in pids - {cluster.supervisor.pid}]
        return {
            "supervisor_mib": round(cluster.supervisor.memory_info().rss / MIB, 1),
            "other_mib": round(sum(each.memory_info().rss for each in others) / MIB, 1),
            "descriptors": sum(each.num_fds() for each in (cluster.supervisor, *others)),
            "processes": len(pids),
            "logs_mib": round(sum(path.stat().st_size for path in self._files("*.log*")) / MIB, 2),
            "all_files_mib": round(sum(path.stat().st_size for path in self._files("*")) / MIB, 2),
        }

    def _files(self, pattern: str) -> list[Path]:
        return [path for disk in self.cluster.disks for path in disk.rglob(pattern) if path.is_file()]

    def look_back(self) -> None:
        """Adds the problems that only the whole run shows."""
        cluster = self.cluster
        if cluster.status()["supervisor_pid"] != cluster.supervisor.pid:
            self.problems.append("the supervisor was replaced")
        lines = (line.split() for line in cluster.journal.read_text().splitlines())
        arrivals = Counter(words[1] for words in lines if len(words) > 1 and "token" not in words[0])
        self.problems += [f"{id} reached the engine" for id in arrivals if id.startswith("stranger")]
        self.problems += [f"{id} reached the engine {count} times" for id, count in arrivals.items() if count > 2]
        self.problems += [
            f"{path} has the key" for path in self._files("*") if cluster.key.encode() in path.read_bytes()
        ]
        first, last = self.rests[0], self.rests[-1]
        grown = (name for name, allowed in ALLOWED_GROWTH.items() if last[name] - first[name] > allowed)
        self.problems += [f"{name} grew from {first[name]} to {last[name]}" for name in grown]


def soak(folder: Path, seconds: float, seed: int) -> dict[str, Any]:
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with hosts.Bed(folder / "bed", 2, sshd_settings=hosts.QUICK_LOGIN) as bed:
        run = Soak(cluster := Cluster(bed, folder), seed)
        try:
            with bed.on_head():
                asyncio.run(run.run(seconds))
        except BaseException:
            print(*run.problems, (cluster.disks[0] / "supervisor.log").read_text()[-5000:], sep="\n", file=sys.stderr)
            raise
        run.look_back()
        peak_kib = Path(f"/proc/{cluster.supervisor.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
        cluster.head.run("down")
        bed.assert_nothing_runs()
    return {
        "faults": dict(run.faults),
        "visits": dict(sorted(run.outcomes.items())),
        "at_rest": run.rests,
        "supervisor_peak_mib": int(peak_kib) // 1024,
        "problems": run.problems,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if reason := hosts.why_not():
        parser.error(reason)
    with tempfile.TemporaryDirectory() as folder:
        result = soak(Path(folder), options.minutes * 60, options.seed)
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["problems"]))


if __name__ == "__main__":
    main()

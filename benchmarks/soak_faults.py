"""The two hosts of soak.py, and what is done to them."""

import contextlib
import errno
import itertools
import json
import math
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from tests.bed import hosts
from tests.bed.head import eventually

DISK_MIB = 384
RECOVERY_S = 120
# A stand-in answers at once, so a hang can be told sooner than a real engine's. All else is at its default.
SETTINGS = {"api_key": "on", "stall_s": 4, "prefill_tok_s": 100_000, "drain_s": 3}
REPAIRS = ["responses_fields", "messages_fields", "context_error", "tool_prose", "past_thinking", "top_k"]
# The supervisor gives up after five crashes in a row unless ten minutes pass between them, or it is told to restart.
CRASHES_BEFORE_RESTART = 4


class Cluster:
    """A server on two hosts. Each keeps sparkgap's state on a small disk of its own, and has only 1,024 open files."""

    def __init__(self, bed: hosts.Bed, folder: Path) -> None:
        self.bed, self.head, self.journal = bed, bed.head(folder / "head"), folder / "journal"
        self.head.prefix += ["prlimit", "--nofile=1024"]
        states = [self.head.state, Path("/srv", bed.hosts[1].name, ".local/state/sparkgap")]
        self.disks = [_mount_small_disk(host, state) for host, state in zip(bed.hosts, states, strict=True)]
        self.head.state = self.disks[0]
        self.full_until = -math.inf  # when a disk was last full
        flags = "--journal", self.journal, "--tokenize", "--boot-s", 1
        recipe = self.head.standin_recipe(*flags, required_nodes=2, repairs=REPAIRS)
        self.supervisor = psutil.Process(self.head.up(recipe, **SETTINGS)["supervisor_pid"])
        self.key: str = self.head.run("key").stdout.strip()

    def status(self) -> dict[str, Any]:
        """From the gateway, since a full disk leaves the state file behind."""
        with self.bed.on_head():
            return dict(json.loads(self.head.http("/status.json", headers={"x-api-key": self.key})[2]))

    def pids(self) -> list[int]:
        return [rank["pid"] for rank in self.status()["ranks"]]

    def wait_until_serving(self, without: set[int]) -> None:
        def is_serving() -> bool:
            time.sleep(0.2)
            status = self.status()
            pids = {rank["pid"] for rank in status["ranks"]}
            return bool(status["healthy"] and None not in pids and not pids & without)

        eventually(is_serving, RECOVERY_S)


def _mount_small_disk(host: hosts.Host, folder: Path) -> Path:
    """Only the host sees the mount, so none can be left behind. Returns the way to it from outside."""
    hosts.run(*host.enter, "mount", "--mkdir", "-t", "tmpfs", "-o", f"size={DISK_MIB}m,mode=700", "tmpfs", folder)
    return Path(f"/proc/{host.sshd.pid}/root{folder}")


@contextlib.contextmanager
def _full_disk(cluster: Cluster, rng: random.Random) -> Iterator[None]:
    path, cluster.full_until = rng.choice(cluster.disks) / "filler", math.inf
    with path.open("wb", buffering=0) as filler:
        try:
            while True:
                filler.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
    try:
        yield
    finally:
        path.unlink()
        cluster.full_until = time.monotonic()


# A fault ends by itself.
Fault = Callable[[Cluster, random.Random], None]


def kill_a_rank(cluster: Cluster, rng: random.Random) -> None:
    os.kill(rng.choice(cluster.pids()), signal.SIGKILL)


def kill_a_guard(cluster: Cluster, rng: random.Random) -> None:
    os.kill(rng.choice(cluster.status()["ranks"])["guard_pid"], signal.SIGKILL)


def freeze_the_engine(cluster: Cluster, _: random.Random) -> None:
    os.kill(cluster.pids()[0], signal.SIGSTOP)


def drop_the_link(cluster: Cluster, rng: random.Random) -> None:
    with cluster.bed.link_cut(cluster.bed.hosts[1]):
        time.sleep(rng.uniform(1, 10))


def drop_the_link_and_kill_a_rank(cluster: Cluster, rng: random.Random) -> None:
    with cluster.bed.link_cut(cluster.bed.hosts[1]):
        kill_a_rank(cluster, rng)
        time.sleep(rng.uniform(1, 10))


def end_the_ssh_sessions(cluster: Cluster, _: random.Random) -> None:
    for session in psutil.Process(cluster.bed.hosts[1].sshd.pid).children():
        session.kill()


def fill_a_disk(cluster: Cluster, rng: random.Random) -> None:
    with _full_disk(cluster, rng):
        time.sleep(rng.uniform(1, 8))


def fill_a_disk_and_kill_a_rank(cluster: Cluster, rng: random.Random) -> None:
    with _full_disk(cluster, rng):
        kill_a_rank(cluster, rng)
        time.sleep(rng.uniform(1, 8))


def damage_the_state(cluster: Cluster, rng: random.Random) -> None:
    for path in cluster.disks[0].glob("*.json"):
        os.truncate(path, rng.randrange(20))
    time.sleep(1)


def restart(cluster: Cluster, _: random.Random) -> None:
    cluster.head.run("restart")


# After a crash the ranks must be replaced, and after a mishap they must not.
CRASHES = [kill_a_rank, fill_a_disk_and_kill_a_rank, drop_the_link_and_kill_a_rank, kill_a_guard, freeze_the_engine]
MISHAPS = [drop_the_link, fill_a_disk, damage_the_state, end_the_ssh_sessions]


def schedule(rng: random.Random) -> Iterator[Fault]:
    """Crashes and lesser faults in turn. The first of each come as listed, so that a short run has the main kinds."""

    def rounds(faults: list[Fault]) -> Iterator[Fault]:
        yield from faults
        while True:
            yield from rng.sample(faults, len(faults))

    crashes, mishaps = rounds(CRASHES), rounds(MISHAPS)
    while True:
        for crash in itertools.islice(crashes, CRASHES_BEFORE_RESTART):
            yield from (crash, next(mishaps))
        yield restart

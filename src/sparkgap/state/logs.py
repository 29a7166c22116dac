"""Reads the head's copy of the ranks' logs, merged by time."""

import heapq
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from sparkgap.state.deployment import Deployment, Launch

ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Line(NamedTuple):
    time: float
    rank: int
    text: str


class Reader:
    """Reads a launch's logs, or one rank's. Each call of `lines` goes on where the last one ended."""

    def __init__(self, launch: Launch, rank: int | None = None, *, last_bytes: int = sys.maxsize) -> None:
        self.launch, self.rank = launch, rank
        plan = launch.plan()
        ranks = [each for each in range(len(plan.ranks) if plan else 0) if rank in (None, each)]
        self._offsets = {each: max(0, launch.log(each).end() - last_bytes) for each in ranks}

    def lines(self) -> Iterator[Line]:
        return heapq.merge(*map(self._of_rank, self._offsets), key=lambda line: line.time)

    def _of_rank(self, rank: int) -> Iterator[Line]:
        log = self.launch.log(rank)
        while (found := log.read(self._offsets[rank]))[1]:
            self._offsets[rank] = found[0] + len(found[1])
            for raw in found[1].decode(errors="replace").split("\n")[:-1]:
                seconds, _, text = raw.partition(" ")
                if seconds.replace(".", "", 1).isdecimal():
                    yield Line(float(seconds), rank, ESCAPES.sub("", text))


class Follower:
    """Reads on into later launches, and is `finished` once the supervisor has gone. By default it starts from now."""

    def __init__(self, deployment: Deployment, reader: Reader | None = None) -> None:
        self._deployment, self.finished = deployment, False
        self._reader = reader or Reader(deployment.launch(deployment.state().launch), last_bytes=0)

    def lines(self) -> Iterator[Line]:
        state = self._deployment.state()
        self.finished = not state.supervisor_pid
        yield from self._reader.lines()
        if state.launch != self._reader.launch.id:
            self._reader = Reader(self._deployment.launch(state.launch), self._reader.rank)
            yield from self._reader.lines()

"""The head's copy of every rank's log: merged by time, followed, or cut down to the part that explains a failure."""

import heapq
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from sparkgap.node.logfile import Log
from sparkgap.state import deployment as state

ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Line(NamedTuple):
    time: float
    rank: int
    text: str


def mirror(launch: str, rank: int) -> Log:
    return Log(state.launch_folder(launch) / f"rank{rank}")


class Reader:
    """Reads a launch's logs, each call going on where the last one ended."""

    def __init__(self, launch: str, rank: int | None = None, *, last_bytes: int = sys.maxsize) -> None:
        self.launch, self.rank = launch, rank
        plan = state.launch_plan(launch)
        ranks = [each for each in range(len(plan.ranks) if plan else 0) if rank in (None, each)]
        self._offsets = {each: max(0, mirror(launch, each).end() - last_bytes) for each in ranks}

    def lines(self) -> Iterator[Line]:
        return heapq.merge(*map(self._of_rank, self._offsets), key=lambda line: line.time)

    def _of_rank(self, rank: int) -> Iterator[Line]:
        log = mirror(self.launch, rank)
        while (found := log.read(self._offsets[rank]))[1]:
            self._offsets[rank] = found[0] + len(found[1])
            for raw in found[1].decode(errors="replace").split("\n")[:-1]:
                stamp, _, text = raw.partition(" ")
                if stamp.replace(".", "", 1).isdecimal():
                    yield Line(float(stamp), rank, ESCAPES.sub("", text))


class Follower:
    """Reads on into later launches, and is finished once the supervisor has gone."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self.finished = reader, False

    def lines(self) -> Iterator[Line]:
        current = state.read()
        self.finished = not current.supervisor_pid
        yield from self._reader.lines()
        if current.launch != self._reader.launch:
            self._reader = Reader(current.launch, self._reader.rank)
            yield from self._reader.lines()

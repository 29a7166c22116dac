"""The head's copy of every rank's log: merged by time, followed, or cut down to the part that explains a failure."""

import heapq
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from sparkgap.deploy import state
from sparkgap.node.logfile import Log

ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
RAISED = re.compile(r"\b\w*(Error|Exception): \S|\berror: \S")
# Engines print tracebacks for optional parts that they then do without.
HARMLESS = re.compile(r"\b(WARNING|INFO|DEBUG)\b")


class Line(NamedTuple):
    time: float
    rank: int
    text: str


def mirror(launch: str, rank: int) -> Log:
    return Log(state.launch_folder(launch) / f"rank{rank}")


class Reader:
    """Reads a launch's logs, each call going on where the last one ended."""

    def __init__(self, launch: str, rank: int | None = None, *, from_end: bool = False) -> None:
        self.launch, self.rank = launch, rank
        plan = state.launch_plan(launch)
        ranks = [each for each in range(len(plan.ranks) if plan else 0) if rank in (None, each)]
        self._offsets = {each: mirror(launch, each).end() if from_end else 0 for each in ranks}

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


def excerpt(launch: str, rank: int, count: int = 12) -> str:
    """The last lines, after the first exception if that is further up: the last one is often only its echo."""
    tail: deque[Line] = deque(maxlen=count)
    first = None
    for line in Reader(launch, rank).lines():
        tail.append(line)
        if first is None and RAISED.search(line.text) and not HARMLESS.search(line.text):
            first = line
    above = [first.text, "..."] if first and first not in tail else []
    return "\n".join(f"| {text[:400]}" for text in [*above, *(line.text for line in tail)])

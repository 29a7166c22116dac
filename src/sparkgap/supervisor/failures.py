"""Explains a rank's failure from its log."""

from sparkgap.checks.explain import Explanation, explain
from sparkgap.core.errors import SparkgapError
from sparkgap.state.deployment import Launch
from sparkgap.state.logs import Reader
from sparkgap.supervisor.log import surviving

LAST_S, LAST_BYTES = 900, 2**21
TAIL_LINES = 8


class Impaired(SparkgapError):
    """The engine runs, but has reported an error that only a restart cures."""


def explain_launch(launch: Launch, rank: int | None = None) -> Explanation:
    """Finds the first error in the logs' last minutes. An older one is not why the server ended."""
    lines = list(Reader(launch, rank, last_bytes=LAST_BYTES).lines())
    return explain((line.rank, line.text) for line in lines if line.time > lines[-1].time - LAST_S)


def with_log(cause: str, launch: Launch, rank: int, fix: str, *, by_itself: bool = True) -> SparkgapError:
    """An error that quotes the end of the rank's log and, if the rank ended `by_itself`, the reason found there."""
    found, tail = Explanation(), []
    with surviving("read the rank's log"):
        tail = [line.text for line in Reader(launch, rank, last_bytes=2**17).lines()][-TAIL_LINES:]
        found = explain_launch(launch, rank) if by_itself else found
    above = [*found.lines, "..."] if found.lines and found.lines[0] not in tail else []
    detail = [f"| {text[:400]}" for text in (*above, *tail)]
    if known := next((each for each in found.findings if each.severity == "error"), None):
        return SparkgapError(cause, detail="\n".join([*detail, known.message]), fix=known.fix)
    return SparkgapError(cause, detail="\n".join(detail), fix=fix)

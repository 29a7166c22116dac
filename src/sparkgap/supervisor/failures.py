"""Explains a rank's failure from its log."""

from sparkgap.checks.explain import Explanation, explain
from sparkgap.core.errors import SparkgapError
from sparkgap.state.deployment import Launch
from sparkgap.state.logs import Reader

LAST_S, LAST_BYTES = 900, 2**21


TAIL_LINES = 8


def explain_launch(launch: Launch, rank: int | None = None) -> Explanation:
    """An error that the server lived with for long is not why it ended, so only the logs' last minutes are read."""
    lines = list(Reader(launch, rank, last_bytes=LAST_BYTES).lines())
    return explain((line.rank, line.text) for line in lines if line.time > lines[-1].time - LAST_S)


def with_log(cause: str, launch: Launch, rank: int, fix: str, *, by_itself: bool = True) -> SparkgapError:
    """An error with the end of the rank's log. Only if it ended `by_itself` is the reason sought there."""
    found = explain_launch(launch, rank) if by_itself else Explanation()
    tail = [line.text for line in Reader(launch, rank, last_bytes=2**17).lines()][-TAIL_LINES:]
    above = [*found.lines, "..."] if found.lines and found.lines[0] not in tail else []
    detail = [f"| {text[:400]}" for text in (*above, *tail)]
    if known := next((each for each in found.findings if each.severity == "error"), None):
        return SparkgapError(cause, detail="\n".join([*detail, known.message]), fix=known.fix)
    return SparkgapError(cause, detail="\n".join(detail), fix=fix)

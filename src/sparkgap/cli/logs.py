"""`logs`."""

import contextlib
import sys
import time
from typing import Annotated

import typer

from sparkgap.cli.options import Name, clock
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.state.deployment import Deployment, Launch
from sparkgap.state.logs import Follower, Line, Reader

Back = Annotated[int, typer.Option(min=0, help="The launch N before the latest")]
OfRehearsal = Annotated[bool, typer.Option("--rehearsal", help="Those of the latest rehearsal")]


def logs(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines")] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank")] = None,
    back: Back = 0,
    name: Name = None,
    rehearsal: OfRehearsal = False,
) -> None:
    """Print the ranks' logs, merged by time."""
    launch = earlier_launch(deployment := whose_logs(name, rehearsal), back)
    if rank is not None and (plan := launch.plan()) and rank >= len(plan.ranks):
        raise UsageError(f"That launch has no rank {rank}.", fix=f"its last is --rank {len(plan.ranks) - 1}.")
    reader = Reader(launch, rank)
    for line in reader.lines():
        print(log_line(line))
    follower = Follower(deployment, reader)
    with contextlib.suppress(KeyboardInterrupt):
        while follow and not back and not follower.finished:
            sys.stdout.flush()
            time.sleep(0.2)
            for line in follower.lines():
                print(log_line(line))


def whose_logs(name: str | None, rehearsal: bool) -> Deployment:
    if rehearsal and not Deployment().rehearsal.launches():
        raise SparkgapError("No rehearsal has started an engine yet.", fix="run `sparkgap check --rehearse`.")
    return Deployment().rehearsal if rehearsal else Deployment.find(name)


def log_line(line: Line) -> str:
    return f"{clock(line.time)} rank {line.rank} | {line.text}"


def earlier_launch(deployment: Deployment, back: int) -> Launch:
    if not (launches := deployment.launches()):
        raise SparkgapError("Nothing has been started yet, so there are no logs.", fix="run `sparkgap up`.")
    if back >= len(launches):
        raise UsageError("The logs do not go back that far.", fix=f"the oldest are at --back {len(launches) - 1}.")
    return launches[-1 - back]

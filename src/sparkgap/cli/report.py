"""`report`."""

import contextlib
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.cli.check import as_text
from sparkgap.cli.logs import Back, earlier_launch
from sparkgap.cli.terminal import TerminalUi
from sparkgap.config.spec import new_request
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.core.text import printable
from sparkgap.deploy.check import check
from sparkgap.deploy.report import bug_report
from sparkgap.node.disk import write_whole
from sparkgap.recipes.common import DEFAULT_NAME
from sparkgap.state.deployment import Deployment

OUTPUT_HELP = "Default: sparkgap-report-TIME.md, here"
MEASURE_HELP = "Add a rehearsal, the kernel benchmark, verify and bench; remove the names of hosts and users"


def report(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help=OUTPUT_HELP)] = None,
    measure: Annotated[bool, typer.Option("--measure", help=MEASURE_HELP)] = False,
    full: Annotated[
        bool, typer.Option("--full", help="With --measure: all of verify and bench, and not their --quick")
    ] = False,
    back: Back = 0,
    name: options.Name = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Write facts, plan, findings and logs into one file for a bug report, with secrets removed."""
    if full and not measure:
        raise UsageError("--full says how much to measure.", fix="add --measure.")
    if measure and back:
        raise UsageError("An earlier launch cannot be measured.", fix="leave out --back or --measure.")
    path = (output or Path(time.strftime("sparkgap-report-%Y%m%d-%H%M%S.md"))).absolute()
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a plain file.", fix="name a file with --output.")
    if path.exists() and not TerminalUi(yes=yes).confirm(f"Replace {path}?"):
        raise SparkgapError(f"{path} exists.", fix="name another file with --output, or add --yes to replace it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):  # Found now, and not after an hour of measuring.
        raise SparkgapError(f"{path.parent} cannot be written to.", fix="name a file elsewhere with --output.")
    deployment, request = Deployment.find(name or DEFAULT_NAME), None
    launch = earlier_launch(deployment, back) if back or deployment.launches() else None
    with contextlib.suppress(SparkgapError):  # The report says that the plan is damaged.
        request = plan.request if launch and not recipe and (plan := launch.plan()) else None
    request = request.amended(assignments or []) if request else new_request(recipe, assignments)
    checked, found = options.run(check(request, deployment))
    findings = as_text(request, checked, found)
    if measure:
        from sparkgap.deploy.measuring import measure_all  # slow to import

        parts = options.run(measure_all(found, deployment, TerminalUi(yes=yes), full=full))
        summary = options.table([[part.name, part.result, part.reason.partition("\n")[0]] for part in parts])
        sections = {"Measured": summary} | {part.name.capitalize(): part.found for part in parts}
        launch = next(reversed(deployment.launches()), None)  # It may have started one.
        write_whole(path, printable(bug_report(request, deployment, found, findings, launch, sections)))
        removed = "Secrets, addresses and the names of hosts and users are removed. Read it before you share it."
        text = f"{summary}\n\nWrote {path}\n{removed}"
        outcomes = [{"name": part.name, "result": part.result, "reason": part.reason} for part in parts]
        options.answer(as_json, text, file=str(path), measured=outcomes)
        return
    write_whole(path, printable(bug_report(request, deployment, found, findings, launch)))
    text = f"Wrote {path}\nRead it before you share it: host names, addresses and paths are still in it."
    options.answer(as_json, text, file=str(path))

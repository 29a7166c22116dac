"""`report`."""

import contextlib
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


def report(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help=OUTPUT_HELP)] = None,
    back: Back = 0,
    name: options.Name = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Write facts, plan, findings and logs into one file for a bug report, with secrets removed."""
    path = (output or Path(time.strftime("sparkgap-report-%Y%m%d-%H%M%S.md"))).absolute()
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a plain file.", fix="name a file with --output.")
    if path.exists() and not TerminalUi(yes=yes).confirm(f"Replace {path}?"):
        raise SparkgapError(f"{path} exists.", fix="name another file with --output, or add --yes to replace it.")
    deployment, request = Deployment.find(name or DEFAULT_NAME), None
    launch = earlier_launch(deployment, back) if back or deployment.launches() else None
    with contextlib.suppress(SparkgapError):  # The report says that the plan is damaged.
        request = plan.request if launch and not recipe and (plan := launch.plan()) else None
    request = request.amended(assignments or []) if request else new_request(recipe, assignments)
    checked, found = options.run(check(request, deployment))
    write_whole(path, printable(bug_report(deployment, found, as_text(request, checked, found), launch)))
    text = f"Wrote {path}\nRead it before you share it: host names, addresses and paths are still in it."
    options.answer(as_json, text, file=str(path))

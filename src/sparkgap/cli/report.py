"""`report`."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.cli.observe import Back, earlier_launch
from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import printable


def report(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", dir_okay=False, help="Default: sparkgap-report-TIME.md, here")
    ] = None,
    back: Back = 0,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Write facts, plan, findings and logs into one file for a bug report, with secrets removed."""
    from sparkgap.cli import check_output as check_output
    from sparkgap.config.default import default_recipe
    from sparkgap.config.request import Request
    from sparkgap.deploy.assess import inquire
    from sparkgap.deploy.report import bundle
    from sparkgap.node.disk import write_whole
    from sparkgap.state import deployment as state

    path = (output or Path(time.strftime("sparkgap-report-%Y%m%d-%H%M%S.md"))).absolute()
    if path.exists() and not path.is_file():
        raise SparkgapError(f"{path} is not a plain file.", fix="name a file with --output.")
    if path.exists() and not (yes or options.agree(f"Replace {path}?")):
        raise SparkgapError(f"{path} exists.", fix="name another file with --output, or add --yes to replace it.")
    launch = earlier_launch(back) if back else "".join(state.launches()[-1:])
    request = None
    with contextlib.suppress(SparkgapError):  # The report says that the plan is damaged.
        request = plan.request if not recipe and (plan := state.launch_plan(launch)) else None
    request = (request or Request(recipe=recipe or default_recipe(assignments or []))).amended(assignments or [])
    inquiry = options.run(inquire(request))
    write_whole(path, printable(bundle(inquiry, check_output.as_text(request, inquiry), launch)))
    if as_json:
        options.print_json({"file": str(path)})
    else:
        options.say(f"Wrote {path}\nRead it before you share it: host names, addresses and paths are still in it.")

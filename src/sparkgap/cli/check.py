"""`check`."""

from pathlib import Path
from typing import Annotated

import typer

from sparkgap.cli import check_output, options
from sparkgap.config.default import new_request
from sparkgap.core.errors import UsageError
from sparkgap.deploy import check as deploy
from sparkgap.state.deployment import Deployment


def check(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    sparks: Annotated[int | None, typer.Option(min=1, help="Check for this many Sparks; contacts no node")] = None,
    site_packages: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, metavar="DIR", help="Probe the engine in this folder instead"),
    ] = None,
    deep: Annotated[bool, typer.Option("--deep", help="Also measure the link, a collective and the disks")] = False,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Find what would stop a launch, before anything is downloaded or started."""
    if sparks and deep:
        raise UsageError("--deep measures real nodes, and --sparks contacts none.", fix="leave one of them out.")
    request = new_request(recipe, assignments, sparks)
    folder = site_packages and site_packages.absolute()
    report, found = options.run(deploy.check(request, Deployment(), sparks, folder, deep))
    if as_json:
        options.print_json(**check_output.as_json(request, report, found))
    else:
        options.say(check_output.as_text(request, report, found))
    if report.errors:
        raise typer.Exit(1)

"""`check`."""

from pathlib import Path
from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.core.errors import UsageError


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
    from sparkgap.cli import check_output as check_output
    from sparkgap.config.default import default_recipe
    from sparkgap.config.request import Request
    from sparkgap.deploy.assess import inquire

    if sparks and deep:
        raise UsageError("--deep measures real nodes, and --sparks contacts none.", fix="leave one of them out.")
    request = Request.of(recipe or default_recipe(assignments or [], sparks), assignments or [])
    folder = site_packages and site_packages.absolute()
    inquiry = options.run(inquire(request, sparks=sparks, site_packages=folder, deep=deep))
    if as_json:
        options.print_json(check_output.as_json(request, inquiry))
    else:
        options.say(check_output.as_text(request, inquiry))
    if inquiry.report.errors:
        raise typer.Exit(1)

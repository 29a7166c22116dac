"""`service install` and `service remove`."""

import typer

from sparkgap.cli import options
from sparkgap.cli.help import Command, Group
from sparkgap.cli.specs import decide
from sparkgap.deploy import systemd
from sparkgap.deploy.history import last_request
from sparkgap.state.deployment import Deployment

service = typer.Typer(cls=Group, no_args_is_help=True, help="Start after every boot, through a systemd user unit.")


@service.command(cls=Command)
def install(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Write, enable and start the unit, for a recipe or for the last launch."""
    request = decide(last_request(Deployment(), recipe, assignments)).request
    left = systemd.install(request)
    text = f"Wrote {systemd.unit_path()}, which serves {request.recipe}."
    if left:
        text += "\n  ".join(["\nIt survives a reboot once you have run, in a login shell:", *left])
    options.answer(as_json, text, unit=str(systemd.unit_path()), run=left)


@service.command(cls=Command)
def remove(yes: options.Yes = False, as_json: options.Json = False) -> None:
    """Stop and remove the unit."""
    removed = systemd.remove()
    options.answer(as_json, f"Removed {systemd.unit_path()}." if removed else "No unit was installed.", changed=removed)

"""`service install` and `service remove`, and `service run`, which the unit runs for several models."""

import asyncio
import time

import typer

from sparkgap.cli import launch, options
from sparkgap.cli.help import Command, Group
from sparkgap.cli.specs import decide
from sparkgap.cli.terminal import TerminalUi
from sparkgap.config.request import Request
from sparkgap.core.errors import SparkgapError, Stopped
from sparkgap.deploy import boot
from sparkgap.deploy.history import keeping_key, last_request
from sparkgap.deploy.up import up
from sparkgap.state import boot_list, key_floor, systemd
from sparkgap.state.deployment import Deployment

RETRY_S = 30

service = typer.Typer(cls=Group, no_args_is_help=True, help="Start after every boot, through a systemd user unit.")


@service.command(cls=Command)
def install(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    name: options.Name = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Write, enable and start the unit, for a recipe or the last launch, and for the other models that run."""
    running = {each.name: last_request(each, None, None) for each in Deployment().all() if each.running_plan()}
    requests = (systemd.listed() if recipe or name else {}) | running
    if recipe or name or assignments or not running:
        deployment = Deployment.named(name) if recipe else Deployment.find(name)
        requests[deployment.name] = (spec := decide(last_request(deployment, recipe, assignments))).request
        if "api_key" in Request.of(spec.name, assignments or []).overrides:
            key_floor.write(deployment.home, spec.common.api_key)
    left = systemd.install(requests)
    text = f"Wrote {systemd.unit_path()}, which serves {' and '.join(each.recipe for each in requests.values())}."
    if left:
        text += "\n  ".join(["\nIt survives a reboot once you have run, in a login shell:", *left])
    options.answer(as_json, text, unit=str(systemd.unit_path()), run=left)


@service.command(cls=Command)
def remove(yes: options.Yes = False, as_json: options.Json = False) -> None:
    """Stop and remove the unit."""
    removed = systemd.remove()
    options.answer(as_json, f"Removed {systemd.unit_path()}." if removed else "No unit was installed.", changed=removed)


@service.command(cls=Command, hidden=True)
def run() -> None:
    """Serve the models that `install` has listed, until they are stopped."""
    if not (requests := boot_list.load()):
        raise SparkgapError("No model is listed for a boot.", fix="run `sparkgap service install`.")
    options.run(launch.follow_until_stopped(Deployment(), every=True, start=_start_all(requests)))


async def _start_all(requests: dict[str, Request]) -> None:
    """Starts each in turn. One that fails holds up no other, and is tried again for as long as another is served."""
    home, ui, waiting = Deployment(), TerminalUi(yes=True), list(requests)
    while True:
        for name in list(waiting):
            try:
                await up(keeping_key(await boot.spec_of(name, requests), home, ui), Deployment(name=name), ui)
                waiting.remove(name)
                if not home.any_supervised():
                    return  # `down` has come meanwhile.
            except SparkgapError as error:
                ui.note(f"{name}: {error}")
                if isinstance(error, Stopped) and not home.any_supervised():
                    return
        if len(waiting) == len(requests):
            raise SparkgapError("No model could be started.", fix="see the errors above.")
        retry_at = time.monotonic() + RETRY_S
        while waiting and home.any_supervised() and time.monotonic() < retry_at:
            await asyncio.sleep(0.2)
        if not (waiting and home.any_supervised()):
            return

"""`down`."""

from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.cli.terminal import TerminalUi
from sparkgap.deploy import down as deploy
from sparkgap.state.deployment import Deployment
from sparkgap.state.status import read_status


def down(
    name: options.Name = None,
    forget: Annotated[bool, typer.Option("--forget", help="Give up on nodes that do not answer")] = False,
    now: Annotated[bool, typer.Option("--now", help="Cut live requests, and do not wait for them")] = False,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Let live requests finish, then stop every model, or the one that --name gives. The logs stay."""
    deployment = Deployment() if name is None else Deployment.find(name)
    changed = options.run(deploy.down(deployment, TerminalUi(), every=name is None, forget=forget, drain=not now))
    if as_json:
        options.print_json(**read_status(deployment).model_dump(), changed=changed)
    elif others := ", ".join(each.name for each in deployment.others() if each.running_plan()):
        options.say(f"{deployment.name} {'is stopped' if changed else 'was not running'}. Still running: {others}.")
    else:
        options.say("Stopped." if changed else "Nothing was running.")

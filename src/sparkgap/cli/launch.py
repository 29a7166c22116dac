"""`prepare`, `restart` and `rollback`, and the start that they share with `up`."""

import asyncio
import shlex
from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.cli.connect import Access
from sparkgap.cli.logs import log_line
from sparkgap.cli.specs import decide, why_built
from sparkgap.cli.status import assignments_text
from sparkgap.cli.terminal import TerminalUi
from sparkgap.config.spec import LaunchSpec, new_request
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy import systemd
from sparkgap.deploy import up as deploy
from sparkgap.deploy.down import down
from sparkgap.deploy.history import last_request, rollback_spec
from sparkgap.state.deployment import Deployment
from sparkgap.state.logs import Follower
from sparkgap.state.status import serving

INTERRUPTED = "Interrupted. Finished work is kept, and downloads go on from where they stopped."


def prepare(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Get a recipe's image, files and derived files onto every node, and start nothing."""
    spec = decide(new_request(recipe, assignments))
    jobs = options.run(deploy.prepare(spec, Deployment(), TerminalUi(yes=yes)), INTERRUPTED)
    done = [{"rank": job.node, "job": job.summary, "bytes": job.size} for job in jobs]
    text = f"{spec.name} {'is' if jobs else 'was already'} prepared on every node."
    options.answer(as_json, text, recipe=spec.name, changed=bool(jobs), jobs=done)


def restart(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    unset: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Drop an earlier --set; may be repeated")
    ] = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Start the last launch again, or another. If a check fails, the running server is left alone."""
    if recipe is None and Deployment().last_plan() is None:
        raise SparkgapError("Nothing has been started yet.", fix="run `sparkgap up`.")
    request = last_request(Deployment(), recipe, assignments).without(unset or [])
    start(decide(request), yes, as_json, restart=True)


def rollback(yes: options.Yes = False, as_json: options.Json = False) -> None:
    """Return to the last launch that worked, with the recipe and settings that it had."""
    start(rollback_spec(Deployment()), yes, as_json, restart=True)


def start(spec: LaunchSpec, yes: bool, as_json: bool, *, restart: bool = False) -> None:
    """Runs `up`, and prints how to reach the server."""
    deployment, ui = Deployment(), TerminalUi(yes=yes)
    if why := why_built(spec.recipe_file):
        ui.note(why)
    was_ready = deployment.state().phase == "ready"
    try:
        outcome = options.run(deploy.up(spec, deployment, ui, restart=restart), INTERRUPTED)
    except SparkgapError as error:
        if was_ready and deployment.state().phase == "failed":
            error.fix += " `sparkgap rollback` returns to the launch that ran before."
        raise
    for warning in outcome.warnings:
        ui.note(f"Warning: {warning}")
    plan, status = serving(deployment)
    if restart and status.overrides:
        ui.note(
            f"Set for this launch: {assignments_text(status.overrides)}. `sparkgap restart --unset NAME` drops one."
        )
    if about_unit := systemd.follow(spec.request, change=restart):
        ui.note(about_unit)
    access = Access.of(plan, status)
    key = "$(sparkgap key)" if plan.common.needs_key else access.key
    text = f"""
{"Serving" if outcome.changed else "Already serving"} {access.model} at {access.url}/v1

  export OPENAI_BASE_URL={shlex.quote(f"{access.url}/v1")} OPENAI_API_KEY={key}

  Try it    sparkgap chat
  Watch it  {access.url}/
  Stop it   sparkgap down"""
    options.answer(as_json, text, **status.model_dump(), changed=outcome.changed, warnings=outcome.warnings)


async def follow_until_stopped(deployment: Deployment) -> None:
    """Prints the logs and the supervisor's events. Cancelling it stops the server."""
    follower, told = Follower(deployment), deployment.state().events[-1:]
    try:
        while not follower.finished:
            for line in follower.lines():
                options.say(log_line(line))
            if (events := deployment.state().events[-1:]) and events != told:
                options.say(f"sparkgap: {(told := events)[0].message}")
            await asyncio.sleep(0.2)
    except asyncio.CancelledError:
        await down(deployment, TerminalUi())
        return
    if (last := deployment.state()).phase != "stopped":
        raise deploy.why_not_ready(last, deployment)

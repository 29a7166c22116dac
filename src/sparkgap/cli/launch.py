"""`prepare`, `restart` and `rollback`, and the start that they share with `up`."""

import asyncio
import shlex
from collections.abc import Awaitable, Sequence

from sparkgap.cli import options
from sparkgap.cli.connect import Access
from sparkgap.cli.logs import log_line
from sparkgap.cli.specs import decide, why_built
from sparkgap.cli.status import assignments_text
from sparkgap.cli.terminal import TerminalUi
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec, new_request
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.deploy import up as deploy
from sparkgap.deploy.down import down
from sparkgap.deploy.history import keeping_key, last_request, rollback_spec
from sparkgap.recipes.common import DEFAULT_NAME
from sparkgap.state import systemd
from sparkgap.state.deployment import Deployment, OrderMark
from sparkgap.state.logs import Follower
from sparkgap.state.status import serving

INTERRUPTED = "Interrupted. Finished work is kept, and downloads go on from where they stopped."


def prepare(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    name: options.Name = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Get a recipe's image, files and derived files onto every node, and start nothing."""
    spec = decide(new_request(recipe, assignments))
    jobs = options.run(deploy.prepare(spec, Deployment.named(name), TerminalUi(yes=yes)), INTERRUPTED)
    done = [{"rank": job.node, "job": job.summary, "bytes": job.size} for job in jobs]
    text = f"{spec.name} {'is' if jobs else 'was already'} prepared on every node."
    options.answer(as_json, text, recipe=spec.name, changed=bool(jobs), jobs=done)


def restart(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    unset: options.Unset = None,
    name: options.Name = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Start the last launch again, or another. If a check fails, the running server is left alone."""
    deployment = Deployment.named(name) if recipe else to_change(name)
    if recipe is None and deployment.last_plan() is None:
        raise SparkgapError("Nothing has been started yet.", fix="run `sparkgap up`.")
    start(amended_spec(deployment, recipe, assignments, unset or []), deployment, yes, as_json, restart=True)


def amended_spec(
    deployment: Deployment, recipe: str | None, assignments: list[str] | None, unset: list[str]
) -> LaunchSpec:
    """The last launch with these changes, and with its recipe and the saved settings as they are now."""
    spec = decide(last_request(deployment, recipe, assignments).without(unset))
    chosen = {*Request.of(spec.request.recipe, assignments or []).overrides, *unset}
    return spec if "api_key" in chosen else keeping_key(spec, deployment, TerminalUi())


def rollback(name: options.Name = None, yes: options.Yes = False, as_json: options.Json = False) -> None:
    """Return to the last launch that worked, with the recipe and settings that it had."""
    spec = rollback_spec(deployment := to_change(name))
    start(keeping_key(spec, deployment, TerminalUi()), deployment, yes, as_json, restart=True, rollback=True)


def as_unit_starts(spec: LaunchSpec, deployment: Deployment) -> LaunchSpec:
    """If this is the systemd unit's own command, its settings are those of the day that it was written."""
    listed = systemd.listed().get(deployment.name)
    is_units = listed and (listed.recipe, listed.given) == (spec.request.recipe, spec.request.given)
    return keeping_key(spec, deployment, TerminalUi()) if is_units else spec


def to_change(name: str | None) -> Deployment:
    """With no name that is the default deployment, never a guess among the others."""
    deployment = Deployment.find(name or DEFAULT_NAME)
    if not (name or deployment.last_plan()) and (others := deployment.others()):
        raise UsageError("Every model here has a name.", fix=f"add --name {' or '.join(each.name for each in others)}.")
    return deployment


def start(
    spec: LaunchSpec,
    deployment: Deployment,
    yes: bool,
    as_json: bool,
    *,
    restart: bool = False,
    rollback: bool = False,
    dropped: Sequence[str] = (),
    rehearse: deploy.Rehearse = "no",
    foreground: bool = False,
) -> None:
    """Runs `up`, and prints how to reach the server."""
    ui, was_ready = TerminalUi(yes=yes), deployment.state().phase == "ready"
    if why := why_built(spec.recipe_file):
        ui.note(why)
    marked: list[OrderMark] = ["rollback"] if rollback else []
    if restart or dropped:  # A plain `up` may be only a trial.
        marked.append("for-unit")
    try:
        work = deploy.up(
            spec,
            deployment,
            ui,
            restart=restart,
            marked=marked,
            dropped=dropped,
            rehearse=rehearse,
            foreground=foreground,
        )
        outcome = options.run(work, INTERRUPTED)
    except SparkgapError as error:
        if was_ready and deployment.state().phase == "failed":
            error.fix += " `sparkgap rollback` returns to the launch that ran before."
        error.fix = deployment.advice(error.fix)
        raise
    for warning in outcome.warnings:
        ui.note(f"Warning: {warning}")
    plan, status = serving(deployment)
    if restart and status.overrides:
        unset = deployment.advice("`sparkgap restart --unset NAME` drops one.")
        ui.note(f"Set for this launch: {assignments_text(status.overrides)}. {unset}")
    if difference := systemd.difference(deployment.name, spec.request):
        ui.note(difference)
    elif "for-unit" in marked and systemd.listed():
        ui.note("The systemd unit has these settings too.")
    access = Access.of(plan, status)
    key = "$(sparkgap key)" if plan.common.needs_key else access.key
    which = f" --name {deployment.name}" if deployment.is_named else ""
    try_it = f"  Try it    sparkgap chat{which}\n" if deployment.state().generates else ""
    text = f"""
{"Serving" if outcome.changed else "Already serving"} {access.model} at {access.url}/v1

  export OPENAI_BASE_URL={shlex.quote(f"{access.url}/v1")} OPENAI_API_KEY={key}

{try_it}  Watch it  {access.url}/
  Stop it   sparkgap down{which}"""
    options.answer(as_json, text, **status.model_dump(), changed=outcome.changed, warnings=outcome.warnings)


async def follow_until_stopped(deployment: Deployment, *, every: bool, start: Awaitable[None] | None = None) -> None:
    """Prints the logs and events of this deployment, or of `every` one. Cancelling it stops them.

    `start` runs meanwhile, to start some.
    """
    starting = asyncio.ensure_future(start or asyncio.sleep(0))
    followers: dict[Deployment, Follower] = {}
    told = {each: each.state().events for each in deployment.all()}
    try:
        while not (starting.done() and followers and all(each.finished for each in followers.values())):
            await asyncio.sleep(0.2 if followers else 0)
            for each in deployment.all() if every else [deployment]:
                followers[each] = followers.get(each) or Follower(each)
                whose = f"{each.name} " if each.is_named else ""
                for line in followers[each].lines():
                    options.say(whose + log_line(line))
                earlier, told[each] = told.get(each, []), each.state().events
                for event in (event for event in told[each] if event not in earlier):
                    options.say(f"{whose}sparkgap: {event.message}")
    except asyncio.CancelledError:
        starting.cancel()
        await asyncio.gather(starting, return_exceptions=True)
        await down(deployment, TerminalUi(), every=every)
        return
    starting.result()
    for each in followers:
        # A name on record as the supervisor means that it died. A start that failed earlier is no fault of this run.
        if (last := each.state()).phase != "stopped" and (last.supervisor or len(followers) == 1):
            raise deploy.why_not_ready(last, each)

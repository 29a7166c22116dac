"""`up`, and its dry run."""

import shlex
from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.cli.specs import decide, why_built
from sparkgap.cluster.node import describe
from sparkgap.config.spec import LaunchSpec, new_request
from sparkgap.core.errors import UsageError
from sparkgap.deploy.assess import Assessment, assess
from sparkgap.deploy.beside import fit_in
from sparkgap.deploy.rehearsal.offer import first_download_bytes
from sparkgap.deploy.survey import connect_to, hosts_to_contact
from sparkgap.node.processes import run_by_systemd
from sparkgap.plan.launch import Rank
from sparkgap.state.deployment import Deployment


def up(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    name: options.Name = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show every rank's command and change nothing")] = False,
    sparks: Annotated[int | None, typer.Option(min=1, help="Dry run for this many Sparks; contacts no node")] = None,
    foreground: Annotated[bool, typer.Option("--foreground", help="Stay, show the logs, and stop on Ctrl-C")] = False,
    rehearse: Annotated[
        bool | None,
        typer.Option(
            help="Try a small model first; default: ask, before a first download over 50 GB", show_default=False
        ),
    ] = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Check, prepare and start a recipe; return once it has generated a token."""
    if sparks and not dry_run:
        raise UsageError("--sparks contacts no node, so it cannot start anything.", fix="add --dry-run.")
    if foreground and (dry_run or as_json):
        raise UsageError("--foreground prints a running server's logs.", fix="leave out --dry-run and --json.")
    if rehearse and dry_run:
        raise UsageError("--rehearse starts a small model, and a dry run starts nothing.", fix="leave one of them out.")
    deployment = Deployment.named(name)
    spec = decide(new_request(recipe, assignments, sparks), sparks, dry=dry_run)
    if dry_run:
        (_print_json if as_json else _print)(options.run(_dry_run(spec, deployment, sparks)))
        return
    from sparkgap.cli import launch  # A dry run is quicker without all that prepares and starts.

    spec = launch.as_unit_starts(spec, deployment) if foreground else spec
    # At a boot nobody would see what a rehearsal finds, and the unit's --yes would save its fallbacks.
    offers = rehearse is None and not run_by_systemd()
    launch.start(
        spec,
        deployment,
        yes,
        as_json,
        rehearse="yes" if rehearse else "offer" if offers else "no",
        foreground=foreground,
    )
    if foreground:
        options.run(launch.follow_until_stopped(deployment, every=name is None))


async def _dry_run(spec: LaunchSpec, deployment: Deployment, sparks: int | None) -> Assessment:
    spec = spec if sparks else await fit_in(spec, deployment)
    async with connect_to(hosts_to_contact(spec, sparks), deployment) as nodes:
        return await assess(spec, deployment, nodes, "dry run")


def _jobs(found: Assessment, rank: Rank) -> list[str]:
    return [job.summary for job in found.jobs if job.node == rank.rank]


def _print_json(found: Assessment) -> None:
    plan, report = found.plan, found.report
    options.print_json(
        recipe=plan.name,
        endpoint=f"{plan.url}/v1",
        settings=plan.settings,
        ranks=[rank.model_dump() | {"prepare": _jobs(found, rank)} for rank in plan.ranks],
        unchecked=report.unchecked,
        problems=[str(finding.as_error()) for finding in report.errors],
        findings=report.findings,
    )


def _print(found: Assessment) -> None:
    options.say(f"{found.plan.name} would serve at {found.plan.url}/v1. Nothing has been changed.")
    if not found.nodes and found.survey.fabric.shape == "switch":
        options.say("These stock Sparks share a switch. Cabled to each other, they get other NCCL variables:")
        options.say("after `sparkgap init`, a dry run without --sparks shows those of your own cables.")
    if why := why_built(found.survey.recipe_file):
        options.say(f"\n{why}")
    for rank in found.plan.ranks:
        options.say(f"\n# rank {rank.rank}, on the {describe(rank.rank, rank.host)}")
        for job in _jobs(found, rank):
            options.say(f"# first: {job}")
        if rank.container:
            options.say("# the variables reach the container through its --env-file")
        options.say(_as_shell_command(rank))
    if first_download_bytes(found):
        options.say("\nBefore the download, a real run offers a rehearsal with a small model.")
    for reason in found.report.unchecked:
        options.say(f"\nNot checked: {reason}")
    for finding in found.report.findings:
        if lead := {"error": "A real run would stop here", "warning": "Warning"}.get(finding.severity):
            options.say(f"\n{lead}: {finding.as_error()}")


def _as_shell_command(rank: Rank) -> str:
    lines = [f"{name}={shlex.quote(value)}" for name, value in rank.env.items()]
    for index, word in enumerate(rank.command):
        if index == 0 or word.startswith("--") or word == rank.local_image:
            lines.append(("  " if index else "") + shlex.quote(word))
        else:
            lines[-1] += f" {shlex.quote(word)}"
    return " \\\n".join(lines)

"""Prints the plan that `up` would execute."""

import contextlib
import shlex

from sparkgap.checks.run import CheckReport, run_checks
from sparkgap.cli.options import print_json, say
from sparkgap.cluster import ssh
from sparkgap.cluster.node import Node, connect, describe
from sparkgap.config.spec import LaunchSpec
from sparkgap.deploy.survey import survey, survey_stock_sparks
from sparkgap.plan.launch import Plan
from sparkgap.plan.planner import make_plan


async def show_plan(spec: LaunchSpec, sparks: int | None, as_json: bool) -> None:
    plan, report = await _examined(spec, sparks)
    first = [[job.summary for job in report.work if job.node == rank.rank] for rank in plan.ranks]
    if as_json:
        ranks = [rank.model_dump() | {"prepare": first[rank.rank]} for rank in plan.ranks]
        summary = {"recipe": plan.name, "endpoint": f"{plan.url}/v1", "settings": plan.settings, "ranks": ranks}
        summary |= {"unchecked": report.unchecked, "problems": [str(each.as_error()) for each in report.errors]}
        print_json(summary | {"findings": [finding.model_dump() for finding in report.findings]})
        return
    _print(plan, first)
    for reason in report.unchecked:
        say(f"\nNot checked: {reason}")
    for finding in report.findings:
        if lead := {"error": "A real run would stop here", "warning": "Warning"}.get(finding.severity):
            say(f"\n{lead}: {finding.as_error()}")


async def _examined(spec: LaunchSpec, sparks: int | None) -> tuple[Plan, CheckReport]:
    hosts = [] if sparks else spec.hosts
    try:
        async with connect(hosts) if hosts else contextlib.nullcontext(list[Node]()) as nodes:
            found = await (survey_stock_sparks(spec, sparks) if sparks else survey(spec, nodes, dry=True))
            plan = make_plan(found)
            return plan, await run_checks(found, plan, nodes, dry=True)
    finally:
        ssh.disconnect(hosts[1:])


def _print(plan: Plan, first: list[list[str]]) -> None:
    say(f"{plan.name} would serve at {plan.url}/v1. Nothing has been changed.")
    for rank in plan.ranks:
        say(f"\n# rank {rank.rank}, on the {describe(rank.rank, rank.host)}")
        for job in first[rank.rank]:
            say(f"# first: {job}")
        if rank.container:
            say("# the variables reach the container through its --env-file")
        lines = [f"{name}={shlex.quote(value)}" for name, value in rank.env.items()]
        for index, word in enumerate(rank.command):
            if index == 0 or word.startswith("--") or word == rank.local_image:
                lines.append(("  " if index else "") + shlex.quote(word))
            else:
                lines[-1] += f" {shlex.quote(word)}"
        say(" \\\n".join(lines))

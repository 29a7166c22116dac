"""Prints the plan that `up` would execute."""

import shlex

from sparkgap.checks import preflight
from sparkgap.cli.options import print_json, say
from sparkgap.cluster import ssh
from sparkgap.cluster.node import connect, describe
from sparkgap.deploy.survey import Wish, imagine, survey
from sparkgap.plan import Plan, Rank, Survey, make_plan
from sparkgap.value import gib


async def show_plan(wish: Wish, sparks: int | None, as_json: bool) -> None:
    if sparks:
        found = await imagine(wish, sparks)
    else:
        try:
            async with connect(wish.hosts) as nodes:
                found = await survey(wish, nodes, dry=True)
        finally:
            ssh.hang_up(wish.hosts[1:])
    plan, problems = make_plan(found), preflight.problems(found)
    if as_json:
        ranks = [rank.model_dump() | {"prepare": _preparation(found, rank)} for rank in plan.ranks]
        summary = {"recipe": plan.name, "endpoint": f"{plan.url}/v1", "settings": plan.settings, "ranks": ranks}
        print_json(summary | {"unchecked": found.unchecked, "problems": [str(problem) for problem in problems]})
        return
    _print(found, plan)
    for reason in found.unchecked:
        say(f"\nNot checked: {reason}")
    for problem in problems:
        say(f"\nA real run would stop here: {problem}")


def _preparation(found: Survey, rank: Rank) -> list[str]:
    site, steps = found.sites[rank.rank], []
    if not site.facts.engine_present and (rank.container or rank.environment):
        steps.append(
            f"pull {rank.image}" if rank.container else f"install {' '.join(found.loaded.recipe.requirements)}"
        )
    if site.missing:
        size = gib(sum(file.size for file in site.missing))
        steps.append(f"{'copy' if rank.rank else 'download'} {len(site.missing)} model files, {size}")
    return steps


def _print(found: Survey, plan: Plan) -> None:
    say(f"{plan.name} would serve at {plan.url}/v1. Nothing has been changed.")
    if "BLOCKED" in found.loaded.opening_comment:
        say(f"The recipe says: {found.loaded.opening_comment}")
    for rank in plan.ranks:
        say(f"\n# rank {rank.rank}, on the {describe(rank.rank, rank.host)}")
        for step in _preparation(found, rank):
            say(f"# first: {step}")
        if rank.container:
            say("# the variables reach the container through its --env-file")
        lines = [f"{name}={shlex.quote(value)}" for name, value in rank.env.items()]
        for index, word in enumerate(rank.command):
            if index == 0 or word.startswith("--") or word == rank.image:
                lines.append(("  " if index else "") + shlex.quote(word))
            else:
                lines[-1] += f" {shlex.quote(word)}"
        say(" \\\n".join(lines))

"""What would stop a launch, found before anything is downloaded or started."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from sparkgap.checks.rules.registry import RuleSet
from sparkgap.cluster.node import describe
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.core.finding import Finding
from sparkgap.core.ports import listen_problem
from sparkgap.core.value import gib
from sparkgap.engines import ENGINES
from sparkgap.node.facts import Facts, Memory
from sparkgap.plan.survey import Survey
from sparkgap.recipes.common import CommonSettings

head_rule = RuleSet[[Survey]]()
node_rule = RuleSet[[LaunchSpec, str, Facts]]()  # These need only one node's name and facts, and no plan.


def findings(survey: Survey) -> list[Finding]:
    found = list(head_rule.run(survey.recipe.engine, survey))
    for rank, node in enumerate(survey.nodes):
        found += node_rule.run(survey.recipe.engine, survey, describe(rank, node.host), node.facts)
    return found


@head_rule("cannot-listen", waiver_helps=False)
def _port(survey: Survey) -> Iterator[Finding]:
    common = survey.common
    if error := survey.nodes[0].facts.port_errors.get(common.port):
        yield Finding.of("cannot-listen", listen_problem(common.host, common.port, error))


@node_rule("docker-access", "engine-missing", waiver_helps=False)
def _engine(spec: LaunchSpec, name: str, facts: Facts) -> Iterator[Finding]:
    recipe = spec.recipe
    if recipe.docker_image and not facts.runtime:
        if "permission denied" in facts.runtime_complaint.lower():
            cause, fix = "you may not use Docker there", "sudo usermod -aG docker $USER, then log in again."
        elif facts.runtime_complaint:
            cause, fix = "its container runtime does not answer", "sudo systemctl start docker"
        else:
            wanted = spec.common.container_runtime.replace("auto", "docker or podman")
            cause, fix = f"{wanted} is not installed", "install it; this recipe runs in a container."
        message, evidence = f"{name}: {cause}.", facts.runtime_complaint[:500]
        yield Finding.of("docker-access", SparkgapError(message, detail=evidence, fix=fix))
    elif not (recipe.docker_image or recipe.requirements or facts.engine_present):
        program = shlex.quote(ENGINES[recipe.engine].program(recipe))
        cause = f"{name}: the engine {program} is not installed, or not on its PATH."
        fix = "install it there, or give the recipe `requirements`, a `docker_image`, or a PATH under [env]."
        yield Finding.of("engine-missing", SparkgapError(cause, fix=fix))


@node_rule("memory-available", waiver_helps=False)  # A setting does it better.
def _memory(spec: LaunchSpec, name: str, facts: Facts) -> Iterator[Finding]:
    # Our own ranks are about to give their memory back; it is checked again once they have.
    emptied = replace(facts, available_bytes=facts.bytes_left_by_others)
    if short := memory_problem(spec.common, name, emptied if facts.has_ranks else facts):
        if facts.beside:
            short.detail, short.fix = held_beside(facts), f"run `sparkgap down --name NAME` for one, or {short.fix}"
        yield Finding.of("memory-available", short)


def held_beside(facts: Facts) -> str:
    return f"Other deployments take: {', '.join(f'{name} {gib(size)}' for name, size in facts.beside.items())}."


def memory_problem(common: CommonSettings, name: str, memory: Memory) -> SparkgapError | None:
    setting = "min_avail_gib" if common.min_avail_gib >= common.memguard_gib else "memguard_gib"
    needed = max(common.min_avail_gib, common.memguard_gib)
    if memory.available_bytes >= needed * 2**30:
        return None
    hopeless = memory.total_bytes < needed * 2**30
    return SparkgapError(
        f"{name}: {gib(memory.available_bytes)} of memory available, {needed:g} needed.",
        detail=f"It has {gib(memory.total_bytes)} in all."
        if hopeless
        else f"Held by: {', '.join(memory.largest_processes)}.",
        fix=f"{'use a smaller recipe' if hopeless else 'stop what holds it'}, or lower the `{setting}` setting.",
    )

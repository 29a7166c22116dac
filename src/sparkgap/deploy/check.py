"""The work of `check`. What would stop `up` at once becomes a finding here, and the rest is still looked at."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sparkgap.checkpoint.files import from_file, from_folder
from sparkgap.checks.report import CheckReport, apply_waivers
from sparkgap.checks.rules import failures, preflight
from sparkgap.checks.rules.deep import measure
from sparkgap.cluster.node import Node
from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import NodeError, SparkgapError, UsageError
from sparkgap.core.finding import Finding
from sparkgap.deploy.assess import Assessment, assess
from sparkgap.deploy.survey import connect_to, read_facts, require_sparks
from sparkgap.engines import ENGINES
from sparkgap.node import agent
from sparkgap.state.deployment import Deployment

STOCK = CheckReport(unchecked=["the nodes: stock Sparks stand in for them."])


async def check(
    request: Request,
    deployment: Deployment,
    sparks: int | None = None,
    site_packages: Path | None = None,
    deep: bool = False,
) -> tuple[CheckReport, Assessment | None]:
    """Everything that was found, and the assessment if a plan could be made. `sparks` contacts no node."""
    spec, report = _read_spec(request)
    if not spec:
        return report, None
    hosts: list[str] = []
    try:
        require_sparks(spec, sparks)
        hosts = [] if sparks else spec.hosts
    except SparkgapError as error:
        report += _failed(failures.TOO_FEW_NODES, error) + (CheckReport() if sparks else STOCK)
    async with connect_to(hosts, deployment) as connected:
        nodes, unreachable = await _reach(spec, deployment, connected)
        found, unplanned = await _assess_or_stock(spec, deployment, nodes, site_packages)
        report += unreachable + unplanned
        if not found:
            return report + CheckReport(unchecked=["the rest: it needs a plan."]), None
        report += found.report + apply_waivers(spec, failures.listing_rule.run(spec.recipe.engine, found.survey))
        if deep:
            report += apply_waivers(spec, *await measure(found.survey, found.plan, found.nodes))
    return report, found


def _failed(finding_id: str, *errors: SparkgapError) -> CheckReport:
    return CheckReport([Finding.of(finding_id, error) for error in errors])


def _read_spec(request: Request) -> tuple[LaunchSpec | None, CheckReport]:
    """A recipe that its engine refuses, or whose claims are misspelt, can still be checked."""
    faults: list[SparkgapError] = []
    try:
        spec = LaunchSpec.of(request, loading.load(request.recipe, faults))
        if ENGINES[spec.recipe.engine].program(spec.recipe):
            return _without_absent_files(spec, _failed(failures.RECIPE_INVALID, *faults))
    except UsageError:
        raise
    except SparkgapError as error:
        faults.append(error)
    return None, _failed(failures.RECIPE_INVALID, *faults) + CheckReport(unchecked=["the rest: it needs the recipe."])


def _without_absent_files(spec: LaunchSpec, report: CheckReport) -> tuple[LaunchSpec | None, CheckReport]:
    """Leaves out an overlay or a model folder that is not there, so that the rest can be checked."""
    no_overlay = replace(spec, settings=spec.settings | {"overlay": ""}) if spec.common.overlay else spec
    try:
        if spec.common.overlay.startswith("/"):
            from_file(Path(spec.common.overlay))
    except SparkgapError as error:
        spec, report = no_overlay, report + _failed(failures.NO_PLAN, error)
    try:
        if spec.recipe.model.startswith("/"):
            from_folder(spec.recipe.model, spec.recipe.model_files)
    except SparkgapError as error:
        report += _failed(failures.MODEL_UNAVAILABLE, error)
        if spec.recipe.steps:  # What they make is named after the model's files.
            return None, report + CheckReport(unchecked=["the rest: it needs the model."])
        spec = no_overlay.with_recipe_keys(model="")
    return spec, report


async def _reach(spec: LaunchSpec, deployment: Deployment, nodes: list[Node]) -> tuple[list[Node], CheckReport]:
    """Every node if every one answers. Else none, with what the others show of their runtime, engine and memory."""

    async def first_look(node: Node) -> CheckReport:
        with contextlib.suppress(NodeError):
            facts = await read_facts(node, deployment, spec)
            return apply_waivers(spec, preflight.node_rule.run(spec.recipe.engine, spec, node.name, facts))
        return CheckReport()

    errors = await asyncio.gather(*map(_ping, nodes))
    if not any(errors):
        return nodes, CheckReport()
    others = await asyncio.gather(*(first_look(node) for node, error in zip(nodes, errors, strict=True) if not error))
    return [], sum(others, _failed(failures.NODE_UNREACHABLE, *filter(None, errors))) + STOCK


async def _ping(node: Node) -> NodeError | None:
    try:
        await node.run(agent.ping)
    except NodeError as error:
        return error
    return None


async def _assess_or_stock(
    spec: LaunchSpec, deployment: Deployment, nodes: Sequence[Node], site_packages: Path | None
) -> tuple[Assessment | None, CheckReport]:
    """If the nodes allow no plan the fault may be theirs, as when no link joins them. So stock Sparks are tried."""
    errors: dict[str, SparkgapError] = {}
    for attempt in [nodes, []] if nodes else [nodes]:
        try:
            found = await assess(spec, deployment, attempt, "check", site_packages)
            return found, _failed(failures.NO_PLAN, *errors.values()) + (STOCK if errors else CheckReport())
        except SparkgapError as error:
            errors[str(error)] = error
    return None, _failed(failures.NO_PLAN, *errors.values())

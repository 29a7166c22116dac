"""The work of `check`. What would stop `up` at once becomes a finding here, and the rest is still looked at."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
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
from sparkgap.deploy.beside import fit_in
from sparkgap.deploy.survey import connect_to, hosts_to_contact, read_facts
from sparkgap.engines import ENGINES
from sparkgap.node import agent
from sparkgap.state.deployment import Deployment


async def check(
    request: Request,
    deployment: Deployment,
    sparks: int | None = None,
    site_packages: Path | None = None,
    deep: bool = False,
) -> tuple[CheckReport, Assessment | None]:
    """Returns all that was found, and the assessment if a plan could be made. With `sparks`, contacts no node."""
    faults: list[Finding] = []
    if not (spec := await _read_spec(request, sparks, faults)):
        return CheckReport(faults, ["the rest: it needs the recipe."]), None
    if not (spec := _without_absent_files(spec, faults)):
        return CheckReport(faults, ["the rest: it needs the model."]), None
    with _as_finding(failures.NO_PLAN, faults):
        spec = spec if sparks else await fit_in(spec, deployment)
    hosts: list[str] = []
    with _as_finding(failures.TOO_FEW_NODES, faults):
        hosts = hosts_to_contact(spec, sparks)
    async with connect_to(hosts, deployment) as connected:
        nodes, first_look = await _reach(spec, deployment, connected, faults)
        # If the nodes allow no plan the fault may be theirs, as when no link joins them. So stock Sparks are tried.
        for attempt in [nodes, []] if nodes else [nodes]:
            with _as_finding(failures.NO_PLAN, faults):
                found = await assess(spec, deployment, attempt, "check", site_packages)
                break
        else:
            return CheckReport(faults, ["the rest: it needs a plan."]) + first_look, None
        stock = [] if sparks or found.nodes else ["the nodes: stock Sparks stand in for them."]
        report = CheckReport([each for each in faults if each not in found.report.findings], stock) + first_look
        report += found.report + apply_waivers(spec, failures.listing_rule.run(spec.recipe.engine, found.survey))
        if deep:
            report += apply_waivers(spec, *await measure(found.survey, found.plan, found.nodes))
    return report, found


@contextlib.contextmanager
def _as_finding(finding_id: str, faults: list[Finding]) -> Iterator[None]:
    """Adds the block's error to `faults`, once, and goes on after the block. A wrong command line is still raised."""
    try:
        yield
    except UsageError:
        raise
    except SparkgapError as error:
        if (finding := Finding.of(finding_id, error)) not in faults:
            faults.append(finding)


async def _read_spec(request: Request, sparks: int | None, faults: list[Finding]) -> LaunchSpec | None:
    """Returns the spec even if its engine refuses it or its claims are misspelt, so that the rest can be checked."""
    spec, minor = None, list[SparkgapError]()
    if loading.model_named(request.recipe):
        from sparkgap.deploy.builder.build import recipe_for  # slow to import

        with _as_finding(failures.NO_PLAN, faults):
            spec = LaunchSpec.of(request, await recipe_for(request, sparks, "check"))
        return spec
    with _as_finding(failures.RECIPE_INVALID, faults):
        spec = LaunchSpec.of(request, loading.load(request.recipe, minor))
    faults[:0] = [Finding.of(failures.RECIPE_INVALID, error) for error in minor]
    return spec if spec and ENGINES[spec.recipe.engine].program(spec.recipe) else None


def _without_absent_files(spec: LaunchSpec, faults: list[Finding]) -> LaunchSpec | None:
    """Leaves out an overlay or a model folder that is not there. Returns None if the recipe's steps need the model."""
    overlay, model = spec.common.overlay, spec.recipe.model

    def is_absent(source: str, read: Callable[[], object], finding_id: str) -> bool:
        before = len(faults)
        with _as_finding(finding_id, faults):
            if source.startswith("/"):
                read()
        return len(faults) > before

    no_overlay = is_absent(overlay, lambda: from_file(Path(overlay)), failures.NO_PLAN)
    no_model = is_absent(model, lambda: from_folder(model, spec.recipe.model_files), failures.MODEL_UNAVAILABLE)
    if no_model and spec.recipe.steps:
        return None
    if overlay and (no_overlay or no_model):
        spec = replace(spec, settings=spec.settings | {"overlay": ""})
    return spec.with_recipe_keys(model="") if no_model else spec


async def _reach(
    spec: LaunchSpec, deployment: Deployment, nodes: list[Node], faults: list[Finding]
) -> tuple[list[Node], CheckReport]:
    """Returns the nodes if all answer. Else none, and what the others show of their runtime, engine and memory."""
    answers = await asyncio.gather(*(node.run(agent.ping) for node in nodes), return_exceptions=True)
    if not (silent := {rank: error for rank, error in enumerate(answers) if isinstance(error, NodeError)}):
        return nodes, CheckReport()
    faults += [Finding.of(failures.NODE_UNREACHABLE, error) for error in silent.values()]
    found: list[Finding] = []
    for node in (node for node in nodes if node.rank not in silent):
        with contextlib.suppress(NodeError):
            facts = await read_facts(node, deployment, spec)
            found += preflight.node_rule.run(spec.recipe.engine, spec, node.name, facts)
    return [], apply_waivers(spec, found)

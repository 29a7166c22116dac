"""The stack probe: whether this image or environment could ever run this recipe on these nodes."""

import asyncio
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparkgap.checkpoint.contents import Contents
from sparkgap.checks.rules.stack import build, code, model  # noqa: F401 - they register their rules
from sparkgap.checks.rules.stack.context import StackContext, stack_rule
from sparkgap.cluster.node import Node
from sparkgap.core.errors import NodeError, UsageError
from sparkgap.core.finding import Finding
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.engines import ENGINES
from sparkgap.node import host, stack
from sparkgap.node.stack import Probe
from sparkgap.plan.launch import Plan, Rank
from sparkgap.plan.survey import Survey

MOST_PARTS = 100


async def findings(
    survey: Survey,
    plan: Plan,
    nodes: Sequence[Node],
    contents: Contents,
    *,
    site_packages: Path | None = None,
    cached_only: bool = False,
) -> tuple[list[Finding], list[str]]:
    """The findings, and what could not be checked."""
    config, package = contents.config, ENGINES[plan.recipe.engine].package
    named = config.get("architectures")
    architecture = str(named[0])[:200] if named and isinstance(named, list) else ""
    parts = sorted(part[:200] for part in contents.parts)[:MOST_PARTS]
    question = {"architecture": architecture, "parts": parts, "package": package}
    if site_packages:
        probe = Probe(stack=await asyncio.to_thread(_scan_folder, site_packages, question))
        return _run_rules(StackContext(survey, plan, probe, config, architecture, folder=site_packages))
    if not (plan.ranks[0].container or package):
        return [], []
    try:
        drivers = await gather_or_cancel(node.run(host.driver) for node in nodes)
        probe = await _ask(nodes[0], plan.ranks[0], question, "cache" if cached_only else "either")
        found, unchecked = _run_rules(StackContext(survey, plan, probe, config, architecture, drivers))
        if probe.remembered and not (probe.image or cached_only) and any(each.severity == "error" for each in found):
            # A source file may have been mended by hand, which nothing that the cache watches would show.
            probe = await _ask(nodes[0], plan.ranks[0], question, "fresh")
            return _run_rules(StackContext(survey, plan, probe, config, architecture, drivers))
    except NodeError as error:  # A probe that fails says nothing against the launch.
        return [], [f"the engine's own code: {error.cause}"]
    return found, unchecked


def _run_rules(ctx: StackContext) -> tuple[list[Finding], list[str]]:
    found, why_not = list(stack_rule.run(ctx.engine.name, ctx)), ctx.probe.why_not
    if not why_not and (ctx.engine.package or (ctx.folder and not ctx.stack.engines)) and not ctx.code:
        any_package = " or ".join(engine.package for engine in ENGINES.values() if engine.package)
        why_not = f"no {ctx.engine.package or any_package} package was found in it"
    return found, [f"the contents of {ctx.subject}: {why_not.rstrip('.')}."] if why_not else []


def search_paths(rank: Rank) -> dict[str, str]:
    """The variables that decide which program and which packages a rank gets."""
    paths = {name: rank.env[name] for name in ("PATH", "PYTHONPATH") if name in rank.env}
    return paths | ({"PATH": f"{rank.environment}/bin"} if rank.environment else {})


async def _ask(head: Node, rank: Rank, question: dict[str, Any], use: stack.CacheUse) -> Probe:
    sources = sorted(Path(stack.__file__).parent.glob("stack*.py"))
    return await head.run(
        stack.probe,
        runtime=rank.runtime,
        image=rank.local_image or "",
        question=question | {"program": rank.argv[0], "env": search_paths(rank)},
        scanner=hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest(),
        use=use,
    )


def _scan_folder(folder: Path, question: dict[str, Any]) -> dict[str, Any]:
    try:
        folder = next(folder.glob("lib/python3*/site-packages"), folder)  # A virtual environment will do.
        next(folder.iterdir(), None)
        return stack.scan_here(question | {"program": "", "env": {}, "folder": str(folder)})
    except OSError as error:
        fix = "name the site-packages folder that holds the engine."
        raise UsageError(f"--site-packages {folder}: {error.strerror}.", fix=fix) from error

"""The stack probe: whether this image or environment could ever run this recipe on these nodes."""

import asyncio
import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from sparkgap.checks.rules.stack import build, code, model
from sparkgap.checks.rules.stack.case import StackContext
from sparkgap.cluster.node import Node
from sparkgap.core.errors import UsageError
from sparkgap.core.finding import Finding
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.node import host, stack
from sparkgap.node.stack import Probe
from sparkgap.plan.launch import Plan, Rank
from sparkgap.plan.survey import Survey

RULES = [*build.RULES, *code.RULES, *model.RULES]
SCANNED_ENGINES = ("vllm", "sglang")
MOST_PARTS = 100


async def findings(
    survey: Survey,
    plan: Plan,
    nodes: Sequence[Node],
    *,
    config: Mapping[str, Any] = {},
    parts: Collection[str] = (),
    site_packages: Path | None = None,
    cached_only: bool = False,
) -> tuple[list[Finding], list[str]]:
    """The findings, and what could not be checked. `parts` are the first components of the tensors' names."""
    named = config.get("architectures")
    architecture = str(named[0])[:200] if named and isinstance(named, list) else ""
    asked: dict[str, Any] = {"architecture": architecture, "parts": sorted(p[:200] for p in parts)[:MOST_PARTS]}
    if site_packages:
        probe = Probe(stack=await asyncio.to_thread(_describe_folder, site_packages, **asked))
        return _judge(StackContext(survey, plan, probe, config, architecture, folder=site_packages))
    if not (plan.ranks[0].container or plan.recipe.engine in SCANNED_ENGINES):
        return [], []
    drivers = await gather_or_cancel(node.run(host.driver) for node in nodes)
    probe = await _ask(nodes[0], plan.ranks[0], asked, "cache" if cached_only else "either")
    found, unchecked = _judge(StackContext(survey, plan, probe, config, architecture, drivers))
    if probe.remembered and not (probe.image or cached_only) and any(each.severity == "error" for each in found):
        # A source file may have been mended by hand, which nothing that the cache watches would show.
        probe = await _ask(nodes[0], plan.ranks[0], asked, "fresh")
        return _judge(StackContext(survey, plan, probe, config, architecture, drivers))
    return found, unchecked


def _judge(case: StackContext) -> tuple[list[Finding], list[str]]:
    found = [finding for rule in RULES for finding in rule(case)]
    engine, why_not = case.plan.recipe.engine, case.probe.why_not
    if not why_not and (engine in SCANNED_ENGINES or (case.folder and not case.stack.engines)) and not case.engine:
        why_not = f"no {engine if engine in SCANNED_ENGINES else 'vllm or sglang'} package was found in it"
    return found, [f"the contents of {case.subject}: {why_not.rstrip('.')}."] if why_not else []


def search_paths(rank: Rank) -> dict[str, str]:
    """The variables that decide which program and which packages a rank gets."""
    paths = {name: rank.env[name] for name in ("PATH", "PYTHONPATH") if name in rank.env}
    return paths | ({"PATH": f"{rank.environment}/bin"} if rank.environment else {})


async def _ask(head: Node, rank: Rank, asked: dict[str, Any], use: stack.CacheUse) -> Probe:
    sources = sorted(Path(stack.__file__).parent.glob("stack*.py"))
    return await head.run(
        stack.probe,
        runtime=rank.container.runtime if rank.container else "",
        image=rank.local_image or "",
        question=asked | {"program": rank.argv[0], "env": search_paths(rank)},
        scanner=hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest(),
        use=use,
    )


def _describe_folder(folder: Path, architecture: str, parts: list[str]) -> dict[str, Any]:
    from sparkgap.node.stack_scan import describe
    from sparkgap.node.stack_source import Packages

    try:
        folder = next(folder.glob("lib/python3*/site-packages"), folder)  # A virtual environment will do.
        next(folder.iterdir(), None)
        return describe(Packages.in_folder(folder), architecture, parts)
    except OSError as error:
        fix = "name the site-packages folder that holds the engine."
        raise UsageError(f"--site-packages {folder}: {error.strerror}.", fix=fix) from error

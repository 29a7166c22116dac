"""`check`, and its findings as text and as JSON."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from sparkgap.checks.memory_plan import SPARK_BANDWIDTH, MemoryPlan
from sparkgap.checks.report import CheckReport
from sparkgap.checks.rules import failures
from sparkgap.cli import options
from sparkgap.cli.specs import why_built
from sparkgap.cli.terminal import TerminalUi
from sparkgap.config.request import Request
from sparkgap.config.spec import new_request
from sparkgap.core.errors import UsageError
from sparkgap.core.finding import Finding
from sparkgap.core.value import gib
from sparkgap.deploy import check as deploy
from sparkgap.deploy.assess import Assessment
from sparkgap.deploy.rehearsal.offer import as_error, offer_to_save
from sparkgap.deploy.rehearsal.outcome import Rehearsal
from sparkgap.state.deployment import Deployment

NOTHING_TO_REHEARSE = (failures.RECIPE_INVALID, failures.MODEL_UNAVAILABLE, failures.NO_PLAN)


def check(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    name: options.Name = None,
    sparks: Annotated[int | None, typer.Option(min=1, help="Check for this many Sparks; contacts no node")] = None,
    site_packages: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, metavar="DIR", help="Probe the engine in this folder instead"),
    ] = None,
    deep: Annotated[bool, typer.Option("--deep", help="Also measure the link, a collective and the disks")] = False,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Also start a small model with random weights, and try it")
    ] = False,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Find what would stop a launch, before anything is downloaded or started."""
    if sparks and (deep or rehearse):
        cause = f"{'--deep measures' if deep else '--rehearse needs'} real nodes, and --sparks contacts none."
        raise UsageError(cause, fix="leave one of them out.")
    last = Deployment.find(name).last_plan() if name and not recipe else None
    request = last.request.amended(assignments or []) if last else new_request(recipe, assignments, sparks)
    folder = site_packages and site_packages.absolute()
    report, found = options.run(deploy.check(request, Deployment.named(name), sparks, folder, deep))
    done = None
    if rehearse:
        done, report = _rehearse(found, report, Deployment.named(name), TerminalUi(yes=yes))
    fields = _fields(request, report, found) | {"rehearsal": done and done.as_json()}
    options.answer(as_json, as_text(request, report, found, done), **fields)
    if report.errors:
        raise typer.Exit(1)


def _rehearse(
    found: Assessment | None, report: CheckReport, deployment: Deployment, ui: TerminalUi
) -> tuple[Rehearsal, CheckReport]:
    """Returns the rehearsal, and the report with its failure, unless the user has saved the cure."""
    from sparkgap.deploy.rehearsal.run import rehearse  # slow to import

    if (
        not (found and found.nodes)
        or found.survey.unlisted
        or any(each.id in NOTHING_TO_REHEARSE for each in report.errors)
    ):
        return Rehearsal("skip", "It needs every node, the model's files and a launch that can be planned."), report
    done = options.run(rehearse(spec := found.survey.with_settings({}), deployment, ui))
    if any(step.name == "engine" and step.result == "pass" for step in done.steps):  # It has probed the image.
        not_probed = failures.engine_not_probed(spec.recipe)
        report = replace(report, unchecked=[each for each in report.unchecked if each not in not_probed])
    if offer_to_save(done, spec, ui):
        return done, report
    if done.failure and (done.failure.step != "checks" or done.is_cured):  # The report has a rule's own error.
        report += CheckReport([Finding.of(failures.REHEARSAL_FAILED, as_error(done, spec))])
    return done, report


def _fields(request: Request, report: CheckReport, found: Assessment | None) -> dict[str, Any]:
    memory = report.memory.model_dump() | {"fits": report.memory.fits} if report.memory else None
    return {
        "recipe": found.plan.name if found else request.recipe,
        "reasons": found.survey.recipe_file.reasons if found else [],
        "ok": not report.errors,
        "findings": report.findings,
        "waived": report.waived,
        "unchecked": report.unchecked,
        "memory": memory or dict.fromkeys([*MemoryPlan.model_fields, "fits"]),
    }


def as_text(request: Request, report: CheckReport, found: Assessment | None, done: Rehearsal | None = None) -> str:
    blocks = [request.recipe]
    if found:
        where = ", ".join(found.plan.hosts) if found.nodes else _counted(len(found.plan.ranks), "stock Spark")
        blocks = [f"{found.plan.name} on {where}", why_built(found.survey.recipe_file)]
    if report.memory:
        blocks += [_memory_table(report.memory), _speed(report.memory)]
    blocks.append(done.as_text() if done else "")
    blocks += [f"{finding.severity} {finding.id}: {finding.as_error()}" for finding in report.findings]
    blocks.append("\n".join(f"waived {finding.id}: {finding.message}" for finding in report.waived))
    blocks.append("\n".join(f"Not checked: {reason}" for reason in report.unchecked))
    counts = Counter(finding.severity for finding in report.findings)
    verdict = f"{_counted(counts['error'], 'error')}, {_counted(counts['warning'], 'warning')}"
    gaps = f" in what could be checked; {_counted(len(report.unchecked), 'thing')} not checked"
    blocks.append(f"{verdict}{gaps if report.unchecked else ''}.")
    return "\n\n".join(filter(None, blocks))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _memory_table(memory: MemoryPlan) -> str:
    parts = ", ".join(f"{part} {size / 2**30:.1f}" for part, size in memory.weights_by_part.items())
    rows = [("Weights", memory.weights_bytes_per_rank, parts if len(memory.weights_by_part) > 1 else "")]
    if memory.engram_bytes and memory.engram_on_disk:
        rows.append(("Engram", 0, f"{gib(memory.engram_bytes)} on disk"))
    elif memory.engram_bytes:
        rows.append(("Engram", memory.engram_bytes, "in memory"))
    elif memory.engram_on_disk:
        rows.append(("Engram", 0, "on disk"))
    rows.append(("KV cache", memory.kv_bytes, f"up to {memory.kv_tokens:,} tokens" if memory.kv_tokens else ""))
    rows.append(("Workspace", memory.workspace_bytes, "an estimate"))
    if memory.available_bytes is not None and memory.headroom_bytes is not None:
        rows.append(("Guard's floor", memory.floor_bytes, ""))
        rows.append(("Headroom", memory.headroom_bytes, f"of {gib(memory.available_bytes)} available"))
    cells = [[f"  {name}", f"{size / 2**30:6.1f}", note] for name, size, note in rows]
    return options.table([["Memory of a rank", "   GiB", ""], *cells])


def _speed(memory: MemoryPlan) -> str:
    lines = [f"A decode step reads {memory.step_bytes / 1e9:.1f} GB on each rank"]
    if memory.bound_tok_s:
        lines[0] += f", so {SPARK_BANDWIDTH / 1e9:.0f} GB/s allows one stream {memory.bound_tok_s:.0f} tok/s at most"
    if memory.step_rows > 1:
        lines.append(f"With {_counted(memory.step_rows - 1, 'draft')} it reads {memory.verify_step_bytes / 1e9:.1f} GB")
        if steps := memory.bound_steps_s:
            lines[1] += f": {steps:.0f} steps a second, and {steps * memory.step_rows:.0f} tok/s if all are accepted"
    return ".\n".join(lines) + "."

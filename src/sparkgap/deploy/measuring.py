"""The parts of `report --measure`. What needs a node's memory comes first, and never runs beside a server."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from sparkgap.checks.memory_plan import GIB
from sparkgap.checks.rules.stack import search_paths
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import Skipped, SparkgapError
from sparkgap.core.ui import Ui
from sparkgap.core.value import gib
from sparkgap.deploy.assess import Assessment, assess
from sparkgap.deploy.down import down
from sparkgap.deploy.history import keeping_key
from sparkgap.deploy.prepare.run import ASK_FROM_BYTES
from sparkgap.deploy.rehearsal.outcome import Result
from sparkgap.deploy.rehearsal.run import rehearse
from sparkgap.deploy.survey import connect_to
from sparkgap.deploy.target import find_target
from sparkgap.deploy.up import up
from sparkgap.measure.bench.run import bench
from sparkgap.measure.bench.workloads import FULL, QUICK
from sparkgap.measure.verify.catalog import select
from sparkgap.measure.verify.run import verify
from sparkgap.node import kernel_benchmark
from sparkgap.node.facts import Facts
from sparkgap.plan.container import gpu_options
from sparkgap.plan.derived import PLUGIN_SOURCE
from sparkgap.state.deployment import Deployment
from sparkgap.state.lock import lock

# An estimate: two copies of a layer's experts, or the output layer's weights in F64, and room to spare.
KERNELS_BYTES = 24 * GIB
PARTS = ("rehearsal", "kernels", "verify", "bench")
AFTER_DOWN = "After `sparkgap down`, `report --measure` runs every part."
Outcome = tuple[Result, str, object]


@dataclass(frozen=True)
class Part:
    name: str
    result: Result
    reason: str = ""
    found: object = None  # JSON data, or text


class _Failed(SparkgapError):
    """Ends a step as failed, with what it has measured."""

    def __init__(self, cause: str, found: object) -> None:
        super().__init__(cause)
        self.found = found


async def measure_all(found: Assessment | None, deployment: Deployment, ui: Ui, *, full: bool) -> list[Part]:
    """A part that fails or cannot run says why, and the others go on. What runs afterwards is what ran before."""
    if not found or not found.nodes:
        return [Part(name, "skip", "The check found no plan for these nodes.") for name in PARTS]
    survey = found.survey
    spec = LaunchSpec(survey.request, survey.recipe_file, survey.settings, saved=survey.saved)
    parts, why_not = [], ""
    started = None  # the order with which this command started the model
    try:
        parts.append(await _part("rehearsal", partial(_rehearsal, spec, deployment, ui)))
        parts.append(await _part("kernels", partial(_kernels, spec, deployment, ui)))
        if not (running := deployment.running_plan()):
            await _agree_to_start(spec, deployment, ui)
            if (await up(keeping_key(spec, deployment, ui), deployment, _NoToAll(ui))).changed:
                started = deployment.order()
        elif running.name != spec.name:
            raise Skipped(f"{running.name} is being served, and not {spec.name}.")
        parts.append(await _part("verify", partial(_verify, deployment, ui, full)))
        parts.append(await _part("bench", partial(_bench, deployment, ui, full)))
    except asyncio.CancelledError:  # The finished parts may have taken an hour, so they are still written.
        why_not = "It was interrupted."
    except Skipped as why:
        why_not = str(why)
    except SparkgapError as error:
        why_not = f"The model did not start: {error}"
    finally:
        if started and started == deployment.order():
            try:
                await down(deployment, ui, every=False)
            except SparkgapError as error:
                ui.note(f"Warning: {error}")
    return parts + [Part(name, "skip", why_not) for name in PARTS[len(parts) :]]


async def _part(name: str, work: Callable[[], Awaitable[Outcome]]) -> Part:
    try:
        return Part(name, *await work())
    except Skipped as why:
        return Part(name, "skip", str(why))
    except _Failed as failed:
        return Part(name, "fail", failed.cause, failed.found)
    except SparkgapError as error:
        return Part(name, "fail", error.cause, str(error))


async def _rehearsal(spec: LaunchSpec, deployment: Deployment, ui: Ui) -> Outcome:
    try:
        done = await rehearse(spec, deployment, ui)
    except SparkgapError as error:  # It could not begin, as when the user wants no large image.
        raise Skipped(error.cause, fix=error.fix) from error
    return done.result, done.reason, done.as_json()


def why_no_kernels(facts: Facts, *, serving: bool) -> str:
    """`serving` also covers a launch whose ranks are between two starts."""
    if not facts.gpus:
        return "The head has no GPU."
    if serving or facts.has_ranks or facts.beside or facts.rank_bytes:
        return f"A server is running, and the benchmark needs the GPU and its memory to itself. {AFTER_DOWN}"
    if facts.available_bytes < KERNELS_BYTES:
        return f"It needs {gib(KERNELS_BYTES)} of memory, and the head has {gib(facts.available_bytes)} available."
    return "" if facts.engine_present else "The head does not have the engine yet; `sparkgap prepare` fetches it."


async def _kernels(spec: LaunchSpec, deployment: Deployment, ui: Ui) -> Outcome:
    # With the lock, so that no launch starts meanwhile.
    async with lock(deployment, ui), connect_to(spec.hosts, deployment) as nodes:
        found = await assess(spec, deployment, nodes, "dry run")
        facts, rank = found.survey.nodes[0].facts, found.plan.ranks[0]
        if why := why_no_kernels(facts, serving=any(each.running_plan() for each in deployment.all())):
            raise Skipped(why)
        where = facts.runtime, rank.local_image or "", gpu_options(facts), rank.argv[0], search_paths(rank)
        with ui.step("Time the EXL3 kernels") as step:
            table = await nodes[0].follow(step.say, kernel_benchmark.run, str(PLUGIN_SOURCE), *where)
            last = table.complaint.rpartition("\n")[2]
            if "ModuleNotFoundError" in last and not spec.recipe.plugin:
                raise Skipped(f"This engine does not use the kernels, and lacks what they need ({last}).")
            if table.complaint:
                raise _Failed(last, f"{table.text}{table.complaint}".strip())
    return "pass", "", table.text.strip()


async def _agree_to_start(spec: LaunchSpec, deployment: Deployment, ui: Ui) -> None:
    if deployment.state().phase not in ("stopped", "failed"):
        raise Skipped("The server is not ready; `sparkgap status` says why.")
    async with connect_to(spec.hosts, deployment) as nodes:
        size = sum(job.size for job in (await assess(spec, deployment, nodes, "dry run")).jobs)
    if size >= ASK_FROM_BYTES:
        raise Skipped(f"Nothing is being served, and a start needs {gib(size)} of files; `sparkgap prepare` gets them.")
    if not ui.confirm(f"Start {spec.name} to verify and measure it, and stop it again?"):
        raise Skipped("Nothing is being served. With --yes, the model is started for the measurement.")


class _NoToAll:
    """Shows a start's progress, but agrees to nothing more, such as to replace a server that has just come."""

    def __init__(self, ui: Ui) -> None:
        self.note, self.step = ui.note, ui.step

    def confirm(self, question: str, *, unattended: bool = False, on_enter: bool = False) -> bool:
        return False


async def _verify(deployment: Deployment, ui: Ui, full: bool) -> Outcome:
    target = await asyncio.to_thread(find_target, deployment)
    with ui.step("Verify") as step:
        run = await verify(target, select(quick=not full), step.say, quick=not full)
        if failed := ", ".join(check.name for check in run.failures):
            raise _Failed(f"Failed: {failed}.", run.model_dump(mode="json"))
    return "pass", "", run.model_dump(mode="json")


async def _bench(deployment: Deployment, ui: Ui, full: bool) -> Outcome:
    target = await asyncio.to_thread(find_target, deployment)
    with ui.step("Measure its speed") as step:
        run = await bench(target, FULL if full else QUICK, step.say)
        if run.failure:
            raise _Failed(run.failure, run.model_dump(mode="json"))
    speeds = "; ".join(f"{label}: {speed:.1f} tok/s" for label, speed in list(run.speeds.items())[:3])
    return "pass", speeds, run.model_dump(mode="json")

"""One try of a rehearsal: its steps in order, up to the first that fails."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from sparkgap.checks.context import RecipeContext
from sparkgap.checks.report import CheckReport
from sparkgap.checks.rules import headers
from sparkgap.core.errors import Skipped, SparkgapError, Stopped
from sparkgap.core.ui import Ui
from sparkgap.deploy.assess import Assessment
from sparkgap.deploy.down import stop_rehearsal
from sparkgap.deploy.prepare.run import prepare_nodes
from sparkgap.deploy.rehearsal import files, probes, requests, room
from sparkgap.deploy.rehearsal.blame import blame
from sparkgap.deploy.rehearsal.outcome import Failure, Result, Step
from sparkgap.deploy.rehearsal.small import SmallModel
from sparkgap.deploy.survey import survey_nodes
from sparkgap.deploy.target import find_target
from sparkgap.deploy.up import wait_until_ready
from sparkgap.measure.reply import Refused
from sparkgap.measure.server import Server, connect
from sparkgap.plan.jobs import Deliver, EngineJob, Job, Make, find_jobs
from sparkgap.plan.launch import Plan
from sparkgap.plan.planner import make_plan
from sparkgap.recipes.fallback import STEPS, StepName
from sparkgap.recipes.preparation import PLUGIN
from sparkgap.state.deployment import Deployment, Launch
from sparkgap.state.logs import Reader
from sparkgap.supervisor import failures
from sparkgap.supervisor.standby import Standby

# These are about the real model's size or address, which a rehearsal does not need.
NOT_ITS_CONCERN = ("disk-space", "cannot-listen", "live-server", "memory-", "kv-pool-", "shard-")
LOG_SETTLES_S = 1.5


class _Ended(Exception):
    """No further step can be tried."""


def engine_jobs(found: Assessment) -> Assessment:
    """The real launch's jobs that a rehearsal needs: the engine and the plugin."""

    def is_needed(job: Job) -> bool:
        return isinstance(job, EngineJob) or (isinstance(job, Make | Deliver) and job.derived.name == PLUGIN)

    return replace(found, jobs=list(filter(is_needed, found.jobs)))


class Attempt:
    def __init__(self, found: Assessment, stage: Deployment, ui: Ui) -> None:
        """`found` is of the real launch, and `stage` is the deployment that serves the small model."""
        self._found, self._stage, self._ui = found, stage, ui
        self._small: SmallModel | None = None
        self._plan: Plan | None = None
        self._earlier_launch = stage.state().launch
        self.steps: list[Step] = []
        self.failure: Failure | None = None
        self.skipped = ""  # why it could not show whether the engine works
        self.reached = 0  # the number of the step that ended it, which is past the last if none did
        self.leftovers: set[tuple[int, str]] = set()

    async def has_room(self) -> bool:
        """Works out the small model. If the nodes have no memory for it, nothing is tried."""
        found = self._found
        self._real = RecipeContext(found.survey, found.plan, (await headers.read(found.survey, dry=False))[0])
        try:
            self._small = SmallModel.of(self._real)
        except Skipped as why:
            self.skipped = why.cause
        shortage = room.shortage(found, self._small)
        self.skipped = shortage or self.skipped
        return not shortage

    async def run(self) -> None:
        found, step = self._found, self._step
        with contextlib.suppress(_Ended):
            await step("checks", self._pass_checks())
            await step("engine", self._bring_engine())
            await step("link", probes.link(found), "Try the link")
            await step("gpu", probes.gpu(found), "Try the GPU in the image")
            await step("collectives", probes.collectives(found, _free_port(), self._ui), "Try an all-reduce")
            if self._small:
                await step("model", self._make_model(self._small))
                await self._serve()
            self.reached = len(STEPS)

    async def _serve(self) -> None:
        real, step, stage = self._real, self._step, self._stage
        stage.end_with_this_process()
        try:
            await step("start", self._start())
            await step("graphs", requests.graphs(stage.launch(stage.state().launch), real))
            if stage.state().generates:
                await step("decode", self._with_server(requests.decode), "Decode four streams")
                await step("drafts", self._with_server(requests.drafts))
                await step("prompt", self._with_server(requests.prompt), "Read a long prompt")
                await step("image", self._with_server(requests.image), "Read an image")
        finally:
            await stop_rehearsal(stage, self._ui)

    async def _with_server(self, ask: Callable[[Server, RecipeContext], Awaitable[str]]) -> str:
        try:
            async with connect(await asyncio.to_thread(find_target, self._stage)) as server:
                return await ask(server, self._real)
        except Refused as refusal:  # as a model with no chat template declines a chat, or one with `images=0` an image
            raise Skipped(f"The server declined it: {refusal.cause}") from None

    async def _step(self, name: StepName, work: Awaitable[str], title: str = "") -> None:
        began = time.monotonic()

        def record(result: Result, detail: str) -> None:
            self.steps.append(Step(name, result, round(time.monotonic() - began, 1), detail))

        try:
            with self._ui.step(title) if title else contextlib.nullcontext():
                record("pass", await work)
        except Skipped as why:
            record("skip", why.cause)
        except Stopped:
            raise
        except SparkgapError as error:
            await self._judge(name, error)
            record("fail" if self.failure else "skip", self.failure.error.cause if self.failure else self.skipped)
            self.reached = STEPS.index(name)
            raise _Ended from None

    async def _judge(self, step: StepName, error: SparkgapError) -> None:
        """Sets `failure`, or `skipped` if the error is of the rehearsal's own making."""
        self.skipped, state = "", self._stage.state()
        if step == "model":
            self.skipped = f"The small model could not be made. {error}"
        elif not (self._small and self._plan):
            self.failure = Failure(step, error, certain=step != "collectives" or probes.is_stock(self._found))
        elif state.launch == self._earlier_launch:
            self.skipped = f"The small model's ranks were not started. {error}"
        else:
            launch = self._stage.launch(state.launch)
            error = error if step == "start" else await self._with_cause(error, launch)
            error.fix = self._stage.advice(error.fix)
            found, log = failures.explain_launch(launch), (line.text for line in Reader(launch).lines())
            folders = [rank.model_folder for rank in self._plan.ranks]
            verdict = blame(found, log, generated=self._small.generated, flags=self._small.flags, folders=folders)
            if verdict == "own":
                self.skipped = f"The small model met an error of its own: {found.first_error}"
            else:
                self.failure = Failure(step, error, certain=verdict == "certain")

    async def _with_cause(self, error: SparkgapError, launch: Launch) -> SparkgapError:
        """A client sees only that its request failed. The log says why, once the supervisor has copied it."""
        await asyncio.sleep(LOG_SETTLES_S)
        if (state := self._stage.state()).phase in ("stopping", "stopped"):
            raise Stopped("The rehearsal was stopped.")
        # The supervisor adds that it has given up, which is no news where it may not restart.
        cause = state.failure.cause.rpartition("in a row. ")[2] if state.failure else f"A request failed: {error.cause}"
        rank = failures.explain_launch(launch).rank or 0
        return failures.with_log(cause, launch, rank, "see `sparkgap logs` for the whole log.")

    async def _pass_checks(self) -> str:
        errors = [each for each in self._found.report.errors if not each.id.startswith(NOT_ITS_CONCERN)]
        CheckReport(errors).raise_errors(self._ui)
        return "No rule stands in its way."

    async def _bring_engine(self) -> str:
        found = self._found
        await prepare_nodes(engine_jobs(found), self._ui)
        return f"Every node has {found.survey.recipe.docker_image or 'the engine'}."

    async def _make_model(self, small: SmallModel) -> str:
        nodes = self._found.nodes
        try:
            size = await files.make(small, nodes[0], self._ui)
        except OSError as error:
            raise SparkgapError(f"head: {error.filename or small.folder}: {error.strerror}.") from error
        survey = await survey_nodes(small.launch(_free_port()), self._stage, nodes, dry=False)
        self.leftovers = files.leftovers(self._found.survey, survey)
        plan = make_plan(survey)
        await prepare_nodes(Assessment(nodes, survey, plan, find_jobs(survey, plan), CheckReport()), self._ui)
        self._plan = plan
        return (
            f"{small.layers} of {small.real.shape.layers} layers, made with {size / 1e6:.1f} MB of the model's files."
        )

    async def _start(self) -> str:
        assert self._plan
        async with Standby(self._stage) as supervisor:
            order = supervisor.submit(self._plan, adopt=False)
        await wait_until_ready(order, self._stage, self._ui, placed=True)
        return "It has generated a token." if self._stage.state().generates else "It has embedded or ranked a text."


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])

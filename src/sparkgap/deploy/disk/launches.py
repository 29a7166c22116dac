"""Every launch that this home knows of, with what it needs and why its files are kept. It asks no node and no hub."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec, new_request
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.disk import needs
from sparkgap.deploy.history import last_request, spec_of
from sparkgap.deploy.sources import resolve
from sparkgap.deploy.survey import on_stock_sparks
from sparkgap.node import runs, uses
from sparkgap.node.uses import Use
from sparkgap.plan.launch import Plan
from sparkgap.plan.planner import make_plan
from sparkgap.state import systemd
from sparkgap.state.deployment import Deployment
from sparkgap.state.records import HISTORY, ORDER, PLAN

PREPARED_DAYS = 7
# The strongest first. `elsewhere` is another home's or head's, and `past` keeps nothing.
Why = Literal["running", "boot", "elsewhere", "restart", "rollback", "prepared", "default", "past"]


@dataclass(frozen=True, eq=False)
class Launch:
    recipe: str
    source: str
    why: Why
    keys: frozenset[str]
    time: float = 0
    use: str = ""  # the id of the record that it comes from

    def covers(self, other: "Launch") -> bool:
        """Whether this is the same recipe, and needs all that the other does."""
        beginnings = tuple(key[:-1] for key in self.keys if key.endswith("*"))
        return self.source == other.source and all(key.startswith(beginnings) for key in other.keys - self.keys)


@dataclass
class Known:
    launches: list[Launch] = field(default_factory=list)
    workers: list[str] = field(default_factory=list)
    former_workers: list[str] = field(default_factory=list)
    live_runs: list[str] = field(default_factory=list)  # the ids of the launches that run
    problems: list[SparkgapError] = field(default_factory=list)  # While there is one, nothing may be removed.


def from_use(use: Use, why: Why) -> Launch:
    return Launch(use.recipe, use.source, why, frozenset(use.keys), use.time, use.id)


async def of_spec(spec: LaunchSpec, why: Why) -> Launch:
    return Launch(
        spec.name, spec.request.recipe, why, frozenset(await _keys(spec, is_kept=why not in ("past", "default")))
    )


async def _keys(spec: LaunchSpec, *, is_kept: bool) -> set[str]:
    """If the files cannot be listed, a launch that is kept gets all that it might need."""
    with contextlib.suppress(SparkgapError, OSError):
        sources, unlisted = await resolve(spec, dry=True, offline=True)
        if not unlisted:
            survey = on_stock_sparks(spec, "", sources, {})
            return needs.of_launch(survey, make_plan(survey))
    return needs.at_most(spec) if is_kept else needs.of_images(spec)


async def read_known() -> Known:
    reader = _Reader()
    await reader.read()
    return reader.known


class _Reader:
    def __init__(self) -> None:
        self.known = Known()
        self._worked: list[Plan] = []
        self._keys: dict[tuple[str, bool], set[str]] = {}

    @contextlib.contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except SparkgapError as error:
            self.known.problems.append(error)

    async def read(self) -> None:
        known, home = self.known, Deployment()
        with self._noting_problems():
            known.workers += LaunchSpec.of(Request.of(loading.DEFAULT, [])).common.worker_list
        for deployment in home.all():
            with self._noting_problems():
                await self._deployment(deployment)
        with self._noting_problems():
            for request in systemd.listed().values():
                await self._boot(request)
        own = [use for use in uses.read([])[0] if use.home == home.owner]
        for use in own:
            is_waiting = not use.served and time.time() - use.time < PREPARED_DAYS * 86_400
            known.launches.append(from_use(use, "prepared" if is_waiting else "past"))
            known.former_workers += use.hosts[1:]
        with contextlib.suppress(SparkgapError):  # What a bare `up` would start, until it has served once.
            default = LaunchSpec.of(new_request(None, None))
            served = {use.source for use in own if use.served} | {plan.request.recipe for plan in self._worked}
            if default.request.recipe not in served:
                known.launches.append(await of_spec(default, "default"))
        known.workers = list(dict.fromkeys(known.workers))
        known.former_workers = sorted(set(known.former_workers) - set(known.workers))

    async def _deployment(self, deployment: Deployment) -> None:
        """Unlike a launch, this cannot do without a damaged file: what that names would count as unused."""
        folder, state = deployment.folder, deployment.stored_state() or deployment.state()
        order = ORDER.load(folder / "order.json", fix="start a launch, which writes it anew, or delete it.")
        history = HISTORY.load(folder / "history.json", fix="delete it; `rollback` then has nowhere to return to.")
        started = PLAN.load(deployment.launch(state.launch).folder / "plan.json")
        is_ordered = state.supervisor_pid and order and order.id != state.order  # `up` has let go of the lock by then.
        is_live = runs.active(deployment.owner) or bool(state.pids or is_ordered or deployment.running_plan())
        self.known.workers += state.workers
        if is_live and started:
            self.known.live_runs.append(state.launch)
        for plan in filter(None, [order.plan if order else None, started]):
            await self._plan(plan, "running" if is_live else "restart", time.time() if is_live else 0)
        for plan in history.worked if history else []:
            await self._plan(plan, "rollback")
        for launch in deployment.launches():
            with contextlib.suppress(SparkgapError, OSError):
                if earlier := launch.plan():
                    await self._plan(earlier, "past", max(path.stat().st_mtime for path in launch.folder.rglob("*")))
        # `restart` reads the recipe file and the saved settings again. If it cannot, the stored plan is all there is.
        if (last := deployment.last_plan()) and not loading.model_named(last.request.recipe):
            with contextlib.suppress(SparkgapError):
                self.known.launches.append(
                    await of_spec(LaunchSpec.of(last_request(deployment, None, None)), "restart")
                )

    async def _plan(self, plan: Plan, why: Why, used: float = 0) -> None:
        if (key := (plan.identity, why != "past")) not in self._keys:
            self._keys[key] = await _keys(spec_of(plan), is_kept=why != "past")
        keys = frozenset(needs.with_plan(self._keys[key], plan))
        self.known.launches.append(Launch(plan.name, plan.request.recipe, why, keys, used))
        workers = self.known.former_workers if why == "past" else self.known.workers
        workers.extend(plan.hosts[1:])
        if why == "rollback":
            self._worked.append(plan)

    async def _boot(self, request: Request) -> None:
        try:
            self.known.launches.append(await of_spec(await self._decide(request), "boot"))
        except SparkgapError as error:
            cause = f"What the systemd unit serves cannot be worked out: {error.cause}"
            raise SparkgapError(cause, fix="mend that, or run `sparkgap service remove`.") from error

    async def _decide(self, request: Request) -> LaunchSpec:
        if not loading.model_named(request.recipe):
            return LaunchSpec.of(request)
        from sparkgap.deploy.builder.build import recipe_for  # slow to import

        return LaunchSpec.of(request, await recipe_for(request, None, "dry run"))

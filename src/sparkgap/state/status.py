"""A deployment's status: what `status --json` prints, and what the gateway serves as /status.json."""

import contextlib
import http.client
import json
import re
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from sparkgap.checkpoint.shape import Shape
from sparkgap.core.errors import SparkgapError
from sparkgap.core.value import Value
from sparkgap.plan.launch import Plan
from sparkgap.recipes.common import DEFAULT_NAME, CommonSettings
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import client_key
from sparkgap.state.records import Event, Failure, Phase, State

# Models name their vision tower in many ways, so only a configuration with none of these words is surely text-only.
IMAGE_WORDS = re.compile(r"vision|visual|image|img_", re.IGNORECASE)
ORPHANED = Failure(
    cause="The supervisor is gone, and the gateway with it. Ranks that still run keep their memory guards.",
    fix="`sparkgap up` with the same recipe and --set values takes them over or starts them again;"
    " `sparkgap down` stops them.",
)


class _Reported(Value):
    model_config = ConfigDict(extra="ignore")  # The gateway may be of another release than the command.


class NodeMemory(_Reported):
    total_bytes: int
    available_bytes: int
    low_water_bytes: int
    dips: int
    floor_bytes: int


class RankReport(_Reported):
    rank: int
    host: str
    pid: int | None
    # Only the supervisor knows these.
    guard_pid: int | None = None
    reachable: bool | None = None
    memory: NodeMemory | None = None


class DeploymentReport(_Reported):
    name: str
    model: str | None
    state: Phase


class Status(_Reported):
    """Of one deployment. `deployments` lists all that are not stopped."""

    state: Phase
    healthy: bool
    doing: str
    reason: str | None
    failure: Failure | None
    endpoint: str | None
    recipe: str | None
    model: str | None
    launch: str | None
    restarts: int
    supervisor_pid: int | None
    ranks: list[RankReport]
    events: list[Event]
    listens: str | None = None  # the gateway's own address; `endpoint` is the way to it from the head
    needs_key: bool | None = None
    overrides: dict[str, str] = {}  # the settings from --set and the environment, which `restart` keeps
    name: str = DEFAULT_NAME
    deployments: list[DeploymentReport] = []

    @property
    def summary(self) -> DeploymentReport:
        return DeploymentReport(name=self.name, model=self.model, state=self.state)


class Rates(_Reported):
    """None stands for what the engine does not tell."""

    decode_tok_s: float | None
    prefill_tok_s: float | None
    draft_acceptance: float | None


class RequestCounts(_Reported):
    running: int
    waiting: int


class Abilities(_Reported):
    """What a client's configuration needs to know of the model."""

    context: int | None = None  # as the recipe or the model gives it
    prefill_tok_s: float = Field(default=CommonSettings().prefill_tok_s, ge=0.1)
    images: bool = True  # unless the model is known to take none
    thinks: bool = False
    reasoning_efforts: tuple[str, ...] = ()


class LiveStatus(Status):
    """With what only the gateway knows."""

    rates: Rates
    requests: RequestCounts
    context: int | None
    prompt_limit: int | None
    abilities: Abilities = Abilities()


def stored_status(state: State, plan: Plan | None, name: str = DEFAULT_NAME) -> Status:
    supervisor, phase, failure = state.supervisor_pid, state.phase, state.failure
    if not supervisor and phase not in ("stopped", "failed"):
        phase, failure = "failed", ORPHANED
    plan = plan and _behind_gateway(plan, state)
    ranks, pids = plan.ranks if plan and state.pids else [], dict(enumerate(state.pids))
    return Status(
        state=phase,
        healthy=plan is not None and phase == "ready",
        doing=state.doing if supervisor else "",
        reason=failure.cause if failure else None,
        failure=failure,
        endpoint=f"{plan.url}/v1" if plan and supervisor else None,
        recipe=plan.name if plan else None,
        model=state.model or None,
        launch=state.launch or None,
        restarts=state.restarts,
        supervisor_pid=supervisor,
        ranks=[RankReport(rank=each.rank, host=each.host, pid=pids.get(each.rank)) for each in ranks],
        events=state.events,
        listens=plan.common.host if plan and supervisor else None,
        needs_key=plan.common.needs_key if plan and supervisor else None,
        overrides=plan.request.overrides if plan else {},
        name=name,
    )


def _behind_gateway(plan: Plan, state: State) -> Plan:
    """Returns the plan with the address and key setting that hold now: a later order may have changed them."""
    return plan if state.access.items() <= plan.settings.items() else plan.with_settings(state.access)


def read_status(deployment: Deployment) -> Status:
    """Returns the gateway's status if it answers, and else the stored one."""
    state = deployment.stored_state() or deployment.state()
    order = deployment.order() if state.supervisor_pid else None
    ordered = order.plan if order and order.id == state.order else None
    plan = ordered or deployment.launch(state.launch).plan() or deployment.last_plan()
    stored = stored_status(state, plan, deployment.name)
    every = [stored_status(each.state(), None, each.name).summary for each in deployment.all()]
    stored = stored.model_copy(update={"deployments": [each for each in every if each.state != "stopped"]})
    if not (plan and stored.supervisor_pid):
        return stored
    plan = _behind_gateway(plan, state)
    headers = {"x-api-key": client_key(plan)}
    try:
        with contextlib.closing(http.client.HTTPConnection(plan.url.removeprefix("http://"), timeout=3)) as gateway:
            gateway.request("GET", f"/status.json?name={deployment.name}", headers=headers)
            reply = gateway.getresponse()
            if reply.status != 200:
                return stored
            live = LiveStatus.model_validate_json(reply.read())
            known = ("listens", "needs_key", "overrides", "deployments")
            return live.model_copy(update={name: getattr(stored, name) for name in known})
    except (OSError, http.client.HTTPException, ValueError):
        return stored.model_copy(update={"healthy": False})


def serving(deployment: Deployment) -> tuple[Plan, Status]:
    """Returns the running launch's plan and status. Raises if no model is being served."""
    status = read_status(deployment)
    plan = deployment.launch(status.launch).plan() or deployment.last_plan() if status.launch else None
    if not (plan and status.endpoint) or status.state in ("failed", "stopping"):
        raise SparkgapError("No model is being served.", detail=status.reason or "", fix="run `sparkgap up`.")
    return _behind_gateway(plan, deployment.state()), status


def usable_context(plan: Plan, status: Status) -> int | None:
    """Returns the longest prompt that the engine, or else the recipe, allows and that fits in memory, if known."""
    return context_within(status, _planned_context(plan))


def context_within(status: Status, planned: int | None) -> int | None:
    context, prompt_limit = (status.context, status.prompt_limit) if isinstance(status, LiveStatus) else (None, None)
    return min((limit for limit in (context or planned, prompt_limit) if limit and limit > 0), default=None)


def _planned_context(plan: Plan) -> int | None:
    planned = plan.settings.get("context") or plan.ranks[0].options.count("context")
    return planned if isinstance(planned, int) else None


def abilities_of(plan: Plan) -> Abilities:
    recipe, config = plan.recipe, _model_config(plan)
    return Abilities(
        context=_planned_context(plan) or Shape(config).context or None,
        prefill_tok_s=plan.common.prefill_tok_s,
        images="images" in recipe.features or not config or bool(IMAGE_WORDS.search(json.dumps(config))),
        thinks="thinking" in recipe.features or bool(recipe.reasoning_efforts),
        reasoning_efforts=tuple(recipe.reasoning_efforts),
    )


def _model_config(plan: Plan) -> dict[str, Any]:
    """The served model's config.json. Empty if it has none that can be read."""
    folder = plan.ranks[0].model_folder
    try:
        config = json.loads(Path(folder, "config.json").read_bytes()) if folder else {}
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}

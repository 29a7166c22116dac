"""The values that a deployment stores, and their file formats."""

from typing import Any, Literal

from sparkgap.core.errors import SparkgapError
from sparkgap.core.store import Format
from sparkgap.core.value import Value
from sparkgap.node import processes
from sparkgap.plan.launch import Plan
from sparkgap.recipes.setting import Scalar

# Raise it when a supervisor of the last release could not carry out this release's orders.
PROTOCOL = 2
DRAINING = "Letting live requests finish"
STARTING_RANKS = "Starting the ranks"
Phase = Literal["stopped", "starting", "ready", "restarting", "stopping", "failed"]


class Failure(Value):
    cause: str
    detail: str = ""
    fix: str = ""

    @classmethod
    def of(cls, error: SparkgapError) -> "Failure":
        return cls(cause=error.cause, detail=error.detail, fix=error.fix)

    def error(self) -> SparkgapError:
        return SparkgapError(self.cause, detail=self.detail, fix=self.fix)


class Event(Value):
    time: float
    message: str


class State(Value):
    """The supervisor writes it while it lives; otherwise a command that holds the lock may."""

    phase: Phase = "stopped"
    doing: str = ""
    order: str = ""  # the id of the order being carried out
    launch: str = ""
    model: str = ""
    generates: bool = True  # or else the model embeds or ranks
    restarts: int = 0
    failure: Failure | None = None
    refusal: Failure | None = None  # why that order was not carried out; the server goes on as it was
    supervisor: str = ""  # as `processes.identify` names it
    protocol: int | None = None  # that supervisor's
    access: dict[str, Scalar] = {}  # the gateway's ACCESS_SETTINGS, which may be another deployment's
    pids: list[int | None] = []
    workers: list[str] = []  # those that may hold a rank of ours
    events: list[Event] = []

    @property
    def supervisor_pid(self) -> int | None:
        return processes.alive(self.supervisor)


class Order(Value):
    """A command's instruction to the supervisor."""

    id: str
    plan: Plan
    # Keep the ranks that run: the plan differs from theirs at most in the gateway's settings. If their supervisor was
    # killed, they must first generate a token.
    adopt: bool = False


class History(Value):
    """The last two different plans that served a token, the newer first."""

    worked: list[Plan] = []


def _fill_local_images(*plans: dict[str, Any]) -> None:
    for rank in (rank for plan in plans for rank in plan["ranks"]):
        rank["local_image"] = rank.get("local_image") or rank["image"]


STATE = Format("a deployment's state", State.model_validate, [lambda state: state.update(protocol=None)])
PLAN = Format("a launch's plan", Plan.model_validate, [_fill_local_images])
ORDER = Format("an order", Order.model_validate, [lambda order: _fill_local_images(order["plan"])])
HISTORY = Format("a list of plans", History.model_validate, [lambda history: _fill_local_images(*history["worked"])])

"""What is stored about the deployment, and who may write it: the supervisor while it lives, else a locked command."""

import hashlib
import secrets
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from sparkgap.core import store
from sparkgap.core.errors import SparkgapError
from sparkgap.core.value import Value
from sparkgap.node import processes
from sparkgap.node.disk import own_folder, write_whole
from sparkgap.plan.launch import Plan

KEPT_LAUNCHES = 10
DRAINING = "Letting live requests finish"
Phase = Literal["stopped", "starting", "ready", "restarting", "failed"]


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
    phase: Phase = "stopped"
    doing: str = ""
    order: str = ""  # the id of the order being carried out
    launch: str = ""
    model: str = ""
    restarts: int = 0
    failure: Failure | None = None
    supervisor: str = ""  # as `processes.identify` names it
    pids: list[int | None] = []
    # Workers that may hold a rank of ours.
    workers: list[str] = []
    events: list[Event] = []

    @property
    def supervisor_pid(self) -> int | None:
        return processes.alive(self.supervisor)


class Order(Value):
    """A command's instruction to the supervisor."""

    id: str
    plan: Plan
    adopt: bool = False  # Take over the ranks of a supervisor that was killed, if they still generate.


class History(Value):
    """The last two different plans that served a token, the newer first."""

    worked: list[Plan] = []


def folder() -> Path:
    return own_folder("state")


def owner() -> str:
    """Marks this deployment's ranks on every node, so that another's are never touched."""
    machine = Path("/etc/machine-id")
    return hashlib.sha256((machine.read_bytes() if machine.exists() else b"") + bytes(folder())).hexdigest()[:8]


def read() -> State:
    return store.load(folder() / "state.json", State) or State()


def holds(state: State) -> bool:
    """Whether the file has not been lost or damaged since `state` was written."""
    try:
        return read() == state
    except (SparkgapError, OSError):
        return False


def write(state: State) -> None:
    store.save(folder() / "state.json", state)


def read_order() -> Order | None:
    return store.load(folder() / "order.json", Order)


def current_plan() -> Plan | None:
    """The plan that runs, or ran last."""
    order = read_order()
    return order.plan if order else None


def place_order(plan: Plan, *, adopt: bool) -> str:
    order = Order(id=secrets.token_hex(4), plan=plan, adopt=adopt)
    store.save(folder() / "order.json", order)
    return order.id


def plans_that_worked() -> list[Plan]:
    return (store.load(folder() / "history.json", History) or History()).worked


def remember_working(plan: Plan, earlier: Sequence[Plan]) -> None:
    others = [each for each in earlier if each.identity != plan.identity]
    store.save(folder() / "history.json", History(worked=[plan, *others[:1]]))


def launches() -> list[str]:
    """Oldest first."""
    return sorted(path.parent.name for path in (folder() / "launches").glob("*/plan.json"))


def launch_folder(launch: str) -> Path:
    return folder() / "launches" / launch


def launch_plan(launch: str) -> Plan | None:
    return store.load(launch_folder(launch) / "plan.json", Plan)


def has_older_supervisor() -> bool:
    """One that knows fewer keys than this release could not read its orders. The plan that it wrote shows that."""
    current = read()
    plan = launch_plan(current.launch) if current.supervisor_pid else None
    return plan is not None and plan.model_dump(exclude_unset=True) != plan.model_dump()


def new_launch(plan: Plan) -> str:
    earlier = launches()
    # The number orders launches whatever the clock does.
    number = int(earlier[-1].partition("-")[0]) + 1 if earlier else 1
    launch = f"{number:06}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    store.save(launch_folder(launch) / "plan.json", plan)
    for old in launches()[:-KEPT_LAUNCHES]:
        shutil.rmtree(launch_folder(old), ignore_errors=True)
    return launch


def client_key(plan: Plan) -> str:
    """The key that this launch's clients must show; empty if it asks for none."""
    return api_key() if plan.common.needs_key else ""


def api_key() -> str:
    """The gateway's key, made at first use."""
    path = own_folder("config") / "api-key"

    def stored() -> str:
        return path.read_text(encoding="utf-8-sig", errors="replace").strip()

    if not (path.exists() and stored()):
        write_whole(path, f"sk-{secrets.token_urlsafe(32)}\n")
    if path.stat().st_mode & 0o077:
        path.chmod(0o600)
    key = stored()
    if not (key.isascii() and key.isprintable()):
        raise SparkgapError(f"{path} does not hold one line of ASCII text.", fix="delete it to get a new key.")
    return key

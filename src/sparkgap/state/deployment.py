"""One deployment's state folder: its state, its latest order, its history and its launches."""

import hashlib
import secrets
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sparkgap.node.disk import own_folder
from sparkgap.node.logfile import Log
from sparkgap.plan.launch import Plan
from sparkgap.state.records import HISTORY, ORDER, PLAN, STATE, History, Order, State

KEPT_LAUNCHES = 10


@dataclass(frozen=True)
class Launch:
    """One start of the ranks. Its folder keeps the plan, and the head's copy of each rank's log."""

    id: str
    folder: Path

    def plan(self) -> Plan | None:
        return PLAN.load(self.folder / "plan.json")

    def log(self, rank: int) -> Log:
        return Log(self.folder / f"rank{rank}")


@dataclass(frozen=True)
class Deployment:
    folder: Path = field(default_factory=lambda: own_folder("state"))

    @cached_property
    def owner(self) -> str:
        """Marks this deployment's ranks on every node, so that another's are never touched."""
        machine = Path("/etc/machine-id")
        return hashlib.sha256((machine.read_bytes() if machine.exists() else b"") + bytes(self.folder)).hexdigest()[:8]

    @property
    def supervisor_log(self) -> Path:
        return self.folder / "supervisor.log"

    def state(self) -> State:
        return STATE.load(self.folder / "state.json") or State()

    def write_state(self, state: State, **changes: object) -> None:
        STATE.save(self.folder / "state.json", state.model_copy(update=changes))

    def order(self) -> Order | None:
        return ORDER.load(self.folder / "order.json")

    def place_order(self, plan: Plan, *, adopt: bool) -> Order:
        order = Order(id=secrets.token_hex(4), plan=plan, adopt=adopt)
        ORDER.save(self.folder / "order.json", order)
        return order

    def last_plan(self) -> Plan | None:
        """Returns the plan that runs, or ran last."""
        return order.plan if (order := self.order()) else None

    def running_plan(self) -> Plan | None:
        """Returns the plan that a supervisor is starting or serving."""
        state = self.state()
        return self.last_plan() if state.supervisor_pid and state.phase != "failed" else None

    def plans_that_worked(self) -> list[Plan]:
        return (HISTORY.load(self.folder / "history.json") or History()).worked

    def remember_working(self, plan: Plan, earlier: Sequence[Plan]) -> None:
        others = [each for each in earlier if each.identity != plan.identity]
        HISTORY.save(self.folder / "history.json", History(worked=[plan, *others[:1]]))

    def launch(self, launch_id: str) -> Launch:
        return Launch(launch_id, self.folder / "launches" / launch_id)

    def launches(self) -> list[Launch]:
        """Returns the launches that are kept, the oldest first."""
        return [self.launch(path.parent.name) for path in sorted(self.folder.glob("launches/*/plan.json"))]

    def new_launch(self, plan: Plan) -> Launch:
        earlier = self.launches()
        # The number orders launches whatever the clock does.
        number = int(earlier[-1].id.partition("-")[0]) + 1 if earlier else 1
        launch = self.launch(f"{number:06}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        PLAN.save(launch.folder / "plan.json", plan)
        for old in self.launches()[:-KEPT_LAUNCHES]:
            shutil.rmtree(old.folder, ignore_errors=True)
        return launch

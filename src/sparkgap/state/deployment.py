"""One deployment's state folder: its state, its latest order, its history and its launches."""

import contextlib
import hashlib
import secrets
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sparkgap.core.errors import Damaged
from sparkgap.node.disk import NO_ROOM, overwrite_json, own_folder
from sparkgap.node.logfile import Log
from sparkgap.plan.launch import Plan
from sparkgap.state import marks
from sparkgap.state.records import HISTORY, ORDER, PLAN, STATE, Failure, History, Order, State

KEPT_LAUNCHES = 10


@dataclass(frozen=True)
class Launch:
    """One start of the ranks. Its folder keeps the plan, and the head's copy of each rank's log."""

    id: str
    folder: Path

    def plan(self) -> Plan | None:
        return PLAN.load_if_whole(self.folder / "plan.json")

    def save_plan(self, plan: Plan) -> None:
        PLAN.save(self.folder / "plan.json", plan)

    def log(self, rank: int) -> Log:
        return Log(self.folder / f"rank{rank}")

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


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
        """Returns the stored state. If that is lost or damaged, it still tells what `down` has to stop."""
        try:
            return self.stored_state() or marks.read(self.folder)
        except Damaged as error:
            if (known := marks.read(self.folder)).supervisor_pid:
                return known  # That supervisor is about to write the file again.
            return known.model_copy(update={"phase": "failed", "failure": Failure.of(error)})

    def stored_state(self) -> State | None:
        """Returns the state file as it is. Raises if it is damaged."""
        return STATE.load(self.folder / "state.json", fix="run `sparkgap up` or `sparkgap down`; both write it anew.")

    def write_state(self, state: State, **changes: object) -> None:
        """Stores the state. On a full disk it keeps only as much of the events and the failure as still fits."""
        path, state = self.folder / "state.json", state.model_copy(update=changes)
        with contextlib.suppress(OSError):
            marks.write(self.folder, state)
        try:
            STATE.save(path, state)
        except OSError as error:
            if error.errno not in NO_ROOM or not path.exists():
                raise
            failure = state.failure and state.failure.model_copy(update={"detail": ""})
            overwrite_json(path, STATE.text(state.model_copy(update={"events": state.events[-6:], "failure": failure})))

    def order(self) -> Order | None:
        return ORDER.load_if_whole(self.folder / "order.json")

    def place_order(self, plan: Plan, *, adopt: bool) -> Order:
        self.save_order(order := Order(id=secrets.token_hex(4), plan=plan, adopt=adopt))
        return order

    def save_order(self, order: Order) -> None:
        ORDER.save(self.folder / "order.json", order)

    def last_plan(self) -> Plan | None:
        """Returns the plan that runs, or ran last."""
        return order.plan if (order := self.order()) else self.launch(self.state().launch).plan()

    def running_plan(self) -> Plan | None:
        """Returns the plan that a supervisor is starting or serving."""
        state = self.state()
        return self.last_plan() if state.supervisor_pid and state.phase not in ("failed", "stopping") else None

    def plans_that_worked(self) -> list[Plan]:
        return (HISTORY.load_if_whole(self.folder / "history.json") or History()).worked

    def remember_working(self, plan: Plan, earlier: Sequence[Plan]) -> None:
        others = [each for each in earlier if each.identity != plan.identity]
        HISTORY.save(self.folder / "history.json", History(worked=[plan, *others[:1]]))

    def launch(self, launch_id: str) -> Launch:
        return Launch(launch_id, self.folder / "launches" / launch_id)

    def launches(self) -> list[Launch]:
        """Returns the launches that are kept, the oldest first."""
        plans = self.folder.glob(f"launches/{'[0-9]' * 6}-*/plan.json")
        return [self.launch(path.parent.name) for path in sorted(plans)]

    def new_launch(self, plan: Plan) -> Launch:
        earlier = self.launches()
        # The number orders launches whatever the clock does.
        number = int(earlier[-1].id.partition("-")[0]) + 1 if earlier else 1
        launch = self.launch(f"{number:06}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        try:
            launch.save_plan(plan)
        except OSError:
            launch.delete()
            raise
        for old in self.launches()[:-KEPT_LAUNCHES]:
            old.delete()
        return launch

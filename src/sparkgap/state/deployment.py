"""One deployment's state folder: its state, its latest order, its history and its launches.

The default deployment has sparkgap's state folder itself, and each other one has `named/NAME` in it.
"""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from sparkgap.core.errors import Damaged, SparkgapError, UsageError
from sparkgap.node import processes
from sparkgap.node.disk import NO_ROOM, overwrite_json, own_folder, read_text, write_whole
from sparkgap.node.logfile import Log
from sparkgap.plan.launch import Plan
from sparkgap.recipes.common import ACCESS_SETTINGS, DEFAULT_NAME
from sparkgap.recipes.setting import Scalar
from sparkgap.state import marks
from sparkgap.state.records import HISTORY, ORDER, PLAN, STATE, Failure, History, Order, State

KEPT_LAUNCHES = 10
REHEARSAL, TETHER = "rehearsal", "tether"
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,39}")
NAMED_COMMAND = re.compile(r"`sparkgap (?:logs|explain|restart|rollback|status)\b(?![^`]*--name)")
StopRequest = Literal["now", "drain"]
# The order is a rollback, or the systemd unit is to take its settings once it serves.
OrderMark = Literal["rollback", "for-unit"]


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
    home: Path = field(default_factory=lambda: own_folder("state"))
    name: str = DEFAULT_NAME

    @classmethod
    def named(cls, name: str | None) -> "Deployment":
        """Returns the deployment that --name means, which may be a new one."""
        if name is not None and not NAME.fullmatch(name):
            fix = "use up to 40 letters, digits, dots, dashes and underscores, and begin with a letter or digit."
            raise UsageError(f"--name {name[:60]!r} is not a name.", fix=fix)
        if name is None:
            return cls()
        # Case does not count. A folder that has capitals keeps them, since its path marks its ranks.
        known = [each.name for each in cls().all() if each.name.lower() == name.lower()]
        return cls(name=name if name in known else next(iter(known), name.lower()))

    @classmethod
    def find(cls, name: str | None) -> "Deployment":
        """Returns the deployment of that name. With none: the default one, unless it is stopped and another is not."""
        known = cls().all()
        if name is None:
            phases = {each: phase for each in known if (phase := each.state().phase) != "stopped"}
            # A named one that has failed must not hide one that serves.
            return min(phases, key=lambda each: each.is_named and phases[each] == "failed", default=known[0])
        if (deployment := cls.named(name)) not in known:
            fix = f"choose from {', '.join(each.name for each in known)}."
            raise SparkgapError(f"Nothing has been started with --name {name}.", fix=fix)
        return deployment

    def all(self) -> list["Deployment"]:
        """Returns every deployment of this home, the default one first."""
        names = sorted(path.name for path in self.home.glob("named/*/") if NAME.fullmatch(path.name))
        return [Deployment(self.home, name) for name in dict.fromkeys([DEFAULT_NAME, *names])]

    def others(self) -> list["Deployment"]:
        return [each for each in self.all() if each != self]

    def others_served(self) -> list["Deployment"]:
        return [each for each in self.others() if each.state().supervisor_pid]

    def any_supervised(self) -> State | None:
        """Returns the state of some deployment that the supervisor has, if one runs. A home has only one."""
        return next((state for each in self.all() if (state := each.state()).supervisor_pid), None)

    def gateway_access(self) -> dict[str, Scalar]:
        """Returns the gateway's address and key setting, or nothing if no supervisor runs."""
        for each in self.all():
            if (state := each.state()).supervisor_pid and (plan := each.last_plan()):
                return state.access or {name: plan.settings[name] for name in ACCESS_SETTINGS}
        return {}

    @property
    def is_named(self) -> bool:
        return self.name != DEFAULT_NAME

    @property
    def rehearsal(self) -> "Deployment":
        """What serves a rehearsal's small model. It has a home of its own, and so its own supervisor and gateway."""
        return Deployment(self.home / REHEARSAL)

    @property
    def is_rehearsal(self) -> bool:
        return (self.home / TETHER).exists()

    @property
    def folder(self) -> Path:
        return self.home / "named" / self.name if self.is_named else self.home

    def advice(self, text: str) -> str:
        """Makes the commands that a message suggests apply to this deployment."""
        if self.is_rehearsal:
            return re.sub(r"`sparkgap (logs|explain)\b", r"\g<0> --rehearsal", text)
        return NAMED_COMMAND.sub(rf"\g<0> --name {self.name}", text) if self.is_named else text

    @cached_property
    def owner(self) -> str:
        """Marks this deployment's ranks on every node, so that another's are never touched."""
        machine = Path("/etc/machine-id")
        return hashlib.sha256((machine.read_bytes() if machine.exists() else b"") + bytes(self.folder)).hexdigest()[:8]

    @property
    def supervisor_log(self) -> Path:
        return self.home / "supervisor.log"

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
            if state.phase in ("ready", "failed"):
                self._remove_order_marks(state.order)
        try:
            STATE.save(path, state)
        except OSError as error:
            if error.errno not in NO_ROOM or not path.exists():
                raise
            failure = state.failure and state.failure.model_copy(update={"detail": ""})
            overwrite_json(path, STATE.text(state.model_copy(update={"events": state.events[-6:], "failure": failure})))

    def order(self) -> Order | None:
        return ORDER.load_if_whole(self.folder / "order.json")

    def place_order(self, plan: Plan, *, adopt: bool, marked: Sequence[OrderMark] = ()) -> Order:
        for request in get_args(StopRequest):
            (self.folder / f"stop-{request}").unlink(missing_ok=True)
        self._remove_order_marks("*")
        order = Order(id=secrets.token_hex(4), plan=plan, adopt=adopt)
        for mark in marked:  # first, since the supervisor may carry out the order at once
            write_whole(self.folder / f"{mark}={order.id}", "")
        self.save_order(order)
        return order

    def save_order(self, order: Order) -> None:
        ORDER.save(self.folder / "order.json", order)

    def has_mark(self, order_id: str, mark: OrderMark) -> bool:
        """A mark is an empty file, which lasts until its order has served or failed."""
        return (self.folder / f"{mark}={order_id}").exists()

    def _remove_order_marks(self, order_pattern: str) -> None:
        for mark in get_args(OrderMark):
            for path in self.folder.glob(f"{mark}={order_pattern}"):
                path.unlink(missing_ok=True)

    def ask_to_stop(self, request: StopRequest) -> None:
        """Tells the supervisor to stop this deployment alone. The file is empty, so that a full disk takes it."""
        (self.folder / f"stop-{request}").touch(0o600)

    def end_with_this_process(self) -> None:
        """Has the supervisor stop the ranks once this process is gone, even if it was killed."""
        write_whole(self.home / TETHER, processes.identify(os.getpid()))

    def stop_request(self) -> StopRequest | None:
        if (tether := read_text(self.home / TETHER)) and not processes.alive(tether):
            return "now"
        return next((each for each in get_args(StopRequest) if os.path.exists(self.folder / f"stop-{each}")), None)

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


def name_taken(model: str, deployment: str) -> SparkgapError:
    cause = f"The deployment {deployment} already serves a model named {model}, and requests go by that name."
    return SparkgapError(cause, fix=f"add --set served_name=NAME, or run `sparkgap down --name {deployment}`.")

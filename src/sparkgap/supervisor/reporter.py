"""Keeps the state file in step with the supervisor."""

import contextlib
import time

from sparkgap.core.errors import SparkgapError
from sparkgap.state.deployment import Deployment
from sparkgap.state.records import Event, State
from sparkgap.supervisor.log import surviving

KEPT_EVENTS = 50


class Reporter:
    """Holds the true state. The file is a copy for commands, so a failure to write it stops nothing."""

    def __init__(self, deployment: Deployment, state: State) -> None:
        self._deployment, self.state = deployment, state

    def update(self, event: str = "", **changes: object) -> None:
        if event:
            changes["events"] = [*self.state.events, Event(time=time.time(), message=event)][-KEPT_EVENTS:]
        self.state = self.state.model_copy(update=changes)
        with surviving("store the state"), contextlib.suppress(OSError):  # `repair` tries again.
            self._deployment.write_state(self.state)

    def repair(self) -> None:
        """Writes the file again if it is stale, lost or damaged."""
        stored = None
        with surviving("read the state"), contextlib.suppress(SparkgapError, OSError):
            stored = self._deployment.stored_state()
        if stored != self.state:
            self.update()

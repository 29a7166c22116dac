"""Hands a plan to the supervisor. A new one is spawned early, so that it loads its code while the nodes are checked."""

import contextlib
import subprocess
import sys
from collections.abc import Sequence

from sparkgap.node import processes
from sparkgap.plan.launch import Plan
from sparkgap.state.deployment import Deployment, OrderMark
from sparkgap.state.records import PROTOCOL, Order, State
from sparkgap.supervisor.log import open_private


class Standby(contextlib.AbstractAsyncContextManager["Standby"]):
    """Spawns a supervisor if none runs, and ends it on exit unless it was given a plan."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._unused = deployment, contextlib.ExitStack()
        self._waiting = None if deployment.any_supervised() else self._spawn()

    async def __aexit__(self, *_: object) -> None:
        self._unused.close()

    def submit(self, plan: Plan, *, adopt: bool, marked: Sequence[OrderMark] = ()) -> Order:
        """Orders the launch. With `adopt`, the ranks that run are kept."""
        state, order = self._deployment.state(), self._deployment.place_order(plan, adopt=adopt, marked=marked)
        if state.supervisor_pid:
            return order
        if running := self._deployment.any_supervised():
            self._hand_over(state, order, running.supervisor)
            return order
        process = self._waiting or self._spawn()
        self._hand_over(state, order, processes.identify(process.pid))
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:  # If it has died, the wait for it says so.
            process.stdin.write(b"go")
        self._unused.pop_all()
        return order

    def _hand_over(self, state: State, order: Order, supervisor: str) -> None:
        """Names the supervisor in the state, which from then on it alone writes."""
        self._deployment.write_state(
            state,
            phase="starting",
            doing="Starting the gateway",
            order=order.id,
            supervisor=supervisor,
            access=self._deployment.gateway_access(),
            protocol=PROTOCOL,
            failure=None,
            refusal=None,
            restarts=0,
            events=[],
        )

    def _spawn(self) -> "subprocess.Popen[bytes]":
        argv = [sys.executable, "-P", "-m", "sparkgap.supervisor", str(self._deployment.home)]
        with open_private(self._deployment.supervisor_log) as log:
            process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        self._unused.callback(self._unused.enter_context(process).kill)
        return process

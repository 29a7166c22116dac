"""Hands a plan to the supervisor. A new one is spawned early, so that it loads its code while the nodes are checked."""

import contextlib
import subprocess
import sys

from sparkgap.node import processes
from sparkgap.plan.launch import Plan
from sparkgap.state.deployment import Deployment
from sparkgap.state.records import PROTOCOL


class Standby(contextlib.AbstractAsyncContextManager["Standby"]):
    """On leaving it, a supervisor that was spawned and given no plan is ended."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._unused = deployment, contextlib.ExitStack()
        self._waiting = None if deployment.state().supervisor_pid else self._spawn()

    async def __aexit__(self, *_: object) -> None:
        self._unused.close()

    def submit(self, plan: Plan, *, restart: bool) -> None:
        """Unless it is a `restart`, the same launch's ranks are adopted if they have outlived their supervisor."""
        state, earlier = self._deployment.state(), self._deployment.last_plan()
        same = earlier is not None and earlier.identity == plan.identity
        orphans = state.phase == "ready" and not state.supervisor_pid
        order = self._deployment.place_order(plan, adopt=orphans and same and not restart)
        if not state.supervisor_pid:
            self._release(self._waiting or self._spawn(), order.id)

    def _spawn(self) -> "subprocess.Popen[bytes]":
        argv = [sys.executable, "-P", "-m", "sparkgap.supervisor", str(self._deployment.folder)]
        with self._deployment.supervisor_log.open("ab") as log:
            process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        self._unused.callback(self._unused.enter_context(process).kill)
        return process

    def _release(self, process: "subprocess.Popen[bytes]", order: str) -> None:
        # The state is written first: from the word to go, the supervisor alone writes it.
        self._deployment.write_state(
            self._deployment.state(),
            phase="starting",
            doing="Starting the gateway",
            order=order,
            supervisor=processes.identify(process.pid),
            protocol=PROTOCOL,
            failure=None,
            restarts=0,
            events=[],
        )
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:  # If it has died, the wait for it says so.
            process.stdin.write(b"go")
        self._unused.pop_all()

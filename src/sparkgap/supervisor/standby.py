"""Hands a plan to the supervisor. A new one is spawned early, so that it loads its code while the nodes are checked."""

import contextlib
import subprocess
import sys

from sparkgap.node import processes
from sparkgap.plan.launch import Plan
from sparkgap.state.deployment import Deployment
from sparkgap.state.records import PROTOCOL


class Standby(contextlib.AbstractAsyncContextManager["Standby"]):
    """Spawns a supervisor if none runs, and ends it on exit unless it was given a plan."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._unused = deployment, contextlib.ExitStack()
        self._waiting = None if deployment.state().supervisor_pid else self._spawn()

    async def __aexit__(self, *_: object) -> None:
        self._unused.close()

    def submit(self, plan: Plan, *, restart: bool) -> None:
        """Orders the launch. Its ranks are adopted if they have outlived their supervisor, unless it is a `restart`."""
        state, earlier = self._deployment.state(), self._deployment.last_plan()
        same = earlier is not None and earlier.identity == plan.identity
        orphans = state.phase == "ready" and not state.supervisor_pid
        order = self._deployment.place_order(plan, adopt=orphans and same and not restart)
        if state.supervisor_pid:
            return
        process = self._waiting or self._spawn()
        # The state is written first: once it reads `go`, the supervisor alone writes it.
        self._deployment.write_state(
            state,
            phase="starting",
            doing="Starting the gateway",
            order=order.id,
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

    def _spawn(self) -> "subprocess.Popen[bytes]":
        argv = [sys.executable, "-P", "-m", "sparkgap.supervisor", str(self._deployment.folder)]
        with self._deployment.supervisor_log.open("ab") as log:
            process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        self._unused.callback(self._unused.enter_context(process).kill)
        return process

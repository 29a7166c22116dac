"""Starts the supervisor's process early, so that it loads its code while the nodes are being checked."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator

from sparkgap.node import processes
from sparkgap.state import deployment as state


@contextlib.contextmanager
def supervisor_on_standby() -> Iterator[Callable[[str], None]]:
    """Yields a function that has an order carried out: by the supervisor that runs, or else by a new one."""
    with contextlib.ExitStack() as unused:
        waiting = None if state.read().supervisor_pid else _spawn(unused)

        def hand_over(order: str) -> None:
            if not state.read().supervisor_pid:
                _release(waiting or _spawn(unused), order)
                unused.pop_all()

        yield hand_over


def _spawn(unused: contextlib.ExitStack) -> "subprocess.Popen[bytes]":
    with (state.folder() / "supervisor.log").open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sparkgap.supervisor.supervisor"],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    unused.enter_context(process)
    unused.callback(process.kill)
    return process


def _release(process: "subprocess.Popen[bytes]", order: str) -> None:
    """The state is written first: from the word to go, the supervisor alone writes it."""
    fresh: dict[str, object] = {
        "phase": "starting",
        "doing": "Starting the gateway",
        "failure": None,
        "restarts": 0,
        "events": [],
    }
    state.write(
        state.read().model_copy(update={**fresh, "order": order, "supervisor": processes.identify(process.pid)})
    )
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin:  # If it has died, the wait for it says so.
        process.stdin.write(b"go")

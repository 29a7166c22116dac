"""Makes a function callable from the head, as in `await node.run(files.verify, folder, file)`.

Arguments arrive pickled, since the head sends this whole program anyway. The result goes back as JSON, which the head
validates against the function's return type. Both may hold plain values and dataclasses.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])

# It begins every message. The caller ignores all else, such as what a worker's login scripts print, then or later.
MARK = "sparkgap-message "
HEARTBEAT_S = 5
TIME_LIMITS: dict[object, float | None] = {}
_output = threading.Lock()


class CallError(Exception):
    """A failure to show to the user, with no traceback. `kind` lets a caller tell one failure from another."""

    def __init__(self, cause: str, *, fix: str = "", detail: str = "", kind: str = "") -> None:
        super().__init__(cause)
        self.cause, self.fix, self.detail, self.kind = cause, fix, detail, kind


def call(timeout_s: float | None = 30) -> Callable[[F], F]:
    """Registers a function as a call. The head gives up on it after `timeout_s`, or never if that is None."""

    def register(function: F) -> F:
        TIME_LIMITS[function] = timeout_s
        return function

    return register


def progress(update: object) -> None:
    """Tells the caller how a long call is going. Raises BrokenPipeError if the caller has gone."""
    send(progress=update)


def heartbeat() -> None:
    """Writes an empty line now and then. After a dropped link, sshd learns only by sending that the head has gone."""
    with contextlib.suppress(OSError):
        while True:
            time.sleep(HEARTBEAT_S)
            with _output:
                os.write(1, b"\n")


def send(**message: object) -> None:
    """Writes one line of JSON to the caller. A dataclass becomes an object, and an IP address a string."""
    line = json.dumps(message, default=lambda one: vars(one) if hasattr(one, "__dataclass_fields__") else str(one))
    with _output:
        print(f"{MARK}{line}\n", end="", flush=True)

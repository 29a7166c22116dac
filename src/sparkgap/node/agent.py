"""Answers the head's calls, one at a time, until the connection closes."""

import gc
import pickle
import sys
import threading

from sparkgap.node.calls import CallError, call, heartbeat, send
from sparkgap.node.disk import NO_ROOM


@call()
def ping() -> None:
    """Shows that this node can be reached and runs the program."""


def serve() -> None:
    send(sparkgap="ready")
    threading.Thread(target=heartbeat, daemon=True).start()
    # After an error part of a file may still be on its way, so no further call is read.
    try:
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            function, args, kwargs = pickle.load(sys.stdin.buffer)  # This imports the function's module.
            send(result=function(*args, **kwargs))
    except CallError as error:
        send(error=vars(error))
    except OSError as error:
        if error.errno in NO_ROOM:
            send(
                error={
                    "cause": "its disk is full.",
                    "fix": "make room, as with `sparkgap disk prune`, and try again; finished work is kept.",
                }
            )
        else:
            send(error={"cause": f"{error}.", "fix": "check that folder's permissions and free space."})
    gc.freeze()  # The head waits for this process to end, and a last search for garbage is a tenth of its life.

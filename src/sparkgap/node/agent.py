"""Answers the head's calls, one JSON line each way, until the connection closes."""

import json
import sys
from collections.abc import Callable
from typing import Any

from sparkgap.node import Refusal, facts, files, inspection, runs, software

CALLS: dict[str, Callable[..., Any]] = {
    "facts": facts.read,
    "memory": facts.memory_use,
    **inspection.CALLS,
    "missing_files": files.missing,
    "receive_file": lambda **file: files.receive(sys.stdin.buffer, **file),
    "build_environment": lambda **spec: software.build_environment(_progress, **spec),
    "pull_image": lambda **spec: software.pull_image(_progress, **spec),
    "start": runs.start,
    "poll": runs.poll,
    "read_log": runs.read_log,
    "stop": runs.stop,
    "forget": runs.forget,
}


def _send(**message: object) -> None:
    sys.stdout.write(json.dumps(message) + "\n")
    sys.stdout.flush()


def _progress(line: str) -> None:
    _send(progress=line)


def serve() -> None:
    # The line break ends whatever a login script printed.
    sys.stdout.write("\n")
    _send(sparkgap="ready")
    for line in sys.stdin.buffer:
        request = json.loads(line)
        try:
            _send(result=CALLS[request["call"]](**request["arguments"]))
        except OSError as error:
            _send(error={"cause": f"{error}.", "fix": "check that folder's permissions and free space."})
            return  # Part of a file may still be on its way, and is no call.
        except Refusal as refusal:
            _send(error=vars(refusal))
            return

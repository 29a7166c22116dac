"""Runs a long command, and ends it if the head disconnects."""

import os
import select
import signal
import subprocess
import sys
from collections import deque

from sparkgap.node.calls import CallError, progress


def run(command: list[str], failure: CallError) -> None:
    """Sends its output as progress. If it fails, raises `failure` with the last lines."""
    tail: deque[str] = deque(maxlen=8)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    ) as child:
        assert child.stdout
        try:
            while sys.stdin not in select.select([sys.stdin, child.stdout], [], [])[0]:
                if not (data := os.read(child.stdout.fileno(), 2**16)):
                    child.wait()
                    break
                if lines := [line[:400] for line in data.decode(errors="replace").splitlines() if line.strip()]:
                    tail.extend(lines)
                    progress(lines[-1])
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode:
        failure.detail = "\n".join(tail)
        raise failure

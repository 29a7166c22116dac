"""Runs other programs on this machine."""

import os
import select
import signal
import subprocess
import sys
import time
from collections import deque

from sparkgap.node.calls import CallError, progress


def run(*command: str, timeout_s: float = 20) -> tuple[bool, str]:
    """Runs a short command. Returns True and its output, or False and its error message."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {timeout_s:g} s"
    except OSError as error:
        return False, str(error.strerror)
    return done.returncode == 0, (done.stderr if done.returncode else done.stdout).strip()


def follow(command: list[str], failure: CallError, timeout_s: float = 0) -> None:
    """Runs a long command, sends its output as progress, and kills it if the head disconnects. Raises `failure`."""
    tail: deque[str] = deque(maxlen=8)
    deadline = time.monotonic() + (timeout_s or 1e9)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    ) as child:
        assert child.stdout
        try:
            while (
                sys.stdin
                not in select.select([sys.stdin, child.stdout], [], [], max(deadline - time.monotonic(), 0))[0]
            ):
                if time.monotonic() >= deadline:
                    tail.append(f"It was stopped after {timeout_s:g} s.")
                    break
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

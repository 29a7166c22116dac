"""Keeps a second search from starting, and lets the one that runs always end by restoring a working server."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import filelock

from sparkgap.core.errors import SparkgapError


@contextlib.contextmanager
def sole_search(journal: Path) -> Iterator[None]:
    """Holds a lock beside the journal. Meanwhile a kill or a dropped SSH session acts as Ctrl-C."""
    try:
        held = filelock.FileLock(journal.with_suffix(".lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise SparkgapError("Another `sparkgap tune` is running.", fix="wait for it, or stop it with Ctrl-C.") from None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, the search goes on.
        signal.signal(signal.SIGHUP, _interrupt)
    try:
        with held:
            yield
    except KeyboardInterrupt:
        raise SparkgapError("Tuning was interrupted.", fix="run the same command to go on from here.") from None


def _interrupt(number: int, _: object) -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: None)
    if number == signal.SIGHUP:  # The terminal is gone, and writing to it would fail.
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    signal.raise_signal(signal.SIGINT)

"""Shows steps on standard error, as live rows in a terminal and as plain lines anywhere else, and asks questions."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator

import typer

from sparkgap.core.errors import Skipped
from sparkgap.core.text import printable
from sparkgap.core.ui import ProgressTask
from sparkgap.core.value import size_text

PLAIN_EVERY_S = 15


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{int(seconds // 60)} min {int(seconds % 60):02} s"


def _show(message: str) -> None:
    with contextlib.suppress(OSError):  # A closed terminal must not end a launch.
        print(printable(message), file=sys.stderr, flush=True)  # While rows are live, rich puts it above them.


class _PlainTask:
    def __init__(self, title: str, total_bytes: int | None) -> None:
        self._title, self._total, self._done = title, total_bytes or 1, 0
        self._began = self._shown = time.monotonic()

    def advance(self, size: int) -> None:
        self._done += size
        total, rate = max(self._total, self._done), max(self._done, 1) / max(time.monotonic() - self._began, 0.1)
        left = _duration((total - self._done) / rate)
        self.say(f"{self._done / total:.0%} of {size_text(total)}, {rate / 1e6:.0f} MB/s, {left} left")

    def say(self, line: str) -> None:
        if time.monotonic() - self._shown > PLAIN_EVERY_S:
            self._shown = time.monotonic()
            _show(f"     {self}: {line.strip()[:200]}")

    def __str__(self) -> str:
        return f"{self._title} ({_duration(time.monotonic() - self._began)})"


class TerminalUi:
    def __init__(self, *, yes: bool = False) -> None:
        self._yes = yes
        self._live = sys.stderr.isatty()  # Asked now: rich replaces the stream while it shows rows.

    def note(self, message: str) -> None:
        _show(message)

    def confirm(self, question: str, *, unattended: bool = False, on_enter: bool = False) -> bool:
        if self._yes or not sys.stdin.isatty():
            return self._yes or unattended
        # An event loop's handler would make Ctrl-C wait for the answer.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return typer.confirm(printable(question), default=on_enter, err=True)
        finally:
            signal.signal(signal.SIGINT, handler)

    @contextlib.contextmanager
    def step(self, title: str, total_bytes: int | None = None) -> Iterator[ProgressTask]:
        plain, outcome = _PlainTask(title, total_bytes), "stop"  # by the user, or by another step's failure
        try:
            if self._live:
                from sparkgap.cli import live  # rich is slow to import, and a script has no use for it.

                with live.row(title, total_bytes) as row:
                    yield row
            else:
                self.note(f"...  {title}")
                yield plain
            outcome = "ok  "
        except Exception as error:
            outcome = "skip" if isinstance(error, Skipped) else "FAIL"
            raise
        finally:
            self.note(f"{outcome} {plain}")

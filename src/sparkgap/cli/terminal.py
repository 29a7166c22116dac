"""Shows steps on standard error: live rows in a terminal, plain lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sparkgap.core.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

PLAIN_EVERY_S = 15


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{int(seconds // 60)} min {int(seconds % 60):02} s"


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


@dataclass(eq=False)
class Row:
    title: str
    total: int | None
    plain: bool
    done: int = 0
    line: str = ""
    began: float = field(default_factory=time.monotonic)
    shown: float = field(default_factory=time.monotonic)

    def advance(self, size: int) -> None:
        self.done += size
        elapsed, total = time.monotonic() - self.began, max(self.total or 0, self.done, 1)
        left = f", {duration(elapsed * (total - self.done) / self.done)} left" if elapsed > 2 and self.done > 0 else ""
        self.say(f"{self.done / total:.0%} of {_size(total)}, {_size(self.done / max(elapsed, 0.1))}/s{left}")

    def say(self, line: str) -> None:
        self.line = printable(line).strip()
        if self.plain and time.monotonic() - self.shown > PLAIN_EVERY_S:
            self.shown = time.monotonic()
            print(f"     {self.heading()}: {self.line[:200]}", file=sys.stderr, flush=True)

    def heading(self) -> str:
        return f"{self.title} ({duration(time.monotonic() - self.began)})"


class TerminalUi:
    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._live: Live | None = None

    def note(self, message: str) -> None:
        if self._live:
            self._live.console.print(printable(message), markup=False, highlight=False, emoji=False)
        else:
            with contextlib.suppress(OSError):  # A closed terminal must not end a launch.
                print(printable(message), file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def step(self, title: str, total_bytes: int | None = None) -> Iterator[Row]:
        row = Row(printable(title), total_bytes, plain=not sys.stderr.isatty())
        self._rows.append(row)
        if row.plain:
            self.note(f"...  {title}")
        elif not self._live:
            self._start_live()
        outcome = "FAIL"
        try:
            yield row
            outcome = "ok  "
        finally:
            self._rows.remove(row)
            if self._live and not self._rows:
                self._live.stop()
                self._live = None
            if not isinstance(sys.exception(), Exception) and outcome == "FAIL":
                outcome = "stop"  # cancelled, by the user or by another step's failure
            self.note(f"{outcome} {row.heading()}")

    def _start_live(self) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.text import Text

        def render() -> "RenderableType":
            spinner = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"[int(time.monotonic() * 8) % 10]
            parts = [[(f"{spinner}    ", "cyan"), (row.heading(), ""), (f"  {row.line}", "dim")] for row in self._rows]
            return Group(*(Text.assemble(*each, no_wrap=True, overflow="ellipsis") for each in parts))

        self._live = Live(console=Console(stderr=True), get_renderable=render, refresh_per_second=8, transient=True)
        self._live.start()

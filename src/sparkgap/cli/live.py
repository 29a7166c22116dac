"""A live row in the terminal for each step that is running."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from rich import progress
from rich.console import Console
from rich.text import Text

from sparkgap.core.text import printable

TRANSFER = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()
ELAPSED = progress.TimeElapsedColumn()


class _Summary(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        figures = [column.render(task) for column in TRANSFER] if task.total else [ELAPSED.render(task)]
        parts = [Text(task.description), *figures, Text(task.fields["line"], "dim")]
        return Text("  ", no_wrap=True, overflow="ellipsis").join(parts)


_rows = progress.Progress(progress.SpinnerColumn(), _Summary(), console=Console(stderr=True), transient=True)


@dataclass
class _Row:
    task: progress.TaskID

    def advance(self, size: int) -> None:
        _rows.advance(self.task, size)

    def say(self, line: str) -> None:
        _rows.update(self.task, line=printable(line).strip())


@contextlib.contextmanager
def row(title: str, total_bytes: int | None) -> Iterator[_Row]:
    task = _rows.add_task(printable(title), total=total_bytes, line="")
    _rows.start()
    try:
        yield _Row(task)
    finally:
        _rows.remove_task(task)
        if not _rows.tasks:
            _rows.stop()

"""A live row in the terminal for each step that is running."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from rich import progress
from rich.console import Console
from rich.text import Text

from sparkgap.core.text import printable

TRANSFER = [progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()]


class _Summary(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        figures = [column.render(task) for column in (TRANSFER if task.total else [progress.TimeElapsedColumn()])]
        parts = [Text(task.description), *figures, Text(task.fields["line"], "dim")]
        return Text("  ", no_wrap=True, overflow="ellipsis").join(parts)


@dataclass
class _Row:
    rows: progress.Progress
    task: progress.TaskID

    def advance(self, size: int) -> None:
        self.rows.advance(self.task, size)

    def say(self, line: str) -> None:
        self.rows.update(self.task, line=printable(line).strip())


class LiveRows(progress.Progress):
    def __init__(self) -> None:
        super().__init__(progress.SpinnerColumn(), _Summary(), console=Console(stderr=True), transient=True)

    @contextlib.contextmanager
    def row(self, title: str, total_bytes: int | None) -> Iterator[_Row]:
        task = self.add_task(printable(title), total=total_bytes, line="")
        self.start()
        try:
            yield _Row(self, task)
        finally:
            self.remove_task(task)
            if not self.tasks:
                self.stop()

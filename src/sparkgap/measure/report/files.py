"""The files that a report is written to."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.measure.report.blocks import Block
from sparkgap.measure.report.html import to_html
from sparkgap.measure.report.markdown import to_markdown


@dataclass(frozen=True)
class ReportFiles:
    markdown: Path | None = None
    html: Path | None = None

    def __post_init__(self) -> None:
        """Refuses a bad path before the work, not after it."""
        for path in filter(None, (self.markdown, self.html)):
            if os.path.isdir(path) or not os.path.isdir(path.parent):
                raise UsageError(f"Cannot write a report to {path}.", fix="name a file in a folder that exists.")

    def write(self, blocks: Sequence[Block]) -> Iterator[Path]:
        """Yields each file once it is written."""
        for path, render in ((self.markdown, to_markdown), (self.html, to_html)):
            if not path:
                continue
            try:
                path.write_text(render(blocks), encoding="utf-8")
            except OSError as error:
                fix = "`sparkgap results` writes it again, to another path."
                raise SparkgapError(f"Cannot write {path}: {error.strerror}.", fix=fix) from None
            yield path

"""`explain`."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sparkgap.checks.explain import Explanation
from sparkgap.checks.explain import explain as scan
from sparkgap.cli import options
from sparkgap.cli.logs import Back, OfRehearsal, earlier_launch, whose_logs
from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import decode
from sparkgap.state.deployment import Deployment
from sparkgap.state.logs import ESCAPES
from sparkgap.supervisor import failures

LONGEST_LINE = 4000
SHOWN_EVENTS = 6
OWN_PREFIX = re.compile(r"\d\d:\d\d:\d\d rank (\d{1,4}) \| ")  # as `sparkgap logs` prints a line


def explain(
    file: Annotated[Path | None, typer.Argument(help="Any log file; default: the latest launch's logs")] = None,
    back: Back = 0,
    name: options.Name = None,
    rehearsal: OfRehearsal = False,
    as_json: options.Json = False,
) -> None:
    """Find the error that came first in the logs, and say what is known of its cause and fix."""
    if file:
        found, hint = scan(_lines(file)), ""
    else:
        deployment = whose_logs(name, rehearsal)
        found, hint = failures.explain_launch(earlier_launch(deployment, back)), _beyond_the_log(deployment, back)
    options.answer(as_json, "\n\n".join(_paragraphs(found, hint)), **found.model_dump())


def _beyond_the_log(deployment: Deployment, back: int) -> str:
    """A rank that is killed, or hangs, writes nothing of it. Only the supervisor knows."""
    earlier = f" --back {back + 1} reads the launch before." if back + 1 < len(deployment.launches()) else ""
    events = [f"\n  {options.clock(each.time)}  {each.message}" for each in deployment.state().events[-SHOWN_EVENTS:]]
    return earlier + ("\n\nWhat the supervisor saw last:" if events else "") + "".join(events)


def _paragraphs(found: Explanation, hint: str) -> Iterator[str]:
    if found.first_error is None:
        yield f"The log shows no error.{hint}"
    else:
        source = "" if found.rank is None else f", from rank {found.rank}"
        yield "\n  | ".join([f"The first error{source}:", *found.lines])
        if not any(finding.evidence in found.lines for finding in found.findings):
            yield "It is not one that sparkgap knows."
    for finding in found.findings:
        evidence = "" if finding.evidence in found.lines else f"| {finding.evidence}"
        yield f"{finding.severity} {finding.id}: {SparkgapError(finding.message, detail=evidence, fix=finding.fix)}"


def _lines(path: Path) -> Iterator[tuple[int | None, str]]:
    try:
        with path.open("rb") as raw:
            if "\0" in decode(start := raw.peek(512)[:512]):
                raise SparkgapError(f"{path} is not text.", fix="name a log file; unpack it first if it is compressed.")
            text, at_start = io.TextIOWrapper(raw, json.detect_encoding(start), errors="replace"), True
            while piece := text.readline(LONGEST_LINE):
                if at_start:  # The rest of a very long line is passed over.
                    line = ESCAPES.sub("", piece.rstrip()).replace("\xa0", " ")  # as copied from a web page
                    yield (int(own[1]), line[own.end() :]) if (own := OWN_PREFIX.match(line)) else (None, line)
                at_start = piece.endswith("\n")
    except OSError as error:
        raise SparkgapError(f"{path}: {error.strerror}.", fix="name a log file that you may read.") from error

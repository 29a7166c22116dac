"""Finds the error that came first in a log, which is seldom the loudest or the last, and says what is known of it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from sparkgap.checks.error_lines import OF_ROLE, Weight, exception, is_heading, weigh
from sparkgap.checks.known_errors import finding, recognise, role_of
from sparkgap.checks.log_lines import Line, parse
from sparkgap.core.finding import Finding
from sparkgap.core.value import Value

TRACEBACK = re.compile(r"Traceback \(most recent call last\)|^Traceback")
FRAME = re.compile(r'\s*File "')
# What introduces a traceback that the program then lives with.
TOLERATED = re.compile(r"but failed to import|^Exception ignored")
TIMEOUT = re.compile(r"(?i)time[d -]*out")
SENTENCE = re.compile(r"[^\W\d]\W++\w")
MORE_LINES = 3
# A failure that healthy logs have too counts only if no more lines than these follow it, or another error does.
NEAR_THE_END = 15
MOST_PROCESSES = 1000


class Explanation(Value):
    first_error: str | None = None
    rank: int | None = None
    lines: list[str] = []  # the first error, with the rest of its message
    findings: list[Finding] = []


@dataclass
class _Error:
    rank: int | None
    lines: list[str]
    telling: str  # the one of those lines that says what is wrong
    known: str | None
    weight: Weight
    room: int = 0  # how many more lines may belong to its message
    # While it is only a heading: the weight that it gets once a line has said what is wrong.
    promised: Weight | None = None
    last_line: int = 0  # of a doubtful error: the log must have ended by this one

    def go_on(self, line: Line, known: str | None) -> None:
        self.lines.append(line.whole)
        self.room -= 1
        # Pydantic names the field first, and indents the reason under it.
        is_name = "validation error" in self.lines[0] and not (line.text.startswith(" ") or "[type=" in line.text)
        if self.promised and SENTENCE.search(line.text) and not (is_name or is_heading(line.text)):
            self.telling, self.known = line.whole, known or self.known
            self.weight = max(self.promised, OF_ROLE.get(role_of(self.known) or "", self.promised))
            self.promised = None
        self.known = self.known or known


@dataclass
class _Process:
    """Processes write into one log at once, so each has its own place in a traceback."""

    before: Line | None = None  # the last line that was no part of a traceback
    in_traceback: bool = False
    after_frame: bool = False
    last: _Error | None = None
    lines_since: int = 0


@dataclass
class _LogReader:
    """Takes a log line by line, and keeps the errors that may have come first."""

    processes: dict[tuple[int | None, str], _Process] = field(default_factory=dict)
    suspects: list[_Error] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)
    hardware: _Error | None = None
    doubtful: list[_Error] = field(default_factory=list)  # those that stand near one another, last in the log
    count: int = 0

    @property
    def first(self) -> _Error | None:
        doubtful = [each for each in self.doubtful if self.suspects or self.count <= self.doubtful[-1].last_line]
        first = min([*self.suspects, *doubtful], key=lambda each: each.weight, default=None)
        # The kernel's log is often pasted after the engine's, which saw only that a step never ended.
        return self.hardware if first and self.hardware and TIMEOUT.search(first.telling) else first

    def read(self, rank: int | None, line: Line) -> None:
        if not line.text.strip(" \t^~") or line.text.startswith(("│", "╭", "╰")):  # rich draws a box around the code
            return
        if len(self.processes) > MOST_PROCESSES:
            self.processes.clear()
        process, self.count = self.processes.setdefault((rank, line.writer), _Process()), self.count + 1
        process.lines_since += 1
        raised = exception(line, in_traceback=process.in_traceback)
        if role_of(known := recognise(line.whole, raised=bool(raised))) == "warning":
            self.warnings.setdefault(known or "", line.whole)
        if self._is_frame(line, process, raised=bool(raised)) or self._goes_on(
            line, known, process, raised=bool(raised)
        ):
            return
        if weight := weigh(line, raised, role_of(known)):
            self._keep(_new_error(rank, line, known, weight), process, raised=bool(raised))
        if not line.text.startswith(" "):
            process.before, process.in_traceback = line, False

    def _is_frame(self, line: Line, process: _Process, *, raised: bool) -> bool:
        """Whether it is a traceback's own line, or the code that it quotes, whose indent a web page may have lost."""
        is_code, process.after_frame = process.after_frame and not raised, bool(FRAME.match(line.text))
        if TRACEBACK.search(line.text) or process.after_frame:
            if (last := process.last) and process.lines_since == 1 and last.weight == Weight.PLAIN:
                last.weight = Weight.HEADING
            if last:
                last.room = 0
            process.in_traceback = True
            return True
        return is_code and bool(re.match(r"\s|raise |return |assert |[\w.]+(\(| = )", line.text))

    def _goes_on(self, line: Line, known: str | None, process: _Process, *, raised: bool) -> bool:
        """Whether it belongs to the error before it."""
        last = process.last if process.lines_since <= MORE_LINES + 1 else None
        if line.text.startswith(("During handling of the above", "The above exception")):
            if last and line.text.startswith("During"):
                last.weight, last.promised, last.room = max(last.weight, Weight.HANDLED), None, 0
        elif last and line.text.strip() == "Last error:":  # NCCL's reason comes after two lines of generalities.
            last.lines.append(line.whole)
            last.promised, last.room = last.weight, 1
        elif last and last.room and not (raised or line.is_quiet):
            last.go_on(line, known)
            process.lines_since = 0
        else:
            return False
        return True

    def _keep(self, error: _Error, process: _Process, *, raised: bool) -> None:
        before = process.before if raised else None
        if before and TOLERATED.search(before.text):
            return
        process.last, process.lines_since = error, 0
        # vLLM would have put the level on each line of a traceback that belonged to the warning.
        if before and before.level.startswith("WARN") and process.in_traceback and before.whole.count("] ") == 0:
            error.weight, error.last_line = max(error.weight, Weight.HANDLED), self.count + MORE_LINES
        elif Weight.PLAIN in (error.weight, error.promised):
            error.last_line = self.count + NEAR_THE_END
        if error.last_line:
            is_near = self.doubtful and self.count <= self.doubtful[-1].last_line
            self.doubtful = [*self.doubtful[:20], error] if is_near else [error]
            return
        if role_of(error.known) == "hardware":
            self.hardware = self.hardware or error
        # The newest few may yet turn out weaker; of the rest, only the strongest can be blamed.
        if len(self.suspects) > 20:
            self.suspects[:10] = [min(self.suspects[:10], key=lambda each: each.weight)]
        self.suspects.append(error)


def _new_error(rank: int | None, line: Line, known: str | None, weight: Weight) -> _Error:
    error, text = _Error(rank, [line.whole], line.whole, known, weight), line.text.rstrip()
    if weight < Weight.WRAPPER and (is_heading(text) or text.endswith(":")):
        error.room = MORE_LINES
        if is_heading(text) and not (known and role_of(known) == "cause"):
            error.weight, error.promised = max(weight, Weight.HEADING), weight
    return error


def explain(lines: Iterable[tuple[int | None, str]]) -> Explanation:
    """`lines` are ranks and their text, in order of time. Memory does not grow with their number."""
    reader = _LogReader()
    for rank, line in lines:
        reader.read(rank, parse(line))
    if (first := reader.first) is None:
        return Explanation(findings=[finding(name, line) for name, line in reader.warnings.items()])
    evidence = ({first.known: first.telling} if first.known else {}) | reader.warnings
    findings = [finding(name, line) for name, line in evidence.items()]
    return Explanation(first_error=first.telling, rank=first.rank, lines=first.lines, findings=findings)

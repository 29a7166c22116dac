"""Finds the error that came first in a log, which is seldom the loudest or the last, and says what is known of it."""

import functools
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sparkgap.core.finding import Finding, Severity
from sparkgap.core.value import Value

# What journald, Compose and a container's runtime put before a line; then the process and the logger of an engine.
PREFIX = re.compile(
    r"(?P<service>[\w.-]{1,64} +\| )?(?:\d{4}-\d\d-\d\dT\S+ |[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d )?"
    r"(?:\S+ \S+\[\d+\]: )?"
    r"(?P<process>(?:\(\S+ pid=\d+(?:, ip=\S+)?\) |\[rank\d+\]: ?){0,3})(?:\[\d{4}-\d\d-\d\d [^]]*\] )?"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:.]+ \[[^]]*\] ?)?"
)
EXCEPTION = re.compile(r"(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception)(?:: ?(?P<words>.*)|$)")
# The last line of a traceback may name any class.
ANY_CLASS = re.compile(r"(?!KeyboardInterrupt|SystemExit)(?:\w+\.)*[A-Z][a-z]+[A-Z]\w*: (?P<words>.*)")
# Other exceptions with no message are how a wait ends.
TELLING_ALONE = ("AssertionError", "NotImplementedError", "MemoryError")
COMPLAINT = re.compile(
    r"(?:[\w./ -]{1,40}: |thread \d+ )?(?:error|ERROR|fatal|FATAL|panic): +\S|Fatal Python|what\(\): "
    r"|(?:\S+: line \d+: +\d+ )?(?:Segmentation fault|Illegal instruction|Bus error|Killed(?:$|  ))"
    r"|\S+: error while loading shared libraries"
)
# What introduces a traceback that the program then lives with.
TOLERATED = re.compile(r"but failed to import|^Exception ignored|^(?P<warning>(\S+ )?WARNING\b)")
SUPERSEDED = "During handling of the above exception"
MORE_LINES = 3
MOST_PROCESSES = 1000


class KnownError(Value):
    role: Literal["cause", "echo", "warning"] = "cause"
    signs: list[str]
    only_raised: bool = False
    message: str
    fix: str


class Explanation(Value):
    first_error: str | None = None
    rank: int | None = None
    lines: list[str] = []  # the first error, with the rest of its message
    findings: list[Finding] = []


@functools.cache
def known_errors() -> dict[str, KnownError]:
    table = tomllib.loads(Path(__file__).with_name("known_errors.toml").read_text(encoding="utf-8"))
    return {name: KnownError.model_validate(entry) for name, entry in table.items()}


@functools.cache
def _signs() -> list[tuple[str, str]]:
    return [(sign, name) for name, known in known_errors().items() for sign in known.signs]


def _recognise(text: str) -> str | None:
    for sign, name in _signs():
        if sign in text and (not known_errors()[name].only_raised or EXCEPTION.match(text)):
            return name
    return None


@dataclass
class _Error:
    rank: int | None
    lines: list[str]
    known: str | None
    has_words: bool
    goes_on: bool  # its message continues on the next lines
    superseded: bool = False

    @property
    def weakness(self) -> int:
        """Among errors of equal weakness, the earliest is blamed."""
        role = known_errors()[self.known].role if self.known else "cause"
        return 4 if self.superseded else 3 if not self.has_words else ["cause", "echo", "warning"].index(role)


@dataclass
class _Process:
    """Processes write into one log at once, so each has its own place in a traceback."""

    tolerated: re.Match[str] | None = None
    in_traceback: bool = False
    last: _Error | None = None


@dataclass
class _LogReader:
    """Takes a log line by line, and keeps the errors that may have come first."""

    processes: dict[tuple[int | None, str], _Process] = field(default_factory=dict)
    suspects: list[_Error] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)
    # An exception after a mere warning, which may have had nothing to do with it, and the lines that have come since.
    doubted: _Error | None = None
    lines_since: int = 0

    @property
    def first(self) -> _Error | None:
        last_words = self.doubted if self.lines_since <= MORE_LINES else None
        return min(self.suspects, key=lambda each: each.weakness, default=last_words)

    def read(self, rank: int | None, line: str) -> None:
        prefix = PREFIX.match(line)
        assert prefix  # It may be empty.
        if not (text := line[prefix.end() :]).strip():
            return
        if len(self.processes) > MOST_PROCESSES:
            self.processes.clear()
        process = self.processes.setdefault((rank, f"{prefix['service']}{prefix['process']}"), _Process())
        self.lines_since += 1
        text = text.lstrip() if text.startswith("  what(): ") else text  # of a C++ exception
        known, last, process.last = _recognise(text), process.last, None
        if known and known_errors()[known].role == "warning":
            self.warnings.setdefault(known, line)
        if last and text.startswith(SUPERSEDED):
            last.superseded = True
        elif last and last.goes_on and len(last.lines) <= MORE_LINES and not text.startswith("Traceback"):
            last.lines.append(line)
            last.known, process.last = last.known or known, last
        elif text.startswith("Traceback"):
            process.in_traceback = True
        elif not text.startswith((" ", "During handling", "The above exception")):
            # What an engine logs at these levels it lives with, and it may be quoting a prompt.
            if prefix["level"] not in ("DEBUG", "INFO", "WARNING"):
                process.last = self._error(rank, line, text, known, process)
            process.tolerated, process.in_traceback = TOLERATED.search(text), False

    def _error(self, rank: int | None, line: str, text: str, known: str | None, process: _Process) -> _Error | None:
        raised = EXCEPTION.match(text) or (ANY_CLASS.match(text) if process.in_traceback else None)
        fatal = known and known_errors()[known].role != "warning"
        if not (raised or fatal or COMPLAINT.match(text)):
            return None
        goes_on = text.rstrip().endswith(":") or bool(re.search(r"validation errors? for", text))
        has_words = not raised or bool(raised["words"]) or text.startswith(TELLING_ALONE)
        error = _Error(rank, [line], known, has_words, goes_on)
        if raised and process.tolerated:
            if process.tolerated["warning"]:
                self.doubted, self.lines_since = error, 0
            return None
        # The newest few may yet turn out weaker; of the rest, only the strongest can be blamed.
        if len(self.suspects) > 20:
            self.suspects[:10] = [min(self.suspects[:10], key=lambda each: each.weakness)]
        self.suspects.append(error)
        return error


def explain(lines: Iterable[tuple[int | None, str]]) -> Explanation:
    """`lines` are ranks and their text, in order of time. Memory does not grow with their number."""
    reader = _LogReader()
    for rank, line in lines:
        reader.read(rank, line)
    if (first := reader.first) is None:
        return Explanation(findings=[_finding(name, line) for name, line in reader.warnings.items()])
    # A validation error's own line is only a heading.
    telling = first.lines[1] if "validation error" in first.lines[0] and first.lines[1:] else first.lines[0]
    evidence = ({first.known: telling} if first.known else {}) | reader.warnings
    findings = [_finding(name, line) for name, line in evidence.items()]
    return Explanation(first_error=telling, rank=first.rank, lines=first.lines, findings=findings)


def _finding(name: str, line: str) -> Finding:
    known = known_errors()[name]
    severity: Severity = "warning" if known.role == "warning" else "error"
    return Finding(id=name, severity=severity, message=known.message, fix=known.fix, evidence=line)

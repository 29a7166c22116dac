"""Takes a log line apart: who wrote it, at what level, and what it says."""

import re
from typing import NamedTuple

LEVEL = r"DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL"
DATE = r"(?:\d{4}[-/])?\d\d[-/]\d\d[T\ _-]|(?:[A-Z][a-z]{2}\ ){1,2}[\ \d]\d\ "
CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|\ ?[+-]\d\d:?\d\d|\ UTC)?"
# Launchers, journald, runtimes and loggers each add something in front, in any order. A piece takes one space with it,
# so that a traceback keeps its indent.
PIECE = re.compile(
    rf"""(?:{DATE})?{CLOCK}:?(?:\ +[|-](?=\ ))?(?:\ |$)
    | \[(?P<bracketed>{LEVEL})\ *\]:?(?:\ |$)
    | (?P<level>{LEVEL})(?::[\w.]+:(?!\ )|:\ +|\ +[|-]\ |:?$|\ )
    | \[?(?P<initial>[IWEF])\d{{3,4}}\ [^]]{{0,200}}\]\ ?  # glog
    | \d+(?:\.\d+){{3}}\ (?P<letter>[IWE])\   # llama.cpp
    | \[(?:[^]]{{0,40}}\d:\d\d[^]]{{0,60}}|[\ \d]+\.\d+|[\w./-]+:\d+)\]:?\ ?  # a time, or a place in the code
    | (?:[\w./-]+\.py:\d+\ --?|[\w.]+\ -(?=\ (?:{LEVEL})\ ))\ ?  # a logger's name
    | (?:std(?:out|err)\ F|\#\d+\ [\d.]+|\d+\.\d{{3}}|E\ \ |>|\ *[|+])(?:\ |$)  # Kubernetes, BuildKit, pytest, quotes
    | (?P<writer>
        \([^()]{{0,80}}pid=\d+[^()]{{0,60}}\)\ ?
        | \[[\w@.,:/=\ -]{{1,80}}\](?:<std(?:out|err)>)?:?\ ?
        | [\w.-]{{1,64}}\ +\|(?:\ |$)
        | (?:[\w.-]{{1,64}}\ )?(?:[\w@./-]{{1,64}}\[\d+\]|kernel):(?:\ |$)
    )
    | (?!(?:error|fatal|panic|warning|usage|note):|[\w.]*(?:Error|Exception|\.[A-Z]\w*):)
        (?P<label>(?:NVRM|[a-z0-9./])[\w@./+-]{{0,99}}):(?:\ |$)""",
    re.VERBOSE,
)
HOST = re.compile(r"[a-z0-9@.-]+")  # and not a function, which names itself in the same way
MOST_PIECES = 10
INITIALS = {"I": "INFO", "W": "WARNING", "E": "ERROR", "F": "FATAL"}


class Line(NamedTuple):
    whole: str
    text: str  # without the prefixes
    writer: str  # the same for all lines of one process
    level: str
    labelled: bool  # It starts with `name: `, which is a tool's name, or a host's as pdsh writes it.
    native: bool  # It is from the logger of a C++ library.

    @property
    def is_quiet(self) -> bool:
        return self.level.startswith(("DEBUG", "INFO", "WARN"))


def parse(line: str) -> Line:
    position, writer, level, labelled, native = 0, "", "", False, False
    for _ in range(MOST_PIECES):
        if not (piece := PIECE.match(line, position)):
            break
        position, labelled, native = piece.end(), labelled or bool(piece["label"]), native or bool(piece["initial"])
        host = piece["label"] if HOST.fullmatch(piece["label"] or "") else ""
        writer += "" if level else piece["writer"] or host
        level = level or piece["level"] or piece["bracketed"] or INITIALS.get(piece["initial"] or piece["letter"], "")
    return Line(line, line[position:], "".join(writer.split()), level, labelled, native)

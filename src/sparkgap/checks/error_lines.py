"""Tells whether one line of a log reports an error, and how much it says of why."""

import re
from enum import IntEnum, auto

from sparkgap.checks.known_errors import Role
from sparkgap.checks.log_lines import Line


class Weight(IntEnum):
    """The lowest is blamed. Among equals it is the earliest."""

    CAUSE = auto()
    LIKELY = auto()  # an exception behind a prefix that is not known, or NCCL's own complaint
    ECHO = auto()  # It follows from a failure elsewhere.
    HANDLED = auto()  # Another exception took its place.
    PLAIN = auto()  # a tool's or a logger's line with words of failure, as healthy logs have too
    WRAPPER = auto()  # It says only that something else failed.
    SURVIVED = auto()
    HEADING = auto()  # It announces an error, and does not name it.
    WORDLESS = auto()  # an exception with no message, which is how a wait ends


OF_ROLE = {"echo": Weight.ECHO, "wrapper": Weight.WRAPPER, "warning": Weight.SURVIVED}
EXCEPTION = re.compile(r"\s*(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception)(?:\([\w.]+\))?(?:: ?(?P<words>.*)|$)")
# The last line of a traceback may name any class.
ANY_CLASS = re.compile(r"(?!KeyboardInterrupt|SystemExit)(?:\w+\.)*[A-Z][a-z]+[A-Z]\w*: (?P<words>.*)")
TELLING_ALONE = ("AssertionError", "NotImplementedError", "MemoryError")
INSIDE = re.compile(r"\b(?:[A-Z]\w{0,60}(?:Error|Exception)|Exception): +\S| NCCL WARN ")
COMPLAINT = re.compile(
    r"(?:[\w./ -]{1,40}: |\S{1,300}: |thread \d+ )?(?:(?:fatal )?error|ERROR|fatal|FATAL|panic): +\S"
    r"|[a-z]+ (?:fatal|error) *: +\S|Fatal Python|\s*what\(\): "
    r"|thread '.{1,80}' .{0,20}panicked at |Error response from daemon: "
    r"|(?:line \d+: +\d+ )?(?:Segmentation fault|Illegal instruction|Bus error|Killed(?:$|  ))"
    r"|error while loading shared libraries|\S.{0,600}\bAssertion `.+` failed"
)
FAILURE = re.compile(
    r"(?i)\b(?:fail(?:ed|ure|s)?|errors?|cannot|can't|could ?n[o']t|unable|denied|refused|invalid|unknown|unsupported"
    r"|unreachable|unauthorized|timed out|missing|no (?:such|route|space)|not (?:\w+ed|found|exist|enough)|out of)\b"
)
PLAIN_FAILURE = re.compile(
    r"^(?:Failed|Cannot|Could not|Unable|Error|No such|Permission denied)\b| FAILED | level=(?:error|fatal) "
)
HARMLESS = re.compile(
    r"(?i)\b(?:debug|info|ignor\w+|skip\w*|fall(?:ing|s)? ?back|retry\w*)\b|warn(?:ing)?\b(?<!NCCL WARN)"
)
WRAPS = re.compile(
    r"(?i)(?:see|check) (?:the )?(?:stack ?trace|root cause|above|previous|logs?\b)|returned non-zero exit"
    r"|exited with|sub-exception|ChildFailedError|Ninja build failed|Error building extension|failed to start\.$"
    r"|encountered (?:a fatal error|an issue)|hit an exception|Exception in \w|^terminate called"
    r"|Main process exited|Failed with result|^Failed to start [\w@.-]+\.service"
)


def exception(line: Line, *, in_traceback: bool) -> re.Match[str] | None:
    return EXCEPTION.match(line.text) or (ANY_CLASS.match(line.text) if in_traceback else None)


def weigh(line: Line, raised: re.Match[str] | None, role: Role | None) -> Weight | None:
    """Returns None for a line that reports no error."""
    # What an engine logs at these levels it lives with, and it may be quoting a prompt. PyTorch's warnings of a lost
    # peer are often all that a rank says.
    if line.is_quiet and not (line.native and role == "echo"):
        return None
    text, indented = line.text, line.text.startswith((" ", "\t"))
    if raised and not (raised["words"] or text.lstrip().startswith(TELLING_ALONE) or text.endswith(":")):
        return None if indented else Weight.WORDLESS
    if raised or (role not in (None, "warning") and not indented) or COMPLAINT.match(text):
        weight = Weight.LIKELY if raised and indented else Weight.CAUSE
    elif (indented and " FAILED " not in text) or HARMLESS.search(line.whole):
        return None
    elif INSIDE.search(text):
        weight = Weight.LIKELY
    elif WRAPS.search(text) or PLAIN_FAILURE.search(text) or ((line.level or line.labelled) and FAILURE.search(text)):
        weight = Weight.PLAIN
    else:
        return None
    if (wraps := WRAPS.search(text)) and not role:
        return Weight.WRAPPER if raised else Weight.HEADING
    # A wrapper that quotes a known cause still comes after that cause's own line.
    return max(weight, OF_ROLE.get(role or "", Weight.LIKELY if wraps else weight))


def is_heading(text: str) -> bool:
    """Whether what is wrong comes only in the lines that follow."""
    return bool(re.search(r"validation errors? for \S+(\[.*\])?$", text)) or (text.endswith(":") and ". " not in text)

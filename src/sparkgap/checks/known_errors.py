"""The errors that `explain` knows, from known_errors.toml."""

import functools
import tomllib
from pathlib import Path
from typing import Literal

from sparkgap.core.finding import Finding, Severity
from sparkgap.core.value import Value

Role = Literal["cause", "hardware", "echo", "wrapper", "warning"]


class KnownError(Value):
    role: Role = "cause"
    signs: list[str]
    only_raised: bool = False
    message: str
    fix: str


@functools.cache
def known_errors() -> dict[str, KnownError]:
    table = tomllib.loads(Path(__file__).with_name("known_errors.toml").read_text(encoding="utf-8"))
    return {name: KnownError.model_validate(entry) for name, entry in table.items()}


@functools.cache
def _signs() -> list[tuple[str, str]]:
    return [(sign, name) for name, known in known_errors().items() for sign in known.signs]


def recognise(line: str, *, raised: bool) -> str | None:
    """Returns the id of the first entry that has a sign in the line."""
    for sign, name in _signs():
        if sign in line and (raised or not known_errors()[name].only_raised):
            return name
    return None


def role_of(name: str | None) -> Role | None:
    return known_errors()[name].role if name else None


def finding(name: str, line: str) -> Finding:
    known = known_errors()[name]
    severity: Severity = "warning" if known.role == "warning" else "error"
    return Finding(id=name, severity=severity, message=known.message, fix=known.fix, evidence=line)

"""Which rules there are, and which findings they give.

host_rule = RuleSet[[Host]]()

@host_rule("swap-is-on", engines=[Vllm])
def swap(host: Host) -> Iterator[Finding]: ...
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from sparkgap.core.finding import Finding
from sparkgap.engines import ENGINES
from sparkgap.engines.base import Engine

P = ParamSpec("P")
R = TypeVar("R")

# Every id that has been declared, and whether its error should suggest a waiver.
SUGGESTS_WAIVER: dict[str, bool] = {}


def declare(id: str, *, waiver_helps: bool = True) -> str:
    """Declares a finding's id, and returns it. A rule's decorator does this for the rule."""
    SUGGESTS_WAIVER[id] = waiver_helps
    return id


@dataclass(frozen=True)
class Rule(Generic[P]):
    function: Callable[P, Any]
    ids: list[str]
    engines: tuple[type[Engine], ...]  # empty: every engine

    def checked(self, finding: Finding) -> Finding:
        """An id that the rule does not declare fails the tests. A user still gets the finding."""
        if finding.id not in self.ids:
            warnings.warn(f"Undeclared finding id {finding.id}, from {self.function.__name__}", stacklevel=2)
        return finding


class RuleSet(Generic[P]):
    """The rules that take the arguments `P`. They run in the order in which they are defined."""

    def __init__(self) -> None:
        self.rules: list[Rule[P]] = []

    def __call__(
        self, *ids: str, engines: Sequence[type[Engine]] = (), waiver_helps: bool = True
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Registers a rule that gives findings with these ids. With `engines`, it runs only for those."""

        def register(function: Callable[P, R]) -> Callable[P, R]:
            declared = [declare(id, waiver_helps=waiver_helps) for id in ids]
            self.rules.append(Rule(function, declared, tuple(engines)))
            return function

        return register

    def for_engine(self, engine: str) -> list[Rule[P]]:
        return [rule for rule in self.rules if not rule.engines or isinstance(ENGINES.get(engine), rule.engines)]

    def run(self, engine: str, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Finding]:
        """What the rules for the engine of that name find."""
        for rule in self.for_engine(engine):
            yield from map(rule.checked, rule.function(*args, **kwargs))

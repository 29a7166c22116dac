"""What a rehearsal found."""

import shlex
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from sparkgap.core.errors import SparkgapError
from sparkgap.recipes.fallback import StepName
from sparkgap.recipes.setting import Scalar
from sparkgap.recipes.words import render

Result = Literal["pass", "fail", "skip"]


@dataclass(frozen=True)
class Step:
    name: StepName
    result: Result
    seconds: float
    detail: str  # what was seen, or why not


@dataclass(frozen=True)
class Failure:
    step: StepName
    error: SparkgapError
    certain: bool  # The real model would meet it too.


@dataclass(frozen=True)
class Rehearsal:
    result: Result
    reason: str = ""  # why it was skipped, or else the first failure
    steps: list[Step] = field(default_factory=list)
    settings: dict[str, Scalar] = field(default_factory=dict)  # the fallbacks with which it got that far
    failure: Failure | None = None  # of the launch as it was asked for, even if `settings` cure it

    @property
    def is_cured(self) -> bool:
        return bool(self.settings) and self.result != "fail"

    def as_text(self) -> str:
        rows = [f"  {s.result}  {s.name:<11} {s.seconds:6.1f} s  {s.detail.splitlines()[0]}" for s in self.steps]
        with_settings = f" with {assignments(self.settings)}" if self.settings else ""
        verdict = {"pass": "passed", "fail": "failed", "skip": "could not try the engine"}[self.result]
        why = [self.reason] if self.result == "skip" else []
        return "\n".join([f"The rehearsal {verdict}{with_settings}.", *rows, *why])

    def as_json(self) -> dict[str, Any]:
        steps = [asdict(step) for step in self.steps]
        return {"result": self.result, "reason": self.reason, "steps": steps, "settings": self.settings}


def assignments(settings: dict[str, Scalar], between: str = " ") -> str:
    return between.join(shlex.quote(f"{name}={render(value)}") for name, value in settings.items())

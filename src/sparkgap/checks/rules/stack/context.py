"""What a stack rule is given: what the probe saw, and the launch that it is checked for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sparkgap.checks.rules.registry import RuleSet
from sparkgap.core.finding import Finding, Severity
from sparkgap.core.value import Value
from sparkgap.engines import ENGINES
from sparkgap.engines.base import Engine
from sparkgap.engines.options import Options
from sparkgap.node.stack import Probe
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey

# Container options that can put other code, or another PATH, in front of the image's.
ALTERING_OPTION = re.compile(r"-[vew]|--(volume|mount|env|workdir)")


class MissingName(Value):
    name: str
    file: str
    line: int
    at_import: bool
    alike: list[str]


class OverlongCall(Value):
    name: str
    given: int
    takes: int


class ModelCode(Value):
    known: bool
    files: list[str]
    absent_parts: list[str]
    wrapper_lacks_drafting: bool


class EngineCode(Value):
    flags: frozenset[str]
    backends: dict[str, list[str]]
    pins: dict[str, str]
    missing_names: list[MissingName]
    gpu_targets: list[str]
    overlong_calls: list[OverlongCall]
    draft_rules: list[str]
    model: ModelCode | None

    @property
    def is_whole(self) -> bool:
        """Whether its parser was seen. If not, a flag or a model that was not seen proves nothing."""
        return {"--port", "--served-model-name", "--trust-remote-code"} <= self.flags


class Stack(Value):
    folders: list[str] = []
    versions: dict[str, str] = {}
    torch_cuda: str = ""
    engines: dict[str, EngineCode] = {}
    declared_flags: dict[str, list[str]] = {}  # by a program that can list them, with the values that it takes
    compilers: list[str] | None = None  # those of nvcc and ninja that it has; not known of a mere folder
    has_program: bool = True
    wrapped: bool = False  # The program is a shell script, which may lead to other packages.


@dataclass(frozen=True)
class StackContext:
    survey: Survey
    plan: Plan
    probe: Probe
    config: Mapping[str, Any]
    architecture: str
    drivers: Sequence[str] = ()
    folder: Path | None = None

    @cached_property
    def stack(self) -> Stack:
        return Stack.model_validate(self.probe.stack)

    @property
    def engine(self) -> Engine:
        return ENGINES[self.plan.recipe.engine]

    @property
    def package(self) -> str:
        return self.engine.package or self.engine.name

    @property
    def code(self) -> EngineCode | None:
        """What the probe read of the recipe's engine, if it found that package."""
        return self.stack.engines.get(self.package)

    @property
    def subject(self) -> str:
        return str(self.folder or self.plan.ranks[0].image or "the engine's environment")

    @property
    def on_spark(self) -> bool:
        return self.survey.nodes[0].is_spark

    @cached_property
    def options(self) -> Options:
        return self.plan.ranks[0].options

    @property
    def is_altered(self) -> bool:
        recipe = self.plan.recipe
        mounts_code = bool(recipe.docker_image and "PYTHONPATH" in recipe.env)
        changes_code = mounts_code or any(mod.at_start for mod in self.plan.mods)
        return changes_code or recipe.keep_entrypoint or any(map(ALTERING_OPTION.match, recipe.container_options))

    @property
    def starts_engine_itself(self) -> bool:
        engine, (program, *words) = self.package, self.plan.ranks[0].argv
        as_module = words[:1] == ["-m"] and "".join(words[1:2]).startswith(f"{engine}.")
        return (Path(program).name == engine or as_module) and not self.stack.wrapped

    def severity(self, certain: bool = True) -> Severity:
        """An error needs the code that was read to be the code that will run."""
        as_read = bool(self.folder) or (self.starts_engine_itself and not self.is_altered)
        return "error" if certain and as_read else "warning"

    def named(self, package: str) -> str:
        return f"{package} {self.stack.versions.get(package, '')}".strip()

    def release(self, package: str) -> tuple[int, ...]:
        """Empty if it is unknown, as for a build that calls itself 0.0.0 or 0.1.dev."""
        found = re.match(r"(?!0\.0\.0)(\d+)\.(\d+)\.(\d+)", self.stack.versions.get(package, ""))
        return tuple(map(int, found.groups())) if found else ()

    def finding(self, id: str, severity: Severity, cause: str, *, fix: str, evidence: str = "") -> Finding:
        return Finding(id=id, severity=severity, message=f"In {self.subject}, {cause}", fix=fix, evidence=evidence)


stack_rule = RuleSet[[StackContext]]()

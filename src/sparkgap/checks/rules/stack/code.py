"""Rules about whether the engine fits the recipe's flags, its own compiled kernels and its kernel libraries."""

import difflib
import re
from collections.abc import Collection, Iterator

from sparkgap.checks.rules.stack.case import EngineCode, MissingName, StackContext
from sparkgap.core.finding import Finding

MOST_SHOWN = 8
# Operators that every step of a model calls, by the `scoring_func` of its router.
OPERATOR_OF_ROUTER = {"sqrtsoftplus": "topk_softplus_sqrt"}
SAME_DATE = "install the engine and its kernel libraries at versions that were released together."


def may_have(known: Collection[str], flag: str) -> bool:
    """argparse takes the start of a flag, and the engines make `--no-` and `--disable-` twins of a switch."""
    bare = re.sub(r"^--(no-)?(enable-|disable-)?", "", flag)
    starts = (flag, f"--{bare}", f"--enable-{bare}", f"--disable-{bare}") if flag != f"--{bare}" else flag
    return flag in known or any(each.startswith(starts) for each in known)


def _flags(case: StackContext) -> Iterator[Finding]:
    if not (case.engine and case.engine.is_whole and (case.starts_engine_itself or case.folder)):
        return
    known = case.engine.flags
    given = dict.fromkeys(each.where.partition(".")[0] for each in case.options.flags)
    for flag in (flag for flag in given if re.fullmatch(r"--[\w-]+", flag)):
        if not may_have(known, flag):
            close = difflib.get_close_matches(flag, known, 1, 0.85)
            yield case.finding(
                "unknown-flag",
                case.severity(),
                f"{case.named(case.plan.recipe.engine)} has no flag {flag}.",
                fix=f"did you mean {close[0]}?"
                if close
                else "remove it, or use the build that the recipe was made for.",
            )


def _declared_flags(case: StackContext) -> Iterator[Finding]:
    declared = case.stack.declared_flags
    for flag, value in case.options.flags if "--port" in declared else []:
        fix = "leave out the setting that gives it, or name a later build with the `image` setting."
        if flag not in declared and flag.replace("--no-", "--", 1) not in declared:
            yield case.finding("unknown-flag", "error", f"the server has no flag {flag}.", fix=fix)
        elif value and (values := declared.get(flag)) and value not in values:
            cause = f"the server does not take {value} for {flag}."
            yield case.finding("value-out-of-range", "error", cause, fix=f"use one of: {', '.join(values)}.")


def _backends(case: StackContext) -> Iterator[Finding]:
    """Only a warning, since a plugin may add a choice."""
    for flag, value in case.options.flags if case.engine else []:
        choices = case.engine.backends.get(flag.replace("-", "")) if case.engine else None
        if choices and value and value.lower().replace("-", "_") not in {c.lower().replace("-", "_") for c in choices}:
            yield case.finding(
                "unknown-backend",
                "warning",
                f"{case.named(case.plan.recipe.engine)} does not list {value} for {flag}.",
                evidence=f"It lists: {', '.join(dict.fromkeys(choices))}.",
                fix="use one of those, or the fork that the recipe was made for.",
            )


def _missing_names(case: StackContext) -> Iterator[Finding]:
    for name, engine in case.stack.engines.items():
        if not case.folder and case.engine and engine is not case.engine:
            continue
        by_library: dict[str, list[MissingName]] = {}
        for missing in engine.missing_names:
            by_library.setdefault(missing.name.partition(".")[0], []).append(missing)
        for library, names in by_library.items():
            # What its makers pinned works, whatever lies in code that nobody runs.
            if not (pin := engine.pins.get(library)) or pin != case.stack.versions.get(library):
                yield _missing_from(case, name, engine, library, names)


def _missing_from(case: StackContext, name: str, engine: EngineCode, library: str, names: list[MissingName]) -> Finding:
    reached = [each for each in names if _is_reached(case, engine, each)]
    first = list({each.name: each for each in reversed([*reached, *names])}.values())[::-1]
    lines = [
        f"{each.file}:{each.line} needs {each.name}" + (f"; it has {_alike(each)}" if each.alike else "")
        for each in first[:MOST_SHOWN]
    ]
    more = f", and {len(first) - 1} more" if first[1:] else ""
    pinned = f"install {library} {pin}, which this {name} asks for." if (pin := engine.pins.get(library)) else SAME_DATE
    return case.finding(
        "missing-symbol",
        case.severity(certain=bool(reached)),
        f"{case.named(name)} imports what {case.named(library)} does not define: {first[0].name}{more}.",
        evidence="\n".join(lines),
        fix=f"it may now be {_alike(first[0])}. Change the import, or {pinned}" if first[0].alike else pinned,
    )


def _alike(missing: MissingName) -> str:
    module, split = missing.name.rpartition(".")[0], (each.rpartition(".") for each in missing.alike)
    return " or ".join(name if parent == module else f"{parent}.{name}" for parent, _, name in split)


def _is_reached(case: StackContext, engine: EngineCode, missing: MissingName) -> bool:
    """A folder is judged as a whole. A launch needs its model's imports, and b12x if it turns that on."""
    if case.folder or (missing.at_import and engine.model and missing.file in engine.model.files):
        return True
    by_flag = any("b12x" in each.text.lower() for each in case.options.flags if each.where.endswith("backend"))
    return missing.name.startswith("b12x.") and by_flag


def _operators(case: StackContext) -> Iterator[Finding]:
    for call in case.engine.overlong_calls if case.engine else []:
        yield case.finding(
            "operator-mismatch",
            case.severity(certain=OPERATOR_OF_ROUTER.get(str(case.config.get("scoring_func"))) == call.name),
            f"the engine gives {call.name} {call.given} arguments, and its compiled kernel takes {call.takes}.",
            fix="build the kernels from the same commit as the Python code; do not reuse precompiled ones.",
        )


def _plugin(case: StackContext) -> Iterator[Finding]:
    if case.plan.recipe.plugin and case.plan.recipe.engine == "vllm" and (release := case.release("vllm")):
        from sparkgap_vllm.adapter.version import SUPPORTED

        if ".".join(map(str, release)) not in SUPPORTED:
            cause = f"there is {case.named('vllm')}, and sparkgap's plugin supports {', '.join(SUPPORTED)}."
            yield case.finding("plugin-needs-other-vllm", case.severity(), cause, fix="use the recipe's own image.")


def _cancels(case: StackContext) -> Iterator[Finding]:
    if case.plan.recipe.engine == "sglang" and () < case.release("sglang") <= (0, 5, 19):
        cause = f"{case.named('sglang')} goes on generating for clients that have left."
        yield case.finding("cancel-ignored", "warning", cause, fix="use a build from after 4 September 2026.")


RULES = [_flags, _declared_flags, _backends, _missing_names, _operators, _plugin, _cancels]

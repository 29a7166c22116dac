"""Rules about whether the engine fits the recipe's flags, its own compiled kernels and its kernel libraries."""

import difflib
import re
from collections.abc import Collection, Iterator

from sparkgap.checks.rules.stack.context import EngineCode, MissingName, StackContext, stack_rule
from sparkgap.core.finding import Finding
from sparkgap.engines.sglang import Sglang
from sparkgap.engines.vllm import Vllm
from sparkgap_vllm.adapter.contract import OLDEST, TESTED

MOST_SHOWN = 8
# Operators that every step of a model calls, by the `scoring_func` of its router.
OPERATOR_OF_ROUTER = {"sqrtsoftplus": "topk_softplus_sqrt"}
SAME_DATE = "install the engine and its kernel libraries at versions that were released together."


def may_have(known: Collection[str], flag: str) -> bool:
    """argparse takes the start of a flag, and the engines make `--no-` and `--disable-` twins of a switch."""
    bare = re.sub(r"^--(no-)?(enable-|disable-)?", "", flag)
    starts = (flag, f"--{bare}", f"--enable-{bare}", f"--disable-{bare}") if flag != f"--{bare}" else flag
    return flag in known or any(each.startswith(starts) for each in known)


@stack_rule("unknown-flag")
def _flags(ctx: StackContext) -> Iterator[Finding]:
    if not (ctx.code and ctx.code.is_whole and (ctx.starts_engine_itself or ctx.folder)):
        return
    known = ctx.code.flags
    given = dict.fromkeys(each.name.partition(".")[0] for each in ctx.options.flags)
    for flag in (flag for flag in given if re.fullmatch(r"--[\w-]+", flag)):
        if not may_have(known, flag):
            close = difflib.get_close_matches(flag, known, 1, 0.85)
            yield ctx.finding(
                "unknown-flag",
                ctx.severity(),
                f"{ctx.named(ctx.package)} has no flag {flag}.",
                fix=f"did you mean {close[0]}?"
                if close
                else "remove it, or use the build that the recipe was made for.",
            )


@stack_rule("unknown-flag", "value-out-of-range")
def _declared_flags(ctx: StackContext) -> Iterator[Finding]:
    declared = ctx.stack.declared_flags
    for flag, value in ctx.options.flags if "--port" in declared else []:
        fix = "leave out the setting that gives it, or name a later build with the `image` setting."
        if flag not in declared and flag.replace("--no-", "--", 1) not in declared:
            yield ctx.finding("unknown-flag", "error", f"the server has no flag {flag}.", fix=fix)
        elif value and (values := declared.get(flag)) and value not in values:
            cause = f"the server does not take {value} for {flag}."
            yield ctx.finding("value-out-of-range", "error", cause, fix=f"use one of: {', '.join(values)}.")


@stack_rule("unknown-backend")
def _backends(ctx: StackContext) -> Iterator[Finding]:
    """Only a warning, since a plugin may add a choice."""
    for flag, value in ctx.options.flags if ctx.code else []:
        choices = ctx.code.backends.get(flag.replace("-", "")) if ctx.code else None
        if choices and value and value.lower().replace("-", "_") not in {c.lower().replace("-", "_") for c in choices}:
            yield ctx.finding(
                "unknown-backend",
                "warning",
                f"{ctx.named(ctx.package)} does not list {value} for {flag}.",
                evidence=f"It lists: {', '.join(dict.fromkeys(choices))}.",
                fix="use one of those, or the fork that the recipe was made for.",
            )


@stack_rule("missing-symbol")
def _missing_names(ctx: StackContext) -> Iterator[Finding]:
    for name, engine in ctx.stack.engines.items():
        if not ctx.folder and ctx.code and engine is not ctx.code:
            continue
        by_library: dict[str, list[MissingName]] = {}
        for missing in engine.missing_names:
            by_library.setdefault(missing.name.partition(".")[0], []).append(missing)
        for library, names in by_library.items():
            # What its makers pinned works, whatever lies in code that nobody runs.
            if not (pin := engine.pins.get(library)) or pin != ctx.stack.versions.get(library):
                yield _missing_from(ctx, name, engine, library, names)


def _missing_from(ctx: StackContext, name: str, engine: EngineCode, library: str, names: list[MissingName]) -> Finding:
    reached = [each for each in names if _is_reached(ctx, engine, each)]
    first = list({each.name: each for each in reversed([*reached, *names])}.values())[::-1]
    lines = [
        f"{each.file}:{each.line} needs {each.name}" + (f"; it has {_alike(each)}" if each.alike else "")
        for each in first[:MOST_SHOWN]
    ]
    more = f", and {len(first) - 1} more" if first[1:] else ""
    pinned = f"install {library} {pin}, which this {name} asks for." if (pin := engine.pins.get(library)) else SAME_DATE
    return ctx.finding(
        "missing-symbol",
        ctx.severity(certain=bool(reached)),
        f"{ctx.named(name)} imports what {ctx.named(library)} does not define: {first[0].name}{more}.",
        evidence="\n".join(lines),
        fix=f"it may now be {_alike(first[0])}. Change the import, or {pinned}" if first[0].alike else pinned,
    )


def _alike(missing: MissingName) -> str:
    module, split = missing.name.rpartition(".")[0], (each.rpartition(".") for each in missing.alike)
    return " or ".join(name if parent == module else f"{parent}.{name}" for parent, _, name in split)


def _is_reached(ctx: StackContext, engine: EngineCode, missing: MissingName) -> bool:
    """A folder is checked as a whole. A launch needs its model's imports, and b12x if it turns that on."""
    if ctx.folder or (missing.at_import and engine.model and missing.file in engine.model.files):
        return True
    by_flag = any("b12x" in each.text.lower() for each in ctx.options.flags if each.name.endswith("backend"))
    return missing.name.startswith("b12x.") and by_flag


@stack_rule("operator-mismatch")
def _operators(ctx: StackContext) -> Iterator[Finding]:
    for call in ctx.code.overlong_calls if ctx.code else []:
        yield ctx.finding(
            "operator-mismatch",
            ctx.severity(certain=OPERATOR_OF_ROUTER.get(str(ctx.config.get("scoring_func"))) == call.name),
            f"the engine gives {call.name} {call.given} arguments, and its compiled kernel takes {call.takes}.",
            fix="build the kernels from the same commit as the Python code; do not reuse precompiled ones.",
        )


@stack_rule("plugin-needs-other-vllm", engines=[Vllm])
def _plugin(ctx: StackContext) -> Iterator[Finding]:
    release = ctx.release(ctx.package)
    if ctx.plan.recipe.plugin and release and ".".join(map(str, release)) != TESTED:
        cause = f"there is {ctx.named(ctx.package)}, and sparkgap's plugin was tested with {TESTED}."
        severity = ctx.severity(certain=release < OLDEST)  # The plugin itself judges the others, at the start.
        yield ctx.finding("plugin-needs-other-vllm", severity, cause, fix=f"use vLLM {TESTED}.")


@stack_rule("cancel-ignored", engines=[Sglang])
def _cancels(ctx: StackContext) -> Iterator[Finding]:
    if () < ctx.release(ctx.package) <= (0, 5, 19):
        cause = f"{ctx.named(ctx.package)} goes on generating for clients that have left."
        yield ctx.finding("cancel-ignored", "warning", cause, fix="use a build from after 4 September 2026.")

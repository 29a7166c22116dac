"""Every check, in the order they run, and the features that a recipe can promise."""

from collections.abc import Collection
from dataclasses import dataclass

from sparkgap.core.errors import UsageError
from sparkgap.core.text import suggest


@dataclass(frozen=True)
class Check:
    name: str
    # If the recipe promises all of these, their absence or a wrong answer fails the check instead of skipping it.
    features: tuple[str, ...] = ()
    quick: bool = False


CHECKS = (
    Check("answers", ("accuracy",), quick=True),
    Check("answers-streamed", ("accuracy",), quick=True),
    Check("usage", quick=True),
    Check("stop", quick=True),
    Check("thinking-off", ("thinking",), quick=True),
    Check("thinking-on", ("thinking",)),
    Check("thinking-efforts", ("thinking",)),
    Check("thinking-history", ("thinking", "tools")),
    Check("control-tokens"),
    Check("context-error"),
    Check("top-k"),
    Check("json-schema", ("json_schema",), quick=True),
    Check("tools-auto", ("tools",)),
    Check("tools-streamed", ("tools",), quick=True),
    Check("tools-required", ("tools",)),
    Check("tools-named", ("tools",)),
    Check("tools-none", ("tools",)),
    Check("tools-parallel", ("tools",)),
    Check("tools-second-turn", ("tools",)),
    Check("tools-prose", ("tools",)),
    Check("tools-forced-thinking", ("thinking", "tools")),
    Check("tools-cut-off", ("tools",)),
    Check("tools-long-context", ("tools",)),
    Check("images", ("images",), quick=True),
    Check("anthropic", ("anthropic",), quick=True),
    Check("anthropic-tools", ("anthropic", "tools")),
    Check("claude-code", ("anthropic", "tools")),
    Check("codex", ("responses", "tools")),
    Check("concurrency", ("accuracy",), quick=True),
    Check("prefix-reuse", ("prefix_cache",)),
    Check("prefix-reuse-image", ("prefix_cache", "images")),
    Check("agent-openai", ("prefix_cache",)),
    Check("agent-anthropic", ("prefix_cache", "anthropic")),
    Check("tasks", ("accuracy",)),
    Check("needles", ("long_context",)),
    # Last, because a server that fails these stays busy with what they leave behind.
    Check("stall"),
    Check("cancel"),
)
NAMES = tuple(check.name for check in CHECKS)
FEATURES = frozenset(feature for check in CHECKS for feature in check.features)


def select(*, quick: bool = False, only: Collection[str] = (), skip: Collection[str] = ()) -> list[Check]:
    """A name also stands for its family: 'tools' is every check that begins 'tools-'."""
    left_out = _expand(skip)
    wanted = _expand(only) or {check.name for check in CHECKS if check.quick or not quick}
    checks = [check for check in CHECKS if check.name in wanted - left_out]
    if not checks:
        raise UsageError("No check is left to run.", fix="skip fewer.")
    return checks


def _expand(asked: Collection[str]) -> set[str]:
    names = set()
    for word in asked:
        family = {name for name in NAMES if f"{name}-".startswith(f"{word}-")}
        if not family:
            raise UsageError(f"There is no check called `{word}`.", fix=suggest(word, NAMES))
        names |= family
    return names

"""Every check, in the order they run, and the features that a recipe can promise."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from difflib import get_close_matches

from sparkgap.errors import UsageError
from sparkgap.measure.verify import anthropic, cache, images, load, needles, tasks, text, tools
from sparkgap.measure.verify.probe import Probe

# Tried once, before the first check that needs the feature.
PREREQUISITES = {"tools": tools.require_tools, "images": images.require_images, "anthropic": anthropic.require_route}


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Probe], Awaitable[str]]
    # If the recipe promises all of these, their absence or a wrong answer fails the check instead of skipping it.
    features: tuple[str, ...] = ()
    quick: bool = False


CHECKS = (
    Check("answers", text.answers, ("accuracy",), quick=True),
    Check("answers-streamed", text.answers_streamed, ("accuracy",), quick=True),
    Check("usage", text.usage, quick=True),
    Check("stop", text.stop_strings, quick=True),
    Check("thinking-off", text.thinking_off, ("thinking",), quick=True),
    Check("thinking-on", text.thinking_on, ("thinking",)),
    Check("json-schema", text.json_schema, ("json_schema",), quick=True),
    Check("tools-auto", tools.auto, ("tools",)),
    Check("tools-streamed", tools.streamed, ("tools",), quick=True),
    Check("tools-required", tools.required, ("tools",)),
    Check("tools-named", tools.by_name, ("tools",)),
    Check("tools-none", tools.none, ("tools",)),
    Check("tools-parallel", tools.parallel, ("tools",)),
    Check("tools-second-turn", tools.second_turn, ("tools",)),
    Check("tools-cut-off", tools.cut_off, ("tools",)),
    Check("tools-long-context", tools.long_context, ("tools",)),
    Check("images", images.images, ("images",), quick=True),
    Check("anthropic", anthropic.messages, ("anthropic",), quick=True),
    Check("anthropic-tools", anthropic.tool_use, ("anthropic", "tools")),
    Check("concurrency", load.concurrency, ("accuracy",), quick=True),
    Check("prefix-reuse", cache.prefix_reuse, ("prefix_cache",)),
    Check("prefix-reuse-image", cache.prefix_reuse_image, ("prefix_cache", "images")),
    Check("agent-openai", cache.agent_openai, ("prefix_cache",)),
    Check("agent-anthropic", cache.agent_anthropic, ("prefix_cache", "anthropic")),
    Check("tasks", tasks.tasks, ("accuracy",)),
    Check("needles", needles.needles, ("long_context",)),
    # Last, because a server that fails these stays busy with what they leave behind.
    Check("stall", load.stall),
    Check("cancel", load.cancel),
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
            nearest = get_close_matches(word, NAMES, n=1)
            fix = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(NAMES)}."
            raise UsageError(f"There is no check called '{word}'.", fix=fix)
        names |= family
    return names

"""sparkrun's `overrides`, decided for the one machine that sparkgap plans for: a DGX Spark."""

import operator
from collections.abc import Callable
from typing import Any

from sparkgap.config.foreign.document import Document

SPARK = {"platform": "dgx-spark", "vendor": "nvidia", "accelerator": "gb10", "arch": "sm_121"}
SIZES = {"tp": "tensor", "pp": "pipeline", "dp": "data", "ep": "expert", "cp": "context"}
TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "in": lambda actual, listed: actual in listed,
    "not_in": lambda actual, listed: actual not in listed,
}


def apply(document: Document) -> tuple[Document, list[str]]:
    """The document with every matching override in it, and the selectors that sparkgap could not decide."""
    facts = _facts(document)
    for override in document.overrides:
        if _all_match(facts, override.when):
            changed = {"defaults": document.defaults | override.defaults, "env": document.env | override.env}
            document = document.model_copy(update=changed | {"container": override.container or document.container})
    return document, sorted({name for override in document.overrides for name in override.when} - facts.keys())


def _facts(document: Document) -> dict[str, Any]:
    sizes = {short: document.defaults.get(f"{kind}_parallel") or 1 for short, kind in SIZES.items()}
    counted = [sizes[short] if isinstance(sizes[short], int) else 1 for short in ("tp", "pp", "dp")]
    runtime = document.runtime or ("sglang" if "sglang" in document.command else "vllm")
    return (SPARK | sizes) | {
        "nodes": counted[0] * counted[1] * counted[2],
        "gpus_per_node": 1,
        "memory_gb": 121,
        "runtime": "vllm-distributed" if runtime == "vllm" else runtime,
        "runtime_family": "vllm" if "vllm" in runtime else runtime,
        "config": document.defaults,
    }


def _all_match(facts: dict[str, Any], wanted: dict[str, Any]) -> bool:
    return all(name in facts and _matches(facts[name], each) for name, each in wanted.items())


def _matches(actual: Any, wanted: Any) -> bool:
    if not isinstance(wanted, dict):
        return actual in wanted if isinstance(wanted, list) else bool(actual == wanted)
    if isinstance(actual, dict):
        return _all_match(actual, wanted)
    try:
        return all(TESTS[test](actual, bound) for test, bound in wanted.items())
    except (KeyError, TypeError):  # an unknown test, or text against a number
        return False

"""knowledge.toml, which explains the keys."""

import functools
import tomllib
from pathlib import Path
from typing import Any

from sparkgap.core.value import Value


class Knowledge(Value):
    certain: list[str]
    certain_if_generated: list[str]
    refusal: str
    own: list[str]
    own_words: str
    dummy_words: str
    cuts: dict[str, dict[str, Any]]


@functools.cache
def knowledge() -> Knowledge:
    return Knowledge.model_validate(tomllib.loads(Path(__file__).with_name("knowledge.toml").read_text()))

"""The entries of knowledge.toml, which explains their keys."""

import functools
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from sparkgap.core.value import Value
from sparkgap.deploy.builder.model import Model


class Entry(Value):
    model_type: str = ".*"
    quantization: str | None = None
    images: bool | None = None
    template: list[str] = []
    opening: list[str] = []

    def matches(self, model: Model) -> bool:
        opening = model.template.rpartition("add_generation_prompt")[2] * ("add_generation_prompt" in model.template)
        return (
            bool(re.fullmatch(self.model_type, model.shape.model_type))
            and self.quantization in (None, model.shape.quantization)
            and self.images in (None, model.shape.sees_images)
            and all(word in model.template for word in self.template)
            and all(word in opening for word in self.opening)
        )


class CatalogEntry(Entry):
    recipe: str
    nodes: list[int]


class Parser(Entry):
    parser: str


class Ranker(Entry):
    overrides: dict[str, Any]


class Release(Value):
    sign: str
    hub: str
    revision: str


class Knowledge(Value):
    catalog: list[CatalogEntry]
    engram: list[Release]
    tools: list[Parser]
    thinking: list[Parser]
    rankers: list[Ranker]


E = TypeVar("E", bound=Entry)


@functools.cache
def knowledge() -> Knowledge:
    return Knowledge.model_validate(tomllib.loads(Path(__file__).with_name("knowledge.toml").read_text()))


def first_match(entries: Iterable[E], model: Model) -> E | None:
    return next((entry for entry in entries if entry.matches(model)), None)

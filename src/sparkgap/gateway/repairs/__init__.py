"""Repairs to requests and replies, for an engine with known faults. `stage.py` applies those that a recipe lists.

A repair depends on the request alone, so a conversation is repaired alike at every turn and stays in the prefix cache.
"""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from sparkgap.gateway.repairs.control_tokens import ControlTokens, read_added_tokens
from sparkgap.recipes.recipe import Repair


@dataclass(frozen=True)
class Repairs:
    """What one engine needs."""

    names: Collection[Repair] = ()
    control_tokens: ControlTokens | None = None

    @classmethod
    def of(cls, names: Collection[Repair], model_folder: str) -> "Repairs":
        wanted = "control_tokens" in names and model_folder
        tokens = read_added_tokens(Path(model_folder, "tokenizer.json")) if wanted else []
        return cls(names, ControlTokens(tokens) if tokens else None)

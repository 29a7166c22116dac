"""One launch as the recipe rules and the memory plan see it."""

import functools
import re
import tomllib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sparkgap.checkpoint.contents import Contents
from sparkgap.checkpoint.shape import Shape, merged
from sparkgap.checkpoint.split import Layout, Part, bytes_per_rank
from sparkgap.core.value import Value
from sparkgap.engines import ENGINES
from sparkgap.engines.base import Engine
from sparkgap.engines.options import Options
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey
from sparkgap.recipes.recipe import Recipe


class Family(Value):
    """A table of families.toml, which explains the keys."""

    title: str = ""
    hub_name: str = ""
    parsers: dict[str, dict[str, str]] = {}
    kv_bytes: dict[str, int] = {}
    indexer_bytes: dict[str, int] = {}
    window_bytes: dict[str, int] = {}
    b12x_bytes: dict[str, int] = {}
    smaller: str = ""


@functools.cache
def families() -> dict[str, Family]:
    tables = tomllib.loads(Path(__file__).with_name("families.toml").read_text())
    return {model_type: Family.model_validate(table) for model_type, table in tables.items()}


@dataclass(frozen=True)
class RecipeContext:
    survey: Survey
    plan: Plan
    contents: Contents  # empty if the model's files could not be read

    @property
    def recipe(self) -> Recipe:
        return self.survey.recipe

    @property
    def engine(self) -> Engine:
        return ENGINES[self.recipe.engine]

    @property
    def on_sparks(self) -> bool:
        return all(node.is_spark for node in self.survey.nodes)

    @property
    def total_bytes(self) -> int:
        """The memory of the smallest node."""
        return min(node.facts.total_bytes for node in self.survey.nodes)

    @cached_property
    def options(self) -> Options:
        """Without the flag that keeps the engine private: SGLang's is `--config`, which makes rules hold back."""
        rank = self.plan.ranks[0]
        return Options(rank.argv, rank.env, without=self.engine.private_flag if rank.private_file else "")

    @cached_property
    def shape(self) -> Shape:
        overrides = self.options.table("--hf-overrides") | self.options.table("--json-model-override-args")
        return Shape(merged(self.contents.config, overrides))

    @cached_property
    def weights(self) -> Callable[[Layout], Counter[Part]]:
        """The bytes of one rank under a layout. They are cached, since the search for what would fit asks often."""
        return functools.cache(functools.partial(bytes_per_rank, self.contents.groups, self.shape))

    @cached_property
    def family(self) -> Family:
        if self.shape.model_type:
            return families().get(self.shape.model_type, Family())
        name = self.recipe.model.rpartition("/")[2].lower()
        return next((family for family in families().values() if re.match(family.hub_name, name)), Family())

    @cached_property
    def draft_method(self) -> str:
        """Empty if the launch does not draft with layers of the checkpoint's own."""
        options, config = self.options, self.options.table("--speculative-config")
        if not self.engine.splits_weights:
            off = options.has("--no-drafts") or self.survey.settings.get("drafts") in (0, False)
            return "dspark" if self.shape.draft_block and not off else ""
        if config.get("model") or options.has("--spec-model", "--speculative-draft-model-path"):
            return ""
        method = str(config.get("method") or options.text("--spec-method", "--speculative-algorithm")).lower()
        if method == "sparkgap":  # the plugin's, which drafts with DSpark's layers
            return "dspark"
        return method if method in ("dspark", "nextn", "eagle") or method.endswith("mtp") else ""

    @property
    def drafts(self) -> int:
        """Tokens drafted in a step."""
        return self.options.count("drafts") or (self.shape.draft_block if self.draft_method == "dspark" else 0)

    @property
    def streams(self) -> int:
        return self.options.count("streams")

    @property
    def uses_b12x(self) -> bool:
        """b12x attention exists only in forks, which differ from vLLM in what they can pad and how they cache."""
        return self.options.text("--attention-backend").lower().startswith("b12x")

    @property
    def uses_plugin(self) -> bool:
        return self.options.text("--load-format") == "sparkgap"

    @property
    def engram_on_disk(self) -> bool:
        """Stock engines cannot leave the tables there. A launch that can shows it by a flag or a variable."""
        options = self.options
        if options.table("--model-loader-extra-config").get("engram_in_memory") is True:
            return False
        names = [name.lower() for name in (*options.env, *(given.name for given in options.flags))]
        return (
            not self.engine.splits_weights
            or self.uses_plugin
            or "disk" in options.table("--engram-config").values()
            or options.env.get("OFFLOAD_MODE") == "nvme"
            or "DSV41_PACKED_DIR" in options.env
            or any("engram" in name and not re.search("^--engram-config|host", name) for name in names)
        )

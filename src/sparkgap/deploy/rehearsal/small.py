"""Works out the small model that stands in for a launch's own, and the launch that serves it. It changes nothing."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from sparkgap.checkpoint.contents import CONFIG
from sparkgap.checkpoint.files import Checkpoint
from sparkgap.checkpoint.shape import Shape
from sparkgap.checks.context import RecipeContext
from sparkgap.checks.memory_plan import GIB, MemoryPlan, ranks_per_node
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import Skipped
from sparkgap.deploy.rehearsal import cutting
from sparkgap.engines.options import FLAG
from sparkgap.node.partial import ModelFile
from sparkgap.plan.derived import digest
from sparkgap.recipes.placeholders import PLACEHOLDER
from sparkgap.recipes.preparation import MODEL, Step
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.setting import Scalar

FOLDER = "rehearsal"  # in the head's cache
LEAST_LAYERS, LEAST_LAYERS_FOR_A_DRAFT_MODEL = 2, 8  # EAGLE3 reads three layers, from the third to the third last.
MOST_POOL_BYTES = 4 * GIB
START_TIMEOUT_S = 1200.0  # It has little to load, and a start that hangs should not cost each try an hour.
SMALL_BYTES, TOKENIZER_BYTES = 2 * 2**20, 64 * 2**20
TOKENIZER = re.compile(r"[^/]*(tokenizer|vocab|merges|tiktoken|tekken|spiece|sentencepiece)[^/]*")
DESCRIPTION = re.compile(r"[^/]*(?<!index)\.(json|txt|yaml)|.*(\.py|\.jinja|config\.json)")
OWN_SETTINGS: dict[str, Scalar] = {"host": "127.0.0.1", "api_key": "on", "max_restarts": 0, "drain_s": 0.0}


@dataclass(frozen=True)
class SmallModel:
    real: RecipeContext
    config: cutting.Config
    generated: bool  # by the plugin's generator; otherwise the engine makes up weights as it starts
    files: dict[str, Checkpoint]  # by subfolder, what it takes of the model and of each draft model
    moved: dict[str, str]  # the inputs that are left out, each with the placeholder that takes its place
    dropped: set[str]  # the steps that need the real weights

    @staticmethod
    def of(real: RecipeContext) -> "SmallModel":
        """Raises Skipped if the launch cannot run without its real weights."""
        generated = real.uses_plugin and real.recipe.plugin and real.shape.is_v41
        if not real.engine.dummy_weights:
            raise Skipped(f"The {real.engine.name} engine cannot serve a model with random weights.")
        if real.uses_plugin and not generated:
            raise Skipped("The plugin can make random weights only for DeepSeek-V4.1, in a recipe that brings it.")
        if not (real.survey.model and real.shape.layers):
            raise Skipped(f"The number of layers of {real.recipe.model} could not be read from a {CONFIG}.")
        files, moved = _sort_inputs(real)
        least = max(LEAST_LAYERS_FOR_A_DRAFT_MODEL if files else LEAST_LAYERS, real.recipe.pipeline_parallel_size)
        config = cutting.cut_down(real.contents.config, least)
        config = cutting.for_generator(config) if generated else config
        files[""] = _description(real.survey.model)
        return SmallModel(real, config, generated, files, moved, _steps_of_weights(real, moved))

    @property
    def layers(self) -> int:
        return Shape(self.config).layers

    @property
    def folder(self) -> str:
        """On the head. It ends as the model's name does, since engines read some things from that."""
        key = digest(self.config, [each.model_dump() for each in self.files.values()])
        name = PurePosixPath(self.real.recipe.model).name
        return f"{self.real.survey.nodes[0].facts.cache_folder}/{FOLDER}/{key}/{name}"

    @property
    def flags(self) -> dict[str, str]:
        """The flags that take the place of the recipe's. One with no value is only left out."""
        engine, options = self.real.engine, self.real.options
        keeps_pool = self.generated or 0 < options.count("pool_bytes") <= MOST_POOL_BYTES
        flags = engine.small_share | ({} if keeps_pool else engine.small_pool)
        return flags | ({} if self.generated else engine.dummy_weights)

    def node_bytes(self, memory: MemoryPlan) -> int:
        """About what it takes of each node, from the real model's memory plan."""
        small, real = Shape(self.config), self.real.shape
        layers, experts = small.layers / real.layers, small.experts / (real.experts or 1)
        shares = {"dense": layers, "experts": layers * experts, "drafter": experts or 1}
        weights = sum(size * shares.get(part, 1) for part, size in memory.weights_by_part.items())
        pool = min(memory.kv_bytes, MOST_POOL_BYTES) if self.real.options.count("pool_bytes") else MOST_POOL_BYTES
        return int(weights + pool + memory.workspace_bytes) * ranks_per_node(self.real)

    def launch(self, port: int) -> LaunchSpec:
        """The real launch, but for its model, its address, and the memory that it asks for."""
        real = self.real.survey
        recipe = _rewritten(real.recipe, self._words, self._variables)
        added = [word for flag, value in self.flags.items() if value for word in (flag, value)]
        keys = {"model": self.folder, "model_revision": "", "model_files": [], "worker_shards": []}
        inputs = {name: each for name, each in recipe.inputs.items() if name not in self.moved}
        steps = {name: self._step(step) for name, step in recipe.steps.items() if name not in self.dropped}
        recipe = recipe.model_copy(update=keys | {"args": recipe.args + added, "inputs": inputs, "steps": steps})
        own: dict[str, Scalar] = {**OWN_SETTINGS, "port": port, "min_avail_gib": 0.0, "overlay": ""}
        if "start_timeout_s" not in self.real.plan.chosen:
            own["start_timeout_s"] = START_TIMEOUT_S
        settings = real.settings | {name: value for name, value in own.items() if name not in recipe.own_settings}
        return LaunchSpec(real.request, replace(real.recipe_file, name="the small model", recipe=recipe), settings)

    def _text(self, text: str) -> str:
        # What random weights compute must stay out of the real cache on disk.
        moved = self.moved | {"kv_folder": f"{{kv_folder}}-{FOLDER}"}
        return PLACEHOLDER.sub(lambda match: moved.get(match[1], match[0]), text)

    def _words(self, words: Sequence[str]) -> list[str]:
        return list(map(self._text, without_flags(words, self.flags)))

    def _variables(self, env: dict[str, str]) -> dict[str, str]:
        return {name: self._text(text) for name, text in env.items() if not _names([text]) & self.dropped}

    def _step(self, step: Step) -> Step:
        if step.repack_engram:
            return step.model_copy(update={"repack_engram": MODEL, "size_gb": 0})
        return step


def _description(source: Checkpoint) -> Checkpoint:
    """A model's configuration, tokenizer, processor and code."""

    def is_wanted(file: ModelFile) -> bool:
        is_tokenizer = TOKENIZER.fullmatch(file.name) and file.size <= TOKENIZER_BYTES
        return bool(is_tokenizer or (DESCRIPTION.fullmatch(file.name) and file.size <= SMALL_BYTES))

    return source.model_copy(update={"files": list(filter(is_wanted, source.files))})


def _sort_inputs(real: RecipeContext) -> tuple[dict[str, Checkpoint], dict[str, str]]:
    """A small input stays as it is. Engram's tables are the small model's own, and a draft model needs no weights."""
    files, moved, survey = {}, {}, real.survey
    tables = {step.repack_engram for step in real.recipe.steps.values()}
    tables_folder = real.options.table("--model-loader-extra-config").get("engram")
    used = survey.with_linked(real.plan.ranks[0].reads, 0, 0)
    for name in real.recipe.inputs.keys() & survey.sources.keys():
        source = survey.sources[name]
        is_tables = name in tables or survey.folder(name, 0, 0) == tables_folder
        if not is_tables and sum(file.size for file in source.files) <= TOKENIZER_BYTES:
            continue
        moved[name] = f"{{{MODEL}}}"
        if name in used and not is_tables:
            if real.uses_plugin or CONFIG not in [file.name for file in source.files]:
                raise Skipped(f"The engine needs all of {source.model}, which random weights cannot replace.")
            files[subfolder := f"{name}/{PurePosixPath(source.model).name}"] = _description(source)
            moved[name] += f"/{subfolder}"
    return files, moved


def _steps_of_weights(real: RecipeContext, moved: Collection[str]) -> set[str]:
    """The steps that convert weights or read such a step's folder. The engine may do without one in a variable."""
    dropped: set[str] = set()
    for name, step in real.recipe.steps.items():
        if not step.repack_engram and (step.size_gb >= 1 or _names(step.templates) & {*moved, *dropped}):
            dropped.add(name)
            if any(real.survey.folder(name, 0, 0) in word for word in real.plan.ranks[0].argv):
                raise Skipped(f"The engine needs the folder `{name}`, which is made from the real weights.")
    return dropped


def _names(texts: Sequence[str]) -> set[str]:
    return {name for text in texts for name in PLACEHOLDER.findall(text)}


def without_flags(words: Sequence[str], flags: Collection[str]) -> list[str]:
    """Leaves out these flags and their values, in each spelling: `--a-b V`, `--a_b=V` and `--a-b.field V`."""
    kept, takes_value = list[str](), False
    for word in words:
        if FLAG.match(word):
            is_dropped = re.split("[=.]", word)[0].replace("_", "-") in flags
            takes_value = is_dropped and "=" not in word
        else:
            is_dropped, takes_value = takes_value, False
        if not is_dropped:
            kept.append(word)
    return kept


def _rewritten(
    recipe: Recipe, words: Callable[[Sequence[str]], list[str]], variables: Callable[[dict[str, str]], dict[str, str]]
) -> Recipe:
    """Changes all that the recipe and its settings give the engine."""
    settings = {
        name: each.model_copy(
            update={"args": words(each.args), "args_if_off": words(each.args_if_off), "env": variables(each.env)}
        )
        for name, each in recipe.settings.items()
    }
    changes = {"args": words(recipe.args), "env": variables(recipe.env), "settings": settings}
    # A copy would keep the cached `all_settings`.
    return Recipe.model_validate({name: getattr(recipe, name) for name in Recipe.model_fields} | changes)

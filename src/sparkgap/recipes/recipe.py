"""The Recipe value: every key that a recipe file may hold."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from sparkgap.core.store import Format
from sparkgap.core.value import Value
from sparkgap.recipes.common import CommonSettings, common_settings, reserved_settings
from sparkgap.recipes.fallback import Fallback
from sparkgap.recipes.preparation import Input, Step
from sparkgap.recipes.setting import Scalar, Setting
from sparkgap.recipes.words import FOLDER, HUB_ID, IMAGE, REVISION, Word, as_word, matching

Count = Annotated[int, Field(ge=1, le=1024), BeforeValidator(as_word)]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
# What sparkgap can do about an engine's faults. The supervisor does the last, and the gateway the others.
Repair = Literal[
    "responses_fields",
    "messages_fields",
    "context_error",
    "tool_prose",
    "control_tokens",
    "past_thinking",
    "top_k",
    "forced_call",
    "graph_memory",
]
REPAIRS: tuple[Repair, ...] = get_args(Repair)


class PublishedSpeed(Value):
    """A speed that someone else measured with this recipe."""

    kind: str
    tok_s: Annotated[float, Field(ge=0.001, le=1e9)]
    streams: Count = 1
    tokens: Annotated[StrictInt, Field(ge=1, le=2**30)] | None = None
    source: str


class Recipe(Value):
    format: int = 1
    engine: Annotated[str, AfterValidator(str.strip)]
    name: str = ""
    description: str = ""
    run_on: str = ""
    source: str = ""

    model: Annotated[str, matching(f"{FOLDER}|{HUB_ID}|", "a hub id or an absolute folder")] = ""
    model_revision: Annotated[str, matching(f"{REVISION}|", "a commit id, tag or branch")] = ""
    model_files: list[str] = []
    worker_shards: list[str] = []
    inputs: dict[str, Input] = {}
    steps: dict[str, Step] = {}
    plugin: bool = False

    docker_image: Annotated[str, matching(f"{IMAGE}|", "an image name such as `org/name:tag`")] = ""
    shm_size: Annotated[str, matching(r"\d+(\.\d+)?[kmgKMG]?[bB]?|", "a size such as `32gb`")] = ""
    image_gb: Annotated[float, Field(ge=0, le=1e4)] = 0
    image_labels: dict[str, str] = {}
    keep_entrypoint: bool = False
    container_options: list[Word] = []
    requirements: list[Word] = []

    required_nodes: Count | None = None
    tensor_parallel_size: Count | None = None
    pipeline_parallel_size: Count = 1
    distributed_backend: Literal["mp"] = "mp"

    entrypoint: list[Word] = []
    args: list[Word] = []
    env: dict[str, Word] = {}
    settings: dict[str, Setting] = {}
    fallbacks: Annotated[list[Fallback], Field(max_length=20)] = []

    reasoning_efforts: list[Effort] = []
    repairs: list[Repair] | None = None  # None: the engine's own
    features: list[str] = []
    known_limits: dict[str, str] = {}
    expect_log: list[str] = []
    published: list[PublishedSpeed] = []
    restart_on: list[Annotated[str, Field(min_length=4)]] = []  # words of errors that only a restart cures

    @property
    def nodes(self) -> int:
        return self.required_nodes or (self.tensor_parallel_size or 1) * self.pipeline_parallel_size

    @property
    def tensor_ranks(self) -> int:
        return self.tensor_parallel_size or max(1, self.nodes // self.pipeline_parallel_size)

    @property
    def templates(self) -> list[str]:
        """Every text that may hold a placeholder."""
        switched = [word for each in self.settings.values() for word in (*each.args, *each.args_if_off)]
        switched += [text for each in self.settings.values() for text in each.env.values()]
        of_steps = [text for step in self.steps.values() for text in step.templates]
        return [*self.args, *self.env.values(), *switched, *of_steps]

    @cached_property
    def own_settings(self) -> dict[str, Setting]:
        """The settings that the recipe declares for itself, without its defaults for the common ones."""

        def is_own(name: str) -> bool:
            common = common_settings().get(name)
            return not common or (common.takeable and any(f"{{{name}}}" in text for text in self.templates))

        return {name: setting for name, setting in self.settings.items() if is_own(name)}

    @cached_property
    def all_settings(self) -> dict[str, Setting]:
        """The recipe's own settings, then the common ones with the recipe's defaults."""
        common = {name: setting for name, setting in common_settings().items() if name not in self.own_settings}
        for name in common.keys() & self.settings.keys():
            usual, given = common[name], self.settings[name]
            update = {"default": given.default, "tune": given.tune, "help": given.help or usual.help}
            common[name] = usual.model_copy(update=update)
        return {**self.own_settings, **common}

    @property
    def measurable_settings(self) -> list[str]:
        """The settings that a result records and `tune` may try. Free text could hold a token, so it must opt in."""
        return [
            name
            for name, setting in self.settings.items()
            if setting.tune or (name not in reserved_settings() and (setting.kind != "str" or setting.choices))
        ]

    def common(self, values: Mapping[str, Scalar]) -> CommonSettings:
        """Picks the common settings from a launch's values. One whose name the recipe took keeps its default."""
        names = (values.keys() & common_settings().keys()) - self.own_settings.keys()
        return CommonSettings.model_validate({name: values[name] for name in names})

    def as_written(self) -> dict[str, object]:
        """Returns the keys that differ from their defaults, so that a digest of them outlasts a new key."""
        no_part_of_a_launch = {"fallbacks"}
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=no_part_of_a_launch)


RECIPE = Format("a recipe", Recipe.model_validate)

"""The Recipe value: every key that a recipe file may hold."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from sparkgap.recipes.setting import Setting, common_settings, render
from sparkgap.value import Value


def _matching(pattern: str, wanted: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text.strip(), re.ASCII):
            raise ValueError(f"it must be {wanted}")
        return text.strip()

    return AfterValidator(check)


def _word(value: object) -> str:
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise ValueError("it must be text or a number, with no NUL character")
    return render(value)


Word = Annotated[str, BeforeValidator(_word)]
Count = Annotated[int, Field(ge=1, le=1024), BeforeValidator(_word)]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]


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

    model: Annotated[str, _matching(r"/[^\0]*|\w[\w.-]*(/\w[\w.-]*)?|", "a hub id or an absolute folder")] = ""
    model_revision: Annotated[str, _matching(r"\w[\w./-]*|", "a commit id, tag or branch")] = ""
    model_files: list[str] = []

    docker_image: Annotated[str, _matching(r"\w[\w./:@-]*|", "an image name such as `org/name:tag`")] = ""
    shm_size: Annotated[str, _matching(r"\d+(\.\d+)?[kmgKMG]?[bB]?|", "a size such as `32gb`")] = ""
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

    reasoning_efforts: list[Effort] = []
    features: list[str] = []
    known_limits: dict[str, str] = {}
    expect_log: list[str] = []
    published: list[PublishedSpeed] = []

    @property
    def nodes(self) -> int:
        return self.required_nodes or (self.tensor_parallel_size or 1) * self.pipeline_parallel_size

    @property
    def tensor_ranks(self) -> int:
        return self.tensor_parallel_size or max(1, self.nodes // self.pipeline_parallel_size)

    def all_settings(self) -> dict[str, Setting]:
        """The recipe's own settings, then the common ones with the recipe's defaults."""
        common = common_settings()
        own = {name: setting for name, setting in self.settings.items() if name not in common}
        for name, changed in self.settings.items():
            if name in common:
                kept = common[name]
                update = {"default": changed.default, "tune": changed.tune, "help": changed.help or kept.help}
                common[name] = kept.model_copy(update=update | {"type": kept.kind})
        return own | common

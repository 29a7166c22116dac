"""The keys of an eugr or sparkrun recipe, with its `include` merged in."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from sparkgap.config.foreign.yamlfile import YamlFile
from sparkgap.core.value import Value
from sparkgap.recipes.recipe import Count
from sparkgap.recipes.words import FOLDER, IMAGE, REVISION, Word, matching

LIMIT_INCLUDES = 8
LIMIT_MODS = 100
# They describe the recipe, or steer the other launcher's own housekeeping.
WITHOUT_EFFECT = (
    *("benchmark", "builder", "builder_config", "include", "min_sparkrun_version", "pull_image"),
    *("runtime_cache", "runtime_version", "sparkrun_version"),
)

Image = Annotated[Word, matching(f"{IMAGE}|", "an image name such as `org/name:tag`")]
Revision = Annotated[Word, matching(f"{REVISION}|", "a commit id, tag or branch")]
Seconds = Annotated[float, Field(ge=0, le=1e7)]
Items = Annotated[list[Any], BeforeValidator(lambda given: given if isinstance(given, list) else [given])]


class Section(Value):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        """A key with nothing but comments under it is null."""
        if not isinstance(given, dict):
            raise ValueError("it must be `key: value` lines")
        return {str(key): value for key, value in given.items() if value is not None}


class Executor(Section):
    shm_size: Annotated[Word, matching(r"\d+(\.\d+)?[kmgKMG]?[bB]?", "a size such as `32gb`")] = "32gb"
    ipc: Word = "host"
    ulimit: Items = []
    security_opt: Items = []
    volumes: Any = None


class Readiness(Section):
    port_timeout_s: Seconds = 1800
    health_timeout_s: Seconds = 900


class Hook(Section):
    command: Word = ""
    timeout: Seconds = 3600
    source: Word = Field("", alias="copy")
    dest: Word = ""


def _hooks(given: Any) -> list[Any]:
    entries = given if isinstance(given, list) else [given]
    return [each if isinstance(each, dict) else {"command": each} for each in entries if each not in (None, "")]


class Placement(Section):
    resolved_model_path: Annotated[Word, matching(f"{FOLDER}|", "an absolute folder")] = ""


class Layer(Section):
    container: Image = ""
    defaults: dict[Word, Any] = {}
    env: dict[Word, Any] = {}


class Override(Layer):
    when: dict[Word, Any] = {}


class Document(Layer):
    recipe_version: Word = "2"
    name: Word = ""
    description: Word = ""
    metadata: dict[Word, Any] = {}

    model: Word = ""
    model_revision: Revision = ""
    distribution_config: dict[Word, Any] = {}
    cluster_config: Placement = Placement()
    runtime: Word = ""
    command: Word = ""
    overrides: list[Override] = []
    readiness: Readiness = Readiness()

    min_nodes: Count = 1
    max_nodes: Count | None = None
    mode: Word = "auto"
    cluster_only: bool = False
    solo_only: bool = False

    executor: Word = "docker"
    executor_config: Executor = Executor()
    containers: Items = []
    build_args: Items = []
    mods: Annotated[Items, Field(max_length=LIMIT_MODS)] = []
    pre_exec: Annotated[list[Hook], Field(max_length=LIMIT_MODS), BeforeValidator(_hooks)] = []
    post_exec: Items = []
    post_commands: Items = []
    stop_after_post: bool = False

    @property
    def version_one(self) -> bool:
        return self.recipe_version in ("1", "1.0")

    @property
    def for_eugr(self) -> bool:
        return self.version_one and not self.model_fields_set & {"runtime", "min_nodes", "metadata"}

    @property
    def solo(self) -> bool:
        return self.solo_only or self.mode == "solo"


def read(path: Path) -> tuple[YamlFile, Document]:
    file = YamlFile.parse(path)
    file = replace(file, data=_with_bases(file, LIMIT_INCLUDES))
    document = file.validate(Document)
    if not (document.model or document.command):
        fix = "name an eugr or sparkrun recipe; sparkgap's own recipes are TOML files."
        raise file.error([], "this is not a recipe: it has neither `model` nor `command`.", fix)
    return file, document


def _with_bases(file: YamlFile, includes_left: int) -> dict[str, Any]:
    if not (name := file.data.get("include")):
        return file.data
    if not isinstance(name, str) or "/" in name or name.startswith("@"):
        fix = "sparkgap reads no registry: save the base recipe beside this file, and give its file name."
        raise file.error(["include"], "`include` does not name a file in the same folder.", fix)
    if not includes_left:
        raise file.error(["include"], f"more than {LIMIT_INCLUDES} recipes include one another.", "break the circle.")
    candidates = [file.path.parent / f"{name}{suffix}" for suffix in ("", ".yaml", ".yml")]
    path = next((each for each in candidates if len(name) < 100 and each.is_file()), None)
    if not path:
        raise file.error(["include"], f"there is no {name[:100]} beside this file.", "save the base recipe there.")
    base = _with_bases(YamlFile.parse(path), includes_left - 1)
    merged = _merge(base, file.data)
    if isinstance(base.get("overrides"), list) and isinstance(file.data.get("overrides"), list):
        merged["overrides"] = base["overrides"] + file.data["overrides"]
    return merged


def _merge(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged = base | own
    for key in base.keys() & own.keys():
        if isinstance(base[key], dict) and isinstance(own[key], dict):
            merged[key] = base[key] | own[key] if key in ("defaults", "env") else _merge(base[key], own[key])
    return merged

"""Decides what is to be launched, before any worker has been asked: which recipe, and with what settings."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from sparkgap.cluster.node import HEAD
from sparkgap.config import loading
from sparkgap.config.dockerfile import image_name
from sparkgap.config.request import Request
from sparkgap.config.settings import resolve_settings
from sparkgap.core.errors import SparkgapError
from sparkgap.node.facts import gpus
from sparkgap.recipes.common import CommonSettings
from sparkgap.recipes.mod import Mod
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Scalar

FOR_SPARKS = {4: "deepseek-v4.1-flash-4x", 2: "deepseek-v4.1-flash"}  # the most Sparks first


@dataclass(frozen=True)
class LaunchSpec:
    """A request, with its recipe read and the value of every setting decided."""

    request: Request
    recipe_file: RecipeFile
    settings: dict[str, Scalar]
    saved: tuple[str, ...] = field(default=(), kw_only=True)  # the settings that config.toml decided

    @staticmethod
    def of(request: Request, recipe_file: RecipeFile | None = None) -> "LaunchSpec":
        """Reads the recipe that the request names, unless one is given."""
        recipe_file = recipe_file or loading.load(request.recipe)
        resolved = resolve_settings(recipe_file, request)
        settings = {name: each.value for name, each in resolved.items()}
        saved = tuple(name for name, each in resolved.items() if each.origin == "saved")
        recipe_file = replace(recipe_file, recipe=with_swaps(recipe_file.recipe, recipe_file.recipe.common(settings)))
        if recipe_file.mods:
            from sparkgap.config.foreign.mods import with_found_mods  # YAML is slow to import.

            recipe_file = with_found_mods(recipe_file, settings)
        return LaunchSpec(request.model_copy(update={"recipe": recipe_file.source}), recipe_file, settings, saved=saved)

    def with_settings(self, values: Mapping[str, Scalar]) -> "LaunchSpec":
        """Returns the same request with other values for some settings."""
        settings = self.settings | {name: self.recipe.all_settings[name].parse(values[name]) for name in values}
        recipe_file = replace(self.recipe_file, recipe=with_swaps(self.recipe, self.recipe.common(settings)))
        return LaunchSpec(self.request, recipe_file, settings, saved=self.saved)

    def with_recipe_keys(self, **keys: object) -> Self:
        return replace(self, recipe_file=replace(self.recipe_file, recipe=self.recipe.model_copy(update=keys)))

    @property
    def name(self) -> str:
        return self.recipe_file.name

    @property
    def recipe(self) -> Recipe:
        return self.recipe_file.recipe

    @property
    def mods(self) -> Sequence[Mod]:
        return self.recipe_file.mods

    @cached_property
    def image_name(self) -> str:
        """The image that the ranks run: the recipe's, or the one that its mods make of that."""
        made = [
            mod.content if mod.at_start else (mod.content, mod.command, mod.env)
            for mod in self.mods
            if mod.changes_image
        ]
        digest = hashlib.sha256(ascii([self.recipe.docker_image, made]).encode()).hexdigest()[:12]
        return f"localhost/sparkgap-mods:{digest}" if made else self.recipe.docker_image

    @cached_property
    def common(self) -> CommonSettings:
        return self.recipe.common(self.settings)

    @property
    def hosts(self) -> list[str]:
        """The machines to use, in rank order. Raises if the cluster has too few."""
        workers, needed = self.common.worker_list, self.recipe.nodes
        if len(workers) < needed - 1:
            raise SparkgapError(
                f"{self.name} needs {needed} nodes, and the cluster has {len(workers) + 1}.",
                fix="name the workers with `sparkgap init WORKER...`, or with --set workers=A,B.",
            )
        return [HEAD, *workers[: needed - 1]]


def new_request(recipe: str | None, assignments: list[str] | None, sparks: int | None = None) -> Request:
    return Request.of(recipe or default_recipe(assignments or [], sparks), assignments or [])


def default_recipe(assignments: list[str], sparks: int | None = None) -> str:
    """Returns DeepSeek's recipe on two or more Sparks, and the starter on anything else."""
    count = sparks or _sparks(assignments)
    return next((name for needed, name in FOR_SPARKS.items() if count >= needed), loading.DEFAULT)


def _sparks(assignments: list[str]) -> int:
    workers = count_workers(Request.of(loading.DEFAULT, assignments))
    return 1 + workers if workers and any("GB10" in name for name in gpus()) else 1


def count_workers(request: Request) -> int:
    """Counts the cluster's workers, before the request's recipe is known."""
    given = {name: text for name, text in request.given.items() if name == "workers"}
    environment = {name: text for name, text in request.environment.items() if name == "workers"}
    resolved = resolve_settings(loading.load(loading.DEFAULT), Request(recipe="", given=given, environment=environment))
    return len(str(resolved["workers"].value).replace(",", " ").split())


def with_swaps(recipe: Recipe, common: CommonSettings) -> Recipe:
    """Puts the user's own image or model, from the settings, in place of the recipe's."""
    changes: dict[str, object] = {}
    if common.image and common.dockerfile:
        raise SparkgapError("Both `image` and `dockerfile` are set.", fix="empty one of them, as `image=` does.")
    image = image_name(Path(common.dockerfile)) if common.dockerfile else common.image
    if image and image != recipe.docker_image:
        changes |= {"docker_image": image, "image_labels": {}, "requirements": []}
    if common.pack:
        model, _, revision = (common.pack, "", "") if common.pack.startswith("/") else common.pack.partition("@")
        changes |= {"model": model, "model_revision": revision or (recipe.model_revision * (model == recipe.model))}
    if common.overlay and not (recipe.model or common.pack):
        raise SparkgapError("`overlay` is set, and this recipe has no model.", fix="empty it with --set overlay=")
    return recipe.model_copy(update=changes)

"""Refuses a recipe that contradicts itself, and points at the line."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import nearest, suggest
from sparkgap.core.tomlfile import KeyPath
from sparkgap.engines import ENGINES
from sparkgap.recipes import claims
from sparkgap.recipes.common import reserved_settings
from sparkgap.recipes.fallback import COMMON_FALLBACKS
from sparkgap.recipes.placeholders import BUILT_IN_NAMES, PLACEHOLDER, RESERVED_NAMES
from sparkgap.recipes.preparation import MODEL, OVERLAID, PLUGIN
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Scalar

MOST_STEPS = 100


def validate(recipe_file: RecipeFile) -> Iterator[SparkgapError]:
    """Raises a fault that makes the recipe unusable. Yields lesser faults, with which `check` can go on."""
    _check_engine(recipe_file)
    for key, cause, fix in ENGINES[recipe_file.recipe.engine].validate(recipe_file.recipe):
        yield recipe_file.file.error([key], cause, fix)
    _check_settings(recipe_file)
    _check_fallbacks(recipe_file)
    _check_folders(recipe_file)
    _check_templates(recipe_file)
    yield from _wrong_claims(recipe_file)


def _check_engine(recipe_file: RecipeFile) -> None:
    recipe, error = recipe_file.recipe, recipe_file.file.error
    if recipe.engine not in ENGINES:
        raise error(["engine"], f"unknown engine `{recipe.engine}`.", suggest(recipe.engine, ENGINES))
    if recipe.docker_image and recipe.requirements:
        raise error(["requirements"], "a container brings its own packages.", "drop `requirements` or `docker_image`.")
    if recipe.model_revision and recipe.model[:1] in ("", "/"):
        raise error(["model_revision"], "only a hub model has a revision.", "drop it, or set `model` to a hub id.")


def _check_settings(recipe_file: RecipeFile) -> None:
    for name, setting in recipe_file.recipe.all_settings.items():
        if name in (*RESERVED_NAMES, "home") or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            fix = f"use lower-case letters, digits and `_`, and none of: home, {', '.join(RESERVED_NAMES)}."
            raise recipe_file.file.error(["settings", name], f"`{name}` cannot name a setting.", fix)
        try:
            setting.parse(setting.default)
        except ValueError as error:
            raise recipe_file.file.error(["settings", name], f"`{name}` has the wrong default.", f"{error}.") from error
        if name == "api_key" and setting.tune:
            raise recipe_file.file.error(["settings", name], "`api_key` cannot be tuned.", "remove its `tune`.")


def _check_fallbacks(recipe_file: RecipeFile) -> None:
    recipe, error = recipe_file.recipe, recipe_file.file.error
    allowed = [*recipe.own_settings, *COMMON_FALLBACKS]
    for index, fallback in enumerate(recipe.fallbacks):
        for name, value in fallback.settings.items():
            if name not in allowed:
                raise error(["fallbacks", index], f"a fallback cannot change `{name}`.", suggest(name, allowed))
            try:
                recipe.all_settings[name].parse(value)
            except ValueError as wrong:
                raise error(["fallbacks", index], f"this fallback's `{name}` is wrong.", f"{wrong}.") from wrong


def _check_folders(recipe_file: RecipeFile) -> None:
    recipe, error = recipe_file.recipe, recipe_file.file.error
    if len(recipe.steps) > MOST_STEPS:
        raise error(["steps"], f"the recipe has over {MOST_STEPS} steps.", "join some: a step may run many commands.")
    taken = {*RESERVED_NAMES, OVERLAID, PLUGIN, *recipe.all_settings}
    for table, name in (*(("inputs", name) for name in recipe.inputs), *(("steps", name) for name in recipe.steps)):
        if name in taken or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            fix = "use lower-case letters, digits and `_`, and a name that no setting or placeholder has."
            raise error([table, name], f"`{name}` cannot name a folder.", fix)
        taken.add(name)
    folders = [*[MODEL] * bool(recipe.model), *recipe.inputs]
    for name, step in recipe.steps.items():
        if not (step.run or step.start_from or step.repack_engram):
            raise error(["steps", name], f"the step `{name}` does nothing.", "give it `run` or `start_from`.")
        if step.run and not recipe.docker_image:
            raise error(["steps", name], "a step's commands run in the recipe's image.", "set `docker_image`.")
        key, sources = (
            ("repack_engram", [step.repack_engram]) if step.repack_engram else ("start_from", step.start_from)
        )
        for source in (source for source in sources if source not in folders):
            cause = f"`{source}` is not the model, an input or an earlier step."
            raise error(["steps", name, key], cause, suggest(source, folders))
        outside = ("/", "../", *(f"{{{each}}}" for each in (*folders, name)))
        if any(pattern.startswith(outside) for pattern in step.makes):
            cause = "`makes` holds the names of files inside the step's folder."
            raise error(["steps", name, "makes"], cause, "leave out the folder; `*` and `?` may stand in a name.")
        folders.append(name)
        known = {"rank", "nodes", *recipe.all_settings, *folders}
        _check_texts(recipe_file, ["steps", name], step.templates, step.env, known)


def _check_templates(recipe_file: RecipeFile) -> None:
    recipe, error = recipe_file.recipe, recipe_file.file.error
    values: dict[str, Scalar] = dict.fromkeys([*BUILT_IN_NAMES, *recipe.inputs, *recipe.steps], 0)
    values |= {name: each.default for name, each in recipe.all_settings.items()}
    for index, text in enumerate(recipe.args):
        _check_texts(recipe_file, ["args", index], [text], {}, values)
    for variable, text in recipe.env.items():
        _check_texts(recipe_file, ["env", variable], [], {variable: text}, values)
    for name, setting in recipe.settings.items():
        _check_texts(recipe_file, ["settings", name], [*setting.args, *setting.args_if_off], setting.env, values)
    used = {name for text in recipe.templates for name in PLACEHOLDER.findall(text)}
    used |= {name for name, each in recipe.settings.items() if each.args or each.env or each.args_if_off}
    for name in recipe.settings.keys() - used - set(reserved_settings()):
        if meant := nearest(name, reserved_settings(), 0.75):
            raise error(["settings", name], f"nothing uses the setting `{name}`.", f"did you mean `{meant}`?")
    counts = [recipe.settings[name].kind if name in recipe.settings else None for name in ("parallel", "drafts")]
    for name, relation in (("decode_rows", "is"), ("graph_sizes", "ends at")):
        if name in used - {*recipe.settings, *recipe.inputs, *recipe.steps} and counts != ["int", "int"]:
            cause = f"`{{{name}}}` {relation} parallel x (drafts + 1)."
            raise error(["settings"], cause, "declare the settings `parallel` and `drafts`, as whole numbers.")
    recipe_file.arguments(values)


def _check_texts(
    recipe_file: RecipeFile, keys: KeyPath, texts: Sequence[str], env: Mapping[str, str], known: Collection[str]
) -> None:
    error = recipe_file.file.error
    for variable in (variable for variable in env if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable)):
        raise error(keys, f"`{variable}` cannot name a variable.", "use letters, digits and `_`.")
    for name in (name for text in (*texts, *env.values()) for name in PLACEHOLDER.findall(text)):
        if name == MODEL and not recipe_file.recipe.model:
            raise error(keys, "`{model}` is used, but the recipe has no model.", "set `model`.")
        if name not in known:
            raise error(keys, f"unknown placeholder `{{{name}}}`.", suggest(name, known))


def _wrong_claims(recipe_file: RecipeFile) -> Iterator[SparkgapError]:
    """Yields an error for each claim that `verify` or `bench` would not test, such as a misspelt one."""
    recipe, error = recipe_file.recipe, recipe_file.file.error
    for index, feature in enumerate(recipe.features):
        if feature not in claims.FEATURES:
            yield error(["features", index], f"unknown feature `{feature}`.", suggest(feature, claims.FEATURES))
    for name in recipe.known_limits:
        if name not in claims.CHECKS:
            yield error(["known_limits", name], f"`verify` has no check `{name}`.", suggest(name, claims.CHECKS))
    for index, speed in enumerate(recipe.published):
        if speed.kind not in claims.SPEED_KINDS:
            fix = suggest(speed.kind, claims.SPEED_KINDS)
            yield error(["published", index, "kind"], f"unknown kind `{speed.kind}`.", fix)
        if speed.kind == "prefill" and not speed.tokens:
            yield error(["published", index, "kind"], "a prefill speed needs its prompt's length.", "add `tokens`.")

"""Rules on what sparkgap's vLLM plugin needs, which it could itself say only after the download."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from sparkgap.checks.context import RecipeContext, Rule
from sparkgap.core.finding import Finding


def both_halves(case: RecipeContext) -> Iterator[Finding]:
    if case.uses_plugin and not case.recipe.plugin:
        message = "--load-format sparkgap comes from the plugin, which this recipe does not hand to the engine."
        fix = "add `plugin = true`, unless sparkgap is installed beside vLLM."
    elif case.recipe.plugin and not case.uses_plugin and case.shape.model_type == "deepseek_v41":
        message, fix = "The plugin does nothing without its load format.", "add --load-format sparkgap."
    else:
        return
    yield Finding(id="plugin-incomplete", severity="warning", message=message, fix=fix)


def tensor_parallel_alone(case: RecipeContext) -> Iterator[Finding]:
    if case.uses_plugin and case.recipe.pipeline_parallel_size > 1:
        message, fix = "The plugin refuses pipeline parallelism.", "leave out `pipeline_parallel_size`."
        yield Finding(id="plugin-pipeline", severity="error", message=message, fix=fix)


def engram_in_container(case: RecipeContext) -> Iterator[Finding]:
    folder = case.plugin_engram
    if not (case.recipe.docker_image and folder.startswith("/")):
        return
    # Any path on the command line will do, since a mount may be written in several ways.
    pieces = (piece for word in case.plan.ranks[0].command for piece in re.split("[:,=]", word))
    paths = [piece for piece in pieces if piece.startswith("/")]
    if not any(map(PurePosixPath(folder).is_relative_to, paths)):
        yield Finding(
            id="engram-not-mounted",
            severity="warning",
            message=f"The container cannot see Engram's folder {folder}, unless the image holds it.",
            fix=f"add `--volume` and `{folder}:{folder}:ro` to `container_options`, or name an input as the folder.",
        )


RULES: list[Rule] = [both_halves, tensor_parallel_alone, engram_in_container]

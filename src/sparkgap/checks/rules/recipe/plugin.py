"""Rules on what sparkgap's vLLM plugin needs, which it could itself say only after the download."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from sparkgap.checks.context import RecipeContext
from sparkgap.checks.rules.recipe.common import plugin_engram, recipe_rule
from sparkgap.core.finding import Finding


@recipe_rule("plugin-incomplete")
def both_halves(ctx: RecipeContext) -> Iterator[Finding]:
    is_for_plugin = ctx.shape.is_v41 or ctx.shape.quantization == "exl3"
    if ctx.uses_plugin and not ctx.recipe.plugin:
        message = "--load-format sparkgap comes from the plugin, which this recipe does not hand to the engine."
        fix = "add `plugin = true`, unless sparkgap is installed beside vLLM."
    elif ctx.recipe.plugin and not ctx.uses_plugin and is_for_plugin:
        message, fix = "The plugin does nothing without its load format.", "add --load-format sparkgap."
    else:
        return
    yield Finding(id="plugin-incomplete", severity="warning", message=message, fix=fix)


@recipe_rule("plugin-pipeline")
def tensor_parallel_alone(ctx: RecipeContext) -> Iterator[Finding]:
    if ctx.uses_plugin and ctx.recipe.pipeline_parallel_size > 1:
        message, fix = "The plugin refuses pipeline parallelism.", "leave out `pipeline_parallel_size`."
        yield Finding(id="plugin-pipeline", severity="error", message=message, fix=fix)


@recipe_rule("plugin-block-size")
def block_size(ctx: RecipeContext) -> Iterator[Finding]:
    is_v41 = ctx.uses_plugin and ctx.shape.is_v41
    if is_v41 and ctx.on_sparks and (size := ctx.options.count("block")) not in (0, 64):
        message = f"On a Spark, V4.1's indexer takes cache blocks of 64 tokens, not {size}."
        yield Finding(id="plugin-block-size", severity="warning", message=message, fix="leave out --block-size.")


@recipe_rule("engram-not-mounted")
def engram_in_container(ctx: RecipeContext) -> Iterator[Finding]:
    folder = plugin_engram(ctx)
    if not (ctx.recipe.docker_image and folder.startswith("/")):
        return
    # Any path on the command line will do, since a mount may be written in several ways.
    pieces = (piece for word in ctx.plan.ranks[0].command for piece in re.split("[:,=]", word))
    paths = [piece for piece in pieces if piece.startswith("/")]
    if not any(map(PurePosixPath(folder).is_relative_to, paths)):
        yield Finding(
            id="engram-not-mounted",
            severity="warning",
            message=f"The container cannot see Engram's folder {folder}, unless the image holds it.",
            fix=f"add `--volume` and `{folder}:{folder}:ro` to `container_options`, or name an input as the folder.",
        )

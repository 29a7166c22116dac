"""Rules that need only the recipe and the nodes."""

import re
from collections import defaultdict
from collections.abc import Iterator

from sparkgap.checks.context import RecipeContext
from sparkgap.checks.memory_plan import ranks_per_node
from sparkgap.checks.rules.recipe.common import recipe_rule, refusal_severity
from sparkgap.cluster.node import describe
from sparkgap.config.loading import FOREIGN
from sparkgap.core.finding import Finding
from sparkgap.engines.options import QUANTITIES, Option, Range
from sparkgap.engines.vllm import Vllm

MOVING_TAGS = re.compile(r"(latest|nightly|main|master|dev|edge|stable)(-[a-z][\w.-]*)?|")
REPEATABLE = ("--middleware", "--lora-modules", "--lora-paths", "--api-key")
FEW_IMAGES = 8
DASHES = r"\-\u00ad\u2010-\u2015\u2212\ufe58\ufe63\uff0d"
PASTED_FLAG = re.compile(rf"[{DASHES}]{{1,3}}([A-Za-z][\w.{DASHES}]*)", re.ASCII)
# Beside `auto` and `none`, the values that leave a quantity to the engine.
AUTOMATIC = {"context": ("-1",), "chunk": ("-1", "0")}
# An engine starts with any value of these, and refuses only a request that relies on it.
REQUEST_DEFAULTS = ("temperature", "top_p")


@recipe_rule("recipe-blocked")
def blocked(ctx: RecipeContext) -> Iterator[Finding]:
    if "BLOCKED" in (comment := ctx.survey.recipe_file.opening_comment):
        fix = "see whether that still holds before the download."
        yield Finding(id="recipe-blocked", severity="warning", message=f"The recipe says: {comment}", fix=fix)


@recipe_rule("ranks-exceed-gpus")
def ranks_against_gpus(ctx: RecipeContext) -> Iterator[Finding]:
    recipe = ctx.recipe
    each = ranks_per_node(ctx)
    for rank, node in enumerate(ctx.survey.nodes):
        if ctx.engine.splits_weights and 0 < (gpus := len(node.facts.gpus)) < each:
            yield Finding(
                id="ranks-exceed-gpus",
                severity="error" if ctx.on_sparks else "warning",  # Elsewhere the engine may be a CPU build.
                message=f"{describe(rank, node.host)}: {each} ranks would run on its {gpus} GPU{'s' * (gpus > 1)}.",
                evidence=f"{recipe.tensor_ranks} tensor x {recipe.pipeline_parallel_size} pipeline ranks"
                f" on {recipe.nodes} node{'s' * (recipe.nodes > 1)}",
                fix="make `tensor_parallel_size` times `pipeline_parallel_size` equal to the GPUs of `required_nodes`.",
            )
            return


def _in_words(allowed: Range) -> str:
    if allowed.whole:
        return f"a whole number, {allowed.least:g} or more"
    return f"a number {'over 0' if allowed.least else 'from 0'} and up to {allowed.most:g}"


@recipe_rule("value-out-of-range")
def values_in_range(ctx: RecipeContext) -> Iterator[Finding]:
    for quantity, allowed in QUANTITIES.items():
        automatic = ("auto", "none", *AUTOMATIC.get(quantity, ()))
        for given in ctx.options.find_all(quantity):
            if not (given.is_within(allowed) or given.text.strip().lower() in automatic):
                # A variable means what the image makes of it.
                stops_start = given.name.startswith("-") and quantity not in REQUEST_DEFAULTS
                yield Finding(
                    id="value-out-of-range",
                    severity=refusal_severity(ctx) if stops_start else "warning",
                    message=f"{given} is out of range.",
                    fix=f"make it {_in_words(allowed)}.",
                )


@recipe_rule("value-out-of-range", engines=[Vllm])
def batch_holds_streams(ctx: RecipeContext) -> Iterator[Finding]:
    if 0 < (tokens := ctx.options.count("batch_tokens")) < ctx.streams:
        yield Finding(
            id="value-out-of-range",
            severity="error",
            message=f"--max-num-batched-tokens {tokens} is less than --max-num-seqs {ctx.streams}.",
            fix="raise the first; a step takes a token from every stream.",
        )


@recipe_rule("values-disagree")
def values_agree(ctx: RecipeContext) -> Iterator[Finding]:
    """A value may be a key, a flag and a variable at once, and on several ranks."""
    keys = {"tensor_ranks": Option("tensor_parallel_size", str(ctx.recipe.tensor_ranks))}
    keys["nodes"] = Option("required_nodes", str(ctx.recipe.nodes))
    ranks = [rank.options for rank in ctx.plan.ranks]
    for name in QUANTITIES:
        given = [each for options in ranks for each in options.find_all(name)]
        given += [keys[name]] if name in keys and ctx.engine.splits_weights else []
        if len(values := {each.number: each for each in reversed(given) if each.number is not None}) > 1:
            yield Finding(
                id="values-disagree",
                severity="warning",
                message=f"{' and '.join(sorted(map(str, values.values())))} set the same thing, and disagree.",
                fix="take them from one setting. Ranks that disagree can hang with no error.",
            )


@recipe_rule("flag-repeated")
def flags_given_once(ctx: RecipeContext) -> Iterator[Finding]:
    if ctx.engine.runs_any_program:
        return
    uses = defaultdict(list)
    for given in ctx.options.flags:
        if given.name not in REPEATABLE and not given.name.endswith("+"):
            uses[given.name.replace("--no-", "--", 1)].append(given)
    for flag, given_all in uses.items():
        if len(given_all) > 1:
            differ = len(set(given_all)) > 1
            yield Finding(
                id="flag-repeated",
                severity="warning" if differ else "info",
                message=f"{flag} is given {len(given_all)} times{', and only the last counts' * differ}.",
                evidence=", ".join(map(str, given_all[:5])),
                fix="keep one.",
            )


@recipe_rule("typographic-dash")
def plain_dashes(ctx: RecipeContext) -> Iterator[Finding]:
    """Web pages and word processors turn `--` into one long dash."""
    steps = (word for step in ctx.recipe.steps.values() for command in step.run for word in command)
    words = (*(word for rank in ctx.plan.ranks for word in rank.argv), *ctx.recipe.container_options, *steps)
    for flag in dict.fromkeys(word.partition("=")[0].strip() for word in words):
        if not flag.isascii() and (found := PASTED_FLAG.fullmatch(flag)):
            name = re.sub(f"[{DASHES}]", "-", found[1])
            yield Finding(
                id="typographic-dash",
                severity="error",
                message=f"{flag} has a typographic dash, so it is not read as an option.",
                fix=f"type it again with plain hyphens, as {'--' if len(name) > 2 else '-'}{name}.",
            )


@recipe_rule("backend-refuses-layout", engines=[Vllm])
def b12x_with_expert_parallelism(ctx: RecipeContext) -> Iterator[Finding]:
    options = ctx.options
    backend = options.text("--moe-backend") or str(options.table("--kernel-config").get("moe_backend", ""))
    by_variable = not backend and options.env.get("VLLM_USE_B12X_MOE", "").lower() in ("1", "true")
    if (
        ("b12x" in backend.lower() or by_variable)
        and options.has("--enable-expert-parallel")
        and ctx.recipe.tensor_ranks > 1
    ):
        yield Finding(
            id="backend-refuses-layout",
            severity="warning",  # Later builds may take it.
            message="b12x's expert kernels have refused expert parallelism, and the start then fails during loading.",
            fix="remove --enable-expert-parallel, or choose another --moe-backend.",
        )


@recipe_rule("tool-parser-needed", "tool-choice-off", engines=[Vllm])
def tool_choice(ctx: RecipeContext) -> Iterator[Finding]:
    options = ctx.options
    # argparse takes the start of a flag.
    parser = any(given.name.startswith("--tool-c") and given.text for given in options.flags)
    switches = [given.name for given in options.flags if given.name.startswith(("--enable-auto", "--no-enable-auto"))]
    automatic = bool(switches) and not switches[-1].startswith("--no-")
    if options.has("--config"):
        return
    if automatic and not parser:
        message = "--enable-auto-tool-choice is given with no --tool-call-parser, which vLLM refuses."
        yield Finding(id="tool-parser-needed", severity="error", message=message, fix="name the model's parser.")
    elif parser and not automatic:
        message = "--tool-call-parser is given, but vLLM will refuse requests that let the model choose a tool."
        yield Finding(id="tool-choice-off", severity="warning", message=message, fix="add --enable-auto-tool-choice.")


@recipe_rule("few-images")
def image_limit(ctx: RecipeContext) -> Iterator[Finding]:
    if type(limit := ctx.options.table("--limit-mm-per-prompt").get("image")) is int and 0 < limit < FEW_IMAGES:
        yield Finding(
            id="few-images",
            severity="info",
            message=f"With more than {limit} image{'s' * (limit > 1)} in its history, every later turn is refused.",
            fix="for an agent that takes screenshots, raise `image` in --limit-mm-per-prompt.",
        )


@recipe_rule("moving-tag", "moving-revision")
def pins(ctx: RecipeContext) -> Iterator[Finding]:
    recipe, image = ctx.recipe, ctx.recipe.docker_image
    if image and "@" not in image and not image.startswith("sha256:"):
        key = "container" if ctx.survey.recipe_file.file.path.suffix.lower() in FOREIGN else "docker_image"
        moves = MOVING_TAGS.fullmatch(image.rpartition("/")[2].partition(":")[2])
        yield Finding(
            id="moving-tag",
            severity="warning" if moves else "info",
            message=f"The image {image} {'changes' if moves else 'can change'} with no change to the recipe.",
            fix=f"add its digest to `{key}`, as NAME:TAG@sha256:...",
        )
    if recipe.model[:1] not in ("", "/") and not re.fullmatch(r"[0-9a-f]{7,40}", recipe.model_revision):
        commit = ctx.plan.revision if len(ctx.plan.revision) == 40 else "a commit id"
        yield Finding(
            id="moving-revision",
            severity="info",
            message=f"{recipe.model} is not pinned, so another machine may get other weights.",
            fix=f"set `model_revision` to {commit}.",
        )


@recipe_rule("key-stays-on")
def key_stays_on(ctx: RecipeContext) -> Iterator[Finding]:
    common = ctx.survey.common
    if ctx.recipe.all_settings["api_key"].default == "off" and common.api_key == "auto" and common.needs_key:
        yield Finding(
            id="key-stays-on",
            severity="warning",
            message="The recipe turns the API key off. Only you can do that, so clients need the key.",
            fix="give them the output of `sparkgap key`; to serve anyone on your network, add --set api_key=off.",
        )

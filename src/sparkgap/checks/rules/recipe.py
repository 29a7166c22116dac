"""Rules that need only the recipe and the nodes. To add one, write a function and name it in RULES."""

import re
from collections import defaultdict
from collections.abc import Iterator

from sparkgap.checks.context import RecipeContext, Rule
from sparkgap.checks.options import QUANTITIES, Given, Options, Quantity
from sparkgap.cluster.node import describe
from sparkgap.core.finding import Finding

MOVING_TAGS = re.compile(r"(latest|nightly|main|master|dev|edge|stable)(-[a-z][\w.-]*)?|")
REPEATABLE = ("--middleware", "--lora-modules", "--lora-paths", "--api-key")
FEW_IMAGES = 8


def blocked(case: RecipeContext) -> Iterator[Finding]:
    if "BLOCKED" in (comment := case.survey.recipe_file.opening_comment):
        fix = "see whether that still holds before the download."
        yield Finding(id="recipe-blocked", severity="warning", message=f"The recipe says: {comment}", fix=fix)


def ranks_against_gpus(case: RecipeContext) -> Iterator[Finding]:
    recipe = case.recipe
    each = recipe.tensor_ranks * recipe.pipeline_parallel_size // recipe.nodes
    for rank, node in enumerate(case.survey.nodes):
        if case.splits_weights and 0 < (gpus := len(node.facts.gpus)) < each:
            yield Finding(
                id="ranks-exceed-gpus",
                severity="error" if case.on_sparks else "warning",  # Elsewhere the engine may be a CPU build.
                message=f"{describe(rank, node.host)}: {each} ranks would run on its {gpus} GPU{'s' * (gpus > 1)}.",
                evidence=f"{recipe.tensor_ranks} tensor x {recipe.pipeline_parallel_size} pipeline ranks"
                f" on {recipe.nodes} node{'s' * (recipe.nodes > 1)}",
                fix="make `tensor_parallel_size` times `pipeline_parallel_size` equal to the GPUs of `required_nodes`.",
            )
            return


def _range(quantity: Quantity) -> str:
    if quantity.whole:
        return f"a whole number, {quantity.least:g} or more"
    return f"a number {'over 0' if quantity.least else 'from 0'} and up to {quantity.most:g}"


def values_in_range(case: RecipeContext) -> Iterator[Finding]:
    for name, quantity in QUANTITIES.items():
        for given in case.options.given(name):
            if not (given.suits(quantity) or given.text.strip().lower() in (*quantity.automatic, "auto", "none")):
                yield Finding(
                    id="value-out-of-range",
                    # A variable means what the image makes of it.
                    severity=case.if_known if given.where.startswith("-") and quantity.at_start else "warning",
                    message=f"{given} is out of range.",
                    fix=f"make it {_range(quantity)}.",
                )
    if case.engine == "vllm" and 0 < (tokens := case.options.count("batch_tokens")) < case.streams:
        yield Finding(
            id="value-out-of-range",
            severity="error",
            message=f"--max-num-batched-tokens {tokens} is less than --max-num-seqs {case.streams}.",
            fix="raise the first; a step takes a token from every stream.",
        )


def values_agree(case: RecipeContext) -> Iterator[Finding]:
    """A value may be a key, a flag and a variable at once, and on several ranks."""
    keys = {"tensor_ranks": Given("tensor_parallel_size", str(case.recipe.tensor_ranks))}
    keys["nodes"] = Given("required_nodes", str(case.recipe.nodes))
    ranks = [Options(rank.argv, rank.env) for rank in case.plan.ranks]
    for name in QUANTITIES:
        given = [each for options in ranks for each in options.given(name)]
        given += [keys[name]] if name in keys and case.splits_weights else []
        if len(values := {each.number: each for each in reversed(given) if each.number is not None}) > 1:
            yield Finding(
                id="values-disagree",
                severity="warning",
                message=f"{' and '.join(sorted(map(str, values.values())))} set the same thing, and disagree.",
                fix="take them from one setting. Ranks that disagree can hang with no error.",
            )


def flags_given_once(case: RecipeContext) -> Iterator[Finding]:
    if case.engine == "command":
        return
    uses = defaultdict(list)
    for given in case.options.flags:
        if given.where not in REPEATABLE and not given.where.endswith("+"):
            uses[given.where.replace("--no-", "--", 1)].append(given)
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


def tool_choice(case: RecipeContext) -> Iterator[Finding]:
    options = case.options
    # argparse takes the start of a flag.
    parser = any(given.where.startswith("--tool-c") and given.text for given in options.flags)
    switches = [given.where for given in options.flags if given.where.startswith(("--enable-auto", "--no-enable-auto"))]
    automatic = bool(switches) and not switches[-1].startswith("--no-")
    if case.engine != "vllm" or options.has("--config"):
        return
    if automatic and not parser:
        message = "--enable-auto-tool-choice is given with no --tool-call-parser, which vLLM refuses."
        yield Finding(id="tool-parser-needed", severity="error", message=message, fix="name the model's parser.")
    elif parser and not automatic:
        message = "--tool-call-parser is given, but vLLM will refuse requests that let the model choose a tool."
        yield Finding(id="tool-choice-off", severity="warning", message=message, fix="add --enable-auto-tool-choice.")


def image_limit(case: RecipeContext) -> Iterator[Finding]:
    if type(limit := case.options.table("--limit-mm-per-prompt").get("image")) is int and 0 < limit < FEW_IMAGES:
        yield Finding(
            id="few-images",
            severity="info",
            message=f"With more than {limit} image{'s' * (limit > 1)} in its history, every later turn is refused.",
            fix="for an agent that takes screenshots, raise `image` in --limit-mm-per-prompt.",
        )


def pins(case: RecipeContext) -> Iterator[Finding]:
    recipe, image = case.recipe, case.recipe.docker_image
    if image and "@" not in image and not image.startswith("sha256:"):
        moves = MOVING_TAGS.fullmatch(image.rpartition("/")[2].partition(":")[2])
        yield Finding(
            id="moving-tag",
            severity="warning" if moves else "info",
            message=f"The image {image} {'changes' if moves else 'can change'} with no change to the recipe.",
            fix="add its digest to `docker_image`, as NAME:TAG@sha256:...",
        )
    if recipe.model[:1] not in ("", "/") and not re.fullmatch(r"[0-9a-f]{7,40}", recipe.model_revision):
        commit = case.plan.revision if len(case.plan.revision) == 40 else "a commit id"
        yield Finding(
            id="moving-revision",
            severity="info",
            message=f"{recipe.model} is not pinned, so another machine may get other weights.",
            fix=f"set `model_revision` to {commit}.",
        )


RULES: list[Rule] = [
    blocked,
    ranks_against_gpus,
    values_in_range,
    values_agree,
    flags_given_once,
    tool_choice,
    image_limit,
    pins,
]

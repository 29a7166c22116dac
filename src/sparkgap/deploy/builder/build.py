"""Chooses among the ways to serve a model, and writes the recipe.

The choice rests on the model, the kind of machine and the number of nodes, and never on what is free just now. So `up`
beside a running server, `restart` and the start after a boot all come to the same recipe.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import tomlkit

from sparkgap.checks.memory_plan import GIB, SHORT_PROMPT_TOKENS, make_memory_plan
from sparkgap.cluster.stock import stock_spark
from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.spec import count_workers
from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import printable
from sparkgap.core.value import gib
from sparkgap.deploy.assess import Purpose
from sparkgap.deploy.builder import drafts
from sparkgap.deploy.builder.fitting import CONTEXT_STEP, Trial, settle
from sparkgap.deploy.builder.model import Model, read_model
from sparkgap.node import facts
from sparkgap.node.facts import Facts
from sparkgap.recipes.recipe_file import RecipeFile

DRIVER = Path("/proc/driver/nvidia/gpus")
LESS = "or name a smaller model or a pack with fewer bits."


async def recipe_for(request: Request, sparks: int | None, purpose: Purpose) -> RecipeFile:
    """Builds the recipe for the model that the request names: for this cluster, or for that many stock Sparks."""
    model = await read_model(loading.model_named(request.recipe), purpose)
    machine = stock_spark(0) if sparks else await asyncio.to_thread(_idle_head)
    return build(request, model, machine, sparks or 1 + count_workers(request))


def _idle_head() -> Facts:
    """This machine as it would be with nothing running. The workers are taken to be like it."""
    gpus, total, stock = facts.gpus(), facts.memory().total_bytes, stock_spark(0)
    if not gpus and any(DRIVER.glob("*")):
        fix = "try again when `nvidia-smi` answers; the recipe depends on the GPU."
        raise SparkgapError("head: it has a GPU, and nvidia-smi does not name it.", fix=fix)
    system = stock.total_bytes - stock.available_bytes if gpus else GIB
    return replace(stock, gpus=gpus, total_bytes=total, available_bytes=total - system)


def build(request: Request, model: Model, machine: Facts, nodes: int) -> RecipeFile:
    """Returns the recipe for up to `nodes` such machines. Raises, with the Sparks that it needs, if none fits."""
    if any("GB10" in name for name in machine.gpus):
        trial = _on_sparks(request, model, machine, nodes)
        reasons = [_why_these_nodes(trial), *settle(trial)]
    elif machine.gpus:
        trial = Trial.of(request, model, machine, drafts.on_vllm(model), 1)
        reasons = [f"Nodes: one. Only a Spark's memory is planned, so vLLM fits the context to the {machine.gpus[0]}."]
    else:
        trial = _on_processor(request, model, machine)
        reasons = list(settle(trial))
    if trial.ctx.plan.common.pack:
        raise SparkgapError(f"`pack` is set, and this recipe is built for {model.source}.", fix="name only one model.")
    draft = trial.draft
    draft.document["description"] = f"Built for {model.name}."
    reasons = [" ".join(printable(reason).split()) for reason in (*draft.reasons, *reasons)]
    text = "".join(f"# {reason}\n" for reason in reasons) + "\n" + tomlkit.dumps(draft.document)
    return replace(loading.from_text(model.source, text), unsupported=draft.warnings, reasons=reasons)


def _trials(request: Request, model: Model, machine: Facts, most: int, *, pipeline: bool) -> Iterator[Trial]:
    """The ways to share the model among up to `most` Sparks, the fewest first."""
    for draft in drafts.for_sparks(model):
        for nodes in (count for count in draft.nodes if count <= most):
            if not pipeline or (nodes > 1 and draft.may_pipeline):
                trial = Trial.of(request, model, machine, draft, nodes, nodes if pipeline else 1)
                yield from [trial.within_machine()] if trial.splits() else []


def _fits(trial: Trial, context: int) -> bool:
    return trial.holds(trial.asked_context or min(context, trial.model.context))


def _on_sparks(request: Request, model: Model, machine: Facts, nodes: int) -> Trial:
    # A short context is better than no server. A pipeline is slower than tensor ranks, whose shares are read at once.
    for context in (SHORT_PROMPT_TOKENS, CONTEXT_STEP):
        for pipeline in (False, True):
            for trial in _trials(request, model, machine, nodes, pipeline=pipeline):
                if _fits(trial, context):
                    return trial
    raise _refusal(request, model, machine, f"the cluster has {nodes}", f"add Sparks with `sparkgap init`, {LESS}")


def _on_processor(request: Request, model: Model, machine: Facts) -> Trial:
    if not model.shape.quantization:
        for dtype in ("float32", "bfloat16"):
            if _fits(trial := Trial.of(request, model, machine, drafts.on_processor(model, dtype), 1), CONTEXT_STEP):
                return trial
    lacks = f"{model.shape.quantization} weights need" if model.shape.quantization else ""
    has = f"no GPU, which its {lacks}" if lacks else f"no GPU and only {gib(machine.total_bytes)}"
    fix = "run it on Sparks, or name a smaller model that is not quantized. --sparks N plans for N from here."
    raise _refusal(Request(recipe=request.recipe), model, stock_spark(0), f"this machine has {has}", fix)


def _refusal(request: Request, model: Model, machine: Facts, but: str, fix: str) -> SparkgapError:
    ways = (_trials(request, model, machine, drafts.MOST_NODES, pipeline=pipeline) for pipeline in (False, True))
    fitting = [found for way in ways if (found := next((each for each in way if _fits(each, CONTEXT_STEP)), None))]
    size = f"Its files hold {gib(sum(group.size for group in model.contents.groups))} of weights."
    if not fitting:
        cause = f"{model.source} needs over {drafts.MOST_NODES} Sparks, or cannot be split among as many as it needs."
        return SparkgapError(cause, detail=size, fix="name a smaller model or a pack with fewer bits.")
    trial = min(fitting, key=lambda each: each.nodes)
    needs = f"{trial.nodes} Spark{'s' * (trial.nodes > 1)}"
    if trial.asked_context:
        needs, fix = f"{needs} for a context of {trial.asked_context:,}", f"set a shorter context, or {fix}"
    return SparkgapError(f"{model.source} needs {needs}, and {but}.", detail=size, fix=fix)


def _why_these_nodes(trial: Trial) -> str:
    weights = gib(make_memory_plan(trial.ctx).weights_bytes_per_rank)
    if trial.nodes == 1:
        return f"Nodes: one Spark holds its {weights} of weights."
    how = "as a pipeline, since no split by heads fits" if trial.stages > 1 else "the fewest that can share it"
    return f"Nodes: {trial.nodes} Sparks, {how}, with {weights} of weights each."

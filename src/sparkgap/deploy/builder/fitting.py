"""Tries a draft on a number of idle machines with the memory plan, and gives it the longest context that fits."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from sparkgap.checkpoint.files import Checkpoint
from sparkgap.checks.context import RecipeContext
from sparkgap.checks.memory_plan import GIB, Choice, fraction_bytes, make_memory_plan, request_bytes
from sparkgap.checks.rules.recipe.checkpoint import exl3_misfit, undivided
from sparkgap.config.request import Request
from sparkgap.config.settings import resolve_settings
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.tomlfile import TomlFile
from sparkgap.core.value import gib
from sparkgap.deploy.builder.drafts import Draft
from sparkgap.deploy.builder.model import Model
from sparkgap.deploy.survey import on_stock_sparks
from sparkgap.node.facts import Facts
from sparkgap.plan.planner import make_plan
from sparkgap.recipes.preparation import MODEL
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Scalar

CONTEXT_STEP = 4096
# Of a pool that is what the weights leave, one request may take this much, since the workspace is only an estimate.
POOL_SHARE = 0.95
# A model takes no more memory than for this many whole contexts, so that others fit beside it.
CACHED_CONTEXTS, LEAST_POOL_BYTES = 4, 4 * GIB


@dataclass(frozen=True)
class Trial:
    """One way to serve the model: a draft on these nodes, as tensor ranks or as a pipeline."""

    request: Request
    model: Model
    machine: Facts
    draft: Draft
    ctx: RecipeContext
    defaults: dict[str, Scalar]  # of the draft's settings, where they differ from the draft's own
    asked_context: int  # 0 unless the user has set one

    @staticmethod
    def of(
        request: Request, model: Model, machine: Facts, draft: Draft, nodes: int, stages: int = 1, **defaults: Scalar
    ) -> "Trial":
        keys = draft.document.unwrap() | {"required_nodes": nodes, "pipeline_parallel_size": stages}
        for name, value in defaults.items():
            keys["settings"][name]["default"] = value
        recipe = Recipe.model_validate(keys)
        recipe_file = RecipeFile(model.source, recipe, TomlFile(Path(model.source), "", keys))
        inputs = {name: Checkpoint(model=each.hub, revision=each.revision) for name, each in recipe.inputs.items()}
        survey = on_stock_sparks(LaunchSpec.of(request, recipe_file), "", {MODEL: model.checkpoint} | inputs, {})
        own = {name: getattr(machine, name) for name in ("gpus", "total_bytes", "available_bytes")}
        survey = replace(survey, nodes=[replace(node, facts=replace(node.facts, **own)) for node in survey.nodes])
        ctx = RecipeContext(survey, make_plan(survey), model.contents)
        context = resolve_settings(recipe_file, request)["context"]
        return Trial(request, model, machine, draft, ctx, defaults, int(context.value) * (context.origin != "default"))

    @property
    def nodes(self) -> int:
        return self.ctx.recipe.nodes

    @property
    def stages(self) -> int:
        return self.ctx.recipe.pipeline_parallel_size

    def splits(self) -> bool:
        """Whether the engine can share the model among these ranks."""
        ranks = self.ctx.recipe.tensor_ranks
        if self.stages > 1:
            return self.stages <= self.model.shape.layers
        pads = "heads-not-divisible" in self.ctx.plan.common.waived
        return (pads or not undivided(self.ctx, ranks)) and not exl3_misfit(self.ctx, ranks)

    def holds(self, context: int) -> bool:
        choice = replace(Choice.of(self.ctx), context=context)
        memory = make_memory_plan(self.ctx, choice)
        pool = memory.kv_bytes * (POOL_SHARE if fraction_bytes(self.ctx) else 1)
        return memory.fits and pool >= max(request_bytes(self.ctx, choice), bool(fraction_bytes(self.ctx)))

    def longest_context(self) -> int:
        """The model's own context, or else the longest multiple of CONTEXT_STEP that fits."""
        most = self.model.context
        contexts = [*range(CONTEXT_STEP, most, CONTEXT_STEP)[:4096], most]
        too_long = bisect.bisect_left(contexts, True, key=lambda context: not self.holds(context))
        return contexts[too_long - 1] if too_long else min(most, self.asked_context)

    def with_defaults(self, **defaults: Scalar) -> "Trial":
        more = self.defaults | defaults
        return Trial.of(self.request, self.model, self.machine, self.draft, self.nodes, self.stages, **more)

    def within_machine(self) -> "Trial":
        """Lowers the memory fraction for a machine that is smaller than a stock Spark."""
        if self.draft.in_catalog or not (share := fraction_bytes(self.ctx)):
            return self
        memory = make_memory_plan(self.ctx)
        short = -(memory.headroom_bytes or 0)
        if not 0 < short < memory.kv_bytes:
            return self
        return self.with_defaults(memory_fraction=math.floor(100 * (share - short) / self.ctx.total_bytes) / 100)


def settle(trial: Trial) -> Iterator[str]:
    """Writes the nodes, the context and the memory of a trial that fits into its draft. Yields the reasons."""
    ctx, model, document = trial.ctx, trial.model, trial.draft.document
    settings, longest = document["settings"], trial.longest_context()
    if trial.nodes > 1:
        document["required_nodes"] = trial.nodes
    if trial.stages > 1:
        document["pipeline_parallel_size"] = trial.stages
    # vLLM knows more of an encoder's limit than config.json says. A catalog recipe may leave the context to it too.
    by_engine = trial.draft.in_catalog or (model.task != "chat" and ctx.engine.splits_weights)
    if not (by_engine and (longest == model.context or not settings["context"]["default"])):
        settings["context"]["default"] = longest
    context = trial.asked_context or longest
    if not trial.asked_context and model.task == "chat" and context:
        limit = "all that the model has" if context == model.context else f"what fits of the model's {model.context:,}"
        yield f"Context: {'' if settings['context']['default'] else 'about '}{context:,} tokens, {limit}."
    if trial.draft.in_catalog:
        return
    memory = make_memory_plan(ctx, choice := replace(Choice.of(ctx), context=context))
    needed = memory.weights_bytes_per_rank + GIB
    if share := fraction_bytes(ctx):
        one = request_bytes(ctx, choice)
        # A cache of unknown cost keeps all that is left.
        spare = memory.kv_bytes - max(CACHED_CONTEXTS * one, LEAST_POOL_BYTES) if one else 0
        fraction = math.ceil(round(100 * (share - max(0, spare)) / ctx.total_bytes, 3)) / 100
        settings["memory_fraction"]["default"], needed = fraction, int(fraction * ctx.total_bytes)
        room = f"with a cache for {CACHED_CONTEXTS} whole contexts or more" if spare > 0 else "all that it may have"
        yield f"Memory: {gib(needed)} of each Spark, {room}."
    settings["min_avail_gib"] = math.ceil(needed / GIB)

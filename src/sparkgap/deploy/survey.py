"""Reads what a launch depends on: the recipe, the settings, the nodes and the model's files. Changes no node."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparkgap import config
from sparkgap.checkpoint import hub
from sparkgap.checkpoint.files import Checkpoint, from_folder
from sparkgap.cluster.facts import Facts, stock_spark
from sparkgap.cluster.node import HEAD, Node, together
from sparkgap.config import Request
from sparkgap.deploy import state
from sparkgap.engines import ENGINES
from sparkgap.engines.base import ENGINE_HOST
from sparkgap.errors import HubUnreachable, SparkgapError
from sparkgap.plan import Site, Survey, private_ports
from sparkgap.recipes import loading
from sparkgap.recipes.arguments import LAUNCH_NAMES, fill
from sparkgap.recipes.loading import RecipeFile
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.setting import Common, Scalar

NO_ENGINE = {"image": "", "runtimes": [], "requirements": [], "program": "", "path": ""}


@dataclass(frozen=True)
class Wish:
    """A request with its recipe read and its settings decided."""

    request: Request
    loaded: RecipeFile
    settings: dict[str, Scalar]

    @classmethod
    def of(cls, request: Request) -> "Wish":
        loaded = loading.load(request.recipe)
        settings = {name: chosen.value for name, chosen in config.choose(loaded, request).items()}
        return cls(request.model_copy(update={"recipe": loaded.source}), loaded, settings)

    @property
    def hosts(self) -> list[str]:
        workers, needed = Common.of(self.settings).worker_list, self.loaded.recipe.nodes
        if len(workers) < needed - 1:
            raise SparkgapError(
                f"{self.loaded.name} needs {needed} nodes, and the cluster has {len(workers) + 1}.",
                fix="name the workers with `sparkgap init WORKER...`, or with --set workers=A,B.",
            )
        return [HEAD, *workers[: needed - 1]]

    def surveyed(self, checkpoint: Checkpoint | None, sites: list[Site], unchecked: list[str]) -> Survey:
        return Survey(state.owner(), self.request, self.loaded, self.settings, checkpoint, sites, unchecked)


async def read_facts(node: Node, wish: Wish | None = None) -> Facts:
    ports: list[tuple[str, int]] = []
    if wish and node.rank == 0:
        common = Common.of(wish.settings)
        ports = [(common.host, common.port), *((ENGINE_HOST, port) for port in private_ports(common.port))]
    needs = _needs(wish, node.rank) if wish else NO_ENGINE
    return Facts.model_validate(await node.call("facts", timeout_s=90, owner=state.owner(), needs=needs, ports=ports))


def _needs(wish: Wish, rank: int) -> dict[str, object]:
    recipe, runtime = wish.loaded.recipe, wish.settings["container_runtime"]
    values = dict.fromkeys(LAUNCH_NAMES, "") | wish.settings | {"rank": rank}
    return {
        "image": recipe.docker_image,
        "runtimes": ["docker", "podman"] if runtime == "auto" else [runtime],
        "requirements": recipe.requirements,
        "program": fill(ENGINES[recipe.engine].program(recipe), values),
        "path": fill(recipe.env.get("PATH", ""), values),
    }


async def survey(wish: Wish, nodes: Sequence[Node], *, dry: bool) -> Survey:
    listing = asyncio.ensure_future(_checkpoint(wish.loaded.recipe, dry=dry))
    try:
        facts = await together(read_facts(node, wish) for node in nodes)
        checkpoint, unchecked = await listing
    finally:
        listing.cancel()
        await asyncio.gather(listing, return_exceptions=True)
    sites = await together(_site(node, each, checkpoint) for node, each in zip(nodes, facts, strict=True))
    sites[0] = replace(sites[0], facts=_without_own_ports(sites[0].facts))
    return wish.surveyed(checkpoint, sites, unchecked)


async def imagine(wish: Wish, sparks: int) -> Survey:
    """A survey of stock Sparks, with no node contacted."""
    recipe = wish.loaded.recipe
    if sparks < recipe.nodes:
        raise SparkgapError(f"{wish.loaded.name} needs {recipe.nodes} nodes.", fix=f"use --sparks {recipe.nodes}.")
    checkpoint, unchecked = await _checkpoint(recipe, dry=True)
    names = [HEAD, *Common.of(wish.settings).worker_list]
    runtime = str(wish.settings["container_runtime"]).replace("auto", "docker")
    sites = []
    for rank in range(recipe.nodes):
        facts = stock_spark(rank).model_copy(update={"runtime": runtime})
        folder = _folders(rank, facts, checkpoint)[-1] if checkpoint else ""
        sites.append(Site(names[rank] if rank < len(names) else facts.hostname, facts, folder))
    return wish.surveyed(checkpoint, sites, unchecked)


async def _checkpoint(recipe: Recipe, *, dry: bool) -> tuple[Checkpoint | None, list[str]]:
    if not recipe.model:
        return None, []
    if recipe.model.startswith("/"):
        return from_folder(recipe.model, recipe.model_files), []
    revision = recipe.model_revision or "main"
    try:
        return await hub.resolve(recipe.model, revision, recipe.model_files, remember=not dry), []
    except SparkgapError as error:
        # A proxy that refuses looks like a hub that refuses, and a dry run is useful either way.
        if not dry:
            raise
        why = "the hub cannot be reached." if isinstance(error, HubUnreachable) else error.cause
        return Checkpoint(model=recipe.model, revision=revision), [f"the files of {recipe.model}: {why}"]


def _folders(rank: int, facts: Facts, checkpoint: Checkpoint) -> list[str]:
    """Where a node may have the model; the last is where it gets it otherwise."""
    if checkpoint.on_hub:
        return [checkpoint.snapshot(facts.hub_cache)]
    return [str(Path(checkpoint.model)), *([checkpoint.copy_folder(facts.cache_folder)] if rank else [])]


async def _site(node: Node, facts: Facts, checkpoint: Checkpoint | None) -> Site:
    if checkpoint is None:
        return Site(node.host, facts)
    files = [file.model_dump() for file in checkpoint.files]
    for folder in _folders(node.rank, facts, checkpoint):
        if not (absent := set(await node.call("missing_files", folder=folder, files=files))):
            break
    return Site(node.host, facts, folder, [file for file in checkpoint.files if file.name in absent])


def _without_own_ports(head: Facts) -> Facts:
    """Ports that the running launch holds will be free by the time the next one needs them."""
    current = state.read()
    if not (plan := state.launch_plan(current.launch)):
        return head
    ours = {plan.common.port} if current.supervisor_pid else set()
    if head.has_ranks:
        ours |= {plan.engine_port, plan.rendezvous_port}
    errors = {port: error for port, error in head.port_errors.items() if port not in ours or error != "EADDRINUSE"}
    return head.model_copy(update={"port_errors": errors})

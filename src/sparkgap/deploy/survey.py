"""Reads what a launch depends on: the recipe, the settings, the nodes and the model's files. Changes no node."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from sparkgap.checkpoint.files import Checkpoint
from sparkgap.cluster import link, ssh
from sparkgap.cluster.facts import Facts, Image, stock_spark
from sparkgap.cluster.node import HEAD, Node
from sparkgap.config.spec import Wish
from sparkgap.core.errors import SparkgapError
from sparkgap.core.tasks import together
from sparkgap.deploy import sources
from sparkgap.engines import ENGINES
from sparkgap.engines.base import ENGINE_HOST
from sparkgap.plan import images
from sparkgap.plan.planner import private_ports
from sparkgap.plan.survey import Holding, Site, Survey, Unlisted
from sparkgap.recipes.placeholders import BUILT_IN_NAMES, fill
from sparkgap.recipes.preparation import MODEL
from sparkgap.recipes.setting import Common
from sparkgap.state import deployment as state

NO_ENGINE = {"images": [], "runtimes": [], "requirements": [], "program": "", "path": ""}


def surveyed(wish: Wish, found: dict[str, Checkpoint], sites: list[Site], unlisted: list[Unlisted]) -> Survey:
    inputs = {name: source for name, source in found.items() if name != MODEL}
    return Survey(state.owner(), wish.request, wish.loaded, wish.settings, found.get(MODEL), sites, unlisted, inputs)


async def read_facts(node: Node, wish: Wish | None = None) -> Facts:
    ports: list[tuple[str, int]] = []
    if wish and node.rank == 0:
        common = Common.of(wish.settings)
        ports = [(common.host, common.port), *((ENGINE_HOST, port) for port in private_ports(common.port))]
    needs = _needs(wish, node.rank) if wish else NO_ENGINE
    return Facts.model_validate(await node.call("facts", timeout_s=90, owner=state.owner(), needs=needs, ports=ports))


def _needs(wish: Wish, rank: int) -> dict[str, object]:
    recipe, runtime = wish.loaded.recipe, wish.settings["container_runtime"]
    values = dict.fromkeys([*BUILT_IN_NAMES, *recipe.inputs, *recipe.steps], "") | wish.settings
    values |= {"rank": rank}
    names = [recipe.docker_image, *[images.alias(recipe.docker_image)] * bool(rank)]
    return {
        "images": names if recipe.docker_image else [],
        "runtimes": ["docker", "podman"] if runtime == "auto" else [runtime],
        "requirements": recipe.requirements,
        "program": fill(ENGINES[recipe.engine].program(recipe), values),
        "path": fill(recipe.env.get("PATH", ""), values),
    }


async def read_cluster(nodes: Sequence[Node], wish: Wish | None = None) -> list[Facts]:
    """Every node's facts, with each rail tried from the head."""
    facts = await together(read_facts(node, wish) for node in nodes)
    paths = [(rail[0], end) for rail in link.with_rdma(facts) for end in rail[1:]]
    if not paths:
        return facts
    asked = [(own.name, str(end.address.ip), min(own.mtu, end.mtu)) for own, end in paths]
    silent = [
        end for (_, end), fine in zip(paths, await nodes[0].call("reaches", paths=asked), strict=True) if not fine
    ]
    marked = ([each.model_copy(update={"answers": each not in silent}) for each in node.interfaces] for node in facts)
    return [node.model_copy(update={"interfaces": own}) for node, own in zip(facts, marked, strict=True)]


async def survey(wish: Wish, nodes: Sequence[Node], *, dry: bool) -> Survey:
    listing = asyncio.ensure_future(sources.resolve(wish.loaded.recipe, wish.extras, dry=dry))
    try:
        facts = await read_cluster(nodes, wish)
        found, unlisted = await listing
    finally:
        listing.cancel()
        await asyncio.gather(listing, return_exceptions=True)
    facts[0] = _without_own_ports(facts[0])
    sites = await together(_site(wish, node, each, found) for node, each in zip(nodes, facts, strict=True))
    unmade = surveyed(wish, found, sites, unlisted)
    return replace(unmade, sites=await together(_with_products(unmade, node) for node in nodes))


async def imagine(wish: Wish, sparks: int) -> Survey:
    """A survey of stock Sparks that have the engine and nothing else, with no node contacted."""
    recipe = wish.loaded.recipe
    if sparks < recipe.nodes:
        raise SparkgapError(f"{wish.loaded.name} needs {recipe.nodes} nodes.", fix=f"use --sparks {recipe.nodes}.")
    found, unlisted = await sources.resolve(recipe, wish.extras, dry=True)
    names = [HEAD, *Common.of(wish.settings).worker_list]
    software = {
        "runtime": str(wish.settings["container_runtime"]).replace("auto", "docker"),
        "images": {recipe.docker_image: Image(fingerprint="", labels=recipe.image_labels)},
    }
    sites = []
    for rank in range(recipe.nodes):
        facts = stock_spark(rank).model_copy(update=software)
        holdings = {name: sources.places(recipe, wish.extras, name, found[name], rank, facts)[-1] for name in found}
        for name in (name for name in found if rank or found[name].on_hub):
            holdings[name] = replace(holdings[name], missing=holdings[name].files)
        sites.append(Site(names[rank] if rank < len(names) else facts.hostname, facts, holdings))
    # The user's own addresses mean nothing on these.
    settings = wish.settings | ({"fabric": ""} if wish.extras.fabric else {})
    return surveyed(replace(wish, settings=settings), found, sites, unlisted)


async def _site(wish: Wish, node: Node, facts: Facts, found: dict[str, Checkpoint]) -> Site:
    holdings = {}
    for name, source in found.items():
        for place in sources.places(wish.loaded.recipe, wish.extras, name, source, node.rank, facts):
            holdings[name] = await _looked_at(node, place)
            if not holdings[name].missing:
                break
    return Site(node.host, facts, holdings)


async def _looked_at(node: Node, place: Holding) -> Holding:
    seen = await node.call("holding", folder=place.folder, files=[file.model_dump() for file in place.files])
    # The head verifies what it shares.
    names = {"missing": set(seen["missing"]), "unverified": set() if place.shared else set(seen["unverified"])}
    missing, unverified = ([file for file in place.files if file.name in each] for each in names.values())
    return replace(
        place, missing=missing, unverified=unverified, altered=seen["altered"], begun_bytes=seen["begun_bytes"]
    )


async def _with_products(found: Survey, node: Node) -> Site:
    # The head makes the workers' products too.
    ranks = [node.rank] if node.rank else range(len(found.sites))
    # An image may have been rebuilt under its old name, and what the old one made is then stale.
    image = found.sites[0].facts.images.get(found.loaded.recipe.docker_image)
    folders = {
        found.folder(name, rank, node.rank): image.fingerprint if image and product.by_image else ""
        for rank in ranks
        for name, product in found.products[rank].items()
    }
    return replace(found.sites[node.rank], made=frozenset(await node.call("made", folders=folders) if folders else []))


def hang_up_if_idle(workers: list[str]) -> None:
    """So that the next try logs in anew, and sees what the user has mended. A supervisor's connection stays."""
    if not state.read().supervisor_pid:
        ssh.hang_up(workers)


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

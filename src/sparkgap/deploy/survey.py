"""Reads what a launch depends on: the recipe, the settings, the nodes and the model's files. Changes no node."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from sparkgap.checkpoint.files import Checkpoint
from sparkgap.cluster import link, ssh
from sparkgap.cluster.facts import Facts, Image, stock_spark
from sparkgap.cluster.node import HEAD, Node
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.deploy.sources import places, resolve
from sparkgap.engines import ENGINES
from sparkgap.engines.base import ENGINE_HOST
from sparkgap.plan import images
from sparkgap.plan.planner import private_ports
from sparkgap.plan.survey import NodeSurvey, SourceFiles, Survey, Unlisted
from sparkgap.recipes.placeholders import BUILT_IN_NAMES, fill
from sparkgap.recipes.preparation import MODEL
from sparkgap.recipes.setting import Common
from sparkgap.state import deployment as state

NO_ENGINE = {"images": [], "runtimes": [], "requirements": [], "program": "", "path": ""}


def make_survey(
    spec: LaunchSpec, found: dict[str, Checkpoint], nodes: list[NodeSurvey], unlisted: list[Unlisted]
) -> Survey:
    inputs = {name: source for name, source in found.items() if name != MODEL}
    return Survey(
        state.owner(), spec.request, spec.recipe_file, spec.settings, found.get(MODEL), nodes, unlisted, inputs
    )


async def read_facts(node: Node, spec: LaunchSpec | None = None) -> Facts:
    ports: list[tuple[str, int]] = []
    if spec and node.rank == 0:
        common = Common.of(spec.settings)
        ports = [(common.host, common.port), *((ENGINE_HOST, port) for port in private_ports(common.port))]
    needs = _needs(spec, node.rank) if spec else NO_ENGINE
    return Facts.model_validate(await node.call("facts", timeout_s=90, owner=state.owner(), needs=needs, ports=ports))


def _needs(spec: LaunchSpec, rank: int) -> dict[str, object]:
    recipe, runtime = spec.recipe, spec.settings["container_runtime"]
    values = dict.fromkeys([*BUILT_IN_NAMES, *recipe.inputs, *recipe.steps], "") | spec.settings
    values |= {"rank": rank}
    names = [recipe.docker_image, *[images.alias(recipe.docker_image)] * bool(rank)]
    return {
        "images": names if recipe.docker_image else [],
        "runtimes": ["docker", "podman"] if runtime == "auto" else [runtime],
        "requirements": recipe.requirements,
        "program": fill(ENGINES[recipe.engine].program(recipe), values),
        "path": fill(recipe.env.get("PATH", ""), values),
    }


async def read_cluster(nodes: Sequence[Node], spec: LaunchSpec | None = None) -> list[Facts]:
    """Every node's facts, with each rail tried from the head."""
    facts = await gather_or_cancel(read_facts(node, spec) for node in nodes)
    paths = [(rail[0], end) for rail in link.with_rdma(facts) for end in rail[1:]]
    if not paths:
        return facts
    asked = [(own.name, str(end.address.ip), min(own.mtu, end.mtu)) for own, end in paths]
    silent = [
        end for (_, end), fine in zip(paths, await nodes[0].call("reaches", paths=asked), strict=True) if not fine
    ]
    marked = ([each.model_copy(update={"answers": each not in silent}) for each in node.interfaces] for node in facts)
    return [node.model_copy(update={"interfaces": own}) for node, own in zip(facts, marked, strict=True)]


async def survey(spec: LaunchSpec, nodes: Sequence[Node], *, dry: bool) -> Survey:
    listing = asyncio.ensure_future(resolve(spec.recipe, spec.extras, dry=dry))
    try:
        facts = await read_cluster(nodes, spec)
        found, unlisted = await listing
    finally:
        listing.cancel()
        await asyncio.gather(listing, return_exceptions=True)
    facts[0] = _without_own_ports(facts[0])
    surveyed = await gather_or_cancel(_site(spec, node, each, found) for node, each in zip(nodes, facts, strict=True))
    unmade = make_survey(spec, found, surveyed, unlisted)
    return replace(unmade, nodes=await gather_or_cancel(_with_products(unmade, node) for node in nodes))


async def survey_stock_sparks(spec: LaunchSpec, sparks: int) -> Survey:
    """A survey of stock Sparks that have the engine and nothing else, with no node contacted."""
    recipe = spec.recipe
    if sparks < recipe.nodes:
        raise SparkgapError(f"{spec.recipe_file.name} needs {recipe.nodes} nodes.", fix=f"use --sparks {recipe.nodes}.")
    found, unlisted = await resolve(recipe, spec.extras, dry=True)
    names = [HEAD, *Common.of(spec.settings).worker_list]
    software = {
        "runtime": str(spec.settings["container_runtime"]).replace("auto", "docker"),
        "images": {recipe.docker_image: Image(fingerprint="", labels=recipe.image_labels)},
    }
    nodes = []
    for rank in range(recipe.nodes):
        facts = stock_spark(rank).model_copy(update=software)
        sources = {name: places(recipe, spec.extras, name, found[name], rank, facts)[-1] for name in found}
        for name in (name for name in found if rank or found[name].on_hub):
            sources[name] = replace(sources[name], missing=sources[name].files)
        nodes.append(NodeSurvey(names[rank] if rank < len(names) else facts.hostname, facts, sources))
    # The user's own addresses mean nothing on these.
    settings = spec.settings | ({"fabric": ""} if spec.extras.fabric else {})
    return make_survey(replace(spec, settings=settings), found, nodes, unlisted)


async def _site(spec: LaunchSpec, node: Node, facts: Facts, found: dict[str, Checkpoint]) -> NodeSurvey:
    sources = {}
    for name, source in found.items():
        for place in places(spec.recipe, spec.extras, name, source, node.rank, facts):
            sources[name] = await _looked_at(node, place)
            if not sources[name].missing:
                break
    return NodeSurvey(node.host, facts, sources)


async def _looked_at(node: Node, place: SourceFiles) -> SourceFiles:
    seen = await node.call("holding", folder=place.folder, files=[file.model_dump() for file in place.files])
    # The head verifies what it shares.
    names = {"missing": set(seen["missing"]), "unverified": set() if place.shared else set(seen["unverified"])}
    missing, unverified = ([file for file in place.files if file.name in each] for each in names.values())
    return replace(
        place, missing=missing, unverified=unverified, altered=seen["altered"], begun_bytes=seen["begun_bytes"]
    )


async def _with_products(found: Survey, node: Node) -> NodeSurvey:
    # The head makes the workers' products too.
    ranks = [node.rank] if node.rank else range(len(found.nodes))
    # An image may have been rebuilt under its old name, and what the old one made is then stale.
    image = found.nodes[0].facts.images.get(found.recipe.docker_image)
    folders = {
        found.folder(name, rank, node.rank): image.fingerprint if image and derived.by_image else ""
        for rank in ranks
        for name, derived in found.derived_folders[rank].items()
    }
    return replace(found.nodes[node.rank], made=frozenset(await node.call("made", folders=folders) if folders else []))


def disconnect_if_idle(workers: list[str]) -> None:
    """So that the next try logs in anew, and sees what the user has mended. A supervisor's connection stays."""
    if not state.read().supervisor_pid:
        ssh.disconnect(workers)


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

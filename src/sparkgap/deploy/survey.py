"""Reads what a launch depends on: the nodes' facts, the lists of its files, and what each node has of them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from sparkgap.checkpoint.files import Checkpoint
from sparkgap.cluster import link, ssh
from sparkgap.cluster.node import HEAD, Node, connect
from sparkgap.cluster.stock import stock_spark
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.deploy.beside import neighbours, with_neighbours
from sparkgap.deploy.sources import places, resolve
from sparkgap.engines import ENGINES
from sparkgap.engines.base import ENGINE_HOST
from sparkgap.node import derived, facts, files, network
from sparkgap.node.facts import EngineNeeds, Facts
from sparkgap.node.images import Image
from sparkgap.plan.planner import private_ports
from sparkgap.plan.survey import NodeSurvey, Survey, image_alias
from sparkgap.recipes.mod import BASE_LABEL
from sparkgap.recipes.placeholders import BUILT_IN_NAMES, fill
from sparkgap.state.deployment import Deployment


@contextlib.asynccontextmanager
async def connect_to(hosts: Sequence[str], deployment: Deployment) -> AsyncIterator[list[Node]]:
    """Yields the nodes. Then closes the shared SSH connections that no supervisor uses, so the next try logs in."""
    try:
        async with connect(hosts) as nodes:
            yield nodes
    finally:
        with contextlib.suppress(SparkgapError):  # A damaged state file must not hide what was found.
            if hosts[1:] and not deployment.any_supervised():
                ssh.disconnect(hosts[1:])


async def survey_nodes(spec: LaunchSpec, deployment: Deployment, nodes: Sequence[Node], *, dry: bool) -> Survey:
    """Surveys real nodes. With `dry` it stores no listing, and goes on without one that the hub does not give."""
    listing = asyncio.ensure_future(resolve(spec, dry=dry))
    try:
        cluster = await read_cluster(nodes, deployment, spec)
        sources, unlisted = await listing
    finally:
        listing.cancel()
        await asyncio.gather(listing, return_exceptions=True)
    cluster[0] = _without_own_ports(_with_current_mods(spec, cluster[0]), deployment)
    beside = neighbours(deployment)
    cluster = [with_neighbours(cluster[node.rank], node.host, beside) for node in nodes]
    found = await gather_or_cancel(_survey_files(spec, node, cluster[node.rank], sources) for node in nodes)
    survey = Survey(
        spec.request, spec.recipe_file, spec.settings, deployment.owner, sources, found, unlisted, saved=spec.saved
    )
    survey = replace(survey, deployment=deployment.name, neighbours=beside)
    return replace(survey, nodes=await gather_or_cancel(_with_made_folders(survey, node) for node in nodes))


async def survey_stock_sparks(spec: LaunchSpec, deployment: Deployment) -> Survey:
    """Returns the survey of stock Sparks that have the engine and nothing else. Contacts no node."""
    return on_stock_sparks(spec, deployment.owner, *await resolve(spec, dry=True))


def on_stock_sparks(
    spec: LaunchSpec, owner: str, sources: dict[str, Checkpoint], unlisted: dict[str, SparkgapError]
) -> Survey:
    recipe, hosts, found = spec.recipe, [HEAD, *spec.common.worker_list], []
    runtime, image = spec.common.container_runtime.replace("auto", "docker"), Image("", recipe.image_labels)
    for rank in range(recipe.nodes):
        spark = replace(stock_spark(rank), runtime=runtime, images={recipe.docker_image: image})
        held = {name: places(spec, name, source, rank, spark)[-1] for name, source in sources.items()}
        held |= {name: replace(held[name], missing=held[name].files) for name in held if rank or sources[name].on_hub}
        found.append(NodeSurvey(hosts[rank] if rank < len(hosts) else spark.hostname, spark, held))
    settings = spec.settings | ({"fabric": ""} if spec.common.fabric else {})  # Real addresses mean nothing on these.
    return Survey(spec.request, spec.recipe_file, settings, owner, sources, found, unlisted, saved=spec.saved)


def hosts_to_contact(spec: LaunchSpec, sparks: int | None) -> list[str]:
    """Returns none if that many stock Sparks stand in for them. Raises if there are too few nodes."""
    if sparks and sparks < (needed := spec.recipe.nodes):
        fix = f"use --sparks {needed}, or a recipe for fewer; `sparkgap recipes` lists them."
        raise SparkgapError(f"{spec.name} needs {needed} nodes, not {sparks}.", fix=fix)
    return [] if sparks else spec.hosts


async def read_cluster(nodes: Sequence[Node], deployment: Deployment, spec: LaunchSpec | None = None) -> list[Facts]:
    """Returns every node's facts. Each RDMA link is pinged, and an end that is silent is marked."""
    found = await gather_or_cancel(read_facts(node, deployment, spec) for node in nodes)
    by_rank = await gather_or_cancel(_silent_ends(nodes[rank], links) for rank, links in link.to_ping(found).items())
    silent = [end for ends in by_rank for end in ends]
    return [replace(node, interfaces=[replace(i, answers=i not in silent) for i in node.interfaces]) for node in found]


async def _silent_ends(node: Node, links: list[link.Link]) -> list[network.Interface]:
    paths = [(own.name, str(end.address.ip), min(own.mtu, end.mtu)) for own, end in links]
    answers = await node.run(network.reaches, paths)
    return [end for (_, end), answered in zip(links, answers, strict=True) if not answered]


async def read_facts(node: Node, deployment: Deployment, spec: LaunchSpec | None) -> Facts:
    ports: list[tuple[str, int]] = []
    if spec and node.rank == 0:
        common = spec.common
        ports = [
            (common.host, common.port),
            *((ENGINE_HOST, port) for port in private_ports(common.port, deployment.name)),
        ]
    return await node.run(facts.read, deployment.owner, _needs(spec, node.rank) if spec else EngineNeeds(), ports)


def _with_current_mods(spec: LaunchSpec, head: Facts) -> Facts:
    """Counts an image with mods as absent if the one that it was made from has since been pulled or built anew."""
    if spec.image_name == spec.recipe.docker_image:
        return head
    base, made = head.images.get(spec.recipe.docker_image), head.images.get(spec.image_name)
    if made and (not base or made.labels.get(BASE_LABEL) == base.fingerprint):
        return head
    return replace(head, images={spec.recipe.docker_image: base} if base else {}, engine_present=False)


def _needs(spec: LaunchSpec, rank: int) -> EngineNeeds:
    recipe, runtime = spec.recipe, spec.common.container_runtime
    values = dict.fromkeys([*BUILT_IN_NAMES, *recipe.inputs, *recipe.steps], "") | spec.settings | {"rank": rank}
    names = list(dict.fromkeys([spec.image_name, image_alias(spec.image_name) if rank else recipe.docker_image]))
    return EngineNeeds(
        images=names if recipe.docker_image else [],
        runtimes=["docker", "podman"] if runtime == "auto" else [runtime],
        requirements=recipe.requirements,
        program=fill(ENGINES[recipe.engine].program(recipe), values),
        path=fill(recipe.env.get("PATH", ""), values),
    )


async def _survey_files(spec: LaunchSpec, node: Node, found: Facts, sources: dict[str, Checkpoint]) -> NodeSurvey:
    held = {}
    for name, source in sources.items():
        for place in places(spec, name, source, node.rank, found):
            held[name] = await node.run(files.survey, place)
            if not held[name].missing:
                break
    return NodeSurvey(node.host, found, held)


async def _with_made_folders(survey: Survey, node: Node) -> NodeSurvey:
    ranks = [node.rank] if node.rank else range(len(survey.nodes))  # The head makes the workers' folders too.
    # An image may have been rebuilt under its old name, and what the old one made is then stale.
    image = survey.nodes[0].facts.images.get(survey.recipe.docker_image)
    folders = {
        survey.folder(name, rank, node.rank): image.fingerprint if image and folder.by_image else ""
        for rank in ranks
        for name, folder in survey.derived_folders[rank].items()
    }
    names = [*survey.sources, *survey.derived_folders[node.rank]]
    sources = [*folders, *(held.folder for held in survey.nodes[node.rank].sources.values())]
    mounts = survey.mounts(names, node.rank, node.rank)
    made = await node.run(derived.made, folders, sources, mounts) if folders else []
    return replace(survey.nodes[node.rank], made=frozenset(made))


def _without_own_ports(head: Facts, deployment: Deployment) -> Facts:
    """Counts the running launch's ports as free, which they will be by the time the next launch needs them."""
    plan, ours = deployment.launch(deployment.state().launch).plan(), {deployment.gateway_access().get("port")}
    if plan and head.has_ranks:
        ours |= {plan.engine_port, plan.rendezvous_port}
    errors = {port: error for port, error in head.port_errors.items() if port not in ours or error != "EADDRINUSE"}
    return replace(head, port_errors=errors)

"""Turns a Survey into a Plan. It is pure, so a dry run prints exactly what a real run executes."""

import zlib
from pathlib import Path

from sparkgap.cluster.fabric import NodePorts
from sparkgap.core.errors import SparkgapError
from sparkgap.engines import ENGINES
from sparkgap.engines.base import ENGINE_HOST, OwnedFlags, RankContext, flag_values
from sparkgap.node import private, python_path
from sparkgap.node.runs import container_name
from sparkgap.node.software import environment_folder
from sparkgap.node.values import Container
from sparkgap.plan.container import CONTAINER_ENV, run_command
from sparkgap.plan.derived import digest, resolve_overlay, source_key
from sparkgap.plan.launch import Gid, Plan, Rank
from sparkgap.plan.mods import before_engine
from sparkgap.plan.survey import Survey
from sparkgap.recipes.common import DEFAULT_NAME
from sparkgap.recipes.preparation import MODEL, OVERLAY, PLUGIN
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.setting import Scalar

ENGINE_ENV = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "PYTHONUNBUFFERED": "1"}


def private_ports(public: int, deployment: str = DEFAULT_NAME) -> list[int]:
    """Returns ports for the engine and the rendezvous: below the ephemeral range, and apart for each server."""
    first = 10_000 + (public + (zlib.crc32(deployment.encode()) if deployment != DEFAULT_NAME else 0)) * 8 % 19_992
    return [port for port in range(first, first + 8) if port != public]


def make_plan(survey: Survey) -> Plan:
    # A neighbour that is restarting has not bound its ports.
    taken = {port for each in survey.neighbours for port in (each.plan.engine_port, each.plan.rendezvous_port)}
    taken |= survey.nodes[0].facts.port_errors.keys()
    free = [port for port in private_ports(survey.common.port, survey.deployment) if port not in taken]
    if len(free) < 2:
        raise SparkgapError("head: no private port is free for the engine.", fix="choose another `port`.")
    contexts = [_context(survey, rank, *free[:2]) for rank in range(len(survey.nodes))]
    ranks = [_rank(survey, context) for context in contexts]
    return Plan(
        name=survey.name,
        request=survey.request,
        recipe=survey.recipe,
        settings=survey.settings,
        saved=survey.saved,
        revision=survey.model.revision if survey.model else "",
        identity=launch_identity(survey),
        served_name=contexts[0].served_name,
        engine_model=ENGINES[survey.recipe.engine].model_id(contexts[0]),
        engine_port=free[0],
        rendezvous_port=free[1],
        ranks=ranks,
        evict={rank.rank: _folders_read(survey, rank) for rank in ranks if survey.nodes[rank.rank].is_spark},
        mods=list(survey.mods),
    )


def _values(survey: Survey, rank: int, engine_port: int) -> dict[str, Scalar]:
    """Returns what each placeholder stands for on that node."""
    ports, folders = survey.fabric.ports_by_rank[rank], survey.placeholders(rank, rank)
    address, head = (str(survey.fabric.ports_by_rank[each].interface.address.ip) for each in (rank, 0))
    # Of equal names, the later counts.
    values: dict[str, Scalar] = {"address": address, "rails": ports.devices, "kv_folder": survey.kv_folder(rank)}
    values |= {**_graph_sizes(survey), **folders, **survey.settings}
    return values | {
        "engine_host": ENGINE_HOST,
        "engine_port": engine_port,
        "rank": rank,
        "nodes": len(survey.nodes),
        "head": head,
    }


def _context(survey: Survey, rank: int, engine_port: int, rendezvous_port: int) -> RankContext:
    ports, values = survey.fabric.ports_by_rank[rank], _values(survey, rank, engine_port)
    address, head = (str(survey.fabric.ports_by_rank[each].interface.address.ip) for each in (rank, 0))
    args = survey.recipe_file.arguments(values)
    return RankContext(
        rank=rank,
        model_folder=str(values[MODEL]),
        served_name=survey.common.served_name or default_served_name(survey.recipe, args),
        address=address,
        interface=ports.interface.name,
        head_address=head,
        engine_port=engine_port,
        rendezvous_port=rendezvous_port,
        args=args,
        env=survey.recipe_file.variables(values),
        gid_index=ports.gid_index,
        private=_private_flag(survey, _private_file(survey, rank, args)),
    )


def _private_file(survey: Survey, rank: int, args: list[str]) -> str | None:
    engine = ENGINES[survey.recipe.engine]
    if rank or not engine.can_be_private(args):
        return None
    return f"{survey.nodes[0].facts.cache_folder}/private/{survey.owner}/{engine.private_file}"


def _private_flag(survey: Survey, file: str | None) -> OwnedFlags:
    if file is None:
        return {}
    path = private.as_seen_by_engine(file, bool(survey.recipe.docker_image))
    return {(ENGINES[survey.recipe.engine].private_flag,): (path, "the gateway's `host` and `api_key` settings")}


def _graph_sizes(survey: Survey) -> dict[str, Scalar]:
    streams, drafts = survey.settings.get("parallel"), survey.settings.get("drafts")
    rows = streams * (drafts + 1) if isinstance(streams, int) and isinstance(drafts, int) else 0
    sizes = [*ENGINES[survey.recipe.engine].graph_sizes(rows - 1), rows]
    return {"decode_rows": rows, "graph_sizes": ",".join(map(str, sizes))}


def _folders_read(survey: Survey, rank: Rank) -> list[str]:
    return [survey.folder(name, rank.rank, rank.rank) for name in survey.with_linked(rank.reads, rank.rank, rank.rank)]


def default_served_name(recipe: Recipe, args: list[str]) -> str:
    by_model = Path(recipe.model).name if recipe.model.startswith("/") else recipe.model
    default = "" if ENGINES[recipe.engine].runs_any_program else by_model
    return next(iter(flag_values(args, "--served-model-name")), default)


def launch_identity(survey: Survey) -> str:
    files = [(file.name, file.size, file.modified) for file in survey.model.files] if survey.model else []
    revision = survey.model.revision if survey.model else ""
    # Defaults are left out, so that a release which adds a key or a setting does not see another launch.
    declared = survey.recipe.all_settings
    changed = {name: value for name, value in survey.settings.items() if value != declared[name].default}
    launch = [survey.recipe.as_written(), changed, revision or files]
    launch += [source_key(source) for name, source in survey.sources.items() if name != MODEL]
    launch += [folder.key for folder in survey.derived_folders[0].values()]
    launch += [mod.content for mod in survey.mods]
    return digest(*launch, length=16)


def _rank(survey: Survey, context: RankContext) -> Rank:
    recipe, node, rank = survey.recipe, survey.nodes[context.rank], context.rank
    engine, ports = ENGINES[recipe.engine], survey.fabric.ports_by_rank[rank]
    command = argv = engine.argv(recipe, context)
    env = ENGINE_ENV | (CONTAINER_ENV if recipe.docker_image else {}) | ports.env | engine.env(context)
    if recipe.plugin:
        env = python_path.with_first(survey.folder(PLUGIN, rank, rank), env)
    reads = _reads(survey, rank, texts := [*argv, *env.values()])
    private_file = _private_file(survey, rank, context.args)
    container = environment = local_image = None
    if recipe.docker_image:
        local_image = survey.image(rank)[0]
        container = Container(runtime=node.facts.runtime, name=container_name(survey.owner, rank))
        command = run_command(survey, rank, container, env, survey.mounts(reads, rank, rank))
        # It derives from users' prompts, so no other recipe's image gets it.
        if any((kv_folder := survey.kv_folder(rank)) in text for text in texts):
            command += ["--volume", f"{kv_folder}:{kv_folder}:rw"]
        command += ["--volume", f"{Path(private_file).parent}:{private.IN_CONTAINER}:rw"] if private_file else []
        words = [*before_engine(survey, rank, _values(survey, rank, context.engine_port)), *argv]
        program = [] if recipe.keep_entrypoint else ["--entrypoint", words.pop(0)]
        command += [*program, local_image, *words]
    elif recipe.requirements:
        environment = str(environment_folder(Path(node.facts.cache_folder), recipe.requirements))
        command = [argv[0] if "/" in argv[0] else f"{environment}/bin/{argv[0]}", *argv[1:]]
    return Rank(
        rank=rank,
        host=node.host,
        image=recipe.docker_image or None,
        environment=environment,
        argv=argv,
        env=env,
        command=command,
        container=container,
        model_folder=context.model_folder,
        local_image=local_image,
        reads=reads,
        local_folders=[survey.folder(name, rank, rank) for name in reads if _must_be_local(recipe, name)],
        gid=_gid(ports, env, context),
        private_file=private_file,
    )


def _reads(survey: Survey, rank: int, texts: list[str]) -> list[str]:
    """Returns the names of the model, and of each other folder that the engine's arguments or variables mention."""
    made = survey.derived_folders[rank]
    others = [name for name in (*survey.sources, *made) if name not in (MODEL, OVERLAY)]
    named = [name for name in others if any(survey.folder(name, rank, rank) in text for text in texts)]
    return list(dict.fromkeys([resolve_overlay(MODEL, made)] * bool(survey.model) + named))


def _must_be_local(recipe: Recipe, name: str) -> bool:
    if name in recipe.steps:
        return recipe.steps[name].where == "each"
    return name in recipe.inputs and recipe.inputs[name].local


def _gid(ports: NodePorts, env: dict[str, str], context: RankContext) -> Gid | None:
    if ports.gid_index is None:
        return None
    ours = [name for name in env if name.endswith("_GID_INDEX") and name not in context.env]
    return Gid(device=ports.rails[0].device, address=str(ports.rails[0].address.ip), variables=ours)

"""Recipe + settings + facts + checkpoint -> what runs on each node. Pure: a dry run prints what a real run executes."""

import hashlib
import json
from pathlib import Path

from sparkgap.cluster.fabric import NodePorts
from sparkgap.cluster.facts import Facts
from sparkgap.core.errors import SparkgapError
from sparkgap.engines import ENGINES
from sparkgap.engines.base import ENGINE_HOST, RankContext, flag_values
from sparkgap.engines.vllm import graph_grid
from sparkgap.node.runs import CONTAINER_CACHE, ENV_FILE
from sparkgap.node.software import environment_folder
from sparkgap.plan import images
from sparkgap.plan.derived import resolve_overlay, source_key
from sparkgap.plan.launch import Container, Gid, Plan, Rank, fits_env_file
from sparkgap.plan.survey import NodeSurvey, Survey
from sparkgap.recipes.preparation import MODEL, OVERLAY, PLUGIN
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.setting import Common, Scalar

ENGINE_ENV = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "PYTHONUNBUFFERED": "1"}
# By default these lie outside the one folder that outlasts a container.
CONTAINER_ENV = {"TRITON_CACHE_DIR": "/root/.cache/triton", "TILELANG_CACHE_DIR": "/root/.cache/tilelang"}


def private_ports(public: int) -> list[int]:
    """Candidates for the engine and the rendezvous: below the ephemeral range, and apart for each public port."""
    first = 10_000 + public * 8 % 19_992
    return [port for port in range(first, first + 8) if port != public]


def make_plan(survey: Survey) -> Plan:
    recipe, common, head = survey.recipe, Common.of(survey.settings), survey.nodes[0].facts
    free = [port for port in private_ports(common.port) if port not in head.port_errors]
    if len(free) < 2:
        raise SparkgapError("head: no private port is free for the engine.", fix="choose another `port`.")
    ports_by_rank, contexts, ranks = survey.fabric.ports_by_rank, [], []
    for rank, ports in enumerate(ports_by_rank):
        folders = survey.placeholders(rank, rank)
        values = _derived(survey, ports) | survey.settings
        values |= {"engine_host": ENGINE_HOST, "engine_port": free[0]}
        values |= {"rank": rank, "nodes": len(ports_by_rank), "head": str(ports_by_rank[0].interface.address.ip)}
        values |= {name: folder for name, folder in folders.items() if name not in survey.settings}
        args = survey.recipe_file.arguments(values)
        context = RankContext(
            rank=rank,
            model_folder=folders[MODEL],
            served_name=common.served_name or _own_name(recipe, args),
            address=str(ports.interface.address.ip),
            interface=ports.interface.name,
            head_address=str(ports_by_rank[0].interface.address.ip),
            engine_port=free[0],
            rendezvous_port=free[1],
            args=args,
            env=survey.recipe_file.variables(values),
            gid_index=ports.gid_index,
        )
        contexts.append(context)
        ranks.append(_rank(survey, context, ports))
    return Plan(
        name=survey.recipe_file.name,
        request=survey.request,
        recipe=recipe,
        settings=survey.settings,
        revision=survey.checkpoint.revision if survey.checkpoint else "",
        identity=_identity(survey),
        served_name=contexts[0].served_name,
        engine_model=ENGINES[recipe.engine].model_id(contexts[0]),
        engine_port=free[0],
        rendezvous_port=free[1],
        ranks=ranks,
    )


def _derived(survey: Survey, ports: NodePorts) -> dict[str, Scalar]:
    streams, drafts = survey.settings.get("parallel"), survey.settings.get("drafts")
    rows = streams * (drafts + 1) if isinstance(streams, int) and isinstance(drafts, int) else 0
    sizes = ",".join(map(str, [*graph_grid(rows - 1), rows]))
    return {
        "address": str(ports.interface.address.ip),
        "rails": ports.devices,
        "decode_rows": rows,
        "graph_sizes": sizes,
    }


def _own_name(recipe: Recipe, args: list[str]) -> str:
    by_model = Path(recipe.model).name if recipe.model.startswith("/") else recipe.model
    return next(iter(flag_values(args, "--served-model-name")), "" if recipe.engine == "command" else by_model)


def _identity(survey: Survey) -> str:
    files = [(file.name, file.size, file.modified) for file in survey.checkpoint.files] if survey.checkpoint else []
    revision = survey.checkpoint.revision if survey.checkpoint else ""
    # Defaults are left out, so that a release which adds a key or a setting does not see another launch.
    declared = survey.recipe.all_settings()
    changed = {name: value for name, value in survey.settings.items() if value != declared[name].default}
    launch = [survey.recipe.model_dump(exclude_defaults=True), changed, revision or files]
    launch += [*map(source_key, survey.inputs.values()), *(each.key for each in survey.derived_folders[0].values())]
    return hashlib.sha256(json.dumps(launch, sort_keys=True).encode()).hexdigest()[:16]


def _rank(survey: Survey, context: RankContext, ports: NodePorts) -> Rank:
    recipe, node, rank = survey.recipe, survey.nodes[context.rank], context.rank
    engine = ENGINES[recipe.engine]
    command = argv = engine.argv(recipe, context)
    env = ENGINE_ENV | (CONTAINER_ENV if recipe.docker_image else {}) | ports.env | engine.env(context)
    if recipe.plugin:
        env["PYTHONPATH"] = ":".join(filter(None, [survey.folder(PLUGIN, rank, rank), env.get("PYTHONPATH")]))
    reads = _reads(survey, rank, [*argv, *env.values()])
    container = environment = local_image = None
    if recipe.docker_image:
        local_image = images.on_node(survey, rank)[0]
        container = Container(runtime=node.facts.runtime, name=f"sparkgap-{survey.owner}-rank{rank}")
        options = [*_container_options(recipe, node.facts, ports), *_volumes(node, survey.mounts(reads, rank, rank))]
        # An environment file keeps values out of argv, but cannot hold a line break.
        options += [
            word for name, value in env.items() if not fits_env_file(value) for word in ("-e", f"{name}={value}")
        ]
        command = [container.runtime, "run", "--name", container.name, "--label", f"sparkgap.owner={survey.owner}"]
        command += [*options, *recipe.container_options]
        command += [local_image, *argv] if recipe.keep_entrypoint else ["--entrypoint", argv[0], local_image, *argv[1:]]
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
    )


def _reads(survey: Survey, rank: int, texts: list[str]) -> list[str]:
    """The model, and whatever else the engine is told the folder of."""
    made = survey.derived_folders[rank]
    others = [name for name in (*survey.inputs, *made) if name != OVERLAY]
    named = [name for name in others if any(survey.folder(name, rank, rank) in text for text in texts)]
    return list(dict.fromkeys([resolve_overlay(MODEL, made)] * bool(survey.checkpoint) + named))


def _must_be_local(recipe: Recipe, name: str) -> bool:
    if name in recipe.steps:
        return recipe.steps[name].where == "each"
    return name in recipe.inputs and recipe.inputs[name].local


def _gid(ports: NodePorts, env: dict[str, str], context: RankContext) -> Gid | None:
    if ports.gid_index is None:
        return None
    ours = [name for name in env if name.endswith("_GID_INDEX") and name not in context.env]
    return Gid(device=ports.rails[0].device, address=str(ports.rails[0].address.ip), variables=ours)


def _container_options(recipe: Recipe, facts: Facts, ports: NodePorts) -> list[str]:
    options = ["--pull", "never", "--network", "host", "--env-file", ENV_FILE]
    options += ["--shm-size", recipe.shm_size] if recipe.shm_size else ["--ipc", "host"]
    if facts.gpus:
        options += ["--gpus", "all"] if facts.runtime == "docker" else ["--device", "nvidia.com/gpu=all"]
    if ports.interface.rdma:
        options += ["--device", "/dev/infiniband", "--cap-add", "IPC_LOCK", "--ulimit", "memlock=-1:-1"]
        options += ["--ulimit", f"stack={64 * 2**20}"] if facts.runtime == "docker" else []
    return options


def _volumes(node: NodeSurvey, folders: list[str]) -> list[str]:
    """Kernel caches outlast the container."""
    cache, *others = mountable([f"{node.facts.cache_folder}/{CONTAINER_CACHE}", *folders])
    volumes = [f"{cache}:/root/.cache:rw", *(f"{folder}:{folder}:ro" for folder in others)]
    return [word for volume in volumes for word in ("--volume", volume)]


def mountable(folders: list[str]) -> list[str]:
    if colon := next((folder for folder in folders if ":" in folder), None):
        raise SparkgapError(f"A container cannot mount {colon}.", fix="use a folder with no colon in its path.")
    return folders

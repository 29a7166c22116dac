"""Recipe + settings + facts + checkpoint -> what runs on each node. Pure: a dry run prints what a real run executes."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sparkgap.checkpoint.files import Checkpoint, ModelFile
from sparkgap.cluster import link
from sparkgap.cluster.facts import Facts, Interface
from sparkgap.config import Request
from sparkgap.engines import ENGINES
from sparkgap.engines.base import ENGINE_HOST, Seat, flag_values
from sparkgap.errors import SparkgapError
from sparkgap.node.runs import CONTAINER_CACHE, ENV_FILE
from sparkgap.node.software import environment_folder
from sparkgap.recipes.arguments import fill
from sparkgap.recipes.loading import RecipeFile
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.setting import Common, Scalar
from sparkgap.value import Value

ENGINE_ENV = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "PYTHONUNBUFFERED": "1"}


class Container(Value):
    runtime: str
    name: str


class Rank(Value):
    rank: int
    host: str
    image: str | None
    environment: str | None  # the virtual environment, first on the rank's PATH
    argv: list[str]  # the engine's
    env: dict[str, str]
    command: list[str]  # what the node executes: `argv`, or the container that runs it
    container: Container | None
    model_folder: str
    local_image: str | None = None  # the image's name on that node
    local_folders: list[str] = []  # what a network filesystem would make too slow


class Plan(Value):
    name: str
    request: Request
    recipe: Recipe
    settings: dict[str, Scalar]
    revision: str
    # Equal for two plans that the user would call the same launch.
    identity: str
    served_name: str  # empty: whatever the engine calls its model
    engine_model: str
    engine_port: int
    rendezvous_port: int
    ranks: list[Rank]

    @cached_property
    def common(self) -> Common:
        return Common.of(self.settings)

    @property
    def hosts(self) -> list[str]:
        return [rank.host for rank in self.ranks]

    @property
    def engine_url(self) -> str:
        return f"http://{ENGINE_HOST}:{self.engine_port}"

    @property
    def url(self) -> str:
        """The gateway, as seen from the head."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.common.host, self.common.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.common.port}"


@dataclass(frozen=True)
class Site:
    """One node as it was found, and where the model is or will be on it."""

    host: str
    facts: Facts
    model_folder: str = ""
    missing: Sequence[ModelFile] = ()


@dataclass(frozen=True)
class Survey:
    """Everything that was read for a launch."""

    owner: str
    request: Request
    loaded: RecipeFile
    settings: dict[str, Scalar]
    checkpoint: Checkpoint | None
    sites: list[Site]
    unchecked: list[str]


def private_ports(public: int) -> list[int]:
    """Candidates for the engine and the rendezvous: below the ephemeral range, and apart for each public port."""
    first = 10_000 + public * 8 % 19_992
    return [port for port in range(first, first + 8) if port != public]


def make_plan(survey: Survey) -> Plan:
    recipe, common, head = survey.loaded.recipe, Common.of(survey.settings), survey.sites[0].facts
    free = [port for port in private_ports(common.port) if port not in head.port_errors]
    if len(free) < 2:
        raise SparkgapError("head: no private port is free for the engine.", fix="choose another `port`.")
    ends = link.choose([site.facts for site in survey.sites])
    seats, ranks = [], []
    for rank, (site, end) in enumerate(zip(survey.sites, ends, strict=True)):
        values: dict[str, Scalar] = survey.settings | {"engine_host": ENGINE_HOST, "engine_port": free[0]}
        values |= {"rank": rank, "nodes": len(ends), "head": str(ends[0].address.ip), "model": site.model_folder}
        args = survey.loaded.arguments(values)
        seat = Seat(
            rank=rank,
            model_folder=site.model_folder,
            served_name=common.served_name or _own_name(recipe, args),
            address=str(end.address.ip),
            interface=end.name,
            head_address=str(ends[0].address.ip),
            engine_port=free[0],
            rendezvous_port=free[1],
            args=args,
        )
        seats.append(seat)
        ranks.append(_rank(survey, seat, end, {name: fill(text, values) for name, text in recipe.env.items()}))
    return Plan(
        name=survey.loaded.name,
        request=survey.request,
        recipe=recipe,
        settings=survey.settings,
        revision=survey.checkpoint.revision if survey.checkpoint else "",
        identity=_identity(survey),
        served_name=seats[0].served_name,
        engine_model=ENGINES[recipe.engine].model_id(seats[0]),
        engine_port=free[0],
        rendezvous_port=free[1],
        ranks=ranks,
    )


def _own_name(recipe: Recipe, args: list[str]) -> str:
    by_model = Path(recipe.model).name if recipe.model.startswith("/") else recipe.model
    return next(iter(flag_values(args, "--served-model-name")), "" if recipe.engine == "command" else by_model)


def _identity(survey: Survey) -> str:
    files = [(file.name, file.size, file.modified) for file in survey.checkpoint.files] if survey.checkpoint else []
    revision = survey.checkpoint.revision if survey.checkpoint else ""
    # Defaults are left out, so that a release which adds a key or a setting does not see another launch.
    declared = survey.loaded.recipe.all_settings()
    changed = {name: value for name, value in survey.settings.items() if value != declared[name].default}
    launch = [survey.loaded.recipe.model_dump(exclude_defaults=True), changed, revision or files]
    return hashlib.sha256(json.dumps(launch, sort_keys=True).encode()).hexdigest()[:16]


def _rank(survey: Survey, seat: Seat, end: Interface, recipe_env: dict[str, str]) -> Rank:
    recipe, site = survey.loaded.recipe, survey.sites[seat.rank]
    engine = ENGINES[recipe.engine]
    command = argv = engine.argv(recipe, seat)
    env = ENGINE_ENV | engine.env(seat) | recipe_env
    container = environment = None
    if recipe.docker_image:
        container = Container(runtime=site.facts.runtime, name=f"sparkgap-{survey.owner}-rank{seat.rank}")
        options = [*_container_options(recipe, site.facts, end), *_mounts(survey.checkpoint, site)]
        # An environment file keeps values out of argv, but cannot hold a line break.
        options += [
            word for name, value in env.items() if not fits_env_file(value) for word in ("-e", f"{name}={value}")
        ]
        command = [container.runtime, "run", "--name", container.name, "--label", f"sparkgap.owner={survey.owner}"]
        command += [*options, *recipe.container_options, "--entrypoint", argv[0], recipe.docker_image, *argv[1:]]
    elif recipe.requirements:
        environment = str(environment_folder(Path(site.facts.cache_folder), recipe.requirements))
        command = [argv[0] if "/" in argv[0] else f"{environment}/bin/{argv[0]}", *argv[1:]]
    return Rank(
        rank=seat.rank,
        host=site.host,
        image=recipe.docker_image or None,
        environment=environment,
        argv=argv,
        env=env,
        command=command,
        container=container,
        model_folder=site.model_folder,
        local_image=recipe.docker_image or None,
    )


def fits_env_file(value: str) -> bool:
    return "\n" not in value and "\r" not in value and len(value) < 16_000


def _container_options(recipe: Recipe, facts: Facts, end: Interface) -> list[str]:
    options = ["--pull", "never", "--network", "host", "--env-file", ENV_FILE]
    options += ["--shm-size", recipe.shm_size] if recipe.shm_size else ["--ipc", "host"]
    if facts.gpus:
        options += ["--gpus", "all"] if facts.runtime == "docker" else ["--device", "nvidia.com/gpu=all"]
    if end.rdma:
        options += ["--device", "/dev/infiniband", "--cap-add", "IPC_LOCK", "--ulimit", "memlock=-1:-1"]
    return options


def _mounts(checkpoint: Checkpoint | None, site: Site) -> list[str]:
    """Kernel caches outlast the container. Models keep their paths, so that links in them still lead somewhere."""
    mounts = [(f"{site.facts.cache_folder}/{CONTAINER_CACHE}", "/root/.cache", "rw")]
    if checkpoint and checkpoint.on_hub:
        mounts.append((site.facts.hub_cache, site.facts.hub_cache, "ro"))
    elif checkpoint:
        linked = checkpoint.linked_folders if site.model_folder == checkpoint.model else []
        mounts += [(folder, folder, "ro") for folder in (site.model_folder, *linked)]
    if colon := next((source for source, _, _ in mounts if ":" in source), None):
        raise SparkgapError(f"A container cannot mount {colon}.", fix="use a folder with no colon in its path.")
    return [word for mount in mounts for word in ("--volume", ":".join(mount))]

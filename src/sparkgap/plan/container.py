"""The command that runs a rank in a container."""

from sparkgap.cluster.fabric import NodePorts
from sparkgap.core.errors import SparkgapError
from sparkgap.node.facts import Facts
from sparkgap.node.runs import CONTAINER_CACHE, ENV_FILE, Container
from sparkgap.plan.launch import fits_env_file
from sparkgap.plan.survey import NodeSurvey, Survey
from sparkgap.recipes.recipe import Recipe

# By default these lie outside the one folder that outlasts a container.
CONTAINER_ENV = {"TRITON_CACHE_DIR": "/root/.cache/triton", "TILELANG_CACHE_DIR": "/root/.cache/tilelang"}


def run_command(survey: Survey, rank: int, container: Container, env: dict[str, str], mounts: list[str]) -> list[str]:
    """`docker run` or `podman run` with its options, up to the image."""
    node, recipe = survey.nodes[rank], survey.recipe
    command = [container.runtime, "run", "--name", container.name, "--label", f"sparkgap.owner={survey.owner}"]
    command += [*_container_options(recipe, node.facts, survey.fabric.ports_by_rank[rank]), *_volumes(node, mounts)]
    # An environment file keeps values out of argv, but cannot hold a line break.
    command += [word for name, value in env.items() if not fits_env_file(value) for word in ("-e", f"{name}={value}")]
    return command + recipe.container_options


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

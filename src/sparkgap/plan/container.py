"""The command that runs a rank in a container."""

from sparkgap.core.errors import SparkgapError
from sparkgap.node.env_file import fits_env_file
from sparkgap.node.facts import Facts
from sparkgap.node.runs import CONTAINER_CACHE, ENV_FILE
from sparkgap.node.values import SECRET, Container
from sparkgap.plan.survey import Survey

# By default these lie outside the one folder that outlasts a container.
CONTAINER_ENV = {"TRITON_CACHE_DIR": "/root/.cache/triton", "TILELANG_CACHE_DIR": "/root/.cache/tilelang"}
MOST_OPEN_FILES = 2**20  # Docker 29 allows 1,024 by default, too few for a model of many shards.


def run_command(survey: Survey, rank: int, container: Container, env: dict[str, str], mounts: list[str]) -> list[str]:
    """Returns `docker run` or `podman run` with its options, up to the image."""
    facts, recipe = survey.nodes[rank].facts, survey.recipe
    command = [container.runtime, "run", "--name", container.name, "--label", f"sparkgap.owner={survey.owner}"]
    command += ["--pull", "never", "--network", "host", "--env-file", ENV_FILE]
    # The keeper has the output, and Docker's own copy would grow without bound.
    command += ["--log-driver", "none"]
    # If the kernel must choose, it takes the rank. A daemon's child does not inherit that from the client.
    command += ["--oom-score-adj", "800"]
    if not any("nofile=" in word for word in recipe.container_options):
        files = min(MOST_OPEN_FILES, facts.most_open_files)  # A rootless runtime cannot raise the user's limit.
        command += ["--ulimit", f"nofile={files}:{files}"]
    command += ["--shm-size", recipe.shm_size] if recipe.shm_size else ["--ipc", "host"]
    command += gpu_options(facts)
    if (ports := survey.fabric.ports_by_rank[rank]).rails or ports.interface.rdma:
        command += ["--device", "/dev/infiniband", "--cap-add", "IPC_LOCK", "--ulimit", "memlock=-1:-1"]
        command += ["--ulimit", f"stack={64 * 2**20}"] if facts.runtime == "docker" else []
    cache, *folders = mountable([f"{facts.cache_folder}/{CONTAINER_CACHE}", *mounts])
    command += ["--volume", f"{cache}:/root/.cache:rw"]  # Compiled kernels outlast the container.
    command += [word for folder in folders for word in ("--volume", f"{folder}:{folder}:ro")]
    for name in (name for name, value in env.items() if not fits_env_file(value)):
        command += ["-e", name if name in client_env(env) else f"{name}={env[name]}"]
    return command + recipe.container_options


def gpu_options(facts: Facts) -> list[str]:
    if not facts.gpus:
        return []
    return ["--gpus", "all"] if facts.runtime == "docker" else ["--device", "nvidia.com/gpu=all"]


def client_env(env: dict[str, str]) -> dict[str, str]:
    """Returns the secrets that an environment file cannot hold. The runtime's client gets them, to keep them off argv.

    It runs on the host, so it must get no other variable of a recipe: LD_PRELOAD or DOCKER_HOST would steer it.
    """
    return {name: value for name, value in env.items() if SECRET.search(name.upper()) and not fits_env_file(value)}


def mountable(folders: list[str]) -> list[str]:
    if colon := next((folder for folder in folders if ":" in folder), None):
        raise SparkgapError(f"A container cannot mount {colon}.", fix="use a folder with no colon in its path.")
    return folders

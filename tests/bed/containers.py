"""Podman with a store of its own, and an image that holds the system's Python and the stand-in engine."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.bed.head import STANDIN, eventually

IMAGE = "localhost/standin:1"
REGISTRY = "127.0.0.1:5000"
# crun fails on hybrid cgroups, and Podman's default limits are above what a sandbox allows.
CONTAINERS_CONF = """[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
volumes = {volumes}
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""
# The bed's RDMA devices are only files, so a container can be given none, nor the limits that go with them.
WITHOUT_RDMA = """words=()
while (($#)); do
    case "$1 $2" in
        "--device /dev/infiniband" | "--ulimit memlock="* | "--ulimit stack="* | "--cap-add IPC_LOCK") shift ;;
        "--ulimit nofile="*) words+=(--ulimit nproc=4096:4096 "$1") ;;  # Any --ulimit drops all of default_ulimits.
        *) words+=("$1") ;;
    esac
    shift
done"""


def why_not():
    if os.geteuid():
        return "this Podman store needs root"
    return next(
        (
            f"{tool} is not installed"
            for tool in ("podman", "runc", "docker", "docker-registry")
            if not shutil.which(tool)
        ),
        "",
    )


def _root_files():
    python = Path("/usr/bin/python3").resolve()
    tools = ("bash", "chown", "cp", "env", "gzip", "mkdir", "sha256sum", "sleep", "tar")
    programs = [python, *(Path("/usr/bin", name) for name in tools)]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=True).stdout
    return ["/usr/bin/python3", f"/usr/lib/{python.name}", *map(str, programs), *set(re.findall(r"(/\S+) \(", linked))]


def podman(env, *words, **options):
    done = subprocess.run(["podman", *map(str, words)], env=os.environ | env, capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def make_image(env, name, files=None, changes=()):
    """`files` maps a path in the image to a program here; `changes` are lines of a Dockerfile."""
    pack = ["tar", "--create", "--dereference", "--exclude=config-*", "--exclude=test", "--ignore-failed-read"]
    with tempfile.TemporaryDirectory() as extra:
        for inside, source in ({STANDIN.name: STANDIN} | (files or {})).items():
            (path := Path(extra, inside.lstrip("/"))).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, path)
            path.chmod(0o755)
        root = subprocess.run([*pack, *_root_files(), "-C", extra, *os.listdir(extra)], capture_output=True, check=True)
    lines = [f"--change={line}" for line in changes or ["ENV PATH=/usr/bin"]]
    podman(env, "import", *lines, "-", name, input=root.stdout)


@contextlib.contextmanager
def podman_store(*, empty=False, volumes=()):
    """Yields the variables that lead `podman` to a store of its own, with IMAGE in it unless it is `empty`.

    Every container gets `volumes`, which stand in for what would make an image too large to copy in a test.
    """
    folder = Path(tempfile.mkdtemp(prefix="podman-"))  # where every host of the bed can see it
    storage = f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/store"\nrunroot = "{folder}/run"\n'
    registries = f'[[registry]]\nlocation = "{REGISTRY}"\ninsecure = true\n'
    settings, env = CONTAINERS_CONF.format(volumes=json.dumps(volumes)), {}
    for kind, text in {"": settings, "STORAGE_": storage, "REGISTRIES_": registries}.items():
        (folder / f"{kind}conf").write_text(text)
        env[f"CONTAINERS_{kind}CONF"] = f"{folder}/{kind}conf"
    try:
        if not empty:
            make_image(env, IMAGE)
        yield env
    finally:
        subprocess.run(["podman", "rm", "--all", "--force", "--time=0"], env=os.environ | env, capture_output=True)
        subprocess.run(["umount", folder / "store/overlay"], capture_output=True)
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def published(head, files, changes):
    """Yields an image's name, with its digest, in a real registry that only the bed's head can reach."""
    name, config = f"{REGISTRY}/standin:1", head.disk / "registry.yml"
    config.write_text(f"version: 0.1\nstorage:\n  inmemory: {{}}\nhttp:\n  addr: {REGISTRY}\n")
    with (head.disk / "registry.log").open("w") as log:
        registry = subprocess.Popen([*head.enter, "docker-registry", "serve", config], stdout=log, stderr=log)
    try:
        with podman_store(empty=True) as env:
            make_image(env, name, files, changes)
            eventually(lambda: "listening on" in (head.disk / "registry.log").read_text())
            push = ["podman", "push", "--digestfile", head.disk / "digest", name]
            subprocess.run([*head.enter[:4], *push], env=os.environ | env, capture_output=True, check=True)
        yield f"{name}@{(head.disk / 'digest').read_text()}"
    finally:
        registry.terminate()
        registry.wait()


@contextlib.contextmanager
def bare_runtimes(bed, runtime="podman", volumes=()):
    """Gives each host a runtime with an empty store of its own, and yields the stores."""
    with contextlib.ExitStack() as stack:
        stores = [stack.enter_context(podman_store(empty=True, volumes=volumes)) for _ in bed.hosts]
        for host, store in zip(bed.hosts, stores, strict=True):
            stack.enter_context(runtime_on(host, runtime, store))
        yield stores


@contextlib.contextmanager
def runtime_on(host, runtime, env):
    """Gives a host of the bed a working `podman`, or the real `docker` client with Podman's service behind it."""
    socket = "unix:///srv/docker.sock"
    settings = " ".join(f"{name}={value}" for name, value in (env | {"DOCKER_HOST": socket}).items())
    script = f'#!/bin/bash\n{WITHOUT_RDMA}\n{settings} exec {shutil.which(runtime)} "${{words[@]}}"\n'
    (host.disk / "bin" / runtime).write_text(script)
    (host.disk / "bin" / runtime).chmod(0o755)
    if runtime == "podman":
        yield
        return
    service = subprocess.Popen([*host.enter, "podman", "system", "service", "--time=0", socket], env=os.environ | env)
    try:
        eventually((host.disk / "docker.sock").exists)
        yield
    finally:
        service.terminate()
        service.wait()


def names(env):
    command = ["podman", "ps", "--all", "--format", "{{.Names}}"]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=True).stdout.split()


def plug_in_gpu(host):
    """A STAND-IN for a GPU on a host of the bed: an `nvidia-smi` that knows its name and nothing else."""
    script = '#!/usr/bin/bash\n[ "$1" != --query-gpu=name ] || echo NVIDIA GB10\n'
    (host.disk / "bin/nvidia-smi").write_text(script)
    (host.disk / "bin/nvidia-smi").chmod(0o755)


def offer_gpu(host):
    """Tells that host's Podman of the GPU, as NVIDIA's Container Toolkit does."""
    mount = {"hostPath": "/srv/bin/nvidia-smi", "containerPath": "/usr/bin/nvidia-smi", "options": ["ro", "bind"]}
    devices = [{"name": "all", "containerEdits": {"mounts": [mount]}}]
    (host.disk / "cdi").mkdir()
    (host.disk / "cdi/gpu.json").write_text(
        json.dumps({"cdiVersion": "0.3.0", "kind": "nvidia.com/gpu", "devices": devices})
    )
    Path("/run/cdi").mkdir(exist_ok=True)
    subprocess.run([*host.enter, "mount", "--bind", "/srv/cdi", "/run/cdi"], check=True)

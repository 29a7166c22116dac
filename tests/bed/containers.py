"""Podman with a store of its own, and an image that holds the system's Python and the stand-in engine."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.bed.head import STANDIN, eventually

IMAGE = "localhost/standin:1"
# crun fails on hybrid cgroups, and Podman's default limits are above what a sandbox allows.
CONTAINERS_CONF = """[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""


def why_not():
    if os.geteuid():
        return "this Podman store needs root"
    return next((f"{tool} is not installed" for tool in ("podman", "runc", "docker") if not shutil.which(tool)), "")


def _root_files():
    python = Path("/usr/bin/python3").resolve()
    programs = [python, Path("/usr/bin/env"), Path("/usr/bin/sleep")]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=True).stdout
    return ["/usr/bin/python3", f"/usr/lib/{python.name}", *map(str, programs), *set(re.findall(r"(/\S+) \(", linked))]


@contextlib.contextmanager
def podman_store():
    """Yields the variables that lead `podman` to a store with IMAGE in it."""
    folder = Path(tempfile.mkdtemp(prefix="podman-"))  # where every host of the bed can see it
    (folder / "containers.conf").write_text(CONTAINERS_CONF)
    storage = f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/store"\nrunroot = "{folder}/run"\n'
    (folder / "storage.conf").write_text(storage)
    env = {"CONTAINERS_CONF": f"{folder}/containers.conf", "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf"}
    pack = ["tar", "--create", "--dereference", "--exclude=config-*", "--exclude=test", "--ignore-failed-read"]
    root = subprocess.run([*pack, *_root_files(), "-C", STANDIN.parent, STANDIN.name], capture_output=True, check=True)
    importing = ["podman", "import", "--change", "ENV PATH=/usr/bin", "-", IMAGE]
    subprocess.run(importing, input=root.stdout, env=os.environ | env, capture_output=True, check=True)
    try:
        yield env
    finally:
        subprocess.run(["podman", "rm", "--all", "--force", "--time=0"], env=os.environ | env, capture_output=True)
        subprocess.run(["umount", folder / "store/overlay"], capture_output=True)
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def runtime_on(host, runtime, env):
    """Gives a host of the bed a working `podman`, or the real `docker` client with Podman's service behind it."""
    socket = "unix:///srv/docker.sock"
    settings = " ".join(f"{name}={value}" for name, value in (env | {"DOCKER_HOST": socket}).items())
    (host.disk / "bin" / runtime).write_text(f'#!/bin/sh\n{settings} exec {shutil.which(runtime)} "$@"\n')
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

"""Real containers on two hosts, with the stand-in engine in them."""

import os
import resource
import signal
from pathlib import Path

import pytest

from tests.bed import containers
from tests.bed.awkward import NASTY, received
from tests.bed.head import eventually

pytestmark = pytest.mark.xdist_group("containers")


@pytest.fixture(scope="module")
def store():
    if reason := containers.why_not():
        pytest.skip(reason)
    with containers.podman_store() as env:
        yield env


@pytest.fixture(params=["podman", "docker"])
def runtime(request, store, bed):
    head, worker = (containers.runtime_on(host, request.param, store) for host in bed.hosts)
    with head, worker:
        yield request.param
    bed.assert_nothing_runs()


def test_ranks_run_in_real_containers_on_both_hosts(store, runtime, cluster):
    cluster.env |= {"HF_TOKEN": "hf_secret"}
    (model := cluster.folder / "my model").mkdir()
    (model / "config.json").symlink_to(linked := cluster.folder / "blobs/config")
    linked.parent.mkdir()
    linked.write_text("{}")
    env = {"TEXT": NASTY[0] + " ", "LINES": NASTY[1]}
    # Each rank first reads the model, then becomes the engine.
    reader = "import os, sys; open(sys.argv[1] + '/config.json').read(); os.execv(sys.argv[2], sys.argv[2:])"
    cluster.standin = ["python3", "-c", reader, "{model}", "/standin_engine.py"]
    recipe = cluster.standin_recipe(*NASTY, required_nodes=2, docker_image=containers.IMAGE, model=str(model), env=env)

    cluster.up(recipe, container_runtime=runtime)
    pid = eventually(lambda: cluster.stored()["pids"][1])
    assert len(containers.names(store)) == 2
    most_files = min(2**20, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    assert resource.prlimit(pid, resource.RLIMIT_NOFILE) == (most_files, most_files)
    assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "800\n"
    drivers = containers.podman(store, "inspect", "--format={{.HostConfig.LogConfig.Type}}", *containers.names(store))
    assert drivers.split() == ["none", "none"]
    words, seen = received(cluster, 1)
    assert words == [word.encode() for word in NASTY]
    assert (seen.items() >= env.items(), "HF_TOKEN" in seen) == (True, False)

    os.kill(pid, signal.SIGKILL)
    cluster.wait_for(phase="ready", restarts=1, within_s=90)
    cluster.run("down")
    assert containers.names(store) == []


@pytest.mark.engine  # It takes as long as one.
def test_a_dockerfile_is_built_once_on_the_head_and_reaches_the_worker(store, bed, cluster):
    (dockerfile := cluster.folder / "mine/Dockerfile").parent.mkdir()
    dockerfile.write_text(f"FROM {containers.IMAGE}\nENV BUILT=yes\n")
    cluster.standin = ["/standin_engine.py"]
    recipe = cluster.standin_recipe(required_nodes=2, docker_image="localhost/never-pulled:1")
    cluster.env |= {"SPARKGAP_DOCKERFILE": str(dockerfile), "SPARKGAP_CONTAINER_RUNTIME": "podman"}
    with containers.bare_runtimes(bed) as stores:
        containers.make_image(stores[0], containers.IMAGE)
        cluster.up(recipe)
        assert received(cluster, 1)[1]["BUILT"] == "yes"
        cluster.run("down")
        assert not cluster.json("prepare", recipe)["changed"]

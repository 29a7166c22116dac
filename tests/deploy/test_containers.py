"""Real containers on two hosts, with the stand-in engine in them."""

import json
import os
import resource
import signal
from pathlib import Path

import pytest

from tests.bed import containers
from tests.bed.awkward import NASTY, received
from tests.bed.head import eventually

pytestmark = pytest.mark.engine  # Each takes as long as one.
USER = 1234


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
    env = {"TEXT": NASTY[0] + " ", "LINES": NASTY[1], "MY_KEY": NASTY[1]}
    # Each rank first reads the model, then becomes the engine.
    reader = "import os, sys; open(sys.argv[1] + '/config.json').read(); "
    reader += "os.makedirs('/root/.cache/triton/kernel', 0o700, True); os.execv(sys.argv[2], sys.argv[2:])"
    cluster.standin = ["python3", "-c", reader, "{model}", "/standin_engine.py"]
    recipe = cluster.standin_recipe(*NASTY, required_nodes=2, docker_image=containers.IMAGE, model=str(model), env=env)

    (cache := cluster.folder / "home/cache/containers").mkdir(parents=True)
    os.chown(cache, USER, USER)  # as if a plain user ran sparkgap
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
    assert not any("MY_KEY=" in word for word in cluster.json("up", recipe, "--dry-run")["ranks"][1]["command"])
    assert (seen.items() >= env.items(), "HF_TOKEN" in seen) == (True, False)

    os.kill(pid, signal.SIGKILL)
    cluster.wait_for(phase="ready", restarts=1, within_s=90)
    cluster.run("down")
    assert containers.names(store) == []
    assert {path.stat().st_uid for path in cache.rglob("*")} == {USER if runtime == "docker" else os.getuid()}


def test_the_plugin_goes_before_the_images_own_python_path(store, runtime, cluster):
    containers.make_image(store, image := "localhost/patched:1", changes=["ENV PATH=/usr/bin", "ENV PYTHONPATH=/a:/b"])
    cluster.standin = ["/standin_engine.py"]
    cluster.up(cluster.standin_recipe(required_nodes=2, docker_image=image, plugin=True), container_runtime=runtime)
    for rank in range(2):
        plugin, *rest = received(cluster, rank)[1]["PYTHONPATH"].split(":")
        assert (Path(plugin).name.startswith("plugin-"), rest) == (True, ["/a", "/b"])
    cluster.run("down")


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


def test_a_copy_that_lacks_layers_is_dropped_and_a_new_build_under_an_old_name_redoes_its_steps(store, bed, cluster):
    make = "import os; open(os.environ['NAME'], 'w')"
    steps, cluster.standin = (
        {"out": {"run": [["python3", "-c", make]], "env": {"NAME": "made"}}},
        ["/standin_engine.py"],
    )
    cluster.env["SPARKGAP_CONTAINER_RUNTIME"] = "podman"
    with containers.bare_runtimes(bed) as stores, containers.published(bed.hosts[0], {}, []) as image:
        # A stand-in for containerd's store, which loads an image that lacks layers and fails only to unpack it.
        worker = bed.hosts[1].disk / "bin/podman"
        plain = worker.read_text()
        fault = '[[ "$1 ${@: -1}" == "create "*-untried ]] && echo "content digest not found" >&2 && exit 125\n'
        worker.write_text(plain.replace("\n", f"\n{fault}", 1))
        recipe = cluster.standin_recipe("{out}", required_nodes=2, docker_image=image.partition("@")[0], steps=steps)
        # The worker cannot reach the registry, so the pull fails too, and nothing is left to pass for the image.
        assert "content digest not found" in cluster.run("prepare", recipe, status=1).stderr
        assert containers.podman(stores[1], "images", "--quiet") == ""
        worker.write_text(plain)
        cluster.run("prepare", recipe)

        (record,) = cluster.folder.glob("home/cache/derived/out-*.json")
        record.write_text(json.dumps(json.loads(record.read_text()) | {"image": "an earlier build"}))
        containers.podman(stores[0], "rmi", "--all", "--force")
        assert "an earlier build" in cluster.run("prepare", recipe, status=1).stderr
        assert [job["job"] for job in cluster.json("prepare", recipe)["jobs"]] == ["make out"]


def test_a_runtime_that_fails_after_the_pull_is_not_taken_to_lack_the_image(store, bed, cluster):
    cluster.env["SPARKGAP_CONTAINER_RUNTIME"], cluster.standin = "podman", ["/standin_engine.py"]
    labelled = ["ENV PATH=/usr/bin", "LABEL build=7"]
    keys = {"steps": {"out": {"run": [["python3", "-c", "open('made', 'w')"]]}}, "image_labels": {"build": "7"}}
    with containers.bare_runtimes(bed), containers.published(bed.hosts[0], {}, labelled) as image:
        # A stand-in for a store that is too busy to answer.
        plain = (podman := bed.hosts[0].disk / "bin/podman").read_text()
        podman.write_text(plain.replace("\n", '\n[[ "$1 $2" == "image inspect" ]] && echo busy >&2 && exit 125\n', 1))
        recipe = cluster.standin_recipe("{out}", docker_image=image, **keys)
        error = cluster.run("prepare", recipe, status=1).stderr
        assert f"could not inspect {image}" in error and "busy" in error
        podman.write_text(plain)
        assert [cluster.json("prepare", recipe)["changed"] for _ in range(2)] == [True, False]

"""Images, with real Podman and a real registry."""

import pytest

from tests.bed import containers
from tests.bed.containers import podman

pytestmark = pytest.mark.engine


def ids(store):
    return set(podman(store, "images", "--all", "--quiet").split())


def test_only_images_that_sparkgap_brought_and_nothing_else_uses_are_removed(bed, cluster):
    if reason := containers.why_not():
        pytest.skip(reason)
    cluster.env |= {"SPARKGAP_CONTAINER_RUNTIME": "podman", "SPARKGAP_WAIVE": "entry-point-missing"}
    with containers.bare_runtimes(bed) as stores, containers.published(bed.hosts[0], {}, []) as image:
        head, worker = stores
        (empty := cluster.folder / "empty.tar").write_bytes(bytes(1024))
        podman(head, "import", empty, "localhost/theirs:1")
        before = ids(head)
        cluster.run("prepare", cluster.standin_recipe(name="pulled", required_nodes=2, docker_image=image))
        cluster.run("prepare", cluster.standin_recipe(name="theirs", docker_image="localhost/theirs:1"))
        (pulled,) = ids(head) - before
        podman(head, "tag", pulled, "localhost/mine:1")
        podman(worker, "create", "--name", "mine", pulled, "true")
        done = cluster.json("disk", "prune", "--all", "--yes")
        kept = sorted((item["host"], item["kept"]) for item in done["kept"] if item["kind"] == "image")
        assert kept == [
            ("localhost", "it has another tag too"),
            ("localhost", "sparkgap has no record of fetching it"),
            ("worker1", "a container uses it"),
        ]
        podman(head, "rmi", "localhost/mine:1")
        podman(worker, "rm", "mine")
        assert cluster.json("disk", "prune", "--yes")["bytes"] > 2 * 10**7
        assert (ids(head), ids(worker)) == (before, set())

"""Two hosts over real sshd, with the stand-in engine."""

import contextlib
import os
import re
import signal

import pytest

from sparkgap.node import processes
from tests.bed.awkward import NASTY, received
from tests.bed.head import eventually
from tests.bed.hosts import make_key
from tests.bed.standin_hub import COMMIT, standin_hub

FILES = {
    "config.json": b"{}",
    "model.safetensors": os.urandom(3 * 2**20 + 5),
    "sub dir/é.txt": b"e",
    "onnx/m.onnx": b"x",
}


def test_a_remote_rank_gets_its_arguments_byte_for_byte(bed, cluster):
    (bed.hosts[1].home / ".ssh/rc").write_text("printf 'Welcome to this machine'")
    cluster.env.pop("SPARKGAP_WORKERS")
    recipe = cluster.standin_recipe(*NASTY, "{head}", "--straggler", required_nodes=2, env={"TEXT": NASTY[1]})
    assert "sparkgap init" in cluster.run("up", recipe, status=1).stderr
    assert [node["link"]["address"] for node in cluster.json("init", "worker1")["nodes"]] == [
        "10.77.0.1/24",
        "10.77.0.2/24",
    ]

    planned = cluster.json("up", recipe, "--dry-run")["ranks"][1]
    assert sorted(path.name for path in bed.hosts[1].home.iterdir()) == [".ssh"]
    assert cluster.up(recipe)["ranks"][1]["pid"] in bed.hosts[1].pids()
    cluster.run("down")
    words, env = received(cluster, 1)
    assert words == [word.encode() for word in (*NASTY, "10.77.0.1")]
    assert planned["argv"][5:-1] == [*NASTY, "10.77.0.1"]
    assert env.items() >= planned["env"].items() | {("TEXT", NASTY[1])}
    assert not (bed.hosts[1].disk / "owned").exists()
    bed.assert_nothing_runs()


def test_the_rank_that_failed_first_is_the_one_shown(bed, cluster):
    recipe = cluster.standin_recipe("--die", "1:0.1,0:1.5", required_nodes=2)
    error = cluster.run("up", recipe, status=1).stderr
    assert "worker worker1: rank 1 exited with status 1." in error
    assert ("the fault of rank 1" in error, "the fault of rank 0" in error) == (True, False)
    bed.assert_nothing_runs()


def test_a_hub_model_reaches_the_workers_cache_and_then_needs_no_hub(bed, cluster):
    recipe = cluster.standin_recipe("{model}", required_nodes=2, model="org/model", model_revision=COMMIT)
    with bed.on_head(), standin_hub(FILES) as hub:
        cluster.env |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_secret"}
        cluster.up(recipe)
    snapshot = f".cache/huggingface/hub/models--org--model/snapshots/{COMMIT}"
    copy = bed.hosts[1].home / snapshot
    wanted = {name: content for name, content in FILES.items() if "onnx" not in name}
    assert {str(path.relative_to(copy)): path.read_bytes() for path in copy.rglob("*") if path.is_symlink()} == wanted
    assert hub.sent.keys() == wanted.keys()

    assert not re.search("Copy|Download", cluster.run("restart").stderr)
    words, env = received(cluster, 1)
    assert (words, "HF_TOKEN" in env) == ([f"/srv/worker1/{snapshot}".encode()], False)


@pytest.mark.parametrize(
    ("model", "revision", "words"),
    [("org/gated", "main", "is gated"), ("org/gone", "main", "has no model"), ("org/model", "v9", "has no revision")],
)
def test_what_the_hub_refuses_is_told_apart(head, model, revision, words):
    with standin_hub(FILES) as hub:
        head.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(head.folder)}
        assert words in head.run("up", head.standin_recipe(model=model, model_revision=revision), status=1).stderr


def test_each_way_that_ssh_fails_has_its_own_message(bed, cluster):
    recipe, worker = cluster.standin_recipe(required_nodes=2), bed.hosts[1]

    def message():
        return cluster.run("up", recipe, status=1).stderr.partition("worker worker1: ")[2]

    (worker.home / ".ssh/authorized_keys").write_text(make_key(worker.disk / "another"))
    assert re.match(r"it refused your SSH key.*Fix: ssh-copy-id worker1", message(), re.S)
    (bed.hosts[0].home / ".ssh/known_hosts").write_text("")
    assert message().startswith("its host key is not known")
    with bed.link_cut(worker):
        assert message().startswith("it is unreachable")
    bed.assert_nothing_runs()


@contextlib.contextmanager
def ssh_outage(worker):
    keys = worker.home / ".ssh/authorized_keys"
    aside = keys.rename(keys.with_name("aside"))
    for pid in worker.pids():
        if pid != worker.sshd.pid and (found := processes.find(pid)) and found.name.startswith("sshd"):
            processes.send(pid, signal.SIGKILL)
    yield
    aside.rename(keys)


def test_an_ssh_outage_restarts_nothing_and_down_says_what_it_could_not_reach(bed, cluster):
    worker = bed.hosts[1]
    before = cluster.up(cluster.standin_recipe(required_nodes=2), stall_s=1)["ranks"][1]["pid"]
    with bed.on_head():
        with ssh_outage(worker):
            eventually(lambda: cluster.http("/health")[0] == 503)
            assert cluster.get("/status.json")["ranks"][1]["reachable"] is False
        eventually(lambda: cluster.http("/health")[0] == 200)
    assert (cluster.stored()["restarts"], cluster.stored()["pids"][1]) == (0, before)

    with ssh_outage(worker):
        assert "Could not stop the ranks on worker1" in cluster.run("down", status=1).stderr
        assert "may still run on worker1" in cluster.run("up", cluster.standin_recipe()).stderr
        cluster.run("down", status=1)
    assert before in worker.pids()
    cluster.run("down")
    bed.assert_nothing_runs()

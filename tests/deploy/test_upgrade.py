"""`git pull` under a running server: the last release starts it on two hosts, and this code takes it over.

An install is editable, so the old supervisor and the old ranks' keepers go on running while their files change.
"""

import json
import os
import signal
import subprocess
import sys
import warnings

import pytest

from tests.bed.head import CHECKOUT, eventually, is_running
from tests.bed.standin_hub import standin_hub

RELEASE = "2333827"
FILES = {"config.json": b"{}", "tokenizer.json": b'{"a": 0}'}

pytestmark = pytest.mark.xdist_group("upgrade")  # The release is unpacked and compiled once.


@pytest.fixture(scope="module")
def released_source(tmp_path_factory):
    archive = ["git", "-C", CHECKOUT, "archive", "--output", (folder := tmp_path_factory.mktemp("release")) / "tar"]
    if subprocess.run([*archive, RELEASE, "src/sparkgap"], capture_output=True).returncode:
        warnings.warn(f"This clone lacks commit {RELEASE}, so the code takes over from itself.", stacklevel=1)
        return CHECKOUT / "src"
    subprocess.run(["tar", "--extract", "--file", "tar"], cwd=folder, check=True)
    return folder / "src"


class Install:
    """A cluster whose `sparkgap` is the release until `pull`."""

    def __init__(self, bed, cluster, hub, released_source):
        self.cluster, self.hub = cluster, hub
        self._source, self._warm, cluster.warm = cluster.folder / "src", cluster.warm, None
        self._source.symlink_to(released_source)
        cluster.env |= {"PYTHONPATH": str(self._source), "HF_ENDPOINT": hub.url}
        probe = [sys.executable, "-P", "-c", "import sparkgap; print(sparkgap.__file__)"]
        assert subprocess.check_output(probe, env=cluster.env, text=True).startswith(str(self._source))
        head, worker = cluster.folder, bed.hosts[1].home / ".cache"
        self._folders = [head / "hub", head / "home/cache/derived", worker / "huggingface", worker / "sparkgap/derived"]
        hub.pages["/chat.jinja"] = b"a template"
        self.recipe = cluster.standin_recipe(
            *("{served}", "{model}", "--name", "{label}"),
            required_nodes=2,
            model="org/model",
            inputs={"template": {"url": f"{hub.url}/chat.jinja"}},
            steps={"served": {"start_from": ["model", "template"]}},
            settings={"label": "first"},
        )

    def pull(self):
        self._source.unlink()
        self._source.symlink_to(CHECKOUT / "src")
        self.cluster.warm = self._warm
        # The branch has moved, and only the stored listing holds the model at its commit.
        self.hub.publish("org/model", {"config.json": b'{"newer": true}'}, "1" * 40)
        self.hub.pages.clear()
        self._before = self._prepared()
        assert all(self._before[1:])

    def _prepared(self):
        """The bytes that the hub has sent, then which files each node has and when they were written."""
        # A record beside a derived folder may be migrated.
        files = [[path for path in folder.glob("*/**/*") if path.is_file()] for folder in self._folders]
        return [self.hub.sent.copy(), *({path: path.stat().st_ctime_ns for path in each} for each in files)]

    def assert_nothing_was_fetched_or_made(self):
        assert self._prepared() == self._before


@pytest.fixture
def install(bed, cluster, released_source):
    with bed.on_head(), standin_hub(FILES) as hub:
        yield Install(bed, cluster, hub, released_source)


def pids(status):
    return [rank["pid"] for rank in status["ranks"]]


def answering_model(cluster):
    (model,) = cluster.get("/v1/models")["data"]
    assert cluster.http("/v1/chat/completions", {"model": model["id"], "messages": []})[0] == 200
    return model["id"]


def verified(cluster):
    """A stored result. The stand-in's answers are wrong."""
    return json.loads(cluster.run("verify", "--only=answers", "--json", status=1).stdout)


def test_a_running_server_is_shown_kept_restarted_rolled_back_and_stopped(bed, cluster, install):
    cluster.up(install.recipe)
    old = cluster.json("restart", "--set=label=second")
    measured = verified(cluster)
    install.pull()

    status = cluster.json("status")
    same = ("state", "healthy", "endpoint", "recipe", "model", "launch", "supervisor_pid", "events")
    assert ([status[key] for key in same], pids(status)) == ([old[key] for key in same], pids(old))
    assert all(rank["memory"]["available_bytes"] for rank in status["ranks"])
    assert all(word in cluster.run("status").stdout for word in ("ready", "second", "worker1"))
    assert all("rank 1 extra" in cluster.run("logs", f"--back={back}").stdout for back in (0, 1))
    (shown,) = cluster.json("results")["runs"]
    assert (shown["id"], shown["checks"][0]["detail"]) == (measured["id"], measured["checks"][0]["detail"])
    assert cluster.json("prepare", install.recipe)["changed"] is False
    kept = cluster.up(install.recipe, label="second")
    assert (kept["changed"], pids(kept), answering_model(cluster)) == (False, pids(old), "second")

    restarted = cluster.json("restart")
    assert (restarted["state"], answering_model(cluster)) == ("ready", "second")
    assert not any(map(is_running, pids(old)))
    assert verified(cluster)["setup"]["revisions"] == measured["setup"]["revisions"]
    assert (cluster.json("rollback")["state"], answering_model(cluster)) == ("ready", "first")
    assert cluster.json("down")["state"] == "stopped"
    bed.assert_nothing_runs()
    install.assert_nothing_was_fetched_or_made()


def test_ranks_that_outlived_the_old_supervisor_are_adopted(bed, cluster, install):
    old = cluster.up(install.recipe)
    install.pull()
    os.kill(old["supervisor_pid"], signal.SIGKILL)
    eventually(lambda: not is_running(old["supervisor_pid"]))
    assert "supervisor is gone" in cluster.json("status")["reason"]

    new = cluster.up(install.recipe)
    assert (new["launch"], pids(new), answering_model(cluster)) == (old["launch"], pids(old), "first")
    # The old keeper reports the death, and the new supervisor reads it.
    os.kill(pids(old)[1], signal.SIGKILL)
    events = cluster.wait_for(phase="ready", restarts=1)["events"]
    assert any("killed by signal 9" in event["message"] for event in events)
    cluster.run("down")
    bed.assert_nothing_runs()
    install.assert_nothing_was_fetched_or_made()


def test_the_old_supervisor_still_restarts_a_rank_and_obeys_down(bed, cluster, install):
    old = cluster.up(install.recipe)
    install.pull()
    assert cluster.http("/")[0] == cluster.http("/metrics")[0] == 200
    os.kill(pids(old)[1], signal.SIGKILL)
    cluster.wait_for(phase="ready", restarts=1)
    assert (cluster.json("status")["supervisor_pid"], answering_model(cluster)) == (old["supervisor_pid"], "first")
    assert cluster.json("down")["changed"]
    bed.assert_nothing_runs()

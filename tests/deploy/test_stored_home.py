"""A whole home that a release wrote, through the commands. `record_home.py` made it, and it is never edited."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from sparkgap.node import processes
from tests.bed import hosts
from tests.deploy import record_home

RECORDING = Path(__file__).with_name("format-1-served")


def stored(pattern):
    (path,) = RECORDING.glob(f"home/state/{pattern}")
    return json.loads(path.read_text())


def test_status_logs_and_results_show_what_was_stored(head):
    shutil.copytree(RECORDING / "home", head.folder / "home")
    status, state = head.json("status"), stored("state.json")
    assert status.items() >= {"state": "failed", "recipe": "mine", "model": "second", "launch": state["launch"]}.items()
    assert "supervisor is gone" in status["reason"]
    assert (status["events"], [rank["pid"] for rank in status["ranks"]]) == (state["events"], state["pids"])

    for back, launch in enumerate(sorted(RECORDING.glob("home/state/launches/*"), reverse=True)):
        shown = [line.partition(" | ")[2] for line in head.run("logs", f"--back={back}").stdout.splitlines()]
        written = (launch / "rank0/000000000000000.log").read_text().splitlines()
        assert shown == [line.partition(" ")[2] for line in written] != []

    result, (shown,) = stored("results/*.json"), head.json("results")["runs"]
    for part in ("setup", "workload"):
        assert shown[part].items() >= result[part].items()
    assert shown["decode"][0].items() >= result["decode"][0].items()
    assert head.json("compare", result["id"], "bench")["before"] == result["id"]


@pytest.fixture
def restored(tmp_path, warm):
    if reason := hosts.why_not():
        pytest.skip(reason)
    with record_home.host(tmp_path, warm) as (head, home, hub):
        record_home.restore(RECORDING, home)
        yield head, home, hub


def test_both_launches_start_again_and_the_search_resumes_with_nothing_fetched_hashed_or_made(restored):
    head, home, hub = restored
    # The branch has moved, and only the stored listing holds the model at its commit.
    hub.publish("org/model", {"config.json": b'{"newer": true}'}, "1" * 40)
    prepared = [home / name for name in json.loads((home / "times.json").read_text()) if "served-" not in name]
    prepared += home.glob("home/cache/derived/*/*")
    before = [path.stat().st_ctime_ns for path in prepared]
    assert head.json("prepare", "/srv/head/mine.toml")["changed"] is False

    (home / "mine.toml").unlink()
    for label in ("first", "second"):
        assert head.json("rollback").items() >= {"state": "ready", "model": label}.items()
    (run,) = head.state.glob("runs/*/*")
    assert run.name.startswith("000004-")

    resumed = head.run(*record_home.TUNE, "--json")
    assert "unfinished search at trial 2" in resumed.stderr
    assert json.loads(resumed.stdout)["baseline"] == stored("tune.json")["baseline"]
    assert (hub.sent, [path.stat().st_ctime_ns for path in prepared]) == ({}, before)


def test_a_supervisor_of_an_earlier_release_is_replaced_by_a_restart(restored):
    head, *_ = restored
    # A stand-in for one, which like it reads no order of this release.
    earlier = subprocess.Popen(["sleep", "600"])
    try:
        state = stored("state.json") | {"supervisor": processes.identify(earlier.pid)}
        (head.state / "state.json").write_text(json.dumps(state))
        ours = head.json("restart")["supervisor_pid"]
        assert (earlier.poll(), ours in (earlier.pid, None)) == (-signal.SIGTERM, False)
    finally:
        earlier.kill()
        earlier.wait()
    assert head.json("restart")["supervisor_pid"] == ours

"""What must not end the supervisor or block `down`. A server takes a second to start, so each meets several faults."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading

import pytest

from tests.bed.head import CHECKOUT, eventually, is_running
from tests.deploy.test_supervisor import ask


@contextlib.contextmanager
def full(folder):
    """Keeps a disk full: whatever room a stopped rank gives back is taken too."""
    done, is_full = threading.Event(), threading.Event()

    def fill():
        with (folder / "filler").open("wb", buffering=0) as file:
            while not done.is_set():
                try:
                    file.write(bytes(2**16))
                except OSError:
                    is_full.set()
                    done.wait(0.02)

    (filler := threading.Thread(target=fill)).start()
    try:
        assert is_full.wait(30)
        yield
    finally:
        done.set()
        filler.join()
        (folder / "filler").unlink()


@pytest.fixture
def small_disk(head):
    """Puts the head's home and its temporary files on a filesystem of 8 MiB."""
    (disk := head.state.parent).mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting needs root")
    head.env["TMPDIR"] = str(disk)
    yield disk
    try:
        head.close()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def events(head):
    return [event["message"] for event in head.get("/status.json")["events"]]


def test_a_full_disk_and_a_removed_package_stop_neither_a_restart_nor_down(head, small_disk):
    (source := head.folder / "src").symlink_to(CHECKOUT / "src")
    head.env |= {"PYTHONPATH": str(source), "PYTHONPROFILEIMPORTTIME": "1"}
    before = head.up(head.standin_recipe(), max_restarts=1)
    imported = (log := head.state / "supervisor.log").read_text()
    source.unlink()
    with full(small_disk):
        os.kill(before["ranks"][0]["pid"], signal.SIGABRT)
        eventually(lambda: "The ranks cannot start yet. head: its disk is full." in events(head))
        assert "head: rank 0 was killed by signal 6 (Aborted)." in events(head)
        assert "its disk is full" in head.json("status")["reason"]
    head.wait_for(phase="ready", restarts=1)
    assert (ask(head)[0], *(head.http(path)[0] for path in ("/", "/metrics", "/v1/models"))) == (200,) * 4
    assert len(list(head.state.glob("launches/*"))) == 2

    now = head.get("/status.json")
    with full(small_disk):
        assert head.json("down")["state"] == "stopped"
    assert not any(map(is_running, (now["ranks"][0]["pid"], now["supervisor_pid"])))
    # An upgrade may replace the libraries too.
    late = {
        line.rpartition("|")[2].strip() for line in log.read_text().removeprefix(imported).splitlines() if "|" in line
    }
    assert "sparkgap.supervisor.service" in imported
    assert {name for name in late if name.partition(".")[0] not in sys.stdlib_module_names} == set()


def test_a_supervisor_with_no_descriptor_left_lives_and_keeps_its_ranks(head):
    before = head.up(head.standin_recipe(), stall_s=0.5)
    pid, rank = before["supervisor_pid"], before["ranks"][0]["pid"]
    usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, usual[1]))
    try:
        (head.state / "state.json").write_text("{")
        with pytest.raises(AssertionError):
            eventually(lambda: not is_running(rank), within_s=2)
        os.kill(rank, signal.SIGKILL)
        eventually(lambda: not is_running(before["ranks"][0]["guard_pid"]))
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
    eventually(lambda: (head.state / "state.json").read_text() != "{")
    assert head.wait_for(phase="ready", restarts=1)["supervisor"].startswith(f"{pid}:")
    assert ask(head)[0] == 200


def cut_every_json_file(*folders, keep=0):
    for path in (path for folder in folders for path in folder.rglob("*.json")):
        path.write_bytes(path.read_bytes()[:keep])


def test_up_and_down_work_with_every_stored_file_damaged_and_find_the_worker(bed, cluster):
    recipe, folders = cluster.standin_recipe(required_nodes=2), (cluster.state, bed.hosts[1].home)
    # Besides, the worker's login script keeps printing.
    (login := bed.hosts[1].home / ".ssh/rc").write_text("while [ -e .ssh/rc ] && printf 'hello '; do sleep 0.2; done &")
    first = cluster.up(recipe)
    os.kill(first["supervisor_pid"], signal.SIGKILL)
    cut_every_json_file(*folders, keep=20)
    second = cluster.up(recipe)
    assert (second["state"], any(is_running(rank["pid"]) for rank in first["ranks"])) == ("ready", False)

    os.kill(second["supervisor_pid"], signal.SIGSTOP)  # so that it cannot mend its state before `down` looks
    cut_every_json_file(*folders)
    assert cluster.json("down").items() >= {"state": "stopped", "changed": True}.items()
    assert json.loads((cluster.state / "state.json").read_text())["workers"] == []
    login.unlink()
    bed.assert_nothing_runs()

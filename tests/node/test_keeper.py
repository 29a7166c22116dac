import json
import os
import subprocess

import pytest

from sparkgap.node import containers, keeper
from sparkgap.node.logfile import Log


@pytest.fixture
def kept(tmp_path):
    spec = {"guard": {"floor_gib": 0, "hold_s": 0, "hard_gib": 0}, "container": {"runtime": "docker", "name": "rank0"}}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    return keeper.Keeper(tmp_path)


def logged(kept):
    return [line.partition(b" ")[2] for line in Log(kept.folder / "log").read(0)[1].splitlines()]


def test_successful_polls_stay_out_of_the_log_and_all_else_goes_in(kept):
    polls = [
        b'(APIServer pid=7) INFO:     127.0.0.1:55876 - "GET /metrics HTTP/1.1" 200 OK',
        b'[2026-01-01 00:00:00] INFO:     127.0.0.1:5 - "GET /v1/models HTTP/1.1" 200 OK',
        b"srv  log_server_r: request: GET /metrics 127.0.0.1 200",
        b"GET /metrics -> 200",
    ]
    others = [b'"GET /metrics HTTP/1.1" 500', b'"POST /v1/chat/completions HTTP/1.1" 200', b"GET /metrics took 200 s"]
    kept._log(polls + others)
    assert logged(kept) == others


def test_the_log_says_when_only_the_runtime_could_kill_the_rank(kept, monkeypatch):
    """A STAND-IN for a Docker daemon: the tests run as root, which may signal anyone."""

    def forbidden(*_):
        raise PermissionError

    kept.status["pid"], removed = 12345, []
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as client, monkeypatch.context() as patch:
        patch.setattr(os, "kill", forbidden)
        patch.setattr(containers, "remove", lambda **container: removed.append(container["name"]))
        patch.setattr(keeper.processes, "kill_all", lambda *_: [])
        kept._kill(client)
    assert (removed, b"ended with `docker kill`" in logged(kept)[0]) == (["rank0"], True)


def test_no_rank_starts_that_nobody_could_find_again(kept, monkeypatch):
    monkeypatch.setattr(keeper, "GRACE_S", 0)
    assert not kept._is_on_record()
    (kept.folder / "keeper.json").write_text("{}")
    assert kept._is_on_record()

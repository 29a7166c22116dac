"""Which of a node's ranks the guard kills. `tests/deploy/test_memory.py` has two that really allocate."""

import json
import os
import signal
import subprocess
import sys

import pytest

from sparkgap.node import neighbours, processes
from sparkgap.node.neighbours import Size

MIB = 2**20


@pytest.mark.parametrize(
    ("chat", "small", "marks", "killed"),
    [
        (Size(2000, 90_000), Size(900, 500), {"chat": Size(2000, 90_000), "small": Size(100, 500)}, "small"),
        (Size(2000, 92_000), Size(900, 500), {"chat": Size(2000, 90_000), "small": Size(100, 500)}, "chat"),
        (Size(2100, 90_000), Size(900, 500), {"chat": Size(2000, 90_000)}, "small"),  # It is starting.
        (Size(2030, 90_000), Size(100, 500), {"chat": Size(2000, 90_000), "small": Size(100, 500)}, "small"),
        (Size(2000, 90_000), Size(900, 500), {"chat": Size(2000, None), "small": Size(100, None)}, "small"),
    ],
)
def test_the_rank_that_grew_most_is_the_victim_and_else_the_smallest(tmp_path, chat, small, marks, killed):
    def in_bytes(size):
        return Size(size.pages * MIB, size.gpu and size.gpu * MIB)

    for name, mark in marks.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "size.json").write_text(json.dumps(in_bytes(mark)._asdict()))
    assert neighbours.victim({tmp_path / "chat": in_bytes(chat), tmp_path / "small": in_bytes(small)}).name == killed


@pytest.mark.parametrize(("script", "gpu"), [("print('{pid}, 300\\n1, [N/A]')", 300 * MIB), ("exit(9)", None)])
def test_the_gpus_memory_counts_where_the_driver_tells_it(tmp_path, monkeypatch, script, gpu):
    """The script is a STAND-IN for nvidia-smi."""
    monkeypatch.setattr(neighbours, "GPU_QUERY", [sys.executable, "-S", "-c", script.format(pid=os.getpid())])
    size = neighbours.sizes({tmp_path: os.getpid()})[tmp_path]
    assert (size.gpu, size.pages > 10 * MIB) == (gpu, True)


@pytest.fixture
def two(tmp_path, monkeypatch):
    """The folders of this process's rank, which has not grown, and of another, whose keeper is a STAND-IN."""
    monkeypatch.setattr(neighbours, "GPU_QUERY", ["false"])
    with subprocess.Popen(["sleep", "60"]) as other:
        for name, pid, mark in (("ours", os.getpid(), 2**50), ("other", other.pid, -(2**30))):
            (folder := tmp_path / name / "run").mkdir(parents=True)
            (folder / "keeper.json").write_text(json.dumps({"identity": processes.identify(pid)}))
            (folder / "status.json").write_text('{"heeds_others": true}')
            (folder / "size.json").write_text(json.dumps({"pages": mark}))
        yield tmp_path / "ours/run", tmp_path / "other/run", other
        other.kill()


def test_a_keeper_is_spared_once_the_victim_is_gone_and_not_when_it_is_alone(two):
    ours, _, other = two
    assert (neighbours.spare(ours, lambda: True), other.wait()) == (True, -signal.SIGUSR1)
    assert not neighbours.spare(ours, lambda: True)


def test_an_earlier_releases_keeper_is_not_signalled_and_no_second_rank_dies_while_one_is_being_killed(
    two, monkeypatch
):
    ours, theirs, other = two
    (theirs / "status.json").write_text("{}")
    assert (neighbours.spare(ours, lambda: True), other.poll()) == (False, None)
    short = iter([True, True, False])
    assert neighbours.spare(theirs, lambda: next(short))
    monkeypatch.setattr(neighbours, "PATIENCE_S", 0)
    assert not neighbours.spare(theirs, lambda: True)  # The kill has not helped in time.

"""The request log's file, and the named keys' files."""

import contextlib
import os
import sqlite3
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sparkgap.cli import app
from sparkgap.core.errors import SparkgapError
from sparkgap.state import keys, log_writer
from sparkgap.state.log_writer import LogWriter
from sparkgap.state.request_log import DAY_S, Day, KeyUse, LoggedRequest, RequestLog, add_memory, add_request
from tests.bed.head import eventually


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    monkeypatch.setattr(log_writer, "RETRY_S", 0.01)
    return RequestLog(tmp_path / "state")


@contextlib.contextmanager
def writing(log, **options):
    writer = LogWriter(log, **options)
    writer.start()
    try:
        yield writer
    finally:
        writer.close(60)


def request(key="alice", age_s=0, deployment="default", **ratios):
    logged = LoggedRequest(time.time() - age_s, key, "m", "/v1/messages", 200, 10, 4, 2, 0.1)
    return partial(add_request, request=logged, deployment=deployment, ratios=ratios)


def fill(log, count, **options):
    with writing(log, **options) as writer:
        for _ in range(count):
            writer.submit(request())


def test_the_file_stays_bounded_and_the_totals_whole(log):
    sizes = []
    for _ in range(4):
        fill(log, 500, kept_requests=100)
        sizes.append(log.path.stat().st_size)
    assert list(log.requests()) == list(range(1901, 2001))
    assert log.totals() == {"alice": KeyUse("alice", 2000, 20_000, 4000)}
    assert sizes[-1] <= sizes[1] + 4096
    assert log.path.stat().st_mode & 0o077 == 0


def test_the_day_weighs_requests_keeps_the_lowest_memory_and_forgets_yesterday(log, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 600_000_100)
    with writing(log) as writer:
        writer.submit(request("alice", cached_share=(90, 100)))
        writer.submit(request("bob", cached_share=(0, 900), decode_tok_s=(0, 0)))
        writer.submit(request("bob", age_s=DAY_S + 1200, cached_share=(1, 1)))
        writer.submit(request("alice", deployment="small", cached_share=(1, 2)))
        for name, available in [("default", 5), ("default", 3), ("default", 4), ("small", 2)]:
            writer.submit(partial(add_memory, moment=time.time(), deployment=name, available_bytes={1: available}))
    assert log.day("default") == Day({"cached_share": [(600_000_000, 0.09)]}, {1: [(600_000_000, 3)]})
    assert log.day("default", "alice").figures == {"cached_share": [(600_000_000, 0.9)]}
    assert log.day("small") == Day({"cached_share": [(600_000_000, 0.5)]}, {1: [(600_000_000, 2)]})


def test_a_file_of_format_1_keeps_its_requests_totals_and_plots(log, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 600_000_100)
    log.folder.mkdir()
    with contextlib.closing(sqlite3.connect(log.path)) as database:
        database.executescript(Path(__file__).with_name("format-1.sql").read_text())
    earlier = log.requests()
    with writing(log) as writer:
        writer.submit(request(cached_share=(0, 100)))
    assert (len(earlier), log.requests().items() > earlier.items(), log.totals()["alice"].requests) == (1, True, 2)
    assert log.day("default") == Day({"cached_share": [(600_000_000, 0.45)]}, {1: [(600_000_000, 3)]})


@pytest.mark.parametrize(("damaged_from", "total"), [(0, 1), (-4096, 301)])
def test_a_damaged_file_is_set_aside_and_costs_no_key(log, damaged_from, total):
    key = keys.add_key("alice")
    fill(log, 300)
    content = log.path.read_bytes()
    log.path.write_bytes(content[:damaged_from].ljust(len(content), b"x"))
    with pytest.raises(SparkgapError, match="cannot be read"):
        log.requests()
    assert "alice" in CliRunner().invoke(app, ["key", "list"]).stdout

    with writing(log) as writer:
        writer.submit(request())
        eventually(log.path.with_suffix(".db.damaged").exists)
    assert (len(log.requests()), log.totals()["alice"].requests) == (1, total)
    assert keys.name_in(keys.named_key_path(key)) == "alice"


def test_a_deleted_file_begins_anew(log):
    with writing(log) as writer:
        writer.submit(request("alice"))
        eventually(log.totals)
        log.path.unlink()
        writer.submit(request("bob"))
    assert list(log.totals()) == ["bob"]


def test_the_file_of_a_later_release_is_left_as_it_is(log):
    log.folder.mkdir()
    with contextlib.closing(sqlite3.connect(log.path)) as database:
        database.execute("PRAGMA user_version = 3")
    before = log.path.read_bytes()
    fill(log, 1)
    assert log.path.read_bytes() == before
    with pytest.raises(SparkgapError, match="format 3"):
        log.requests()


def test_on_a_full_disk_requests_wait_for_room_and_a_key_can_be_removed(log, tmp_path, capfd):
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", tmp_path]).returncode:
        pytest.skip("a small disk needs root")
    try:
        keys.add_key("alice")
        with writing(log) as writer:
            writer.submit(request())
            eventually(log.totals)
            with contextlib.suppress(OSError):
                (tmp_path / "filler").write_bytes(bytes(2**20))
            for _ in range(200):
                writer.submit(request())
            eventually(lambda: "disk is full" in capfd.readouterr().err)
            keys.remove_key("alice")
            (tmp_path / "filler").unlink()
        assert (log.totals()["alice"].requests, keys.named_keys()) == (201, {})
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("name", ["", "../x", "-x", "a b", "a\n", "x" * 65, "Owner", "anonymous", "ALICE"])
def test_a_name_that_would_confuse_is_refused(log, name):
    keys.add_key("alice")
    with pytest.raises(SparkgapError):
        keys.add_key(name)
    assert list(keys.named_keys()) == ["alice"]


def test_a_damaged_key_file_costs_only_that_key(log):
    keys.named_key_path(keys.add_key("alice")).write_text("")
    keys.add_key("Zoë")
    assert list(keys.named_keys()) == ["Zoë"]
    with pytest.raises(SparkgapError, match="no key named"):
        keys.remove_key("alice")

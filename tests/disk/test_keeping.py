"""What launches keep, and what happens when that cannot be told or a prune is killed."""

import asyncio
import contextlib
import json
import os
import random
import shutil
import subprocess
import threading
import time
from pathlib import Path

import filelock
import pytest
from huggingface_hub import scan_cache_dir

from sparkgap.cli import completion
from sparkgap.cli.terminal import TerminalUi
from sparkgap.cluster.node import Node
from sparkgap.core.errors import SparkgapError, Unreachable
from sparkgap.deploy.disk import prune, room
from sparkgap.node import processes, removal, software
from sparkgap.node.calls import CallError
from sparkgap.node.disk import hub_cache
from sparkgap.state import systemd
from sparkgap.state.deployment import Deployment
from sparkgap.state.records import State
from tests.disk.home import SECOND, Recipe, command, contents, fetch_as_another_tool, snapshot

pytestmark = pytest.mark.usefixtures("home")


def model(seed):
    return {name: f"{seed} {name}".encode() * 500 for name in ("config.json", "deep/rows", "weights")}


def test_named_earlier_boot_and_newly_prepared_launches_keep_their_files_until_all_is_asked_for(home):
    gone = [Recipe("oldest", model(0)).ran(), Recipe("forgotten", model(1), served=False, days_ago=8)]
    saved = [Recipe("older", model(2)).ran(), Recipe("last", model(3)).ran(), Recipe("side", model(4)).ran("side")]
    saved.append(Recipe("tonight", model(5), served=False, days_ago=1))
    boot = Recipe("boot", model(6))
    systemd.unit_path().parent.mkdir(parents=True)
    systemd.unit_path().write_text(systemd.unit_text(boot.request))
    saved[0].path.unlink()
    (results := home / "state/results/bench.json").parent.mkdir()
    results.write_text("{}")

    before = contents(home.parent)
    assert (command("prune", "--dry-run")["bytes"] > 0, contents(home.parent)) == (True, before)
    command("prune", "--yes")
    assert [each.is_whole for each in (*gone, *saved, boot)] == [False] * 2 + [True] * 5
    with pytest.raises(SparkgapError, match="service remove"):
        command("remove", "boot", "--yes")
    command("prune", "--all", "--yes")
    assert (os.listdir(hub_cache()), boot.is_whole, results.exists()) == (["models--org--boot"], True, True)


def test_restart_keeps_what_the_edited_recipe_names_and_a_kept_folder_what_it_links_to():
    Recipe("mine", model(0)).ran()
    edited, first = Recipe("mine", model(1), model="other"), Recipe("first", model(2), model="same")
    # The same files at a later commit: the folder is not made again, and still links into the first.
    second = Recipe("second", model(2), model="same", commit=SECOND).ran("second")
    command("prune", "--yes")
    assert (edited.is_whole, second.is_whole, second.folder) == (True, True, first.folder)


def test_a_launch_keeps_only_its_own_files_of_a_repository_or_all_if_they_cannot_be_listed(home):
    Recipe("whole", model(0), model="big")
    part = Recipe("part", model(0), model="big", only=["deep/rows"]).ran()
    (home / "cache/listings").rename(home / "away")
    assert command("prune", "--yes")["bytes"] == 0
    assert [path.name[:8] for path in home.glob("state/uses/*")] == ["use-part"]  # Other homes still see it.
    (home / "away").rename(home / "cache/listings")
    command("prune", "--yes")
    assert (part.is_whole, list(contents(part.snapshot))) == (True, ["deep/rows"])


def test_remove_takes_one_recipes_files_but_none_that_another_uses():
    one, two = Recipe("one", model(0), model="big").ran(), Recipe("two", model(0), model="big", only=["weights"])
    other = Recipe("other", model(1))
    done = command("remove", "one", "--yes")
    assert [each.is_whole for each in (one, two, other)] == [False, True, True]
    assert (list(contents(one.snapshot)), [item["used_by"] for item in done["kept"]]) == (["weights"], [["two"]])
    command("remove", str(one.path), "two", "--yes")
    assert os.listdir(hub_cache()) == ["models--org--other"]
    with pytest.raises(SparkgapError, match="did you mean `other`"):
        command("remove", "otter")


def test_a_launch_that_the_supervisor_is_about_to_take_counts_as_running():
    Recipe("next", model(0)).ran()
    Deployment().write_state(State(phase="failed", order="earlier", supervisor=processes.identify(os.getpid())))
    with pytest.raises(SparkgapError, match="next is running"):
        command("remove", "next", "--yes")


def test_another_heads_running_rank_keeps_what_its_command_names(home):
    old = Recipe("old", model(0))
    (run := home / "state/runs/0ther0ne/000001-rank1").mkdir(parents=True)
    (run / "keeper.json").write_text(json.dumps({"identity": processes.identify(os.getpid())}))
    (run / "spec.json").write_text(json.dumps({"command": ["serve", str(old.folder)], "env": {}}))
    command("prune", "--all", "--yes")
    assert old.is_whole


@pytest.mark.parametrize("text", ["", '{"format": 9}'])
def test_a_damaged_or_newer_file_stops_every_removal_and_is_named(home, text):
    old, _ = Recipe("old", model(0)), Recipe("last", model(1)).ran()
    (home / "state/state.json").write_text('{"format": 2}')
    for path in [*home.glob("state/*.json"), next(home.glob("state/uses/*"))]:
        whole = path.read_text()
        path.write_text(text)
        with pytest.raises(SparkgapError, match=path.name):
            command("prune", "--yes")
        listed = command()
        assert (listed["prunable_bytes"], path.name in listed["warnings"][0], old.is_whole) == (0, True, True)
        path.write_text(whole)


def test_a_prune_waits_for_a_launch_and_refuses_during_a_search(home, monkeypatch):
    old, launch = Recipe("old", model(0)), filelock.FileLock(home / "state/lock", thread_local=False)
    with filelock.FileLock(home / "state/tune.lock"), pytest.raises(SparkgapError, match="tune` is running"):
        command("prune", "--yes")
    launch.acquire()
    # The launch ends once the prune says that it waits.
    finish = threading.Thread(target=lambda: old.ran() and launch.release())
    monkeypatch.setattr(TerminalUi, "note", lambda _, line: line.startswith("...  Wait") and finish.start())
    command("prune", "--yes")
    assert old.is_whole


@pytest.mark.parametrize("recording", ["format-1-served", "format-1"])
def test_a_home_of_the_first_release_loses_only_unused_folders_of_its_own_cache(home, recording):
    source = Path(__file__).parents[1] / "deploy" / recording
    shutil.copytree(source, home.parent if (source / "home").exists() else home, symlinks=True, dirs_exist_ok=True)
    fetch_as_another_tool("unused", model(0))
    (home / "cache/listings").mkdir(parents=True, exist_ok=True)
    (home / "cache/listings/org%2Funused@main.json").write_text("{}")
    before = contents(home.parent)
    (old := home / "cache/derived/old-0123456789ab").mkdir(parents=True)
    (old / "file").write_text("old")
    done = command("prune", "--yes")
    assert [item["path"] for item in done["items"]] == [str(old)]
    assert f"rm -r {snapshot('unused').parents[1]}" in [item["remove_with"] for item in done["kept"]]
    assert contents(home.parent).items() >= before.items()


class Killed(BaseException):
    pass


def test_a_prune_that_is_killed_at_any_point_leaves_nothing_that_passes_for_whole(home, monkeypatch, tmp_path_factory):
    old, kept = Recipe("old", model(0)), Recipe("kept", model(1)).ran()
    Recipe("mixed", model(2))
    fetch_as_another_tool("mixed", {"weights": model(2)["weights"]}, SECOND, ref="main")
    folders = [home / "cache" / name for name in ("environments/0123456789ab", "containers", "rehearsal/0123")]
    for path in (folder / name for folder in folders for name in (software.BUILT, "bin/python", "lib/code")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")
    subprocess.run(["cp", "--archive", home.parent, saved := tmp_path_factory.mktemp("saved") / "all"], check=True)

    def prune(last_change):
        """After that many changes to the disk nothing more happens, as after kill -9. Returns how many there were."""
        changes = []

        def counted(real):
            def change(*args, **options):
                if len(changes) >= last_change:
                    raise Killed
                changes.append(args)
                return real(*args, **options)

            return change

        with monkeypatch.context() as patch:
            for name in ("unlink", "rmdir", "rename"):
                patch.setattr(os, name, counted(getattr(os, name)))
            with contextlib.suppress(Killed):
                command("prune", "--yes")
        return len(changes)

    def everything():
        return sorted(str(path) for path in home.parent.rglob("*") if path.name != "lock")

    count, wanted = prune(10**6), everything()
    assert count > 60
    for point in {*random.Random(18).sample(range(count), 6), *range(count - 3, count)}:
        subprocess.run(["sh", "-c", 'rm -r "$1" && cp --archive "$0" "$1"', saved, home.parent], check=True)
        prune(point)
        assert kept.is_whole and contents(snapshot("mixed", SECOND)) == {"weights": model(2)["weights"]}
        assert old.is_whole or not Path(f"{old.folder}.json").exists()
        assert all(len(contents(folder)) == 3 for folder in folders if folder.exists())
        assert contents(old.snapshot) == model(0) or "config.json" not in contents(old.snapshot)
        assert not any("Blob missing" in str(warning) for warning in scan_cache_dir(hub_cache()).warnings)
        command("prune", "--yes")
        assert (everything(), scan_cache_dir(hub_cache()).warnings) == (wanted, []), point


@pytest.mark.parametrize("late", [removal.remove, removal.finish])
def test_a_call_that_a_cut_link_held_up_changes_nothing(home, monkeypatch, late):
    Recipe("old", model(0))
    held = []

    async def run(self, function, *args):
        if function is late:
            held.extend(args)
            raise Unreachable("The link is cut.")
        return function(*args)

    monkeypatch.setattr(Node, "run", run)
    monkeypatch.setattr(Node, "follow", lambda self, _, *call: run(self, *call))
    with pytest.raises(SparkgapError):
        command("prune", "--yes")
    before, later = contents(home.parent), time.monotonic() + removal.FRESH_S + 1
    monkeypatch.setattr(time, "monotonic", lambda: later)
    with pytest.raises(CallError, match="held up"):
        late(*held)
    assert contents(home.parent) == before


def test_tab_offers_the_users_own_recipes_to_the_commands_that_know_their_names():
    Recipe("launched", model(0)).ran()
    Recipe("prepared", model(1))
    catalog = set(completion.recipes())
    assert set(completion.recipes_on_disk()) - catalog == {"launched", "prepared"}
    assert set(completion.known_recipes()) - catalog == {"launched"}


def test_a_lack_of_room_is_promised_only_what_each_command_would_free():
    Recipe("oldest", model(0))
    Recipe("shared", model(1)).ran()
    Recipe("last", model(2)).ran()
    fetch_as_another_tool("shared", {}, ref="main")
    going = room._what_would_go(asyncio.run(prune.look()))
    promised = {line.removeprefix("sparkgap disk "): sum(item.size for item in going[line]) for line in going}
    assert {"prune", "remove shared", "remove last"} <= promised.keys()
    assert promised == {line: command(*line.split(), "--dry-run")["bytes"] for line in promised}
    assert promised["remove shared"] < promised["remove last"]

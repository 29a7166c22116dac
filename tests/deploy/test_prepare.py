"""Preparation that is interrupted or given bad files, on two hosts with real sshd and a stand-in hub."""

import hashlib
import json
import os
import random
import re
import threading
from pathlib import Path

import pytest

from tests.bed.head import eventually
from tests.bed.hosts import run
from tests.bed.standin_hub import COMMIT, PIECE, standin_hub
from tests.checks import inventory

SIZE = 3 * 2**20
FILES = {f"part{n}.bin.safetensors": b"\2\0\0\0\0\0\0\0{}" + random.Random(n).randbytes(SIZE - 10) for n in range(3)}
FIRST, SECOND, THIRD = FILES
SNAPSHOT = f"models--org--model/snapshots/{COMMIT}"


@pytest.fixture
def hub(bed, cluster):
    with bed.on_head(), standin_hub(FILES) as hub:
        cluster.env["HF_ENDPOINT"] = hub.url
        yield hub


@pytest.fixture
def recipe(cluster):
    """An input, so that no check reads the files as a model's."""
    inputs = {"tables": {"hub": "org/model", "revision": COMMIT}}
    return cluster.standin_recipe("{tables}", required_nodes=2, inputs=inputs)


@pytest.fixture
def snapshots(bed, cluster):
    return [cluster.folder / "hub" / SNAPSHOT, bed.hosts[1].home / ".cache/huggingface/hub" / SNAPSHOT]


def contents(snapshot):
    return {path.name: path.read_bytes() for path in snapshot.glob("*")}


def test_a_killed_prepare_goes_on_where_it_stopped(bed, cluster, hub, recipe, snapshots):
    going_on = threading.Event()
    hub.meddle = lambda name, offset, piece: piece if name != THIRD or offset < 2**21 or going_on.wait() else None
    process = cluster.spawn("prepare", recipe)
    # The copy has followed the download into a file that is not whole yet.
    partial = snapshots[1].parents[1] / f"blobs/{hashlib.sha256(FILES[THIRD]).hexdigest()}.sparkgap-partial"
    eventually(lambda: len(list(snapshots[1].glob("[!.]*"))) == 2)  # A link is made under a hidden name.
    eventually(lambda: partial.exists() and partial.stat().st_size >= 2**20)
    process.kill()
    process.wait()
    eventually(lambda: not partial.exists() and not any("hub_client" in line for line in bed.hosts[0].strays()))
    assert [sorted(contents(snapshot)) for snapshot in snapshots] == [[FIRST, SECOND]] * 2

    going_on.set()
    hub.ranges.clear()
    assert cluster.json("prepare", recipe)["changed"]
    if run("stat", "--file-system", "--format=%T", cluster.folder).strip() != "tmpfs":  # There, files are the cache.
        resident = run("fincore", "--bytes", "--noheadings", "--output=RES", *(each / THIRD for each in snapshots))
        assert resident.split() == ["0", "0"]
    assert [contents(snapshot) for snapshot in snapshots] == [FILES] * 2
    assert [(name, count <= 2**21) for name, count in hub.ranges] == [(THIRD, True)]


def test_damage_from_the_hub_or_on_a_disk_costs_only_that_file(cluster, hub, recipe, snapshots):
    hub.meddle = lambda name, offset, piece: piece[::-1] if (name, offset) == (SECOND, PIECE) else piece
    assert f"{SECOND} of org/model came from the hub damaged" in cluster.run("prepare", recipe, status=1).stderr
    assert SECOND not in contents(snapshots[0]) | contents(snapshots[1])

    # Now only the first try is damaged, and the line drops once.
    hub.sent.clear()
    tricks = {(SECOND, 0): b"x" * PIECE, (SECOND, 6 * PIECE): None}
    hub.meddle = lambda name, offset, piece: tricks.pop((name, offset), piece)
    cluster.run("prepare", recipe)
    assert (list(hub.sent), [contents(snapshot) for snapshot in snapshots]) == ([SECOND], [FILES] * 2)

    hub.sent.clear()
    for snapshot, name in zip(snapshots, (FIRST, THIRD), strict=True):
        with (snapshot / name).open("r+b") as file:
            file.write(b"rot")
    assert cluster.run("prepare", recipe, "--yes").stderr.count("does not have the hub's hash") == 2
    assert (hub.sent, [contents(snapshot) for snapshot in snapshots]) == ({FIRST: SIZE}, [FILES] * 2)


def test_a_full_disk_is_foreseen_and_survived(bed, cluster, hub, recipe):
    caches = [cluster.folder / "hub", "/srv/worker1/.cache/huggingface"]

    def resize(index, size):
        run(*bed.hosts[index].enter, "mount", "-o", f"remount,size={size}", caches[index])

    for host, cache in zip(bed.hosts, caches, strict=True):
        run(*host.enter, "mkdir", "-p", cache)
        run(*host.enter, "mount", "-t", "tmpfs", "-o", "size=7m", "tmpfs", cache)
    run(*bed.hosts[1].enter, "mkdir", "-p", blobs := f"{caches[1]}/hub/models--org--old/blobs")
    run(*bed.hosts[1].enter, "fallocate", "--length=1M", f"{blobs}/0123.sparkgap-partial")
    foreseen = cluster.run("prepare", recipe, status=1).stderr
    assert (len(re.findall(r"it needs .* more on disk", foreseen)), hub.sent) == (2, {})
    assert re.search(r"nothing to remove there.*worker1.*disk prune` would free 1.0 MiB there", foreseen, re.S)

    cluster.env["SPARKGAP_WAIVE"] = "disk-space"
    resize(1, "20m")
    assert "head: the disk is full" in cluster.run("prepare", recipe, status=1).stderr
    resize(0, "20m")
    run(*bed.hosts[1].enter, "find", caches[1], "-mindepth", "1", "-delete")
    resize(1, "7m")
    hub.ranges.clear()
    assert "worker worker1: its disk is full" in cluster.run("prepare", recipe, status=1).stderr
    assert sum(count for _, count in hub.ranges) <= 3 * SIZE - 6 * 2**20
    resize(1, "20m")
    cluster.run("prepare", recipe)
    sums = run(*bed.hosts[1].enter, "sha256sum", *(f"{caches[1]}/hub/{SNAPSHOT}/{name}" for name in FILES))
    assert sums.split()[::2] == [hashlib.sha256(content).hexdigest() for content in FILES.values()]


def test_a_share_is_used_for_all_but_what_must_be_local(bed, cluster, hub):
    hub.publish("org/tables", {"rows": b"rows"})
    inputs = {"tables": {"hub": "org/tables", "local": True}, "more": {"hub": "org/model"}}
    recipe = cluster.standin_recipe("{tables}", "{more}", required_nodes=2, inputs=inputs)
    cluster.env["SPARKGAP_SHARE"] = "/srv/share"
    assert "it does not see /srv/share/" in cluster.run("prepare", recipe, status=1).stderr
    run("cp", "--archive", cluster.folder / "hub", bed.hosts[1].disk / "share")
    cluster.run("prepare", recipe)
    assert os.listdir(bed.hosts[1].home / ".cache/huggingface/hub") == ["models--org--tables"]


def test_each_node_repacks_its_own_columns_of_engram(bed, cluster, hub, tmp_path):
    config = {"engram_layer_ids": [1], "engram_num_embeddings": [12], "engram_vocab_size": 5}
    config |= {"engram_max_ngram_size": 2, "engram_n_heads": 2}
    parts = ("weight", "F8_E4M3", 256), ("scale", "F8_E8M0", 8)
    tensors = [(f"layers.1.engram.embed.{part}", dtype, [12, width], 12 * width) for part, dtype, width in parts]
    inventory.write_shard(shard := tmp_path / "shard", tensors)
    hub.publish("org/tables", {"tables.safetensors": shard.read_bytes()})
    hub.publish("org/pack", {"config.json": json.dumps(config).encode()})
    keys = {"inputs": {"tables": {"hub": "org/tables"}}, "steps": {"out": {"repack_engram": "tables", "where": "each"}}}
    recipe = cluster.standin_recipe("{out}", required_nodes=2, model="org/pack", **keys)
    cluster.run("prepare", recipe)
    ranks = cluster.json("up", recipe, "--dry-run")["ranks"]
    for host, rank, first_row in zip(bed.hosts, ranks, (0, 5), strict=False):
        column = f"layers.1.engram.embed.from_row.{first_row}.safetensors"
        assert (run(*host.enter, "ls", rank["argv"][-1]).split(), rank["prepare"]) == (["engram.json", column], [])


@pytest.fixture
def step_for_each_rank(cluster, hub):
    steps = {"out": {"start_from": ["tables"], "env": {"RANK": "{rank}"}}}
    return cluster.standin_recipe("{out}", required_nodes=2, inputs={"tables": {"hub": "org/model"}}, steps=steps)


@pytest.mark.parametrize("with_record", [True, False], ids=["before its removal", "during its removal"])
def test_a_delivered_folder_leaves_the_head_after_a_prepare_that_was_cut_off(
    bed, cluster, step_for_each_rank, with_record
):
    cluster.run("prepare", step_for_each_rank)
    [record] = (bed.hosts[1].home / ".cache/sparkgap/derived").glob("*.json")
    delivered, on_head = record.with_suffix(""), cluster.folder / "home/cache/derived"
    before = sorted(os.listdir(on_head))
    assert delivered.name not in before

    # A stand-in for the cut, whose moment is too short to hit: what it leaves on the head.
    run("cp", "--archive", delivered, *[record] * with_record, on_head)
    assert cluster.json("prepare", step_for_each_rank)["changed"] is False
    assert (sorted(os.listdir(on_head)), contents(delivered)) == (before, FILES)


def test_a_workers_folder_stays_in_a_cache_that_it_shares_with_the_head(bed, cluster, step_for_each_rank):
    (shared := bed.hosts[1].home / ".cache/sparkgap").mkdir(parents=True)
    (cluster.folder / "home").mkdir(exist_ok=True)
    (cluster.folder / "home/cache").symlink_to(shared)
    for changed in (True, False):
        assert cluster.json("prepare", step_for_each_rank)["changed"] is changed
        assert [contents(folder) for folder in shared.glob("derived/*/")] == [FILES, FILES]


def test_the_plugin_reaches_a_worker_where_python_finds_its_entry_point(bed, cluster):
    recipe = cluster.standin_recipe(required_nodes=2, plugin=True)
    cluster.run("prepare", recipe)
    worker = cluster.json("up", recipe, "--dry-run")["ranks"][1]
    probe = (
        "from importlib.metadata import entry_points as e; print(*(p.load() for p in e(group='vllm.general_plugins')))"
    )
    found = run(
        *bed.hosts[1].enter, "env", f"PYTHONPATH={worker['env']['PYTHONPATH']}", "/usr/bin/python3", "-c", probe
    )
    assert (found.startswith("<function register"), worker["prepare"]) == (True, [])


def test_a_pinned_file_that_is_gone_changed_or_out_of_reach_is_told_apart_before_any_download(head):
    with standin_hub(FILES) as hub:
        head.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(head.folder / "hub")}
        inputs = {"kit": {"url": f"{hub.url}/kit.tar", "sha256": "0" * 64}, "tables": {"hub": "org/model"}}
        recipe = head.standin_recipe("{kit}", "{tables}", inputs=inputs)
        assert "is gone, or not public" in head.run("prepare", recipe, status=1).stderr
        hub.pages["/kit.tar"] = b"another"
        assert "not the file that the recipe pins" in head.run("prepare", recipe, status=1).stderr
    assert ("cannot be reached" in head.run("prepare", recipe, status=1).stderr, hub.sent) == (True, {})


def test_an_input_whose_host_has_two_dots_in_a_row_is_refused_in_words(head):
    head.env["no_proxy"] = "*"
    recipe = head.standin_recipe("{kit}", inputs={"kit": {"url": "http://127.0..1/kit.tar"}})
    assert "no valid host name" in head.run("prepare", recipe, status=1).stderr


def test_a_mirror_that_ignores_ranges_still_gives_the_right_file(head):
    with standin_hub({FIRST: FILES[FIRST]}) as hub:
        head.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(head.folder / "hub")}
        tricks, hub.ignores_ranges = {6 * PIECE: None}, True
        hub.meddle = lambda name, offset, piece: tricks.pop(offset, piece)
        head.run("prepare", head.standin_recipe("{tables}", inputs={"tables": {"hub": "org/model"}}))
    assert contents(head.folder / "hub" / SNAPSHOT) == {FIRST: FILES[FIRST]}
    assert hub.sent[FIRST] == SIZE + 6 * PIECE


def test_init_saves_a_scripts_env_file_for_the_recipe_that_replaces_them(cluster):
    cluster.env.pop("SPARKGAP_WORKERS")
    (path := cluster.folder / ".env").write_text("WORKER=worker1\nFABRIC_PEER=10.77.0.2\nCONTEXT=524288\nLOG_KEEP=3\n")
    said = cluster.run("init", "--env-file", path, "--set", "parallel=8").stdout
    assert "Not imported: LOG_KEEP" in said
    settings = cluster.json("recipes", "deepseek-v4.1-flash")["recipes"][0]["settings"]
    assert [settings[name]["value"] for name in ("workers", "context", "parallel")] == ["worker1", 524288, 8]


def test_an_edited_file_is_kept_and_a_cache_from_another_tool_is_the_same_offline(head):
    from huggingface_hub import snapshot_download

    head.env["HF_HUB_CACHE"] = str(head.folder / "hub")
    snapshot, steps = head.folder / "hub" / SNAPSHOT, {"copy": {"start_from": ["tables"]}}
    recipe = head.standin_recipe("{copy}", inputs={"tables": {"hub": "org/model", "revision": COMMIT}}, steps=steps)
    with standin_hub({"a.txt": b"same", "draft/a.txt": b"same"}) as hub:
        snapshot_download("org/model", cache_dir=head.folder / "hub", endpoint=hub.url)
        head.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "1"}
        assert head.json("prepare", recipe)["changed"]
        del head.env["HF_HUB_OFFLINE"]
        assert not head.json("prepare", recipe)["changed"]

        edits = {"a.txt": "my own edit", "draft/a.txt": "mine"}  # One has the hub's size.
        for name, text in edits.items():
            (snapshot / name).unlink()
            (snapshot / name).write_text(text)
            os.utime(snapshot / name, (1000, 1000))
        assert "add --yes" in head.run("prepare", recipe, status=1).stderr
        assert {name: (snapshot / name).read_text() for name in edits} == edits
        assert "sparkgap-replaced" in head.run("prepare", recipe, "--yes").stderr
    assert {(snapshot / name).read_text() for name in edits} == {"same"}
    kept = [path for path in snapshot.parents[1].glob("sparkgap-replaced/*/**/*") if path.is_file()]
    assert sorted(path.read_text() for path in kept) == sorted(edits.values())


def test_links_resolve_when_a_snapshot_is_on_another_disk_and_after_the_cache_has_moved(head):
    cache, disk = head.folder / "hub", head.folder / "disk/snapshot"
    for folder in (disk, (cache / SNAPSHOT).parent):
        folder.mkdir(parents=True)
    (cache / SNAPSHOT).symlink_to(disk)
    steps, large = {"copy": {"start_from": ["tables"]}}, bytes(33 * 2**20)
    recipe = head.standin_recipe("{copy}", inputs={"tables": {"hub": "org/model", "revision": COMMIT}}, steps=steps)
    with standin_hub({"large.bin": large}) as hub:
        for place in (cache, head.folder / "moved"):
            cache = cache.rename(place)
            head.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache)}
            assert head.json("prepare", recipe)["changed"]
            (link,) = head.folder.glob("home/cache/derived/copy-*/large.bin")
            assert (link.readlink(), link.read_bytes() == large) == (cache / SNAPSHOT / "large.bin", True)
    assert (hub.sent, head.json("prepare", recipe)["changed"]) == ({"large.bin": len(large)}, False)


def test_two_homes_with_one_cache_download_a_file_once(head):
    recipe = head.standin_recipe("{tables}", inputs={"tables": {"hub": "org/model"}})
    partial = head.folder / f"hub/models--org--model/blobs/{hashlib.sha256(FILES[FIRST]).hexdigest()}.sparkgap-partial"

    def one_waits_for_the_lock():
        return re.search(rf"-> FLOCK .*:{partial.stat().st_ino} ", Path("/proc/locks").read_text())

    with standin_hub({FIRST: FILES[FIRST]}) as hub:
        hub.meddle = lambda name, offset, piece: piece if offset or eventually(one_waits_for_the_lock) else None
        head.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(head.folder / "hub")}
        first, own_home = head.spawn("prepare", recipe), head.env["SPARKGAP_HOME"]
        head.env["SPARKGAP_HOME"] = str(head.folder / "another")
        head.run("prepare", recipe)
        head.env["SPARKGAP_HOME"] = own_home
        assert (first.wait(), hub.sent, partial.exists()) == (0, {FIRST: SIZE}, False)


def test_a_worker_that_shares_the_heads_cache_loses_nothing(bed, cluster, hub, recipe):
    shared = bed.hosts[1].home / ".cache/huggingface/hub"
    cluster.env["HF_HUB_CACHE"], hub.bytes_per_s = str(shared), 10 * SIZE
    cluster.run("prepare", recipe)
    assert contents(shared / SNAPSHOT) == FILES
    assert sorted(os.listdir(shared / "models--org--model")) == ["blobs", "snapshots", "sparkgap-fetched"]

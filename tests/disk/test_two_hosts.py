"""`disk` on two hosts with real sshd, a stand-in hub and the stand-in engine."""

import json
import os
import random
import subprocess
import sys

from huggingface_hub import scan_cache_dir

from tests.bed.hosts import run
from tests.bed.standin_hub import standin_hub

SIZE = 2**20
FETCH = "import huggingface_hub as hub, sys; hub.snapshot_download(sys.argv[1], cache_dir=sys.argv[2])"


def model(seed):
    return {"rows.safetensors": random.Random(seed).randbytes(SIZE), "about.txt": seed.encode()}


def tree(folder):
    return {path: (path.read_bytes(), path.lstat().st_ctime_ns) for path in folder.rglob("*") if path.is_file()}


def prepared(*caches):
    return [tree(it) for cache in caches for name in ("blobs", "derived", "verified") for it in cache.rglob(name)]


def used(*folders):
    return int(run("du", "--summarize", "--total", "--block-size=1", *folders).splitlines()[-1].split()[0])


def test_prune_frees_three_recipes_leftovers_and_leaves_strangers_restart_and_rollback_whole(bed, cluster):
    worker = bed.hosts[1].home / ".cache"
    hubs, caches = [cluster.folder / "hub", worker / "huggingface/hub"], [cluster.folder / "home/cache", worker]
    with bed.on_head(), standin_hub(model("stranger")) as hub:
        cluster.env["HF_ENDPOINT"] = hub.url
        for cache in hubs:
            subprocess.run([sys.executable, "-c", FETCH, "org/model", cache], env=cluster.env, check=True)
            (cache / "models--org--model/blobs" / os.fsdecode(b"caf\xe9")).write_text("a name that is not UTF-8")
        strangers = [tree(cache / "models--org--model") for cache in hubs]

        def recipe(name):
            hub.publish(f"org/{name}", model(name))
            hub.pages[f"/{name}.bin"] = random.Random(name).randbytes(SIZE)
            inputs = {"own": {"hub": f"org/{name}"}, "kit": {"url": f"{hub.url}/{name}.bin"}}
            inputs |= {"theirs": {"hub": "org/model"}} if name == "one" else {}
            return cluster.standin_recipe(
                *(f"{{{each}}}" for each in inputs), name=name, required_nodes=2, inputs=inputs
            )

        for name in ("one", "two"):
            cluster.run("prepare", recipe(name))
        for path in cluster.state.parent.glob("*/uses/*.json"):  # Eight days pass.
            path.write_text(json.dumps((use := json.loads(path.read_text())) | {"time": use["time"] - 8 * 86_400}))
        for name in ("three", "older", "newer"):
            cluster.run("up", recipe(name), "--yes")

        before, items = used(hubs[0], *caches), cluster.json("disk")["items"]
        for host in ("localhost", "worker1"):
            models = {it["path"].rpartition("--")[2]: it for it in items if (it["host"], it["kind"]) == (host, "model")}
            needed = {name: it["used_by"] for name, it in models.items() if it["kept"]}
            assert (len(models), needed) == (6, {"older": ["older"], "newer": ["newer"], "model": []})
            assert models["model"]["remove_with"].startswith("rm -r /" if host == "localhost" else "ssh worker1 'rm -r")
        refused = cluster.run("disk", "prune", status=1)
        assert ("add --yes" in refused.stderr, used(hubs[0], *caches)) == (True, before)
        assert max(len(line) for line in refused.stdout.splitlines() if "rm -r" not in line) <= 100
        assert "newer is running" in cluster.run("disk", "remove", "newer", "--yes", status=1).stderr

        freed = cluster.json("disk", "prune", "--yes")["bytes"]
        assert 12 * SIZE <= freed <= before - used(hubs[0], *caches) < freed + SIZE // 2
        assert [tree(cache / "models--org--model") for cache in hubs] == strangers
        for cache in hubs:
            assert sorted(name[13:] for name in os.listdir(cache) if "--" in name) == ["model", "newer", "older"]
            assert scan_cache_dir(cache).warnings == []

        hub.sent.clear()
        hub.pages.clear()
        kept = prepared(hubs[0], *caches)
        for command in ("restart", "rollback"):
            steps = cluster.run(command).stderr
            assert not any(word in steps for word in ("Download", "Copy", "Fetch", "Verify")), steps
        assert (hub.sent, cluster.json("status")["recipe"]) == ({}, "older")
        assert kept == prepared(hubs[0], *caches)

    cluster.run("down")
    (bed.hosts[1].home / ".ssh/authorized_keys").write_text("")
    partly = cluster.run("disk", "remove", "newer", "--yes", status=1).stderr
    assert "worker worker1: it refused your SSH key" in partly
    assert [(cache / "models--org--newer").exists() for cache in hubs] == [False, True]

"""Records what a launch comes to: its dry run, its identity, its derived folders and the keys of its results.

A changed folder name makes users prepare that folder again, and a changed identity makes `up` restart their server.
When a recipe changes on purpose, record it again, read the diff, and tell users in the changelog:

    .venv/bin/python -m tests.pins.record deepseek-v4.1-flash
"""

import hashlib
import json
import os
import shlex
import sys
import tempfile
import tomllib
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote

from tests.pins import launcher

HERE = Path(__file__).parent
OVERLAY = "overlay=org/overlay@v1/config.safetensors"
# A case is a recipe and its settings.
CASES = {path.stem: [path.stem] for path in sorted(launcher.CATALOG.glob("*.toml"))}
CASES |= {path.stem: [str(path)] for path in sorted((HERE / "recipes").iterdir())}
CASES |= {
    "changed-settings": [
        "deepseek-v4.1-flash",
        "context=524288",
        "drafts=off",
        "port=9000",
        "workers=b",
        "max_rails=1",
    ],
    "overlay": ["deepseek-v4.1-flash", OVERLAY],
    "swapped": ["deepseek-v4-flash", "image=org/mine:2", "pack=org/model@main", "container_runtime=podman"],
    "steps-changed": [*CASES["steps"], "bits=4", "fused=off", "share=/mnt/head", OVERLAY],
    "own-names-changed": [*CASES["own-names"], "image=other.png", "pack=8"],
    "imported-changed": [*CASES["imported"], "drafts=5"],
}
ALSO_AS_TEXT = ("starter", "steps")
OWN_MODELS = [("org/model", "main"), ("org/draft", "main"), ("org/overlay", "v1")]
# Made up: the hub is out of reach, and a folder's name depends on the files' names, sizes and hashes.
FILES = ["config.json", "config.safetensors", "model.safetensors.index.json"]
FILES += [f"model-{number:05}-of-00048.safetensors" for number in (1, 2, 47, 48)]
# A later setting of every recipe is no change to a launch, so only these are pinned.
COMMON_SETTINGS = """
    workers host port api_key served_name container_runtime min_avail_gib memguard_gib memguard_hold_s memguard_hard_gib
    admission prompt_kib start_timeout_s stall_s prefill_tok_s max_restarts keepalive_s hold_s drain_s
    image dockerfile pack overlay share fabric max_rails waive
"""


def recorded(case):
    return HERE / "recorded" / f"{case}.json"


def observe(case, home):
    """What `case` comes to on stock Sparks, in words that depend on neither this machine nor this checkout."""
    recipe, *assignments = CASES[case]
    _store_listings(home)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SPARKGAP_", "HF_", "XDG_"))}
    env |= {"SPARKGAP_HOME": str(home), "HOME": "/home/owner", "HF_HUB_OFFLINE": "1"}
    with patch.dict(os.environ, env, clear=True), launcher.plugin_source(_standin_plugin(home)):
        plan, folders = launcher.plan_and_folders(recipe, assignments)
        pinned = {*COMMON_SETTINGS.split(), *plan.recipe.settings}
        plan = plan.model_copy(update={"settings": {name: v for name, v in plan.settings.items() if name in pinned}})
        command = ["up", recipe, "--dry-run", f"--sparks={len(folders)}", *(f"--set={each}" for each in assignments)]
        found = {
            "identity": plan.identity,
            "derived_folders": folders,
            "result_setup": launcher.result_setup(plan),
            "tune_subject": launcher.tune_subject(plan),
            "dry_run": _readable(json.loads(launcher.output_of(*command, "--json")), pinned),
            "dry_run_text": launcher.output_of(*command).splitlines() if case in ALSO_AS_TEXT else None,
        }
    return json.loads(json.dumps(found).replace(_owner(home), "OWNER").replace(str(HERE), "PINS"))


def _readable(dry_run, pinned):
    """With each command on one line."""
    ranks = [rank | {key: shlex.join(rank[key]) for key in ("argv", "command")} for rank in dry_run["ranks"]]
    return dry_run | {
        "settings": {name: v for name, v in dry_run["settings"].items() if name in pinned},
        "ranks": ranks,
    }


def _owner(home):
    """The mark on a home's ranks. It is worked out here again, since running ranks are found by it after an upgrade."""
    machine = Path("/etc/machine-id")
    return hashlib.sha256((machine.read_bytes() if machine.exists() else b"") + bytes(home / "state")).hexdigest()[:8]


def _standin_plugin(home):
    """The real plugin's files change with every release, and with them its folder and its recipe's identity."""
    (folder := home / "sparkgap_vllm").mkdir()
    (folder / "__init__.py").write_text("def register(): ...\n")
    return folder


def _store_listings(home):
    models = list(OWN_MODELS)
    for path in [*launcher.CATALOG.glob("*.toml"), *(HERE / "recipes").glob("*.toml")]:
        keys = tomllib.loads(path.read_text())
        models += [(keys["model"], keys["model_revision"])]
        models += [(each["hub"], each["revision"]) for each in keys.get("inputs", {}).values() if "hub" in each]
    (folder := home / "cache/listings").mkdir(parents=True)
    for model, revision in models:
        blobs = {name: hashlib.sha256(f"{model}@{revision}/{name}".encode()).hexdigest() for name in FILES}
        files = [{"name": name, "size": 1000 + len(name), "blob": blob} for name, blob in blobs.items()]
        listing = {"format": 1, "model": model, "revision": revision if len(revision) == 40 else "4" * 40}
        (folder / f"{quote(f'{model}@{revision}', safe='@')}.json").write_text(json.dumps(listing | {"files": files}))


if __name__ == "__main__":
    if not sys.argv[1:] or set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"Name the cases to record: {' '.join(CASES)}")
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            recorded(name).write_text(json.dumps(observe(name, Path(scratch).resolve()), indent=1) + "\n")

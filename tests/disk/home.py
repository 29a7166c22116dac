"""One machine's home and hub cache, filled by sparkgap's own writers. Node calls run in this process."""

import asyncio
import hashlib
import json
import os
import time
from urllib.parse import quote

import tomlkit
from typer.testing import CliRunner

from sparkgap.checkpoint.files import Checkpoint
from sparkgap.checkpoint.hub import LISTING
from sparkgap.cli import disk
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.deploy.disk import needs
from sparkgap.deploy.survey import survey_stock_sparks
from sparkgap.node import derived, files, partial, uses
from sparkgap.node.disk import hub_cache, own_folder
from sparkgap.node.partial import ModelFile
from sparkgap.plan.planner import make_plan
from sparkgap.state.deployment import Deployment

FIRST, SECOND = "1" * 40, "2" * 40


def entry(name, data):
    return ModelFile(name, len(data), hashlib.sha256(data).hexdigest())


def snapshot(model, commit=FIRST):
    return hub_cache() / f"models--org--{model}/snapshots/{commit}"


def fetch(model, contents, commit=FIRST):
    """As a download does."""
    for name, data in contents.items():
        folder, file = str(snapshot(model, commit)), entry(name, data)
        if not files.missing(folder, [file]) or files.adopt_blob(folder, file):
            continue
        with partial.open_partial(folder, file, resume=True) as written:
            written.write(data)
            assert written.finish(file.blob)
        files.mark_verified(snapshot(model, commit) / name, file.blob)


def fetch_as_another_tool(model, contents, commit=FIRST, ref=""):
    repository = snapshot(model).parents[1]
    for name, data in contents.items():
        blob, link = repository / "blobs" / entry(name, data).blob, snapshot(model, commit) / name
        for folder in (blob.parent, link.parent):
            folder.mkdir(parents=True, exist_ok=True)
        if not blob.exists():
            blob.write_bytes(data)
        link.symlink_to(os.path.relpath(blob, link.parent))
    if ref:
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / ref).write_text(commit)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if not path.is_dir()}


def command(*words):
    """Returns what `sparkgap disk WORDS --json` prints, and raises its error."""
    return json.loads(CliRunner().invoke(disk.disk, [*words, "--json"], catch_exceptions=False).stdout)


class Recipe:
    """A recipe whose input is org/MODEL, with a step that starts from it, as `prepare` leaves them."""

    def __init__(self, name, published, *, model="", commit=FIRST, only=(), days_ago=30, served=True):
        model = model or name
        listing = Checkpoint(model=f"org/{model}", revision=commit, files=[entry(*it) for it in published.items()])
        LISTING.save(own_folder("cache") / f"listings/{quote(f'org/{model}@{commit}', safe='@')}.json", listing)
        inputs = {"tables": {"hub": f"org/{model}", "revision": commit, "files": list(only or published)}}
        keys = {"engine": "command", "args": ["serve", "{engine_host}", "{engine_port}", "{out}"], "inputs": inputs}
        self.path = own_folder("config").parents[1] / f"{name}.toml"
        self.path.write_text(tomlkit.dumps(keys | {"steps": {"out": {"start_from": ["tables"]}}}))
        self.request = Request(recipe=str(self.path))
        survey = asyncio.run(survey_stock_sparks(LaunchSpec.of(self.request), Deployment()))
        self.plan, self.snapshot = make_plan(survey), snapshot(model, commit)
        self.folder = own_folder("cache") / "derived" / os.path.basename(survey.folder("out", 0, 0))
        used = sorted(needs.of_launch(survey, self.plan))
        about = name, str(self.path), ["localhost"], time.time() - days_ago * 86_400, used, served
        uses.record(uses.Use(name + Deployment().owner, Deployment().owner, "here", *about), [f"models--org--{model}"])
        fetch(model, {each: published[each] for each in only or published}, commit)
        if not derived.made({str(self.folder): ""}):
            with derived.making(str(self.folder)) as new:
                (new / "notes").write_text("made")
                for each in only or published:
                    (new / each.replace("/", "-")).symlink_to(self.snapshot / each)
        self._contents = contents(self.folder)

    def ran(self, name="default"):
        deployment = Deployment.named(None if name == "default" else name)
        deployment.place_order(self.plan, adopt=False)
        deployment.remember_working(self.plan, deployment.plans_that_worked())
        return self

    @property
    def is_whole(self):
        try:
            return bool(derived.read_record(str(self.folder))) and contents(self.folder) == self._contents
        except FileNotFoundError:
            return False

"""Recipes judged on stock Sparks, in this process and with no hub."""

import asyncio
import json
import os
from dataclasses import replace

import pytest
import tomlkit
from typer.testing import CliRunner

from sparkgap.checkpoint.contents import Contents
from sparkgap.checks.context import Case
from sparkgap.checks.run import examine_case
from sparkgap.cli import app
from sparkgap.config.request import Request
from sparkgap.config.spec import Wish
from sparkgap.core.errors import HubUnreachable
from sparkgap.deploy.survey import imagine
from sparkgap.plan.planner import make_plan

PINNED = {"model": "org/model", "model_revision": "0" * 40}


def dspark(drafts, **more):
    return ["--speculative-config", json.dumps({"method": "dspark", "num_speculative_tokens": drafts, **more})]


class Desk:
    def __init__(self, folder):
        self.folder = folder

    def recipe(self, *args, **keys):
        keys = {"engine": "vllm", "required_nodes": 2, **({} if "model" in keys else PINNED), **keys}
        (path := self.folder / "recipe-under-test.toml").write_text(
            tomlkit.dumps(keys | {"args": list(map(str, args))})
        )
        return str(path)

    def case(self, source, contents=None, settings=(), **facts):
        wish = Wish.of(Request.of(str(source), list(settings)))
        survey = asyncio.run(imagine(wish, wish.loaded.recipe.nodes))
        sites = [replace(site, facts=site.facts.model_copy(update=facts)) for site in survey.sites]
        return Case(replace(survey, sites=sites), make_plan(survey), contents or Contents())

    def judge(self, contents, *args, facts=None, **keys):
        return examine_case(self.case(self.recipe(*args, **keys), contents, **facts or {}))

    def run(self, *args, status):
        result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout

    def check(self, *args, status):
        return json.loads(self.run("check", *args, "--json", status=status))


def finding(verdict, name):
    (found,) = [each for each in verdict.findings if each.id == name]
    return found


def severities(verdict):
    return {each.id: each.severity for each in reversed(verdict.findings)}


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SPARKGAP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    return tmp_path / "home"


@pytest.fixture
def desk(tmp_path, home, monkeypatch):
    async def no_hub(*_, **__):
        raise HubUnreachable("The hub cannot be reached.")

    monkeypatch.setattr("sparkgap.checkpoint.hub.resolve", no_hub)
    return Desk(tmp_path)

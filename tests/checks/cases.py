"""Recipes judged on stock Sparks, in this process and with no hub."""

import asyncio
import json
import os
from dataclasses import replace

import pytest
import tomlkit
from typer.testing import CliRunner

from sparkgap.checkpoint.contents import Contents
from sparkgap.checks.context import RecipeContext
from sparkgap.checks.run import check_recipe
from sparkgap.cli import app
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import HubUnreachable
from sparkgap.deploy.survey import survey_stock_sparks
from sparkgap.plan.planner import make_plan
from sparkgap.state.deployment import Deployment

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
        spec = LaunchSpec.of(Request.of(str(source), list(settings)))
        survey = asyncio.run(survey_stock_sparks(spec, Deployment()))
        nodes = [replace(node, facts=replace(node.facts, **facts)) for node in survey.nodes]
        return RecipeContext(replace(survey, nodes=nodes), make_plan(survey), contents or Contents())

    def judge(self, contents, *args, facts=None, **keys):
        return check_recipe(self.case(self.recipe(*args, **keys), contents, **facts or {}))

    def run(self, *args, status):
        result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout

    def check(self, *args, status):
        return json.loads(self.run("check", *args, "--json", status=status))


def finding(report, name):
    (found,) = [each for each in report.findings if each.id == name]
    return found


def severities(report):
    return {each.id: each.severity for each in reversed(report.findings)}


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

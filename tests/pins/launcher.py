"""The only Python names of the launcher that the pins use. A rename is mended here, and never in `recorded/`."""

import asyncio
import contextlib
import io
import sys
from pathlib import Path
from unittest.mock import patch

from sparkgap import cli
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.deploy import target as deployed
from sparkgap.deploy import tune_subject as subject
from sparkgap.deploy.survey import survey_stock_sparks
from sparkgap.measure.bench.workloads import TUNING
from sparkgap.plan import derived
from sparkgap.plan.planner import make_plan
from sparkgap.recipes import recipe_file
from sparkgap.state.deployment import Deployment

CATALOG = recipe_file.CATALOG


def plugin_source(folder):
    """A context in which `folder` is taken for the plugin's source."""
    return patch.object(derived, "PLUGIN_SOURCE", folder)


def output_of(*args):
    """What the `sparkgap` command prints."""
    with patch.object(sys, "argv", ["sparkgap", *args]), contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            cli.main()
        except SystemExit as ending:
            assert not ending.code
    return printed.getvalue()


def plan_and_folders(recipe, assignments):
    """The plan for stock Sparks, and the name of every derived folder of each rank, mounted or not."""
    spec = LaunchSpec.of(Request.of(recipe, list(assignments)))
    survey = asyncio.run(survey_stock_sparks(spec, Deployment()))
    folders = [
        [Path(survey.folder(name, rank, rank)).name for name in made]
        for rank, made in enumerate(survey.derived_folders)
    ]
    return make_plan(survey), folders


def result_setup(plan):
    """What a result of `bench` or `verify` says that it measured."""
    return deployed._setup(plan).model_dump(mode="json", include={"engine", "recipe", "image", "revisions", "settings"})


def tune_subject(plan):
    """The digest by which `tune` knows its unfinished search again."""
    with patch.object(subject, "QUICK_CHECKS", 5):  # as many as the digests were recorded with
        return subject.subject_digest(plan.recipe, plan.revision, plan.settings, {"stall_s": ["30", "90"]}, TUNING, [])

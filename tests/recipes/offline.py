"""Plans for stock Sparks, made in this process with the hub out of reach."""

import asyncio
import json
from unittest.mock import patch

from sparkgap.checkpoint import hub
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import HubUnreachable
from sparkgap.deploy.assess import assess
from sparkgap.deploy.survey import survey_stock_sparks
from sparkgap.plan.planner import make_plan
from sparkgap.state.deployment import Deployment


def _offline(work, recipe, assignments, *arguments):
    spec = LaunchSpec.of(Request.of(str(recipe), list(assignments)))
    # Asking the hub's real client would cost a process each time.
    with patch.object(hub, "resolve", side_effect=HubUnreachable("The hub cannot be reached.")):
        return asyncio.run(work(spec, Deployment(), *arguments))


def survey_of(recipe, *assignments):
    return _offline(survey_stock_sparks, recipe, assignments)


def dry_run(recipe, *assignments):
    return _offline(assess, recipe, assignments, [], "dry run")


def plan_of(recipe, *assignments):
    return make_plan(survey_of(recipe, *assignments))


def flags_of(words):
    """Each flag with its values, JSON and numbers parsed. Words before the first flag are left out."""
    flags, values = {}, []
    for word in words:
        if word.startswith("-") and not word[1:2].isdigit():
            flag, equals, value = word.partition("=")
            assert flag not in flags, f"{flag} is given twice"
            values = flags[flag] = [_parsed(value)] if equals else []
        else:
            values.append(_parsed(word))
    return flags


def _parsed(word):
    try:
        return json.loads(word)
    except ValueError:
        return word

"""Which changes restart an unfinished search."""

import json
from pathlib import Path

from sparkgap.deploy import tune_subject
from sparkgap.measure.results import Workload
from sparkgap.measure.verify.catalog import Check, select
from sparkgap.recipes.common import CommonSetting, common_settings
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.setting import Setting

STATE = Path(__file__).with_name("format-1-served") / "home/state"
STORED = json.loads((STATE / "tune.json").read_text())["subject"]
PLAN = json.loads(max(STATE.glob("launches/*/plan.json")).read_text())
WORKLOAD = Workload(kinds=("prose",), streams=(1,), reply_tokens=9, prefill_sizes=(), repeats=2)


class LaterSetting(Setting):
    step: int = 0


class LaterRecipe(Recipe):
    colour: str = ""
    settings: dict[str, LaterSetting] = {}


def digest(keys=(), settings=(), checks=(), workload=WORKLOAD):
    recipe = LaterRecipe.model_validate(PLAN["recipe"] | dict(keys))
    values, checks = PLAN["settings"] | dict(settings), [*select(quick=True), *checks]
    return tune_subject.subject_digest(recipe, PLAN["revision"], values, {"batch": ["2"]}, workload, checks)


def test_only_what_the_user_changed_restarts_a_stored_search(monkeypatch):
    monkeypatch.setattr(tune_subject, "common_settings", lambda: {**common_settings(), "new": CommonSetting(default=3)})
    assert digest(settings={"new": 3, "batch": 2}, checks=[Check("new", quick=True)]) == STORED
    changed = [
        digest(keys={"colour": "red"}),
        digest(keys={"args": ["other"]}),
        digest(settings={"new": 4}),
        digest(settings={"port": 1}),
        digest(checks=select(only=["tasks"])),
        digest(workload=WORKLOAD.model_copy(update={"repeats": 3})),
    ]
    assert len({STORED, *changed}) == 1 + len(changed)

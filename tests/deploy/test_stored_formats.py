"""What a release stored must open whole in every later one. The files in `format-N/` are never edited."""

import json
import shutil
from pathlib import Path

import pytest

from sparkgap.config import settings as config
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy import control
from sparkgap.state import deployment as state
from sparkgap.state import status


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)


def holds(opened, stored):
    if isinstance(stored, dict):
        return all(holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(opened, stored, strict=True))
    return opened == stored


def test_format_1_opens_whole(home):
    history = state.History(worked=state.plans_that_worked())
    for name, opened in {"state": state.read(), "order": state.read_order(), "history": history}.items():
        assert holds(
            {"format": 1, **opened.model_dump(mode="json")}, json.loads((home / f"state/{name}.json").read_text())
        )
    assert status.read().items() >= {"state": "failed", "recipe": "mine", "restarts": 2}.items()

    state.write(state.State())
    spec = control.rollback_spec()
    chosen = config.resolve_settings(spec.recipe_file, spec.request)
    assert [chosen[name].value for name in ("workers", "context", "port")] == ["spark-b", 8192, 9000]


@pytest.mark.parametrize(
    ("text", "words"), [('{"format": 2}', "upgrade sparkgap"), ("", "damaged"), ("[1]", "damaged")]
)
def test_a_newer_or_damaged_file_is_refused_and_left_as_it_is(home, text, words):
    (home / "state/state.json").write_text(text)
    with pytest.raises(SparkgapError, match=words):
        state.read()
    assert (home / "state/state.json").read_text() == text

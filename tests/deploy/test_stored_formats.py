"""What a release stored must open whole in every later one. The files in `format-N/` are never edited."""

import json
import shutil
from pathlib import Path

import pytest

from sparkgap.config import settings as config
from sparkgap.deploy.history import rollback_spec
from sparkgap.state.deployment import Deployment


@pytest.fixture(autouse=True)
def home(head, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", head.env["SPARKGAP_HOME"])
    yield shutil.copytree(Path(__file__).with_name("format-1"), head.folder / "home")
    shutil.rmtree(head.folder / "home")  # or `down` would call the worker that these files name


def test_a_failed_launch_in_format_1_is_shown_with_its_cause(head, home):
    stored, status = json.loads((home / "state/state.json").read_text()), head.json("status")
    assert status.items() >= {"state": "failed", "recipe": "mine", "model": "org/name", "restarts": 2}.items()
    assert (status["failure"], status["events"]) == (stored["failure"], stored["events"])
    assert "rank 0 exited with status 1" in head.run("status").stdout


def test_a_plan_in_format_1_that_lacks_later_keys_can_be_rolled_back_to(home):
    """Its worker is not here to start it on; `test_stored_home.py` goes all the way."""
    (home / "state/state.json").unlink()
    spec = rollback_spec(Deployment())
    chosen = config.resolve_settings(spec.recipe_file, spec.request)
    assert [chosen[name].value for name in ("workers", "context", "port")] == ["spark-b", 8192, 9000]
    assert (spec.recipe.docker_image, spec.recipe.args) == ("org/image:1", ["--max-model-len", "{context}"])


@pytest.mark.parametrize(
    ("text", "words"), [('{"format": 99}', "upgrade sparkgap"), ("", "damaged"), ("[1]", "damaged")]
)
def test_a_newer_or_damaged_file_is_refused_and_left_as_it_is(head, home, text, words):
    (home / "state/state.json").write_text(text)
    assert words in head.run("status", status=1).stderr
    assert (home / "state/state.json").read_text() == text

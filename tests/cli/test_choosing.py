"""What the commands make of the deployments' stored states, with no server."""

import pytest
from typer.testing import CliRunner

from sparkgap.cli import app
from sparkgap.state.deployment import Deployment
from sparkgap.state.records import Event, State


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_HOME", str(tmp_path))


def store(name, **state):
    deployment = Deployment.named(name)
    deployment.folder.mkdir(parents=True, exist_ok=True)
    deployment.write_state(State(**state))
    return deployment


def run(*args):
    return CliRunner().invoke(app, args, catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("phases", "chosen"),
    [
        ({"a": "failed", "b": "ready"}, "b"),
        ({"a": "failed", "b": "stopped"}, "a"),
        ({"default": "failed", "a": "ready"}, "default"),
        ({"a": "stopped"}, "default"),
    ],
)
def test_with_no_name_a_failed_deployment_does_not_hide_one_that_serves(phases, chosen):
    for name, phase in phases.items():
        store(name, phase=phase)
    assert Deployment.find(None).name == chosen


def test_explain_tells_of_a_kill_that_left_nothing_in_the_log():
    deployment = store("default", events=[Event(time=0, message="head: rank 0 was killed by signal 9 (Killed).")])
    for launch in map(deployment.launch, ["000001-first", "000002-second"]):
        launch.folder.mkdir(parents=True)
        (launch.folder / "plan.json").touch()
    latest, oldest = run("explain"), run("explain", "--back=1")
    assert "killed by signal 9" in latest and "killed by signal 9" in oldest
    assert "--back 1" in latest and "--back" not in oldest


def test_requests_name_their_model_once_there_are_several():
    assert "MODEL" not in run("requests")
    store("embed")
    assert run("requests").split()[-1] == "MODEL"

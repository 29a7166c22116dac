"""What the user is asked before a rehearsal, and told after one."""

import io
from types import SimpleNamespace

import pytest

from sparkgap.cli.terminal import TerminalUi
from sparkgap.config.request import Request
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.rehearsal import offer
from sparkgap.deploy.rehearsal.outcome import Failure, Rehearsal


@pytest.mark.parametrize(
    ("typed", "is_terminal", "accepted"), [("\n", True, True), ("n\n", True, False), ("", False, False)]
)
def test_enter_accepts_the_offer_but_a_script_does_not(monkeypatch, capsys, typed, is_terminal, accepted):
    keyboard = io.StringIO(typed)
    keyboard.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stdin", keyboard)
    monkeypatch.setattr(offer, "first_download_bytes", lambda _: 47 * 2**30)
    assert offer._is_accepted(None, TerminalUi()) == accepted
    assert "47.0 GiB" in capsys.readouterr().err


def test_the_error_of_a_cured_failure_names_the_cure_and_what_would_override_it():
    failure = Failure("start", SparkgapError("A kernel is missing."), certain=True)
    spec = SimpleNamespace(request=Request(recipe="mine.toml", given={"fast": "true"}))
    error = offer.as_error(Rehearsal("pass", settings={"fast": False}, failure=failure), spec)
    assert error.cause == "The launch fails the rehearsal as it is, but not with fast=false. A kernel is missing."
    assert error.fix == "run `sparkgap config set fast=false --recipe mine.toml`, and leave out your own fast."

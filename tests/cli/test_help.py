import re

import pytest
from typer.testing import CliRunner

from sparkgap.cli import COMMANDS, app
from tests.bed.head import CHECKOUT


@pytest.mark.parametrize(
    "command", ["", *COMMANDS, "service install", "service remove", "disk prune", "disk remove", "key add", "key list"]
)
def test_help_shows_no_python_type(command):
    result = CliRunner().invoke(app, [*command.split(), "--help"])
    assert result.exit_code == 0
    assert not re.search(r"<(bool|int|float|str|list|path)", result.output), result.output


def test_the_help_and_the_manual_list_every_command():
    listed, manual = CliRunner().invoke(app, ["--help"]).output, (CHECKOUT / "docs/commands.md").read_text()
    for command in COMMANDS:
        assert re.search(rf"^\W+{command} ", listed, re.M) and f"`{command}" in manual, command


def test_a_misspelt_command_gets_a_suggestion():
    result = CliRunner().invoke(app, ["statsu"])
    assert (result.exit_code, "Did you mean 'status'" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("stop", "'down'"),
        ("key rm bob", "'remove'"),
        ("up --port 9000", "--set port=VALUE"),
        ("rehearse", "'check --rehearse'"),
        ("config get context", "'sparkgap config'"),
        ("disk list", "'sparkgap disk'"),
    ],
)
def test_another_tools_word_gets_a_hint(typed, hint):
    result = CliRunner().invoke(app, typed.split(), env={"COLUMNS": "200"})
    assert (result.exit_code, hint in result.output) == (2, True), result.output

"""A command is cut off while the model boots, and is then run again."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.bed.head import eventually, is_running

pytestmark = pytest.mark.engine  # Each takes several boots.


@pytest.fixture
def gate(head):
    """The engine boots only while this file exists."""
    path = head.folder / "gate"
    head.standin = ["sh", "-c", 'until [ -e "$0" ]; do sleep 0.05; done; exec "$@"', str(path), *head.standin]
    path.touch()
    return path


def cut_off(head, gate, number, *args):
    earlier = head.stored().get("launch", "")
    gate.unlink(missing_ok=True)
    with head.spawn(*args) as command:
        eventually(lambda: head.stored().get("launch", "") != earlier)
        command.send_signal(number)
        command.communicate()


def orphan(head, recipe, **settings):
    """Returns the rank of a server whose supervisor was killed. It is frozen, so `up` waits for its token."""
    status = head.up(recipe, **settings)
    os.kill(status["supervisor_pid"], signal.SIGKILL)
    os.kill(rank := status["ranks"][0]["pid"], signal.SIGSTOP)
    return rank


def test_ctrl_c_leaves_the_ranks_that_up_was_taking_over(head):
    rank = orphan(head, recipe := head.standin_recipe())
    with head.spawn("up", recipe) as up:
        head.wait_for(phase="starting")
        os.killpg(up.pid, signal.SIGINT)
        assert "left running" in up.communicate()[1]
    os.kill(rank, signal.SIGCONT)
    assert (head.wait_for(phase="ready")["pids"], head.http("/health")[0]) == ([rank], 200)


def test_in_the_foreground_a_signal_stops_even_the_ranks_that_up_was_taking_over(head):
    rank = orphan(head, recipe := head.standin_recipe())
    with head.spawn("up", recipe, "--foreground") as up:
        head.wait_for(phase="starting")
        up.terminate()
        assert "left running" not in up.communicate()[1]
    assert (head.stored()["phase"], is_running(rank)) == ("stopped", False)


def test_ctrl_c_stops_the_ranks_that_replace_those_which_could_not_be_taken_over(head, gate):
    rank = orphan(head, recipe := head.standin_recipe(), stall_s=0.5)
    cut_off(head, gate, signal.SIGINT, "up", recipe, "--set=stall_s=0.5")
    assert (head.stored()["phase"], is_running(rank)) == ("stopped", False)


def test_a_rollback_returns_to_the_same_launch_until_that_has_served(head, gate):
    head.up(head.standin_recipe(), served_name="first")
    head.run("restart", "--set=served_name=second")
    for number in (signal.SIGHUP, signal.SIGINT):
        cut_off(head, gate, number, "rollback")
        assert json.loads((head.state / "order.json").read_text())["plan"]["served_name"] == "first"
    gate.touch()
    assert head.json("rollback")["model"] == "first"
    assert head.json("rollback")["model"] == "second"


def test_the_unit_takes_a_restart_that_serves_though_its_command_is_gone_and_none_that_fails(head, gate):
    # No user manager answers at this address, so the machine's own is left alone.
    head.env |= {"XDG_CONFIG_HOME": str(head.folder), "XDG_RUNTIME_DIR": str(head.folder)}
    head.env.pop("DBUS_SESSION_BUS_ADDRESS", None)
    head.up(recipe := head.standin_recipe("--die-if", fatal := head.folder / "fatal"), served_name="first")
    unit = Path(head.json("service", "install")["unit"])
    cut_off(head, gate, signal.SIGHUP, "restart", "--set=served_name=second")
    gate.touch()
    head.wait_for(phase="ready")
    assert "served_name=second" in (text := unit.read_text())

    assert "serves another launch" in head.run("up", recipe, "--set=served_name=trial").stderr
    cut_off(head, gate, signal.SIGHUP, "restart", "--set=served_name=broken")
    fatal.touch()
    gate.touch()
    head.wait_for(phase="failed")
    assert unit.read_text() == text

    fatal.unlink()
    assert "unit has these settings" in head.run("rollback").stderr and "served_name=trial" in unit.read_text()
    head.run("config", "apply", "--unset=served_name")  # with no boot
    assert "served_name" not in unit.read_text()


def test_up_records_that_the_launch_has_served_so_that_disk_does_not_keep_it_as_prepared(head, gate):
    cut_off(head, gate, signal.SIGHUP, "up", recipe := head.standin_recipe())
    gate.touch()
    assert not head.up(recipe)["changed"]
    assert [json.loads(path.read_text())["served"] for path in head.state.glob("uses/use-*.json")] == [True]


def test_a_change_that_ctrl_c_has_stopped_says_how_to_go_on(head, gate):
    head.up(head.standin_recipe(), served_name="first")
    cut_off(head, gate, signal.SIGINT, "restart", "--unset=served_name")
    assert "leave it out" in head.run("restart", "--unset=served_name", status=2).stderr
    assert "`sparkgap restart`" in head.run("config", "apply", status=1).stderr

"""Several deployments behind one gateway, with the stand-in engine. `tests/engines` has two real models."""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.bed.head import eventually, free_port
from tests.deploy.test_supervisor import CHAT


def recipe_of(head, model, *flags, **keys):
    return head.standin_recipe("--name", model, *flags, name=model, **keys)


def ask(head, model, **script):
    """The status, and the model that answered or else the error's message."""
    status, _, text = head.http(CHAT, {"model": model, "messages": [], "standin": script})
    return status, json.loads(text).get("model") or json.loads(text)["error"]["message"]


def listed(head):
    return [each["id"] for each in head.get("/v1/models")["data"]]


def states(status):
    return {each["name"]: (each["model"], each["state"]) for each in status["deployments"]}


@contextlib.contextmanager
def kept_busy(request, pause_s=0.05):
    """Repeats a request during the block. Its assertions must hold every time."""
    done = threading.Event()

    def repeat():
        while not done.wait(pause_s):
            request()

    with ThreadPoolExecutor() as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        repeating.result()
    request()


def answering(head, model):
    def request():
        assert ask(head, model, silent_s=0.3) == (200, model)

    return kept_busy(request)


def install_unit(head, *args):
    """Returns the unit's command and environment. No user manager answers, so the machine's own is left alone."""
    head.env |= {"XDG_CONFIG_HOME": str(head.folder), "XDG_RUNTIME_DIR": str(head.folder)}
    head.env.pop("DBUS_SESSION_BUS_ADDRESS", None)
    head.run("service", "install", *args)
    unit = (head.folder / "systemd/user/sparkgap.service").read_text()
    variables = dict(re.findall(r'^Environment="(\w+)=(.*)"', unit, re.MULTILINE))
    outside = {name: value for name, value in head.env.items() if not name.startswith("SPARKGAP_")}
    return re.findall(r'"([^"]*)"', re.search("ExecStart=.*", unit)[0]), outside | variables


@contextlib.contextmanager
def booted(head, command, env):
    """Runs the unit's command as a boot would, and stops it as systemd would."""
    with (
        (head.folder / "unit.log").open("w") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as unit,
    ):
        try:
            yield unit
        finally:
            unit.terminate()
    assert unit.returncode == 0, (head.folder / "unit.log").read_text()


def all_ready(head, *names, within_s=60):
    def ready():
        with contextlib.suppress(OSError):
            return all(head.http(f"/health?name={name}")[0] == 200 for name in names)

    eventually(ready, within_s)


def test_a_second_model_comes_is_killed_and_goes_and_the_first_drops_no_request(head):
    first = head.up(recipe_of(head, "chat"))
    del head.env["SPARKGAP_PORT"]  # It joins the gateway that is there.
    with answering(head, "chat"):
        second = head.json("up", recipe_of(head, "coder"), "--name=extra")
        assert [second[key] == first[key] for key in ("endpoint", "supervisor_pid")] == [True, True]
        assert states(second) == {"default": ("chat", "ready"), "extra": ("coder", "ready")}
        assert (listed(head), ask(head, "coder")) == (["chat", "coder"], (200, "coder"))

        os.kill(second["ranks"][0]["pid"], signal.SIGKILL)
        eventually(lambda: head.http("/health?name=extra")[0] == 503)
        assert (listed(head), head.http("/health")[0], ask(head, "coder")) == (["chat", "coder"], 200, (200, "coder"))

        assert states(head.json("down", "--name=extra")) == {"default": ("chat", "ready")}
        assert head.run("down", "--name=extra").stdout == "extra was not running. Still running: default.\n"
        assert ask(head, "coder") == (404, "That model has been stopped. This server has only the model chat.")
    assert (head.stored()["pids"], head.stored()["restarts"]) == ([first["ranks"][0]["pid"]], 0)


def test_a_model_keeps_the_key_that_it_took_from_the_gateway(head):
    head.run("up", recipe_of(head, "coder"), "--name=extra", "--set=api_key=on")
    head.run("up", chat := recipe_of(head, "chat"))
    assert "also replaces chat" in head.run("up", recipe_of(head, "other"), "--set=api_key=off", status=1).stderr
    head.run("down", "--name=extra")
    assert head.json("restart")["needs_key"]
    assert "would ask for no key" in head.run("up", recipe_of(head, "other"), status=1).stderr
    assert not head.up(chat, api_key="auto")["needs_key"]


@pytest.fixture
def on_head(bed, cluster):
    with bed.on_head():
        yield cluster


@pytest.mark.engine
def test_each_deployment_is_changed_by_its_name_and_a_boot_brings_all_back(bed, on_head):
    head, coder = on_head, recipe_of(on_head, "coder", required_nodes=2)
    head.run("up", coder, "--name=extra", "--set=served_name=first")
    assert (head.json("status")["name"], "--name extra" in head.run("restart", status=2).stderr) == ("extra", True)
    port = head.env.pop("SPARKGAP_PORT")
    with answering(head, "first"):
        failed = head.run("up", recipe_of(head, "broken", "--die=0:0"), "--name=broken", status=1)
        assert "`sparkgap logs --name broken --rank 0`" in failed.stderr
        assert "the fault of rank 0" in head.run("logs", "--name=broken").stdout
        for taken in ([coder, "--set=served_name=first"], [recipe_of(head, "first")]):  # before a start, and after
            assert "extra already serves a model named first" in head.run("up", *taken, status=1).stderr
        chat = head.up(recipe_of(head, "chat", required_nodes=2))
        assert "its `api_key` is auto" in head.run("restart", "--name=extra", "--set=api_key=off", status=1).stderr
        assert "choose from default, broken, extra" in head.run("down", "--name=extar", status=1).stderr
        assert head.json("restart")["ranks"] != chat["ranks"]
    with answering(head, "chat"):
        assert head.json("up", recipe_of(head, "second"), "--name=extra", "--yes")["model"] == "second"
        assert (head.json("rollback", "--name=extra")["model"], listed(head)) == ("first", ["chat", "first"])

    moved = ["up", recipe_of(head, "chat", required_nodes=2), f"--set=port={(new_port := free_port())}"]
    assert "changes the gateway's port for extra too" in head.run(*moved, status=1).stderr
    head.run(*moved, "--yes")
    head.url = head.url.replace(port, str(new_port))
    assert head.json("status", "--name=extra").items() >= {"endpoint": f"{head.url}/v1", "healthy": True}.items()

    unit = install_unit(head)
    os.kill(chat["supervisor_pid"], signal.SIGKILL)
    assert "extra has lost its supervisor" in head.run(*moved).stderr
    assert head.json("down")["deployments"] == []
    bed.assert_nothing_runs()
    with booted(head, [*head.prefix, *unit[0]], unit[1]):
        all_ready(head, "default", "extra")
        assert (ask(head, "chat"), ask(head, "first")) == ((200, "chat"), (200, "first"))
        with answering(head, "first"):
            head.run("down", "--name=default")
        assert listed(head) == ["first"]
    bed.assert_nothing_runs()

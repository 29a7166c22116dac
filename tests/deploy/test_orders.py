"""Changes to a running server: which of them boot the model, and what its clients see meanwhile."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.bed.head import eventually, free_port, is_running
from tests.deploy.test_supervisor import CHAT, ask


def pids(status):
    return [rank["pid"] for rank in status["ranks"]]


def running(head):
    return head.get("/status.json")["requests"]["running"]


def test_gateway_settings_change_with_no_boot_and_are_shown(head):
    recipe = head.standin_recipe("--name", "{served_name}")
    before, old_url = head.up(recipe, served_name="first"), head.url
    new = {"served_name": "second", "port": (port := free_port()), "api_key": "on", "stall_s": 70}
    after = head.up(recipe, **new)
    assert (after["changed"], after["model"], pids(after)) == (True, "second", pids(before))
    with pytest.raises(OSError, match="refused"):
        head.http("/health")
    head.url, question = f"http://127.0.0.1:{port}", {"model": "second", "messages": []}
    key = {"x-api-key": (head.folder / "home/config/api-key").read_text().strip()}
    assert (head.http(CHAT, question)[0], '"second"' in head.http(CHAT, question, key)[2]) == (401, True)
    shown = head.run("status").stdout
    assert ("served_name=second" in shown, "this machine only; clients need a key" in shown) == (True, True)
    with socket.create_server(("127.0.0.2", port)):
        sets = [f"--set={name}={value}" for name, value in (new | {"host": "127.0.0.2"}).items()]
        assert "already in use" in head.run("up", recipe, *sets, status=1).stderr
    assert not head.up(recipe, **new)["changed"]
    # That would drop the key unasked.
    assert "--set api_key=on" in head.run("up", recipe, "--set=served_name=second", status=1).stderr

    os.kill(after["supervisor_pid"], signal.SIGKILL)
    adopted, head.url = head.up(recipe, served_name="third"), old_url
    assert (pids(adopted), head.http(CHAT, question | {"model": "third"})[0]) == (pids(before), 200)


def test_the_port_stays_open_through_a_restart_that_fails_and_down_lets_requests_finish(head, tmp_path):
    recipe = head.standin_recipe("--die-if", "{fatal}", settings={"fatal": str(tmp_path / "absent")})
    before = head.up(recipe, drain_s=600)
    with ThreadPoolExecutor() as pool:
        live = pool.submit(ask, head, silent_s=1.5)
        eventually(lambda: running(head))
        restart = pool.submit(head.run, "restart", f"--set=fatal={recipe}", status=1)
        head.wait_for(phase="restarting")
        status, _, text = ask(head)
        assert (status, "rank 0 exited with status 1" in text, live.result()[0]) == (503, True, 200)
        assert "rollback" in restart.result().stderr
        assert (
            head.get("/status.json").items() >= {"state": "failed", "supervisor_pid": before["supervisor_pid"]}.items()
        )

        assert "neither --set" in head.run("restart", "--unset=fatl", status=2).stderr
        assert "drain_s=600." in (said := head.run("restart", "--unset=fatal").stderr) and "fatal=" not in said

        short = pool.submit(ask, head, silent_before_headers_s=2)
        endless = pool.submit(ask, head, silent_before_headers_s=600)
        eventually(lambda: running(head) == 2)
        down = pool.submit(head.run, "down")
        head.wait_for(phase="stopping")
        assert ("is being stopped" in ask(head)[2], short.result()[0], endless.done()) == (True, 200, False)
        head.run("down", "--now")
        assert ("is not being restarted" in endless.result()[2], down.result().stdout) == (True, "Stopped.\n")


def test_a_restart_while_the_supervisor_still_loads_ends_both_commands(head):
    (slow := head.folder / "slow").mkdir()
    gate = head.folder / "gate"
    wait = f"import os, sys, time\nwhile 'sparkgap.supervisor' in sys.orig_argv and not os.path.exists({str(gate)!r}):"
    (slow / "sitecustomize.py").write_text(f"{wait} time.sleep(0.05)")
    head.env["PYTHONPATH"] = str(slow)
    with ThreadPoolExecutor() as pool:
        up = pool.submit(head.run, "up", head.standin_recipe(), status=1)
        head.wait_for(phase="starting")
        restart = pool.submit(head.json, "restart")
        try:
            assert "replaced this launch" in up.result(60).stderr
        finally:
            gate.touch()
        assert restart.result(60)["state"] == "ready"


def test_an_error_that_only_a_restart_cures_restarts_after_live_requests_finish(head):
    script = ["sh", "-c", '(until rm "$0" 2>/dev/null; do sleep 0.1; done; echo error: CudaFailed) & exec "$@"']
    script += [str(trigger := head.folder / "trigger"), *head.standin, "--port", "{engine_port}"]
    # The stand-in's errors say that it refuses.
    before = head.up(head.recipe(engine="command", args=script, restart_on=["CudaFailed", "stand-in refuses"]))
    assert (ask(head, status=400)[0], ask(head, "the stand-in refuses", status=500)[0]) == (400, 500)
    with ThreadPoolExecutor() as pool:
        live = pool.submit(ask, head, silent_s=1.5)
        eventually(lambda: running(head))
        trigger.touch()
        assert "rank 0 logged CudaFailed" in head.wait_for(phase="restarting")["failure"]["cause"]
        assert live.result()[0] == 200
    head.wait_for(phase="ready", restarts=1)
    assert (is_running(pids(before)[0]), ask(head, status=500)[0]) == (False, 500)
    assert "answered a request with stand-in refuses" in head.wait_for(phase="restarting")["failure"]["cause"]

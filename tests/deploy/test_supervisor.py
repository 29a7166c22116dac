"""Faults on one machine, with the stand-in engine."""

import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.bed.head import eventually, is_running

CHAT = "/v1/chat/completions"


def ask(head, text="hi", **script):
    return head.http(
        CHAT, {"model": "standin-model", "messages": [{"role": "user", "content": text}], "standin": script}
    )


def assert_it_came_back(head, rank, words):
    events = head.wait_for(phase="ready", restarts=1)["events"]
    assert any(words in event["message"] for event in events)
    assert (ask(head)[0], is_running(rank["pid"])) == (200, False)


def test_a_killed_rank_comes_back_and_the_logs_follow_into_its_launch(head):
    (rank,) = head.up(head.standin_recipe())["ranks"]
    logs = head.spawn("logs", "-f", stderr=subprocess.STDOUT)
    assert "rank 0 extra" in logs.stdout.readline()
    os.kill(rank["pid"], signal.SIGKILL)
    assert_it_came_back(head, rank, "killed by signal 9")
    assert any("rank 0 extra" in line for line in logs.stdout)
    head.run("down")
    assert eventually(lambda: logs.poll() is not None)


@pytest.mark.parametrize(
    ("victim", "number", "words"),
    [("pid", signal.SIGSTOP, "The engine hangs"), ("guard_pid", signal.SIGKILL, "gone with its guard")],
)
def test_the_service_comes_back_by_itself(head, victim, number, words):
    (rank,) = head.up(head.standin_recipe(), stall_s=1)["ranks"]
    os.kill(rank[victim], number)
    assert_it_came_back(head, rank, words)


def test_a_long_silent_prefill_is_no_hang(head):
    head.up(head.standin_recipe(), stall_s=0.7)
    # Longer than a short prompt may take, and the test request is stuck behind it.
    assert ask(head, "word " * 2000, silent_s=6)[0] == 200
    assert head.stored()["restarts"] == 0


def test_a_compile_is_no_hang(head, tmp_path):
    compiler = shutil.copy(shutil.which("sleep"), tmp_path / "ptxas")
    script = ["sh", "-c", f'{compiler} 600 & exec "$@"', "sh", *head.standin, "--port", "{engine_port}"]
    (rank,) = head.up(head.recipe(engine="command", args=script), stall_s=1)["ranks"]
    os.kill(rank["pid"], signal.SIGSTOP)
    time.sleep(4)
    os.kill(rank["pid"], signal.SIGCONT)
    assert (ask(head)[0], head.stored()["restarts"]) == (200, 0)


def test_a_crash_loop_stops_at_the_limit_and_says_why(head, tmp_path):
    recipe = head.standin_recipe("--die-if", broken := tmp_path / "broken")
    (rank,) = head.up(recipe, max_restarts=2, hold_s=0.2)["ranks"]
    broken.touch()
    os.kill(rank["pid"], signal.SIGKILL)
    head.wait_for(phase="restarting")
    status, headers, _ = ask(head)
    assert (status, headers["Retry-After"], head.http("/health")[0]) == (503, "10", 503)

    head.wait_for(phase="failed")
    failed = head.json("status")
    assert (failed["restarts"], failed["ranks"]) == (2, [])
    assert "Gave up after 2 restarts" in failed["reason"]
    assert "the fault of rank 0" in failed["failure"]["detail"]
    broken.unlink()
    assert head.up(recipe)["state"] == "ready"


def test_a_killed_supervisor_is_reported_and_up_or_down_recovers(head):
    before = head.up(recipe := head.standin_recipe())
    (rank,) = before["ranks"]
    os.kill(before["supervisor_pid"], signal.SIGKILL)
    orphaned = head.json("status")
    assert (orphaned["state"], orphaned["supervisor_pid"]) == ("failed", None)
    assert "supervisor is gone" in orphaned["reason"]
    assert is_running(rank["guard_pid"])

    other = head.standin_recipe("--name", "other", name="other")
    assert "standin is already running" in head.run("up", other, status=1).stderr
    os.kill(pid := head.json("config", "apply")["supervisor_pid"], signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    after = head.up(recipe)
    assert (after["ranks"][0]["pid"], ask(head)[0]) == (rank["pid"], 200)
    os.kill(after["supervisor_pid"], signal.SIGKILL)
    anew = head.json("restart")
    assert not is_running(rank["pid"])
    os.kill(anew["supervisor_pid"], signal.SIGKILL)
    head.run("down")
    assert not is_running(anew["ranks"][0]["pid"])


def test_a_hang_is_noticed_while_requests_keep_coming(head):
    head.up(head.standin_recipe(), stall_s=0.5, prefill_tok_s=2000, hold_s=0)
    with ThreadPoolExecutor(200) as pool:
        # The first blocks the engine, and the rest bring twice as many tokens a second as it is allowed for.
        for _ in range(200):
            pool.submit(ask, head, "abc " * 400, silent_s=600)
            time.sleep(0.1)
            if noticed := any("hangs" in event["message"] for event in head.stored()["events"]):
                break
        head.run("down", "--now")
    assert noticed

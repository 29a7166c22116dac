"""The guard and admission, with memory that the stand-in engine really allocates."""

import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparkgap.node.guard import GIB, meminfo
from tests.bed.head import eventually, is_running
from tests.bed.memory import mib_to_fall_under

pytestmark = pytest.mark.alone


def floor(room_gib):
    """A floor that far under what is available, so that a test is never near the machine's real limit."""
    if meminfo()["MemAvailable"] < 8 * GIB:
        pytest.skip("needs 8 GiB of available memory")
    return round(meminfo()["MemAvailable"] / GIB - room_gib, 2)


def ask(head, words=1, **script):
    messages = [{"role": "user", "content": "abc " * words}]
    return head.http("/v1/chat/completions", {"model": "standin-model", "messages": messages, "standin": script})


def test_a_dip_is_recorded_and_staying_under_the_floor_is_fatal(head):
    # A virtual machine may take five seconds to touch that much fresh memory.
    limit = floor(1.5)
    (rank,) = head.up(head.standin_recipe(), memguard_gib=limit, memguard_hold_s=12, hold_s=0)["ranks"]
    assert ask(head, allocate_mib=mib_to_fall_under(limit), silent_s=0.6)[0] == 200
    memory = eventually(lambda: (now := head.get("/status.json")["ranks"][0]["memory"])["dips"] and now)
    assert memory["low_water_bytes"] < memory["floor_bytes"]
    assert is_running(rank["pid"])

    assert ask(head, allocate_mib=mib_to_fall_under(limit), silent_s=60)[0] == 503
    events = head.wait_for(phase="ready", restarts=1)["events"]
    assert any("killed by the memory guard" in event["message"] for event in events)
    assert "Largest now" in head.run("logs", "--back", 1).stdout


def test_the_guard_kills_at_the_hard_floor_with_no_supervisor(head):
    limit = floor(1.5)
    status = head.up(head.standin_recipe(), memguard_gib=limit + 0.5, memguard_hard_gib=limit, memguard_hold_s=600)
    os.kill(status["supervisor_pid"], signal.SIGKILL)
    held = b"\1" * (mib_to_fall_under(limit) * 2**20)
    eventually(lambda: not is_running(status["ranks"][0]["pid"]), 10)
    del held
    head.run("down")
    assert "under the hard floor" in head.run("logs").stdout


def test_of_two_models_the_guard_kills_the_one_that_grew_though_it_is_the_others_floor(head):
    limit = floor(1.5)
    (steady,) = head.up(head.standin_recipe("--name=steady"), memguard_gib=limit, memguard_hold_s=1)["ranks"]
    head.run("up", head.standin_recipe(name="growing"), "--name=growing", "--set=memguard_gib=0", "--set=hold_s=0")
    assert ask(head, allocate_mib=mib_to_fall_under(limit), silent_s=60)[0] == 503
    eventually(lambda: "under the floor of another model's guard" in str(head.get("/status.json?name=growing")))
    assert (is_running(steady["pid"]), head.stored()["restarts"]) == (True, 0)


def test_admission_learns_what_prompts_take_and_the_rank_lives(head):
    # A token takes 256 KiB, so 12,000 of them fit, and more if the kernel has freed pages parked.
    recipe = head.standin_recipe("--prompt-kib", 256, "--tokenize")
    (rank,) = head.up(recipe, memguard_gib=floor(3.2), memguard_hold_s=0)["ranks"]
    assert ask(head, 4000, silent_s=1.5)[0] == 200

    status, _, text = ask(head, 20_000, silent_s=1.5)
    assert (status, json.loads(text)["error"]["code"]) == (400, "context_length_exceeded")
    most = int(re.search(r"> (\d+) maximum", text)[1])
    assert most >= 7500
    over_half = int(0.6 * most)
    with ThreadPoolExecutor() as pool:
        assert [reply[0] for reply in pool.map(lambda _: ask(head, over_half, silent_s=1), range(2))] == [200, 200]
    seen = head.get("/v1/seen")
    assert is_running(rank["pid"])
    assert seen["most_held"] == over_half * 256 * 1024

    assert ask(head, 100)[0] == 200
    assert head.get("/v1/seen")["tokenized"] == seen["tokenized"] > 0


GROW = """
import pathlib, sys, time
while not (told := pathlib.Path(sys.argv[1])).exists() or not (mib := told.read_text()):
    time.sleep(0.05)
told.unlink()
kept = b"1" * int(mib) * 2**20
time.sleep(600)
"""


def test_an_idle_engine_that_has_grown_near_the_floor_is_restarted_with_no_strike(head):
    script = [
        "sh",
        "-c",
        '"$1" -c "$0" "$2" & shift 2; exec "$@"',
        GROW,
        sys.executable,
        str(told := head.folder / "grow"),
    ]
    recipe = head.recipe(
        engine="command", args=[*script, *head.standin, "--port", "{engine_port}"], repairs=["graph_memory"]
    )
    limit = floor(1)
    (rank,) = head.up(recipe, memguard_gib=limit, memguard_hold_s=600, stall_s=1, max_restarts=0)["ranks"]
    told.write_text(str(mib_to_fall_under(limit)))
    eventually(lambda: not is_running(rank["pid"]), 60)
    assert any(
        "restarted while it is idle" in each["message"] for each in head.wait_for(phase="ready", restarts=0)["events"]
    )

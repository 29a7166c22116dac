"""The commands on one machine, with the stand-in engine."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sparkgap.state.deployment import Deployment
from tests.bed.head import Head, eventually, free_port, is_running
from tests.bed.standin_hub import COMMIT, standin_hub

NOTHING_LEFT = {"state": "failed", "supervisor_pid": None, "ranks": []}


def processes_of(status):
    return [status["supervisor_pid"], *(rank[key] for rank in status["ranks"] for key in ("pid", "guard_pid"))]


def catches(pid, number):
    mask = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(mask, 16) >> (number - 1) & 1


def test_up_serves_and_down_leaves_nothing_but_the_logs(head):
    head.warm = None  # Here each command starts as a user's does.
    head.env |= {"HF_TOKEN": "hf_secret", "OPENAI_API_KEY": "sk-secret", "CUDA_VISIBLE_DEVICES": "0"}
    head.env["SSL_CERT_FILE"] = "/my/roots.pem"
    recipe = head.standin_recipe("--straggler", env={"WHERE": "{engine_host} {rank}/{nodes}"})
    assert f"export OPENAI_BASE_URL={head.url}/v1" in head.run("up", recipe).stdout
    status = head.json("status")
    assert [status[key] for key in ("state", "endpoint", "model", "restarts")] == [
        "ready",
        f"{head.url}/v1",
        "standin-model",
        0,
    ]
    assert head.run("chat", "Hello").stdout == "word word word \n"

    again = head.up(recipe)
    assert not again["changed"]
    assert processes_of(again) == processes_of(status)
    assert "running with another prompt_kib" in head.run("up", recipe, "--set", "prompt_kib=1", status=1).stderr

    (head.state / "state.json").unlink()
    head.wait_for(phase="ready")
    head.run("down")
    log = head.run("logs").stdout
    env = json.loads(re.search(r"env (.*)", log)[1])
    assert (env["WHERE"], env["CUDA_VISIBLE_DEVICES"], env["HF_HUB_OFFLINE"]) == ("127.0.0.1 0/1", "0", "1")
    assert ("secret" in log, env["SSL_CERT_FILE"]) == (False, "/my/roots.pem")
    assert not any(map(is_running, [*processes_of(status), int(re.search(r"straggler (\d+)", log)[1])]))
    assert head.json("down").items() >= {"state": "stopped", "changed": False, "ranks": []}.items()


def test_the_commit_of_an_unpinned_model_is_told_only_by_an_up_that_starts_it(head):
    with standin_hub({"notes.txt": b"no weights"}) as hub:
        head.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(head.folder / "hub")}
        recipe, note = head.standin_recipe(model="org/model"), f"this machine keeps to {COMMIT}"
        assert [note in head.run("up", recipe).stderr for _ in range(2)] == [True, False]


def test_two_ups_at_once_make_one_launch(head):
    recipe = head.standin_recipe("--boot-s", 1)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(head.up, [recipe] * 2)
    assert {first["changed"], second["changed"]} == {True, False}
    assert processes_of(first) == processes_of(second)


def test_ctrl_c_during_the_start_stops_everything(head):
    up = head.spawn("up", head.standin_recipe("--boot-s", 600))
    (pid,) = eventually(lambda: [pid for pid in head.stored().get("pids", []) if pid])
    os.killpg(up.pid, signal.SIGINT)
    assert "Interrupted" in up.communicate()[1]
    assert (up.returncode, is_running(pid), head.stored()["phase"]) == (1, False, "stopped")


INTERRUPT_AT_THE_ORDER = """
import signal
from sparkgap.cli import main
from sparkgap.supervisor.standby import Standby

def submit_and_interrupt(*args, submit=Standby.submit, **keys):
    order = submit(*args, **keys)
    signal.raise_signal(signal.SIGINT)
    return order

Standby.submit = submit_and_interrupt
main()
"""


def test_ctrl_c_just_after_the_order_is_placed_stops_everything_too(head):
    argv = [sys.executable, "-c", INTERRUPT_AT_THE_ORDER, "up", head.standin_recipe("--boot-s", 600)]
    up = subprocess.run(argv, env=head.env, capture_output=True, text=True)
    assert up.returncode == 1 and "Interrupted" in up.stderr
    assert head.json("status").items() >= {"state": "stopped", "supervisor_pid": None, "ranks": []}.items()


def test_the_ranks_outlive_the_terminal(head):
    up = head.spawn("up", head.standin_recipe("--boot-s", 1))
    eventually(lambda: head.stored().get("launch"))
    os.killpg(up.pid, signal.SIGHUP)
    up.communicate()
    head.wait_for(phase="ready")
    assert head.http("/health")[0] == 200


def test_in_the_foreground_a_signal_stops_the_ranks(head):
    up = head.spawn("up", head.standin_recipe(), "--foreground")
    assert any("Stop it" in line for line in up.stdout)
    status = head.get("/status.json")
    eventually(lambda: catches(up.pid, signal.SIGTERM))
    up.terminate()
    up.communicate()
    assert (up.returncode, any(map(is_running, processes_of(status)))) == (0, False)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--mute"], "does not generate"),
        (["--boot-s", 600], "no token in 4 s"),
    ],
)
def test_a_start_that_gives_no_token_fails_and_leaves_nothing(head, flags, words):
    recipe = head.standin_recipe(*flags, settings={"start_timeout_s": 4} if "--boot-s" in flags else {})
    assert words in head.run("up", recipe, status=1).stderr
    assert head.json("status").items() >= NOTHING_LEFT.items()


def test_a_taken_port_and_a_missing_engine_are_found_before_anything_starts(head):
    with socket.create_server(("127.0.0.1", head.port)):
        result = head.run("up", head.recipe(engine="command", args=["no-such", "{engine_port}"]), "--json", status=1)
    assert f"port {head.port} is already in use" in result.stderr
    assert "the engine no-such is not installed" in json.loads(result.stdout)["error"]["cause"]
    assert not head.stored()


@pytest.mark.xdist_group("gateway")  # where the client is imported already
def test_restart_lets_a_stream_finish_and_keeps_the_port_open(head):
    import openai

    before = head.up(head.standin_recipe())
    client = openai.OpenAI(base_url=f"{head.url}/v1", api_key="none", max_retries=0)
    ask = {"model": "standin-model", "messages": []}
    stream = client.chat.completions.create(**ask, stream=True, extra_body={"standin": {"chunks": 40, "gap_s": 0.1}})
    restart = head.spawn("restart", "--set", "hold_s=31")
    head.wait_for(phase="restarting")
    restart.send_signal(signal.SIGINT)
    assert "The restart goes on" in restart.communicate()[1]
    assert client.chat.completions.create(**ask).choices[0].message.content == "word"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "word " * 40
    after = head.get("/status.json")
    assert after["supervisor_pid"] == before["supervisor_pid"]
    assert after["ranks"][0]["pid"] != before["ranks"][0]["pid"]


def test_a_restart_that_fails_its_checks_changes_nothing_and_rollback_undoes_one_that_fails_later(head):
    recipe = head.standin_recipe("--name", "good")
    before = head.up(recipe, served_name="kept")
    assert "needed" in head.run("restart", "--set", "min_avail_gib=99999", status=1).stderr
    assert processes_of(head.get("/status.json")) == processes_of(before)

    assert head.standin_recipe("--die", "0:0") == recipe
    assert "the fault of rank 0" in head.run("restart", status=1).stderr
    assert head.json("rollback").items() >= {"state": "ready", "model": "kept"}.items()
    assert "the fault of rank 0" in head.run("logs", "--back", 1).stdout


def test_another_launch_replaces_the_running_one_with_yes_even_on_another_port(head):
    slow = head.spawn("up", head.standin_recipe("--boot-s", 600, name="slow"))
    eventually(lambda: head.stored().get("pids"))
    recipe, port = head.standin_recipe(), free_port()
    assert head.json("up", recipe, "--yes", "--set", f"port={port}")["endpoint"] == f"http://127.0.0.1:{port}/v1"
    assert ("replaced this launch" in slow.communicate()[1], slow.returncode) == (True, 1)
    with pytest.raises(OSError, match="refused"):
        head.http("/health")


@pytest.mark.xdist_group("failed start")
class TestAStartThatFailed:
    @pytest.fixture(scope="class")
    @classmethod
    def failed(cls, tmp_path_factory, warm):
        """The command, and what its `up` said."""
        with contextlib.closing(Head(tmp_path_factory.mktemp("failed"), warm=warm)) as head:
            recipe = head.recipe(engine="command", args=[sys.executable, "-m", "json.tool", "--port={engine_port}"])
            yield head, head.run("up", recipe, status=1).stderr

    def test_it_names_the_rank_and_leaves_nothing(self, failed):
        head, said = failed
        assert "head: rank 0 exited with status 2." in said
        assert head.json("status").items() >= NOTHING_LEFT.items()

    def test_it_is_explained(self, failed):
        head, said = failed
        assert "Fix: remove or correct the flag" in said
        explained = head.json("explain")
        assert (explained["rank"], explained["findings"][0]["id"]) == (0, "unknown-flag")

    def test_only_the_last_ten_launches_keep_their_logs(self, failed, tmp_path, monkeypatch):
        home = shutil.copytree(failed[0].folder / "home", tmp_path / "home")
        monkeypatch.setenv("SPARKGAP_HOME", str(home))
        deployment = Deployment()
        made = [deployment.new_launch(deployment.last_plan()) for _ in range(10)]
        assert deployment.launches() == made
        for path in (home / "state").rglob("*.json"):
            version = 1 if path.parent.name == "uses" else 2
            assert (json.loads(path.read_text())["format"], stat.S_IMODE(path.stat().st_mode)) == (version, 0o600)


def test_the_unit_verifies_and_keeps_text_as_text(head, tmp_path):
    nasty = 'a "b" $HOME %h \\ é;\nExecStop=/bin/false'
    # No user manager answers at this address, so the machine's own is left alone.
    head.env |= {"XDG_CONFIG_HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path), "HF_TOKEN": "hf_secret"}
    head.env.pop("DBUS_SESSION_BUS_ADDRESS", None)
    result = head.json(
        "service", "install", head.standin_recipe(name="my 100% recipe"), "--set", f"served_name={nasty}"
    )
    assert "systemctl --user enable --now sparkgap.service" in result["run"]
    unit = tmp_path / "systemd/user/sparkgap.service"
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", unit]
    dump = subprocess.run(verify, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True, text=True)
    assert dump.returncode == 0, dump.stderr
    (command,) = re.findall(r"Command Line: (.*)", dump.stdout)
    assert "my 100% recipe.toml" in command
    assert r"a \"b\" \$\$HOME %h \\ é;\nExecStop" in command  # systemd makes one dollar of two as it starts it
    assert "hf_secret" not in unit.read_text()
    head.run("service", "remove")
    assert not unit.exists()

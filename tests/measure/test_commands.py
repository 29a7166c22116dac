"""The real commands, on a deployment whose engine is the stand-in server."""

import asyncio
import json
import os
import signal
import sys
import threading

import pytest

from sparkgap.config.loading import load
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.target import smoke_warnings
from sparkgap.state.deployment import Deployment
from tests.bed.head import CHECKOUT, Head, eventually, free_port
from tests.measure.scripted import Script, ScriptedServer

# Add --tokens that take a while. On a busy machine a short reply is read all at once, and has no speed.
TINY = ["--kinds=prose", "--streams=1", "--prefill=none", "--repeats=2"]
SCRIPT = '{"step_s": {step_s}, "instant_checks": true, "tokens_per_step": {draft}, "faults": ["{fault}"]}'
SETTINGS = {"draft": {"default": 1, "tune": [8]}, "step_s": 0.001, "fault": "none", "hub_token": "hf_secret"}


def recipe(head, **keys):
    args = [sys.executable, "-m", "tests.measure.scripted", "{engine_port}", SCRIPT]
    return head.recipe(
        "scripted", engine="command", args=args, env={"PYTHONPATH": str(CHECKOUT)}, settings=SETTINGS, **keys
    )


@pytest.fixture(scope="module")
def deployed(tmp_path_factory, warm):
    """With a key, a fault that the recipe declares, and a stand-in for nvidia-smi."""
    folder = tmp_path_factory.mktemp("deployed")
    (folder / "nvidia-smi").write_text("#!/bin/sh\necho 2200, 3003, 0\n")
    (folder / "nvidia-smi").chmod(0o755)
    head = Head(folder, env={"PATH": f"{folder}:{os.environ['PATH']}"}, warm=warm)
    claims = {
        "features": ["accuracy", "tools"],
        "known_limits": {"json-schema": "no grammar backend"},
        "expect_log": ["fast path armed", "kernels fused"],
        "published": [{"kind": "prose", "tok_s": 86.4, "source": "its authors"}],
    }
    try:
        head.up(recipe(head, **claims), api_key="on", fault="ignores-schema")
        yield head
    finally:
        head.close()


@pytest.fixture
def foreign():
    """Another stand-in server, in this process."""
    server, loop = ScriptedServer(Script(step_s=0, prefill_tok_s=1e6, faults={"nan"})), asyncio.new_event_loop()
    serving = server.serving()
    loop.run_until_complete(serving.__aenter__())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield server
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(serving.__aexit__(None, None, None))
    loop.close()


@pytest.mark.xdist_group("measured deployment")
class TestOneDeployment:
    def test_verify_knows_the_recipe_the_key_and_each_nodes_memory(self, deployed):
        run = deployed.json("verify", "--only=answers,json-schema,tools-streamed,anthropic,needles", "--context=2K")
        assert {check["name"]: check["cause"] for check in run["checks"] if check["result"] != "pass"} == {
            "json-schema": "known"
        }
        assert run["needles"][-1]["low_water_gib"]["head"] > 0

    def test_bench_records_the_deployment_and_no_secret(self, deployed, tmp_path):
        first = deployed.json(*(bench := ["bench", *TINY, "--tokens=300"]))
        assert (first["setup"]["recipe"], first["setup"]["gpu_clocks_mhz"]) == ("scripted", {"head": 2200})
        assert first["setup"]["settings"] == {"draft": "1", "step_s": "0.001"}
        assert first["warnings"] == ["A fast path may be off: the log lacks 'kernels fused'."]
        shown = deployed.run(*bench, "--html", tmp_path / "r.html", "--markdown", tmp_path / "r.md").stdout
        for text in (shown, (tmp_path / "r.html").read_text(), (tmp_path / "r.md").read_text()):
            assert "86.4" in text
            assert first["id"] in text
        assert deployed.json("compare", "bench~1", "bench")["before"] == first["id"]
        assert first["id"] in deployed.run("results", "--list").stdout
        stored = "".join(path.read_text() for path in (deployed.state / "results").iterdir())
        assert (deployed.folder / "home/config/api-key").read_text().strip() not in stored
        assert "hf_secret" not in stored

    def test_another_server_gets_only_the_key_meant_for_it_and_its_fault_is_exit_1(self, deployed, foreign):
        run = json.loads(deployed.run("verify", "--url", foreign.url, "--only=answers", "--json", status=1).stdout)
        assert run["checks"][0]["result"] == "fail"
        assert not foreign.counts["requests with a key"]
        foreign.script.key, foreign.script.faults = "theirs", set()
        deployed.env["THEIR_KEY"] = "theirs"
        deployed.run("verify", "--url", foreign.url, "--only=answers", "--key-env=THEIR_KEY")

    def test_a_sound_server_gives_up_nothing_to_warn_of(self, deployed, monkeypatch):
        monkeypatch.setenv("SPARKGAP_HOME", deployed.env["SPARKGAP_HOME"])
        assert asyncio.run(smoke_warnings(Deployment())) == []

    def test_tune_asks_before_it_restarts_anything(self, deployed):
        assert "--yes" in deployed.run("tune", status=1).stderr
        assert "--yes" in deployed.run("tune", "--try=step_s=0.002", status=1).stderr

    @pytest.mark.parametrize(
        ("wanted", "words"),
        [
            ("draft=2,many,4", "cannot be many."),
            ("draft=", "cannot be empty."),
            ("step_s", "--try step_s=A,B"),
            ("hub_token=other", "use one of: draft, step_s."),
            ("api_key=off", "not tunable"),
        ],
    )
    def test_tune_refuses_what_it_cannot_try(self, deployed, wanted, words):
        assert words in deployed.run("tune", "--yes", f"--try={wanted}", status=2).stderr


def test_tune_survives_a_kill_then_resumes_saves_its_winner_and_leaves_the_way_back(head):
    head.up(recipe(head), step_s=0.025)
    command = ["tune", "--yes", "--quick", *TINY, "--tokens=33", "--repeats=4"]
    process = head.spawn(*command)
    eventually(lambda: len(list(head.state.glob("launches/*"))) == 2, within_s=120)
    process.send_signal(signal.SIGTERM)
    assert "interrupted" in process.communicate()[1]

    def serving():
        return head.get("/status.json")["state"], json.loads((head.state / "order.json").read_text())["plan"][
            "settings"
        ]["draft"]

    assert serving() == ("ready", 1)
    resumed = head.run(*command, "--json")
    assert "unfinished search at trial 2" in resumed.stderr
    assert json.loads(resumed.stdout)["best"] == {"draft": "8"}
    assert serving() == ("ready", 8)
    assert "draft = 8" in (head.folder / "home/config/config.toml").read_text()
    assert [plan["settings"]["draft"] for plan in json.loads((head.state / "history.json").read_text())["worked"]] == [
        8,
        1,
    ]


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["bench"], 1, "sparkgap up"),
        (["bench", "--url", f"127.0.0.1:{free_port()}"], 1, "check that the server is running"),
        (["verify", "--html", "/no/such/folder/r.html"], 2, "a folder that exists"),
        (["verify", "--url", "127.0.0.1:1", "--key-env", "sk-pasted"], 2, "--key-env does not name"),
        (["compare", "a.json", "b.json"], 2, "Cannot read a.json"),
    ],
    ids=["nothing running", "nothing listening", "bad report path", "key in place of a name", "no such file"],
)
def test_a_mistake_gets_its_cause_and_fix(head, args, status, words):
    message = head.run(*args, status=status).stderr
    assert words in message
    assert "sk-pasted" not in message


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"features": ["tool"]}, "`tools`"),
        ({"known_limits": {"stal": "why"}}, "`stall`"),
        ({"published": [{"kind": "prosa", "tok_s": 1, "source": "x"}]}, "`prose`"),
        ({"published": [{"kind": "prefill", "tok_s": 1, "source": "x"}]}, "`tokens`"),
    ],
)
def test_a_recipe_with_a_misspelt_claim_is_refused_at_its_line(head, keys, words):
    with pytest.raises(SparkgapError, match=rf"(?s)scripted.toml:\d+.*{words}"):
        load(recipe(head, **keys))

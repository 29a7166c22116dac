"""`check --rehearse` and `up`'s offer, with the stand-in engine in vLLM's place."""

import contextlib
import json
import os
import signal

import pytest

from sparkgap.node import processes
from tests.bed.head import eventually, is_running
from tests.bed.standin_hub import standin_hub

pytestmark = pytest.mark.xdist_group("rehearsals")  # They are slow, and would be the last to start.
WEIGHTS = "model.safetensors"
HEADER = json.dumps({"lm_head.weight": {"dtype": "U8", "shape": [2**20], "data_offsets": [0, 2**20]}}).encode()
FILES = {"config.json": b'{"num_hidden_layers": 30}', "tokenizer.json": b"{}"}
FILES[WEIGHTS] = len(HEADER).to_bytes(8, "little") + HEADER + bytes(2**20)
NO_KERNEL = "RuntimeError: CUDA error: no kernel image is available"


@pytest.fixture
def hub(head):
    with standin_hub(FILES) as hub:
        head.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(head.folder / "hub")}
        yield hub


def recipe(head, *args, **switches):
    """Each switch is a setting that is on and gives the engine those words. Turning it off is a fallback."""
    settings = {name: {"default": True, "args": words} for name, words in switches.items()}
    fallbacks = [{"settings": {name: False}} for name in switches]
    keys = {"entrypoint": head.standin, "args": list(args), "settings": settings | {"memguard_gib": 0.1}}
    return head.recipe("mine", engine="vllm", model="org/model", fallbacks=fallbacks, **keys)


def results(done):
    return {step["name"]: step["result"] for step in done["steps"]}


def rehearsal_state(head):
    path = head.state / "rehearsal/state.json"
    return json.loads(path.read_text()) if path.exists() else {}


def test_up_finds_the_fallbacks_for_two_faults_and_a_later_rehearsal_leaves_that_server_alone(head, hub):
    path = recipe(head, long=["--die-over", "5000"], kernel=["--fail-with", NO_KERNEL])
    up = head.run("up", path, "--rehearse", "--yes", "--set", "long=true")
    tries = [line.removeprefix("Trying again with ") for line in up.stderr.splitlines() if "Trying again" in line]
    assert tries == ["long=false.", "kernel=false.", "kernel=false long=false."]
    assert "no kernels for this GPU" in up.stderr and "the fault of a long prompt" in up.stderr
    assert "[recipes.mine]\nkernel = false\nlong = false" in (head.folder / "home/config/config.toml").read_text()
    before, history = head.stored(), (head.state / "history.json").read_text()
    assert [plan["name"] for plan in json.loads(history)["worked"]] == ["mine"]
    requests = head.json("requests")

    done = head.json("check", path, "--rehearse")["rehearsal"]
    assert (done["result"], done["settings"]) == ("pass", {})
    passed = [name for name, result in results(done).items() if result == "pass"]
    assert passed == ["checks", "engine", "model", "start", "decode", "prompt"]
    short = json.loads(head.run("check", path, "--rehearse", "--set=memguard_gib=9999", "--json", status=1).stdout)
    short = short["rehearsal"]
    assert (short["result"], short["steps"]) == ("skip", []) and "A server is running" in short["reason"]
    assert (head.stored(), (head.state / "history.json").read_text()) == (before, history)
    assert head.json("requests") == requests and not (head.folder / "home/cache/rehearsal").exists()


def test_yes_accepts_the_offer_before_a_large_download_and_a_certain_failure_stops_it(head, hub):
    hub.repositories["org/model"][2]["large.bin"] = {
        "type": "file",
        "path": "large.bin",
        "size": 51 * 10**9,
        "oid": "0" * 40,
    }
    error = head.run("up", recipe(head, "--fail-with", NO_KERNEL), "--set=waive=disk-space", "--yes", status=1).stderr
    assert "no kernels for this GPU" in error and "--no-rehearse" in error
    assert hub.sent[WEIGHTS] < 2**19 and not (head.folder / "hub").exists() and not head.stored()
    assert head.json("explain", "--rehearsal")["first_error"] == NO_KERNEL


@pytest.mark.parametrize(
    ("error", "words"),
    [("ValueError: dummy weights cannot be FP4", "an error of its own"), ("IndexError: 7", "add --set fast=false")],
)
def test_a_failure_that_the_small_model_may_have_caused_changes_nothing(head, hub, error, words):
    up = head.run("up", recipe(head, fast=["--fail-with", error]), "--rehearse", "--yes")
    assert words in up.stderr and head.stored()["phase"] == "ready"
    assert not (head.folder / "home/config/config.toml").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_the_command(head, hub, number):
    with head.spawn("check", recipe(head, "--boot-s", "600"), "--rehearse") as command:
        pid = eventually(lambda: any(pids := rehearsal_state(head).get("pids", [])) and pids[0], 60)
        command.send_signal(number)
        command.communicate()
    eventually(lambda: not is_running(pid) and not rehearsal_state(head)["supervisor"])
    assert (head.folder / "home/cache/rehearsal").exists() == (number == signal.SIGKILL)


@pytest.mark.engine
def test_up_waits_for_the_ranks_of_a_rehearsal_whose_command_was_killed(head, hub):
    path = recipe(head, "--boot-s", "600")
    with head.spawn("up", path, "--rehearse") as command:
        eventually(lambda: any(rehearsal_state(head).get("pids", [])), 60)
        # Frozen, it stands for a supervisor that is still stopping them.
        os.kill(supervisor := int(rehearsal_state(head)["supervisor"].partition(":")[0]), signal.SIGSTOP)
        command.kill()
    try:
        said = head.run("up", recipe(head)).stderr
    finally:
        processes.send(supervisor, signal.SIGCONT)
    assert "stale-rank" not in said and rehearsal_state(head)["phase"] == "stopped"


@pytest.mark.engine
def test_up_stops_the_rank_that_a_rehearsal_had_to_leave_on_a_silent_worker(bed, cluster):
    keys = {"entrypoint": cluster.standin, "args": ["--boot-s", "600"], "required_nodes": 2}
    path = cluster.recipe(engine="vllm", model="org/model", **keys)
    with contextlib.ExitStack() as stack:
        with bed.on_head():
            cluster.env["HF_ENDPOINT"] = stack.enter_context(standin_hub(FILES)).url
        with cluster.spawn("check", path, "--rehearse") as command:
            left = eventually(lambda: (rehearsal_state(cluster).get("pids") or [None])[-1], 60)
            stack.enter_context(bed.link_cut(bed.hosts[1]))
            command.kill()
        eventually(lambda: not rehearsal_state(cluster)["supervisor"], 120)
    assert is_running(left)
    said = cluster.run("up", cluster.standin_recipe(required_nodes=2)).stderr
    assert ("stale-rank" in said, is_running(left)) == (False, False)


def test_an_engine_that_cannot_rehearse_still_has_its_link_tried(cluster):
    done = cluster.json("check", cluster.standin_recipe(required_nodes=2), "--rehearse")["rehearsal"]
    assert done["result"] == "skip" and "command engine cannot" in done["reason"]
    assert results(done) == {"checks": "pass", "engine": "pass", "link": "pass", "gpu": "skip", "collectives": "skip"}

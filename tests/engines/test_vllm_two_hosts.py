"""Real vLLM, tensor parallel across two hosts over real sshd."""

import json
import os
import shutil
import signal
import socket
import subprocess

import pytest

from sparkgap.node import processes
from tests.bed import engine_socket, engines, hosts
from tests.engines import loaded_weights

pytestmark = pytest.mark.engine
BOOT_S = 400


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    if reason := hosts.why_not():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("pair")
    model = engines.with_even_heads(folder / "smol")
    with hosts.Bed(folder / "bed", 2, private=[folder]) as bed:
        for host in bed.hosts:
            (host.disk / "bin/vllm").symlink_to(engines.vllm())
            shutil.copy(loaded_weights.__file__, host.disk / "bin")
        bare = f"! test -e {model} && ! command -v sparkgap && ! python3 -c 'import sparkgap' && ! ls ~/.cache"
        subprocess.run([*bed.hosts[0].enter, "ssh", "worker1", bare], check=True)

        head = bed.head(folder / "head")
        env = engines.VLLM_ENV | {"PYTHONPATH": "/srv/bin", "VLLM_SERVER_DEV_MODE": "1"}
        args = [*engines.VLLM_ARGS, "--worker-extension-cls", "loaded_weights.Scales"]
        recipe = head.recipe(engine="vllm", model=str(model), required_nodes=2, args=args, env=env)
        try:
            head.up(recipe, stall_s=10)
            yield bed, head
        finally:
            head.close()
        bed.assert_nothing_runs()


def assert_it_answers(bed, head):
    import openai

    with bed.on_head(), openai.OpenAI(base_url=f"{head.url}/v1", api_key="x", max_retries=0) as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(model="smol", messages=messages, temperature=0, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content


def test_the_model_knows_the_capital_of_france(pair):
    bed, head = pair
    assert_it_answers(bed, head)
    assert head.stored()["pids"][1] in bed.hosts[1].pids()
    assert "Worker_TP1" in head.run("logs", "--rank", 1).stdout


def test_the_ranks_hold_what_the_memory_plan_says(pair):
    bed, head = pair
    plan = json.loads((head.state / "order.json").read_text())["plan"]
    reply = engine_socket.call(plan["ranks"][0]["private_file"], "/collective_rpc", b'{"method": "weigh"}', 60)
    held = list(map(int, json.loads(reply)["results"]))
    with bed.on_head(), pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", plan["engine_port"]))
    planned = head.json("check", plan["request"]["recipe"], "--sparks", 2)["memory"]["weights_bytes_per_rank"]
    assert held == pytest.approx([planned] * 2, rel=0.05)


@pytest.mark.parametrize(
    ("rank", "fault", "words"),
    [
        (1, signal.SIGKILL, "rank 1 was killed"),
        (0, signal.SIGKILL, "rank 0 was killed"),
        (1, signal.SIGSTOP, "hangs"),
        (1, "cut", "worker1: unreachable"),
    ],
)
def test_the_service_comes_back_by_itself_with_no_stray_process(pair, rank, fault, words):
    bed, head = pair
    before = head.wait_for(phase="ready", within_s=BOOT_S)
    engine_pids = {*before["pids"], *(child.pid for pid in before["pids"] for child in processes.descendants(pid))}
    if fault == "cut":
        with bed.link_cut(bed.hosts[rank]):
            noticed = head.wait_for(phase="restarting", doing="Waiting until the ranks can start", within_s=180)
        assert "worker1" in noticed["failure"]["cause"]
    else:
        # Killing the rank's first process alone leaves its worker, which holds the memory, an orphan.
        (os.kill if fault == signal.SIGKILL else os.killpg)(before["pids"][rank], fault)
        noticed = head.wait_for(phase="restarting", within_s=120)
    since = before["events"][-1]["time"]
    assert any(words in event["message"] for event in noticed["events"] if event["time"] > since)
    head.wait_for(phase="ready", restarts=before["restarts"] + 1, within_s=BOOT_S)
    assert_it_answers(bed, head)
    assert len(engine_pids) >= 4
    assert not engine_pids & {pid for host in bed.hosts for pid in host.pids()}

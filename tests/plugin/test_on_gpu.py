"""Whole models with real widths on one GPU, with vLLM 0.35.0 beside pytest: four boots at once, 30 GB of disk."""

import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sparkgap.measure.verify.images import with_picture
from sparkgap_vllm.synthetic import SIX_LAYERS, Form, write_checkpoint, write_engram
from tests.bed.head import CHECKOUT, NO_PROXY
from tests.plugin.comparison import FAULTS, TOLERANCE, differences, row_errors

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.timeout(3600)]

COMMON = ["--max-num-seqs", "4", "--kv-cache-memory-bytes", str(2**31), "--gpu-memory-utilization", "0.05"]
COMMON += ["--kernel-config", '{"enable_jit_warmup":false,"enable_cutedsl_warmup":false}']
FOR_LOGITS = ["--language-model-only", "--no-enable-prefix-caching"]
FOR_LOGITS += ["--max-model-len", "8192", "--max-num-batched-tokens", "256"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("six-layers")
    write_checkpoint(folder / "exl3", SIX_LAYERS, Form.EXL3, device="cuda")
    write_engram(folder / "engram", SIX_LAYERS, "cuda")
    yield folder
    for name in ("exl3", "engram", "decoded"):  # The logs and logits stay.
        shutil.rmtree(folder / name, ignore_errors=True)


def loader_flags(folder, **options):
    extra = json.dumps({"engram": str(folder / "engram"), **options})
    return ["--load-format", "sparkgap", "--model-loader-extra-config", extra]


def record(folder, metadata, name, runs, model, *flags):
    paths = [CHECKOUT / "src", CHECKOUT, metadata, *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    out, log = folder / f"{name}.pt", folder / f"{name}.log"
    program = [sys.executable, "-m", "tests.plugin.inside.logits", out, ",".join(runs)]
    with log.open("w") as file:
        argv = [*program, "--model", folder / model, *COMMON, *FOR_LOGITS, *flags]
        done = subprocess.run(argv, env=env, stdout=file, stderr=file)
    assert done.returncode == 0, f"{log} ends:\n{log.read_text()[-6000:]}"
    return torch.load(out)


@pytest.fixture(scope="module", autouse=True)
def boots(request, folder, plugin_metadata):
    """Starts at once all that the chosen tests will need: a boot takes minutes, and mostly of one core."""
    boot = functools.partial(record, folder, plugin_metadata)

    def on_disk():
        return boot("on-disk", ["plain", "again", "trace", *FAULTS], "exl3", *loader_flags(folder))

    def in_memory():
        return boot("in-memory", ["plain"], "exl3", *loader_flags(folder, engram_in_memory=True))

    def twin():
        write_checkpoint(folder / "decoded", SIX_LAYERS | {"dspark_n_routed_experts": 1}, Form.DECODED, device="cuda")
        torch.cuda.empty_cache()
        return boot("twin", ["plain", "trace"], "decoded")

    needed = {name for item in request.session.items if item.path == request.path for name in item.fixturenames}
    with ThreadPoolExecutor(3) as pool:
        yield {job.__name__: pool.submit(job) for job in (on_disk, in_memory, twin) if job.__name__ in needed}


@pytest.fixture
def on_disk(boots):
    return boots["on_disk"].result()


@pytest.fixture
def in_memory(boots):
    return boots["in_memory"].result()


@pytest.fixture
def twin(boots):
    return boots["twin"].result()


@pytest.fixture(autouse=True)
def command_from_this_python(tmp_path, monkeypatch):
    """With `pip install --target` there is no `sparkgap` beside the interpreter."""
    (program := tmp_path / "sparkgap").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m sparkgap "$@"\n')
    program.chmod(0o755)
    monkeypatch.setattr("tests.bed.head.SPARKGAP", str(program))


def ask(head, path, **body):
    """With patience, since a request may be the first to need several kernels."""
    data = json.dumps({"model": "m", "temperature": 0, "max_tokens": 32, "ignore_eos": True, **body}).encode()
    request = urllib.request.Request(head.url + path, data, {"Content-Type": "application/json"})
    try:
        return NO_PROXY.open(request, timeout=600).read().decode()
    except urllib.error.HTTPError as error:
        pytest.fail(error.read().decode())


def test_up_serves_four_streams_a_long_prompt_and_an_image(head, folder):
    args = [*loader_flags(folder), *COMMON, "--max-model-len", "36864", "--max-num-batched-tokens", "2048"]
    args += ["--speculative-config", '{"method":"dspark","num_speculative_tokens":5}']
    env = {name: os.environ[name] for name in ["PYTHONPATH"] if name in os.environ}
    try:
        recipe = head.recipe(engine="vllm", model=str(folder / "exl3"), plugin=True, args=args, env=env)
        head.up(recipe, served_name="m")

        def stream(number):
            return ask(head, "/v1/completions", prompt=[1000 + number] * 9, stream=True, max_tokens=128)

        with ThreadPoolExecutor(4) as pool:
            assert all('"length"' in text and "[DONE]" in text for text in pool.map(stream, range(4)))

        long = json.loads(ask(head, "/v1/completions", prompt=list(range(1000, 1000 + 2**15)), logprobs=1))
        assert (long["usage"]["prompt_tokens"], long["usage"]["completion_tokens"]) == (2**15, 32)
        assert all(-20 < value <= 0 for value in long["choices"][0]["logprobs"]["token_logprobs"])

        def seen(colour):
            reply = json.loads(ask(head, "/v1/chat/completions", messages=with_picture(colour, "?"), logprobs=True))
            assert reply["usage"]["prompt_tokens"] > 100
            return reply["choices"][0]["logprobs"]["content"][0]["logprob"]

        assert seen("red") != seen("blue")
        drafted = re.search(r"^vllm:spec_decode_num_draft_tokens_total\S* (\S+)", head.http("/metrics")[2], re.M)
        assert drafted and float(drafted[1]) > 0
        assert head.json("status")["restarts"] == 0
    finally:
        (folder / "up.log").write_text(log := head.spawn("logs").communicate()[0])
        print(re.sub(r".*GET /(metrics|health).*\n", "", log)[-6000:])
    assert "Graph capturing finished" in log and "sparkgap: Engram rows are read from" in log


def test_exl3_agrees_with_stock_vllm_on_the_decoded_weights(on_disk, twin):
    assert "FULL" in on_disk["graphs"]
    for part, exact in twin["trace"].items():
        print(f"{part:10} size {exact.std():.2f}, off by {row_errors(on_disk['trace'][part], exact).median():.4f}")
    assert all(median <= TOLERANCE for median in differences(on_disk["plain"], twin["plain"]).values())


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_fails_that_comparison(on_disk, twin, fault):
    assert differences(on_disk[fault], twin["plain"])["all"] > 2 * TOLERANCE


def test_engram_on_disk_gives_the_logits_of_engram_in_memory(on_disk, in_memory):
    noise = differences(on_disk["again"], on_disk["plain"])  # none, unless one of vLLM's kernels is not repeatable
    found = differences(on_disk["plain"], in_memory["plain"])
    assert all(found[phase] <= max(1e-3, 2 * noise[phase]) for phase in found)


def test_loading_takes_little_host_memory(on_disk):
    print(f"{on_disk['loading_bytes'] / 2**30:.2f} GiB above the idle engine")
    assert on_disk["loading_bytes"] <= 2 * 2**30

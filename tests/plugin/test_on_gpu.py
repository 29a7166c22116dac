"""Whole models with real widths on one GPU, with vLLM 0.35.0 installed beside pytest: four boots, 30 GB of disk."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sparkgap.measure.verify.images import with_picture
from sparkgap_vllm.synthetic import SIX_LAYERS, Form, write_checkpoint, write_engram
from tests.bed.head import CHECKOUT

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.timeout(3600)]

TOLERANCE = 0.03
FAULTS = ["swapped_slices", "wrong_row_offset", "stale_rows"]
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


@pytest.fixture(scope="module")
def record(folder, plugin_metadata):
    paths = [CHECKOUT / "src", CHECKOUT, plugin_metadata, *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}

    def record(name, runs, model, *flags):
        out, log = folder / f"{name}.pt", folder / f"{name}.log"
        program = [sys.executable, "-m", "tests.plugin.inside.logits", out, ",".join(runs)]
        with log.open("w") as file:
            argv = [*program, "--model", folder / model, *COMMON, *FOR_LOGITS, *flags]
            done = subprocess.run(argv, env=env, stdout=file, stderr=file)
        assert done.returncode == 0, f"{log} ends:\n{log.read_text()[-6000:]}"
        return torch.load(out)

    return record


@pytest.fixture(scope="module")
def on_disk(folder, record):
    return record("on-disk", ["plain", "again", "trace", *FAULTS], "exl3", *loader_flags(folder))


@pytest.fixture(scope="module")
def twin(folder, record):
    write_checkpoint(folder / "decoded", SIX_LAYERS | {"dspark_n_routed_experts": 1}, Form.DECODED, device="cuda")
    torch.cuda.empty_cache()
    return record("twin", ["plain", "trace"], "decoded")


def row_errors(found, exact):
    found, exact = (rows - rows.mean(1, keepdim=True) for rows in (found, exact))
    return (found - exact).norm(dim=1) / exact.norm(dim=1)


def differences(found, exact):
    """Medians, since a near tie in a router sends a few positions to another expert."""
    errors = {phase: row_errors(found[phase], exact[phase]) for phase in ("prefill", "decode")}
    medians = {name: rows.median().item() for name, rows in (errors | {"all": torch.cat([*errors.values()])}).items()}
    print(medians)
    return medians


def test_exl3_agrees_with_stock_vllm_on_the_decoded_weights(on_disk, twin):
    assert "FULL" in on_disk["graphs"]
    for part, exact in twin["trace"].items():
        print(f"{part:10} size {exact.std():.2f}, off by {row_errors(on_disk['trace'][part], exact).median():.4f}")
    assert all(median <= TOLERANCE for median in differences(on_disk["plain"], twin["plain"]).values())


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_fails_that_comparison(on_disk, twin, fault):
    assert differences(on_disk[fault], twin["plain"])["all"] > 2 * TOLERANCE


def test_engram_on_disk_gives_the_logits_of_engram_in_memory(folder, record, on_disk):
    in_memory = record("in-memory", ["plain"], "exl3", *loader_flags(folder, engram_in_memory=True))
    noise = differences(on_disk["again"], on_disk["plain"])  # none, unless one of vLLM's kernels is not repeatable
    found = differences(on_disk["plain"], in_memory["plain"])
    assert all(found[phase] <= max(1e-3, 2 * noise[phase]) for phase in found)


def ask(head, path, **body):
    status, _, text = head.http(path, {"model": "m", "temperature": 0, "max_tokens": 32, "ignore_eos": True, **body})
    assert status == 200, text
    return text


def test_up_serves_four_streams_a_long_prompt_and_an_image(head, folder):
    args = [*loader_flags(folder), *COMMON, "--max-model-len", "36864", "--max-num-batched-tokens", "2048"]
    args += ["--speculative-config", '{"method":"dspark","num_speculative_tokens":5}']
    env = {name: os.environ[name] for name in ["PYTHONPATH"] if name in os.environ}
    try:
        head.up(
            head.recipe(engine="vllm", model=str(folder / "exl3"), plugin=True, args=args, env=env), served_name="m"
        )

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
        print(log[-6000:])
    assert "Graph capturing finished" in log and "sparkgap: Engram rows are read from" in log

"""The settings for long prompts, with real attention in six layers: 25 GiB of a GPU, and 8 GB of disk."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from sparkgap_vllm.synthetic import SIX_LAYERS, Form, write_checkpoint, write_engram
from tests.bed.head import CHECKOUT
from tests.plugin.checkpoints import with_disk_cache, with_plugin
from tests.plugin.comparison import TOLERANCE, row_errors

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.timeout(1800)]

FLAGS = ["--max-model-len", "32768", "--max-num-seqs", "4", "--max-num-batched-tokens", "2048"]
FLAGS += ["--long-prefill-token-threshold", "1024", "--kv-cache-dtype", "fp8", "--kv-cache-memory-bytes", "400M"]
FLAGS += ["--gpu-memory-utilization", "0.02", "--compilation-config.max_prefill_cudagraph_capture_tokens=24"]
FLAGS += ["--speculative-config", '{"method": "dspark", "num_speculative_tokens": 5}']
FLAGS += ["--kernel-config", '{"enable_jit_warmup":false,"enable_cutedsl_warmup":false}']


@pytest.fixture(scope="module")
def served(tmp_path_factory, plugin_metadata):
    """What two engines recorded, of which the second starts with the first one's files."""
    folder = tmp_path_factory.mktemp("prompts")  # The logs stay there.
    paths = [CHECKOUT / "src", CHECKOUT, plugin_metadata, *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    env |= {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "PYTHONUNBUFFERED": "1"}
    # These prompts take some 30 million reads of Engram's rows: minutes on a virtual disk.
    engram = Path(tempfile.mkdtemp(dir="/dev/shm"))
    model = with_plugin(
        folder / "model", engram=engram, tail_skip=True, in_place=True, unpack_dense=True, bulk_load=True
    )

    def record(name, runs):
        argv = [sys.executable, "-m", "tests.plugin.inside.prompts", folder / f"{name}.pt", runs, "--model", *model]
        with (log := folder / f"{name}.log").open("w") as file:
            argv += [*FLAGS, *with_disk_cache(folder / "kv" / name, 1)]
            done = subprocess.run(argv, env=env, stdout=file, stderr=file)
        assert done.returncode == 0, f"{log} ends:\n{log.read_text()[-12_000:]}"
        return torch.load(folder / f"{name}.pt")

    try:
        write_engram(engram, SIX_LAYERS, "cuda")
        write_checkpoint(folder / "model", SIX_LAYERS, Form.EXL3, device="cuda")
        torch.cuda.empty_cache()
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(record, "restarted", "after_restart")
            return record("first", "before_restart,in_place,drafter,tail_skip") | second.result()
    finally:
        for large in (engram, folder / "model", folder / "kv"):
            shutil.rmtree(large, ignore_errors=True)


def errors(found, exact):
    return row_errors(torch.stack(found["logits"]), torch.stack(exact["logits"]))


def test_a_hit_on_disk_after_a_restart_gives_the_logits_of_a_hit_in_memory(served):
    before, after = served["before_restart"], served["after_restart"]
    assert after["on disk"]["cached"] == before["in memory"]["cached"] == [448]
    assert errors(after["on disk"], before["in memory"]) == 0 < errors(after["faulty"], before["in memory"])
    assert after["long, on disk"]["cached"] == before["long, in memory"]["cached"] == [29_952]
    assert errors(after["long, on disk"], before["long, in memory"]) <= 2 * TOLERANCE


def test_a_damaged_block_is_computed_again_and_then_kept(served):
    before, after = served["before_restart"], served["after_restart"]
    cached = [after[name]["cached"][0] for name in ("damaged", "mended", "long, damaged", "long, mended")]
    assert cached == [0, 448, 0, 29_952]
    assert errors(after["damaged"], before["cold"]) == errors(after["mended"], before["in memory"]) == 0


def test_working_in_place_changes_logits_as_rounding_does_and_planted_faults_more(served):
    runs = served["in_place"]
    medians = {name: float(errors(run, runs["off"]).median()) for name, run in runs.items()}
    print(medians)
    assert 0 < medians["on"] <= TOLERANCE / 2 and not errors(runs["again"], runs["on"]).any()
    assert min(medians["streams overwritten too soon"], medians["output not rotated back"]) > TOLERANCE


def test_the_drafter_sees_the_same_prompt_without_the_rows_that_were_skipped(served):
    found, exact = served["drafter"]
    assert not exact[:-128].any() and exact[-128:].any(1).all()
    torch.testing.assert_close(found, exact, rtol=0.02, atol=0.01)


def test_the_tail_skip_changes_logits_no_more_than_a_second_run_does_and_too_short_a_tail_more(served):
    """Medians, since a near tie in a router sends a few positions to another expert."""
    runs = served["tail_skip"]
    on, off = runs["on"], runs["off"]
    sound, noise, wrong = (
        torch.cat([errors(runs[name][case], off[case]) for case in off]).median()
        for name in ("on", "off again", "faulty")
    )
    print(f"with the skip: {sound:.4f}; again without: {noise:.4f}; with a tail of one row: {wrong:.4f}")
    assert sound <= min(TOLERANCE, 1.5 * noise) and wrong > 2 * noise
    assert on["an image"]["late_rows"] == off["an image"]["late_rows"]
    assert sum(on["beside an image"]["late_rows"]) < sum(off["beside an image"]["late_rows"])

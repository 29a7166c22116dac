"""Times how long the GPU waits for Engram's rows before a six-token decode step in vLLM, beside the reads alone.

    python -m benchmarks.engram_step FOLDER

It needs a GPU, vLLM 0.36.0 and this package installed together, and 8 GB free under FOLDER, on a local disk. The model
has six layers and DSpark. One rank reads both halves of each token's rows, twice as many as a Spark of two would.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from sparkgap_vllm.engram.aio import Queue
from sparkgap_vllm.engram.reader import Reader
from sparkgap_vllm.synthetic import SIX_LAYERS, Form, write_checkpoint, write_engram

DRAFTS, STEPS = 5, 300
NEEDED_BYTES = 8e9
LONGER_STEP_CYCLES = 10_000_000  # about 5 ms


def boot(folder: Path) -> Any:
    from vllm import LLM

    write_checkpoint(folder / "model", SIX_LAYERS, Form.EXL3, device="cuda")
    write_engram(folder / "engram", SIX_LAYERS, "cuda")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the clocks are in the engine's process
    return LLM(
        str(folder / "model"),
        load_format="sparkgap",
        model_loader_extra_config={"engram": str(folder / "engram")},
        speculative_config={"method": "dspark", "num_speculative_tokens": DRAFTS},
        language_model_only=True,
        max_model_len=8192,
        max_num_seqs=1,
        max_num_batched_tokens=256,
        kv_cache_memory_bytes=2**29,
        gpu_memory_utilization=0.02,  # With a fixed cache size, this is only the least that must be free.
        kernel_config={"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
    )


def clocked(work: Callable[..., Any], times_ms: list[float]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        began = time.perf_counter()
        result = work(*args)
        times_ms.append(1e3 * (time.perf_counter() - began))
        return result

    return run


def clocked_on_gpu(work: Callable[..., None], times_ms: list[float]) -> Callable[..., None]:
    """The step before is made longer, as forty layers would make it: the host gets here while the GPU is busy."""

    def run(*args: Any) -> None:
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(LONGER_STEP_CYCLES)
        began.record(stream := torch.cuda.current_stream())
        work(*args)
        ended.record(stream)
        ended.synchronize()
        times_ms.append(began.elapsed_time(ended))

    return run


def measure(folder: Path) -> dict[str, list[float]]:
    """Each figure's quartiles."""
    from vllm import SamplingParams

    from sparkgap_vllm.adapter.v41.staging import Staging

    waits: list[float] = []
    reader: list[float] = []
    reads: list[float] = []
    with patch.object(Staging, "stage", clocked_on_gpu(Staging.stage, waits)):
        engine = boot(folder)
    with (
        patch.object(Reader, "read", clocked(Reader.read, reader)),
        patch.object(Queue, "run", clocked(Queue.run, reads)),
    ):
        sampling = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True)
        engine.generate({"prompt_token_ids": list(range(1000, 1020))}, sampling, use_tqdm=False)
    steps = list(zip(waits[-len(reads) :], reader, reads, strict=True))[1:]  # The first is the prompt's.
    return {
        "reads_ms": statistics.quantiles(disk for _, _, disk in steps),
        "added_ms": statistics.quantiles(wait - disk for wait, _, disk in steps),
        "added_by_reader_ms": statistics.quantiles(reading - disk for _, reading, disk in steps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if not (torch.cuda.is_available() and find_spec("vllm")):
        parser.error("this needs an NVIDIA GPU, a CUDA build of torch and vLLM.")
    if not options.folder.is_dir() or shutil.disk_usage(options.folder).free < NEEDED_BYTES:
        parser.error(f"FOLDER must be a folder with {NEEDED_BYTES / 1e9:.0f} GB free.")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        print(json.dumps(measure(Path(folder))), flush=True)


if __name__ == "__main__":
    main()

"""Serves one Spark's whole share of DeepSeek-V4.1-Flash on one H200, with the plugin's levers off and then on.

    python -m benchmarks.whole_rank TOKENIZER.json [--json] [--set NAME=VALUE]

It runs the catalog's recipe deepseek-v4.1-flash-vllm through `sparkgap up`, with its own flags and variables, on one
rank. It needs V4.1's tokenizer, a GPU with 125 GiB to itself, vLLM 0.36.0 on the PATH and 24 GB under --folder, and
takes 10 to 15 minutes. The weights are random (see whole_rank_model.py), so the replies and the drafts are scripted
from real text (see scripted.py). The default folder is in memory, so that the figures do not depend on a disk.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import gb10, whole_rank_model
from benchmarks.v41_on_one_gpu import output
from benchmarks.whole_rank_memory import fill_memory, first_requests
from benchmarks.whole_rank_server import serving, write_recipe
from benchmarks.whole_rank_speed import KINDS, Timer
from benchmarks.whole_rank_text import Texts
from tests.plugin.one_gpu import late_kernels

NEEDED_BYTES = 24e9
OFF = [
    "engram_overlap=false",
    "engram_threads=1",
    "engram_cache_mib=0",
    "engram_repack=false",
    "fused_decode=false",
    "markov_screen=false",
    "confident_drafts=false",
    "copy_drafts=0",
    "unpack_dense=false",
    "tail_skip=false",
    "in_place=false",
    "step_tokens=4096",
    "full_steps=false",
    "disk_cache=0",
    "fast_start=false",
]
ON = ["disk_cache=16"]  # The others are on by default.
RESENT_TOKENS, COUNTED_TOKENS = 100_000, 131_072

Figures = Iterator[tuple[str, Any]]


def levers_off(recipe: Path, settings: Sequence[str], options: argparse.Namespace) -> Figures:
    with serving(recipe, [*settings, *OFF], options.log) as server:
        yield "ready_s", server.ready_s
        yield from Timer(server, Texts(options.tokenizer)).everything()


def levers_on(recipe: Path, settings: Sequence[str], options: argparse.Namespace) -> Figures:
    """The memory is measured after the restart, in a process that was never traced."""
    with serving(recipe, [*ON, *settings], options.log) as server:
        yield "first_ready_s", server.ready_s
        yield from (timer := Timer(server, texts := Texts(options.tokenizer))).everything()
        cold = timer.prompt(prompt := texts.unseen(RESENT_TOKENS))
        server = server.restarted()
        yield "ready_s", server.ready_s
        idle = server.memory_bytes()
        yield from first_requests(server)
        yield "after_restart", {"cold": cold, "again": Timer(server, texts).prompt(prompt)}
        yield from fill_memory(server, idle, options.prompt_tokens)
        yield "late_kernels", late_kernels(output("logs"))
        yield "restarts", json.loads(output("status", "--json"))["restarts"]


def reads_per_token(tokenizer: Path) -> dict[str, float]:
    """Of the worse of two ranks, on tables of the real size."""
    from benchmarks import engram_reads  # It imports vLLM.

    reads = engram_reads.reads_per_token(Texts(tokenizer).unseen(COUNTED_TOKENS), tokenizer)
    return {levers: max(ranks) for levers, ranks in reads.items()}


def summary(off: dict[str, Any], on: dict[str, Any], weights: gb10.Weights, gpu: gb10.Gpu) -> Figures:
    def projected(run: dict[str, Any], kind: str) -> int:
        if kind == "prefill":
            return round(gb10.prefill_tok_s(weights, gpu, run[kind], skips_tails=run is on))
        return round(gb10.decode_tok_s(weights, gpu, run[kind], levers_on=run is on))

    yield (
        "work",
        [
            {"kind": kind, "off_tok_s": off[kind]["tok_s"], "on_tok_s": on[kind]["tok_s"]}
            | {name: on[kind].get(name) for name in ("live_rows", "distinct_experts")}
            | {"gb10_off_tok_s": projected(off, kind), "gb10_tok_s": projected(on, kind)}
            for kind in (*KINDS, "prefill")
        ],
    )
    yield "gb10_error", gb10.against_published(weights, gpu, off["prose"]["kernels_ms"])


def measure(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    def kept(figures: Figures, prefix: str = "") -> dict[str, Any]:
        found = {}
        for name, value in figures:
            found[name] = value
            print(f"{prefix}{name}: {json.dumps(value)}", file=sys.stderr if options.json else sys.stdout, flush=True)
        return found

    # In other processes, so that this one holds none of the GPU's memory.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        reads = pool.submit(reads_per_token, options.tokenizer)
        weights, gpu = pool.submit(whole_rank_model.write_and_weigh, folder, options.experts).result()
        result = kept(iter([("weights", vars(weights)), ("gpu", vars(gpu))]))
        recipe = write_recipe(folder)
        for name, run in {"off": levers_off, "on": levers_on}.items():
            if options.only in (None, name):
                result[name] = kept(run(recipe, options.set, options), f"{name} ")
        result |= kept(iter([("engram_reads_per_token", reads.result()["on"]), ("engram_reads", reads.result())]))
    return result if options.only else result | kept(summary(result["off"], result["on"], weights, gpu))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer", type=Path, metavar="TOKENIZER.json")
    parser.add_argument("--folder", type=Path, default=Path("/dev/shm"), help="where the model and its tables go")
    parser.add_argument("--json", action="store_true", help="print one JSON object at the end")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting of the recipe")
    parser.add_argument("--only", choices=("off", "on"), help="one of the two runs")
    parser.add_argument("--prompt-tokens", type=int, default=1_000_000, help="the long prompt's length")
    parser.add_argument("--experts", type=int, choices=(32, 384), default=384, help="32 fit a GPU with 40 GiB")
    parser.add_argument("--log", type=Path, help="where to keep vLLM's log")
    options = parser.parse_args()
    if not (shutil.which("nvidia-smi") and shutil.which("vllm")):
        parser.error("this needs an NVIDIA GPU and `vllm` on the PATH.")
    if not options.tokenizer.is_file():
        parser.error(f"{options.tokenizer} is not a file. Give the tokenizer.json of DeepSeek-V4.1.")
    if not options.folder.is_dir() or shutil.disk_usage(options.folder).free < NEEDED_BYTES:
        parser.error(f"--folder must be a folder with {NEEDED_BYTES / 1e9:.0f} GB free.")
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as folder:
        os.environ["SPARKGAP_HOME"] = f"{folder}/home"
        result = measure(Path(folder), options)
    if options.json:
        print(json.dumps(result))


if __name__ == "__main__":
    main()

"""Serves one Spark's whole share of DeepSeek-V4.1-Flash on one H200, through `sparkgap up`, and measures it.

    python -m benchmarks.whole_rank [FOLDER] [--json] [--set NAME=VALUE]

It runs the catalog's recipe deepseek-v4.1-flash-vllm with its own flags and variables, on one rank. It needs a GPU with
125 GiB to itself, vLLM 0.36.0 on the PATH and 12 GB under FOLDER, and takes about four minutes. The weights are random
(see whole_rank_model.py), so no draft is accepted and each token is one step. Engram is read from FOLDER; the default
is in memory, so that the figures do not depend on a disk.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import string
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any, Self

import psutil
import tomlkit

from benchmarks import whole_rank_model
from benchmarks.serving import Engine
from benchmarks.v41_on_one_gpu import fetch, output
from sparkgap.measure.verify.images import with_picture
from tests.plugin.one_gpu import late_kernels, recipe_for_one_gpu

GIB = 2**30
NEEDED_BYTES = 12e9
FIRST_PROMPTS, STREAMS, PREFILLS = (20, 50, 300, 3000), (1, 4), (8192, 32768)
STEPS, ROUNDS = 64, 3
SAMPLE_S = 0.5

Figures = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Server:
    gateway: Engine  # what clients see
    engine: Engine  # vLLM's own port, for the probe and for timings
    launch: Sequence[str]  # the recipe and its settings, as words of a command
    settings: Mapping[str, Any]
    processes: Sequence[int]  # with their descendants, all that sparkgap keeps running

    def memory_bytes(self) -> tuple[int, int]:
        """The GPU's and the host's, which on a Spark come out of one pool. Shared pages count once."""
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
        tops = [psutil.Process(pid) for pid in self.processes]
        family = {process for top in tops for process in (top, *top.children(recursive=True))}
        return int(subprocess.check_output(query)) * 2**20, sum(each.memory_full_info().pss for each in family)


class PeakMemory:
    """Samples the server's memory in the background."""

    def __init__(self, server: Server) -> None:
        self._server, self._done, self._pool = server, threading.Event(), ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        self.peak = self._pool.submit(self._watch)
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._pool.shutdown()

    def _watch(self) -> tuple[int, int]:
        samples = []
        while not self._done.wait(SAMPLE_S):
            samples.append(self._server.memory_bytes())
        return max([*samples, self._server.memory_bytes()], key=sum)


def seconds(work: Callable[..., object], *args: object) -> float:
    began = time.monotonic()
    work(*args)
    return time.monotonic() - began


def text(tokens: int) -> str:
    """The model's tokenizer makes a token of each character."""
    return "".join(random.choices(string.ascii_letters + string.digits + string.punctuation + " " * 16, k=tokens))


def token_ids(streams: int, tokens: int) -> list[list[int]]:
    """From the whole vocabulary, so that no Engram row comes twice."""
    return [random.choices(range(1000, 100_000), k=tokens) for _ in range(streams)]


def first_requests(server: Server) -> Figures:
    times = {tokens: round(seconds(server.gateway.complete, text(tokens), 4), 3) for tokens in FIRST_PROMPTS}
    yield "first_requests_s", times
    yield "slowest_first_request_s", max(times.values())


def fill_memory(server: Server, idle: tuple[int, int], prompt_tokens: int) -> Figures:
    """The long prompt, then four streams, then an image, all through the gateway."""
    gateway = server.gateway
    with PeakMemory(server) as watch:
        began = time.monotonic()
        yield "prompt_tokens", gateway.complete(text(prompt_tokens), 16)["usage"]["prompt_tokens"]
        yield "prompt_s", round(time.monotonic() - began, 1)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(gateway.complete, [text(3000) for _ in range(4)], [STEPS] * 4))
        picture = {"model": gateway.model, "messages": with_picture("red", "?"), "max_tokens": 16}
        fetch(f"{gateway.url}/v1/chat/completions", picture)
    peak = watch.peak.result()
    plan = json.loads(output("check", *server.launch, "--json"))["memory"]
    sizes = {"idle": sum(idle), "idle_host": idle[1], "peak": sum(peak), "peak_host": peak[1]}
    sizes["hopper_only"] = int(server.engine.probe("hopper_only_bytes"))
    sizes["planned"] = plan["weights_bytes_per_rank"] + plan["kv_bytes"] + plan["workspace_bytes"]
    # The plan is for a prompt as long as the context.
    sizes["planned"] -= 1024 * server.settings["prompt_kib"] * (plan["context"] - prompt_tokens)
    yield "memory", {f"{name}_gib": round(size / GIB, 2) for name, size in sizes.items()}


def speeds(server: Server) -> Figures:
    """All clock times come first, since a process that has been traced stays a little slower."""
    engine = server.engine

    def step_ms(streams: int) -> tuple[float, float]:
        first, more = (seconds(engine.complete, token_ids(streams, 16), tokens) for tokens in (1, 1 + 2 * STEPS))
        return 1e3 * (more - first) / (2 * STEPS), float(engine.probe("distinct_experts", str(streams)))

    decode, prefill = [], []
    for streams in STREAMS:
        times, experts = zip(*(step_ms(streams) for _ in range(ROUNDS)), strict=True)
        wall_ms, distinct = round(median(times), 2), round(mean(experts), 1)
        decode.append({"streams": streams, "wall_ms": wall_ms, "distinct_experts": distinct})
    for tokens in PREFILLS:
        took = median(seconds(engine.complete, token_ids(1, tokens), 1) for _ in range(ROUNDS))
        prefill.append({"tokens": tokens, "tok_s": round(tokens / took)})
    for each in decode:
        first, more = (engine.gpu_busy_ms(each["streams"], 16, tokens) for tokens in (1, 1 + STEPS))
        each["gpu_ms"] = round((more - first) / STEPS, 2)
    yield "decode", decode
    yield "prefill", [each | {"gpu_ms": round(engine.gpu_busy_ms(1, each["tokens"], 1))} for each in prefill]


def measure(server: Server, prompt_tokens: int) -> Figures:
    idle = server.memory_bytes()
    yield from first_requests(server)
    yield from fill_memory(server, idle, prompt_tokens)
    yield from speeds(server)
    yield "late_kernels", late_kernels(output("logs"))
    yield "restarts", json.loads(output("status", "--json"))["restarts"]


def write_recipe(folder: Path, experts: int) -> Path:
    config = whole_rank_model.SHARE | {"n_routed_experts": experts, "dspark_n_routed_experts": min(experts, 128)}
    # In a process of its own, so that this one holds none of the GPU's memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(whole_rank_model.write, folder, config, "cuda").result()
    probe = "--worker-extension-cls", "benchmarks.whole_rank_probe.Probe"
    recipe = recipe_for_one_gpu(folder / "model", folder / "engram", *probe)
    recipe["env"]["VLLM_SERVER_DEV_MODE"] = "1"  # for the probe
    (path := folder / "whole-rank.toml").write_text(tomlkit.dumps(recipe))
    return path


def serve(launch: Sequence[str], prompt_tokens: int, log: Path | None) -> Figures:
    try:
        began = time.monotonic()
        status = json.loads(output("up", *launch, "--json"))
        yield "ready_s", round(time.monotonic() - began)
        dry_run = json.loads(output("up", *launch, "--dry-run", "--json"))
        argv = dry_run["ranks"][0]["argv"]
        gateway = Engine(status["endpoint"].removesuffix("/v1"), status["model"])
        engine = Engine(f"http://127.0.0.1:{argv[argv.index('--port') + 1]}", status["model"])
        processes = [status["supervisor_pid"], status["ranks"][0]["pid"], status["ranks"][0]["guard_pid"]]
        yield from measure(Server(gateway, engine, launch, dry_run["settings"], processes), prompt_tokens)
    finally:
        if log:
            log.write_text(output("logs"))
        output("down")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER", nargs="?", default=Path("/dev/shm"))
    parser.add_argument("--json", action="store_true", help="print one JSON object at the end")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting of the recipe")
    parser.add_argument("--prompt-tokens", type=int, default=1_000_000, help="the long prompt's length")
    parser.add_argument("--experts", type=int, choices=(32, 384), default=384, help="32 fit a GPU with 40 GiB")
    parser.add_argument("--log", type=Path, help="where to keep vLLM's log")
    options = parser.parse_args()
    if not (shutil.which("nvidia-smi") and shutil.which("vllm")):
        parser.error("this needs an NVIDIA GPU and `vllm` on the PATH.")
    if not options.folder.is_dir() or shutil.disk_usage(options.folder).free < NEEDED_BYTES:
        parser.error(f"FOLDER must be a folder with {NEEDED_BYTES / 1e9:.0f} GB free.")
    result = {}
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as folder, tempfile.TemporaryDirectory() as home:
        os.environ["SPARKGAP_HOME"] = home
        launch = [str(write_recipe(Path(folder), options.experts)), *(f"--set={each}" for each in options.set)]
        for name, value in serve(launch, options.prompt_tokens, options.log):
            result[name] = value
            print(f"{name}: {json.dumps(value)}", file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps(result))


if __name__ == "__main__":
    main()

"""The server of whole_rank.py: its recipe, its start and stop, and its memory."""

import contextlib
import json
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import tomlkit

from benchmarks.serving import Engine
from benchmarks.v41_on_one_gpu import engine_url, output
from tests.plugin.one_gpu import recipe_for_one_gpu


@dataclass(frozen=True)
class Server:
    gateway: Engine  # what clients see
    engine: Engine  # vLLM's own socket, for the probe and for timings
    launch: Sequence[str]  # the recipe and its settings, as words of a command
    processes: Sequence[int]  # with their descendants, all that sparkgap keeps running
    ready_s: int

    @classmethod
    def after(cls, launch: Sequence[str], *command: str) -> Self:
        ready_s = seconds(output, *command)
        status = json.loads(output("status", "--json"))
        gateway = Engine(status["endpoint"].removesuffix("/v1"), status["model"])
        processes = [status["supervisor_pid"], status["ranks"][0]["pid"], status["ranks"][0]["guard_pid"]]
        return cls(gateway, Engine(engine_url(), status["model"]), launch, processes, round(ready_s))

    def restarted(self) -> Self:
        return self.after(self.launch, "restart")

    def memory_bytes(self) -> tuple[int, int]:
        """The GPU's and the host's, which on a Spark come out of one pool. Shared pages count once."""
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
        tops = [psutil.Process(pid) for pid in self.processes]
        family = {process for top in tops for process in (top, *top.children(recursive=True))}
        return int(subprocess.check_output(query)) * 2**20, sum(each.memory_full_info().pss for each in family)


def seconds(work: Callable[..., object], *args: object) -> float:
    began = time.monotonic()
    work(*args)
    return time.monotonic() - began


def write_recipe(folder: Path) -> Path:
    probe = "--worker-extension-cls", "benchmarks.whole_rank_probe.Probe"
    recipe = recipe_for_one_gpu(folder / "model", folder / "engram", *probe)
    recipe["env"]["VLLM_SERVER_DEV_MODE"] = "1"  # for the probe
    (path := folder / "whole-rank.toml").write_text(tomlkit.dumps(recipe))
    return path


@contextlib.contextmanager
def serving(recipe: Path, settings: Sequence[str], log: Path | None) -> Iterator[Server]:
    launch = [str(recipe), *(f"--set={each}" for each in settings)]
    try:
        output("prepare", *launch)
        yield Server.after(launch, "up", *launch)
    finally:
        if log:
            with log.open("a") as file:
                file.write(output("logs"))
        output("down")

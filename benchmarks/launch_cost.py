"""What sparkgap adds to a launch, beside starting the same ranks by hand over SSH.

Run it as root from the checkout: python -m benchmarks.launch_cost
The hosts are network namespaces with real sshd. The engine is the tests' stand-in, which boots at once, so that the
launcher's cost is not lost in an engine's spread.
"""

import argparse
import contextlib
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from sparkgap.node import processes
from tests.bed import hosts
from tests.bed.head import Head


def timed(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def by_hand(bed: hosts.Bed, head: Head, argvs: list[list[str]]) -> float:
    """All ranks at once, then a request every 10 ms until one is answered."""
    began, launches = time.monotonic(), []
    for host, argv in zip(bed.hosts, argvs, strict=True):
        line = f"setsid {shlex.join(argv)} >/dev/null 2>&1 </dev/null & echo $!"
        way = ["sh", "-c"] if host is bed.hosts[0] else ["ssh", host.name]
        launches.append(subprocess.Popen([*bed.hosts[0].enter, *way, line], env=head.env, stdout=subprocess.PIPE))
    pids = [int(launch.communicate()[0]) for launch in launches]
    direct = Head(head.folder)
    direct.url = f"http://127.0.0.1:{argvs[0][argvs[0].index('--port') + 1]}"
    with bed.on_head():
        while True:
            with contextlib.suppress(OSError):
                if direct.http("/v1/chat/completions", {"model": "standin-model", "messages": []})[0] == 200:
                    break
            time.sleep(0.01)
    elapsed = time.monotonic() - began
    for pid in pids:
        processes.send(pid, signal.SIGKILL)
    return elapsed


def model_in(folder: Path) -> str:
    (model := folder / "model").mkdir()
    for shard in range(48):
        (model / f"model-{shard:05}.safetensors").write_bytes(bytes(1024))
    return str(model)


def launches(count: int, rounds: int) -> tuple[list[float], list[float]]:
    with tempfile.TemporaryDirectory() as name, hosts.Bed(Path(name, "bed"), count, private=[name]) as bed:
        head = bed.head(Path(name, "head"))
        recipe = head.standin_recipe("{model}", required_nodes=count, model=model_in(Path(name)))
        head.run("up", recipe)  # prepares it
        head.run("down")
        argvs = [rank["argv"] for rank in head.json("up", recipe, "--dry-run")["ranks"]]
        manual, ours = [], []
        for _ in range(rounds):
            manual.append(by_hand(bed, head, argvs))
            bed.assert_nothing_runs()
            ours.append(timed(partial(head.run, "up", recipe)))
            head.run("down")
            bed.assert_nothing_runs()  # so no round inherits an SSH connection
    return manual, ours


def dry_runs(rounds: int) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        head = Head(name)
        recipe = head.recipe(
            engine="vllm", required_nodes=2, model=model_in(Path(name)), docker_image="vllm/vllm-openai"
        )
        return [timed(partial(head.run, "up", recipe, "--dry-run", "--sparks", 2)) for _ in range(rounds)]


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    if reason := hosts.why_not():
        sys.exit(reason)
    medians = {}
    for count in (2, 4):
        manual, ours = launches(count, rounds)
        medians[count] = statistics.median(ours)
        added = medians[count] - statistics.median(manual)
        print(f"{count} hosts: by hand {spread(manual)}; sparkgap up {spread(ours)}; added {added:.2f} s")
    print(f"four hosts over two: {medians[4] / medians[2]:.2f} x")
    print(f"dry run for two Sparks: {spread(dry_runs(rounds))}")


if __name__ == "__main__":
    main()

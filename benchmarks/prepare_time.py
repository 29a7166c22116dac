"""How long two hosts take to get a model, beside the download alone and beside a download followed by rsync.

Run it as root from the checkout: python -m benchmarks.prepare_time
The hosts are network namespaces with real sshd, joined by two rails. The hub is the tests' stand-in, with one rate
limit for all its connections. The peers download with `huggingface_hub`, as the scripts that sparkgap replaces do.
"""

import argparse
import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.launch_cost import timed
from tests.bed import hosts, rails
from tests.bed.head import Head
from tests.bed.standin_hub import COMMIT, standin_hub

DOWNLOAD = "from huggingface_hub import snapshot_download; snapshot_download('org/model')"


def write_shards(folder: Path, count: int, total_bytes: int) -> dict[str, Path]:
    shards = {f"part-{index}.safetensors": folder / f"{count}-{total_bytes}-{index}" for index in range(count)}
    for path in shards.values():
        with path.open("wb") as file:
            while file.tell() < total_bytes // count:
                file.write(os.urandom(2**20))
    return shards


def peak_megabytes(bed: hosts.Bed, process: subprocess.Popen[str]) -> float:
    """The highest sum, over both hosts, of each process's own memory."""
    peak = 0
    while process.poll() is None:
        now = 0
        for pid in (pid for host in bed.hosts for pid in host.pids() if pid != os.getpid()):
            with contextlib.suppress(OSError):
                now += sum(map(int, re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())))
        peak = max(peak, now)
        time.sleep(0.25)
    assert process.returncode == 0, process.communicate()
    return peak * 1024 / 1e6


@contextlib.contextmanager
def bare(bed: hosts.Bed, folder: Path, hub_url: str) -> Iterator[tuple[Head, str]]:
    head = bed.head(folder / "head")
    head.env |= {"HF_ENDPOINT": hub_url, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.sync()
    yield (
        head,
        head.standin_recipe("{files}", required_nodes=2, inputs={"files": {"hub": "org/model", "revision": COMMIT}}),
    )
    for used in (head.folder, bed.hosts[1].home / ".cache"):
        shutil.rmtree(used, ignore_errors=True)


def one_round(bed: hosts.Bed, folder: Path, hub_url: str) -> dict[str, float]:
    with bare(bed, folder, hub_url) as (head, _):
        download = timed(
            lambda: subprocess.run([*head.prefix, sys.executable, "-c", DOWNLOAD], env=head.env, check=True)
        )
        rsync = ["rsync", "--archive", f"{head.folder}/hub", "worker1:.cache/"]
        copy = timed(lambda: subprocess.run([*head.prefix, *rsync], env=head.env, check=True))
    with bare(bed, folder, hub_url) as (head, recipe):
        ours, repeat = (timed(lambda: head.run("prepare", recipe)) for _ in range(2))
    return {
        "download alone": download,
        "download, then rsync": download + copy,
        "prepare": ours,
        "prepare again": repeat,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--megabytes-per-s", type=float, default=110, help="the hub's limit; 110 is a gigabit line")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    total = int(options.gigabytes * 1e9)
    with tempfile.TemporaryDirectory() as name, hosts.Bed(Path(name, "bed"), 2, private=[name]) as bed:
        rails.cable_twins(bed)
        with bed.on_head(), standin_hub(write_shards(folder := Path(name), options.shards, total)) as hub:
            hub.bytes_per_s = options.megabytes_per_s * 1e6
            rounds = [one_round(bed, folder, hub.url) for _ in range(options.rounds)]
            alone = statistics.median(each["download alone"] for each in rounds)
            for what in rounds[0]:
                times = [each[what] for each in rounds]
                spread = f"{min(times):.1f} to {max(times):.1f}"
                print(
                    f"{what:21} {statistics.median(times):5.1f} s ({spread})  {statistics.median(times) / alone:.2f} x"
                )
            for size in (total // 16, total):
                hub.publish("org/model", write_shards(folder, 1, size))
                with bare(bed, folder, hub.url) as (head, recipe):
                    peak = peak_megabytes(bed, head.spawn("prepare", recipe))
                print(f"peak memory on both hosts, one file of {size / 1e9:.2f} GB: {peak:.0f} MB")


if __name__ == "__main__":
    main()

"""Times the Engram reader for one of two ranks, beside the disk's own random reads in the same run.

    python -m benchmarks.engram FOLDER [--gb 16] [--threads 4] [--json]

It writes tables of that size, in the original layout, under FOLDER, and removes them again. The disk's limit
is measured by fio.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from sparkgap_vllm.checkpoint.direct import DirectFile
from sparkgap_vllm.checkpoint.shards import Stored
from sparkgap_vllm.engram.reader import Reader
from sparkgap_vllm.engram.tables import Table, columns_of, share_of

TABLES, COLUMNS, VALUE_BYTES, SCALE_BYTES = 2, 12, 256, 8
HEADER_BYTES = 664  # as in the original shards, so that rows lie across sectors
STEP_TOKENS, STEPS = 6, 100
CHUNK_TOKENS, CHUNKS = 2048, 2
ROUNDS, FIO_SECONDS = 5, 2

random = np.random.default_rng()


def write_table(path: Path, rows: int) -> Table:
    noise = random.bytes(2**26)
    with path.open("wb") as file:
        while file.tell() < HEADER_BYTES + rows * (VALUE_BYTES + SCALE_BYTES):
            file.write(noise)
        file.flush()
        os.fsync(file.fileno())
    (direct := DirectFile(path)).drop_cache()
    values = Stored(direct, HEADER_BYTES, torch.uint8, (rows, VALUE_BYTES))
    return Table(0, values, Stored(direct, HEADER_BYTES + values.nbytes, torch.uint8, (rows, SCALE_BYTES)))


def seconds(work: Callable[..., object], *args: object) -> float:
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


class Bench:
    def __init__(self, tables: list[Table], threads: int) -> None:
        self.files, self.height = [table.values.file for table in tables], tables[0].values.shape[0] // COLUMNS
        self.columns = [columns_of(table, [self.height] * COLUMNS, share_of(0, 1)) for table in tables]
        self.reader = Reader(self.columns, CHUNK_TOKENS, cache_mib=0, threads=threads)
        self.out = np.zeros((CHUNK_TOKENS, COLUMNS, self.reader.row_bytes), np.uint8)

    def rows(self, tokens: int) -> np.ndarray:
        """[tables, tokens, columns], of which hardly any comes twice."""
        return random.integers(self.height, size=(TABLES, tokens, COLUMNS)) + self.height * np.arange(COLUMNS)

    def read(self, rows: np.ndarray) -> None:
        for table, of_table in enumerate(rows):
            self.reader.read(table, of_table, self.out[: len(of_table)])

    def decode(self) -> dict[str, float]:
        """A step waits for its first table's rows at most, since the second's have thirteen layers in which to come."""
        times = [seconds(self.read, self.rows(STEP_TOKENS)[:1]) for _ in range(STEPS)]
        return {"first_table_of_a_step_ms": 1e3 * statistics.median(times)}

    def disk_limit(self) -> float:
        """Reads a second of one sector: the best of one submitting thread, and one for each of up to four cores."""
        names = ":".join(str(file.path).replace(":", r"\:") for file in self.files)
        job = ["--name=limit", f"--filename={names}", "--readonly", "--rw=randread", f"--bs={self.files[0].sector}"]
        job += ["--direct=1", "--ioengine=libaio", "--iodepth=256", "--iodepth_batch_submit=32", "--norandommap"]
        job += ["--iodepth_batch_complete_max=256", "--randrepeat=0", "--gtod_reduce=1", "--group_reporting"]
        job += [f"--runtime={FIO_SECONDS}", "--time_based", "--output-format=json"]
        counts = {1, min(4, len(os.sched_getaffinity(0)))}
        reports = [subprocess.check_output(["fio", *job, f"--numjobs={threads}"]) for threads in counts]
        return max(json.loads(report)["jobs"][0]["read"]["iops"] for report in reports)

    def prefill(self) -> dict[str, float]:
        chunks, before = [self.rows(CHUNK_TOKENS) for _ in range(CHUNKS)], self.reader.counters()["reads"]
        taken = sum(seconds(self.read, chunk) for chunk in chunks)
        rate, limit = (self.reader.counters()["reads"] - before) / taken, self.disk_limit()
        for table, of_table in enumerate(chunk := self.rows(CHUNK_TOKENS)):
            self.reader.expect(table, of_table)
        time.sleep(2 * taken / CHUNKS)  # the GPU's part of a step
        return {
            "reads_per_s": rate,
            "disk_reads_per_s": limit,
            "share_of_disk": rate / limit,
            "cold_chunk_ms": 1e3 * taken / CHUNKS,
            "chunk_read_ahead_ms": 1e3 * seconds(self.read, chunk),
        }


def measure(folder: Path, gb: float, threads: int) -> dict[str, dict[str, float]]:
    height = round(gb * 1e9 / TABLES / (VALUE_BYTES + SCALE_BYTES))
    bench = Bench([write_table(folder / f"table-{index}", height) for index in range(TABLES)], threads)
    if not bench.reader.is_direct:
        sys.exit(f"{folder.parent} has no direct I/O. Name a folder on a local disk.")
    rounds = [bench.decode() | bench.prefill() for _ in range(ROUNDS)]
    samples = {name: [each[name] for each in rounds] for name in rounds[0]}
    return {name: {"median": statistics.median(v), "min": min(v), "max": max(v)} for name, v in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="on the disk to measure")
    parser.add_argument("--gb", type=float, default=16, help="the tables' size")
    parser.add_argument("--threads", type=int, default=4, choices=range(1, 17), metavar="N", help="that read")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not shutil.which("fio"):
        parser.error("fio is missing. Install it, with `apt install fio`.")
    if not options.folder.is_dir() or not 0.1 <= options.gb < shutil.disk_usage(options.folder).free / 1e9 - 1:
        parser.error("--gb must be at least 0.1, and FOLDER a folder with room for that.")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        results = measure(Path(folder), options.gb, options.threads)
    lines = (f"{name:24}{r['median']:12,.2f}  ({r['min']:,.2f} to {r['max']:,.2f})" for name, r in results.items())
    print(json.dumps(results, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()

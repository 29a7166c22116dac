"""Times the Engram reader for one of two ranks, beside the disk's own random reads in the same run.

    python -m benchmarks.engram FOLDER [--gb 16] [--json]

It writes tables of that size under FOLDER, and removes them again. The disk's limit is measured by fio.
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

from sparkgap_vllm.checkpoint.direct import DirectFile, aligned_bytes
from sparkgap_vllm.checkpoint.shards import Stored
from sparkgap_vllm.engram.aio import Queue
from sparkgap_vllm.engram.reader import Reader
from sparkgap_vllm.engram.tables import Table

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
    def __init__(self, tables: list[Table]) -> None:
        self.files, self.height = [table.values.file for table in tables], tables[0].values.shape[0]
        self.reader = Reader(tables, [range(self.height)] * TABLES)
        self.out = np.zeros((CHUNK_TOKENS, TABLES, COLUMNS, self.reader.row_bytes), np.uint8)

    def rows(self, tokens: int) -> np.ndarray:
        return random.integers(self.height, size=(tokens, TABLES, COLUMNS), dtype=np.int32)

    def read(self, rows: np.ndarray) -> None:
        self.reader.read(rows, self.out[: len(rows)])

    def decode(self) -> dict[str, float]:
        """In turns with as many bare reads of one sector, whose requests are made outside the clock."""
        count, sector = 2 * STEP_TOKENS * TABLES * COLUMNS, self.files[0].sector
        queue, buffer = Queue(count), aligned_bytes(count * sector)
        queue.requests["address"], queue.requests["size"] = buffer.ctypes.data + sector * np.arange(count), sector
        queue.requests["descriptor"] = np.repeat([file.descriptor for file in self.files], count // TABLES)
        ours, bare = [], []
        for _ in range(STEPS):
            queue.requests["offset"] = sector * random.integers(self.height * VALUE_BYTES // sector, size=count)
            bare.append(seconds(queue.run, count))
            ours.append(seconds(self.read, self.rows(STEP_TOKENS)))
        step_ms, bare_ms = 1e3 * statistics.median(ours), 1e3 * statistics.median(bare)
        return {"step_ms": step_ms, "bare_reads_ms": bare_ms, "added_ms": step_ms - bare_ms}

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
        chunks, before = [self.rows(CHUNK_TOKENS) for _ in range(CHUNKS)], self.reader.reads
        taken = sum(seconds(self.read, chunk) for chunk in chunks)
        rate, limit = (self.reader.reads - before) / taken, self.disk_limit()
        self.reader.expect(chunk := self.rows(CHUNK_TOKENS))
        time.sleep(2 * taken / CHUNKS)  # the GPU's part of a step
        return {
            "tokens_per_s": CHUNKS * CHUNK_TOKENS / taken,
            "reads_per_s": rate,
            "disk_reads_per_s": limit,
            "share_of_disk": rate / limit,
            "cold_chunk_ms": 1e3 * taken / CHUNKS,
            "chunk_read_ahead_ms": 1e3 * seconds(self.read, chunk),
        }

    def reads_per_repeated_row(self) -> float:
        before, rows = self.reader.reads, self.rows(CHUNK_TOKENS // 16)
        self.read(np.tile(rows, (16, 1, 1)))
        return (self.reader.reads - before) / rows.size


def measure(folder: Path, gb: float) -> dict[str, dict[str, float]]:
    height = round(gb * 1e9 / TABLES / (VALUE_BYTES + SCALE_BYTES))
    bench = Bench([write_table(folder / f"table-{index}", height) for index in range(TABLES)])
    if bench.reader.cached_files:
        sys.exit(f"{folder.parent} has no direct I/O. Name a folder on a local disk.")
    rounds = [bench.decode() | bench.prefill() for _ in range(ROUNDS)]
    samples = {name: [each[name] for each in rounds] for name in rounds[0]}
    samples["reads_per_repeated_row"] = [bench.reads_per_repeated_row()]
    return {name: {"median": statistics.median(v), "min": min(v), "max": max(v)} for name, v in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="on the disk to measure")
    parser.add_argument("--gb", type=float, default=16, help="the tables' size")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not shutil.which("fio"):
        parser.error("fio is missing. Install it, with `apt install fio`.")
    if not options.folder.is_dir() or not 0.1 <= options.gb < shutil.disk_usage(options.folder).free / 1e9 - 1:
        parser.error("--gb must be at least 0.1, and FOLDER a folder with room for that.")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        results = measure(Path(folder), options.gb)
    lines = (f"{name:24}{r['median']:12,.2f}  ({r['min']:,.2f} to {r['max']:,.2f})" for name, r in results.items())
    print(json.dumps(results, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()

"""Stored runs: one JSON file each, found again by path, by id, or as `bench` and `bench~1`."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.measure.results import FORMAT, AnyRun, BenchRun, Record, Reference
from sparkgap.node.disk import own_folder, write_whole

T = TypeVar("T")

MAX_FILE_BYTES = 16 * 2**20
NEWEST = re.compile(r"(bench|verify)(?:~(\d{1,6}))?")
RUNS: TypeAdapter[AnyRun] = TypeAdapter(Annotated[AnyRun, Field(discriminator="command")])
MAKE_ONE = "give a file written by `sparkgap bench --json` or `sparkgap verify --json`."


def write_record(path: Path, record: Record) -> None:
    try:
        write_whole(path, record.model_dump_json(indent=1) + "\n")
    except OSError as error:
        raise SparkgapError(f"Cannot write {path}: {error.strerror}.", fix="check its folder and the disk.") from None


def read_versioned(path: Path, shape: TypeAdapter[T], fix: str) -> T:
    data = _read_json(path, fix)
    version = data.get("format") if isinstance(data, dict) else None
    if not isinstance(version, int | float):
        raise UsageError(f"{path} is not a sparkgap result.", fix=fix)
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, and this release reads {FORMAT}.", fix="upgrade sparkgap.")
    try:
        return shape.validate_python(data)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"{path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.", fix=fix) from None


def _read_json(path: Path, fix: str) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB, too large for a result.", fix=fix)
        # Given bytes, json detects a BOM and the UTF-16 that PowerShell's redirection writes.
        return json.loads(data)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", fix=fix) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}.", fix=fix) from None


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def usual(cls) -> "Store":
        return cls(own_folder("state") / "results")

    def save(self, run: AnyRun) -> Path:
        path = self.folder / f"{run.id}.json"
        write_record(path, run)
        return path

    def history(self, command: str) -> Iterator[AnyRun]:
        """Newest first. A damaged file is passed over here; naming it gives the reason."""
        for path in sorted(self.folder.glob(f"{command}-*.json"), reverse=True):
            try:
                yield read_versioned(path, RUNS, MAKE_ONE)
            except UsageError:
                continue

    def stored(self, *, every: bool) -> list[AnyRun]:
        """Every run, or the newest of each command."""
        return [run for command in ("bench", "verify") for run in islice(self.history(command), None if every else 1)]

    def find(self, name: str) -> AnyRun:
        if newest := NEWEST.fullmatch(name):
            for steps_back, run in enumerate(self.history(newest[1])):
                if steps_back == int(newest[2] or 0):
                    return run
            raise UsageError(f"There is no stored run '{name}'.", fix=f"run `sparkgap {newest[1]}` to make one.")
        stored = {path.stem: path for path in self.folder.glob("*.json")}
        path = stored.get(name, Path(name))
        return read_versioned(path, RUNS, f"{MAKE_ONE} `sparkgap results --list` shows the stored runs.")

    def beside_last(self, run: BenchRun) -> BenchRun:
        """The run, with the figures of the last comparable one on the same machines."""
        for last in self.history("bench"):
            if isinstance(last, BenchRun) and _bench_identity(last) == _bench_identity(run):
                speeds = tuple(
                    Reference(label=label, tok_s=speed, source=last.id) for label, speed in last.speeds.items()
                )
                return run.model_copy(update={"last": speeds})
        return run


def _bench_identity(run: BenchRun) -> object:
    return run.setup.nodes or run.setup.url, run.setup.model, run.workload.reply_tokens

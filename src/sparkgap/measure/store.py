"""Stored runs: one JSON file each, found again by path, by id, or as `bench` and `bench~1`."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field, TypeAdapter

from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.core.store import Format
from sparkgap.measure.results import AnyRun, BenchRun, Record, Reference
from sparkgap.node.disk import own_folder

R = TypeVar("R", bound=Record)

MAX_FILE_BYTES = 16 * 2**20
NEWEST = re.compile(r"(bench|verify)(?:~(\d{1,6}))?")
RUNS: TypeAdapter[AnyRun] = TypeAdapter(Annotated[AnyRun, Field(discriminator="command")])
RESULT = Format[AnyRun]("a sparkgap result", RUNS.validate_python, most_bytes=MAX_FILE_BYTES)
MAKE_ONE = "give a file written by `sparkgap bench --json` or `sparkgap verify --json`."


def write_record(path: Path, kind: Format[R], record: R) -> None:
    try:
        kind.save(path, record)
    except OSError as error:
        raise SparkgapError(f"Cannot write {path}: {error.strerror}.", fix="check its folder and the disk.") from None


def read_record(path: Path, kind: Format[R], fix: str) -> R:
    """The user named this file, so whatever is wrong with it is a usage error."""
    try:
        if record := kind.load(path, fix):
            return record
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", fix=fix) from None
    except SparkgapError as error:
        raise UsageError(error.cause, fix=error.fix) from None
    raise UsageError(f"Cannot read {path}: No such file or directory.", fix=fix)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def usual(cls) -> "Store":
        return cls(own_folder("state") / "results")

    def save(self, run: AnyRun) -> Path:
        path = self.folder / f"{run.id}.json"
        write_record(path, RESULT, run)
        return path

    def history(self, command: str) -> Iterator[AnyRun]:
        """Newest first. A damaged file is passed over here; naming it gives the reason."""
        for path in sorted(self.folder.glob(f"{command}-*.json"), reverse=True):
            try:
                yield read_record(path, RESULT, MAKE_ONE)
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
        return read_record(path, RESULT, f"{MAKE_ONE} `sparkgap results --list` shows the stored runs.")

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

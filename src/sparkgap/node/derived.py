"""Folders that are made from other files. One counts as made only once its record, written last, lies beside it."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sparkgap.node import files
from sparkgap.node.arrival import settle
from sparkgap.node.disk import read_json, write_whole

# Smaller files are copied, so that a step can change or replace them.
LINK_FROM_BYTES = 32 * 2**20


def _record(folder: str) -> Path:
    return Path(f"{folder}.json")


def contents(folder: str) -> list[dict[str, Any]]:
    return list(read_json(_record(folder)).get("files", []))


def made(folders: list[str]) -> list[str]:
    return [folder for folder in folders if _is_made(folder)]


def _is_made(folder: str) -> bool:
    record = read_json(_record(folder))
    # A link's target is checked as the source that it is, and may have been fetched again since.
    own = [file for file in record.get("files", []) if not Path(folder, file["name"]).is_symlink()]
    return record.get("format") == 1 and os.path.isdir(folder) and not files.missing(folder, own)


def record(folder: str, listed: list[dict[str, Any]]) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_whole(_record(folder), json.dumps({"format": 1, "files": listed}))


def remove(folder: str) -> None:
    _record(folder).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def making(folder: str) -> Iterator[Path]:
    """An empty folder to fill, which then takes this one's place."""
    partial = Path(f"{folder}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            yield partial
            listed = [_settled(path, partial) for path in sorted(partial.rglob("*")) if path.is_file()]
            remove(folder)
            partial.rename(folder)
            record(folder, listed)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _settled(path: Path, folder: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        settle(file)
    found = path.stat()
    return {"name": str(path.relative_to(folder)), "size": found.st_size, "modified": int(found.st_mtime), "blob": ""}


def take_over(source: str, names: list[str], target: Path) -> None:
    """Give `target` these files of `source`, in place of any of the same names."""
    for name in names:
        original, path = Path(source, name), target / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if original.stat().st_size >= LINK_FROM_BYTES:
            path.symlink_to(original)
        else:
            shutil.copyfile(original, path)


def gather(folder: str, source: str, names: list[str], texts: dict[str, str]) -> None:
    with making(folder) as partial:
        take_over(source, names, partial)
        for name, text in texts.items():
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_text(text)

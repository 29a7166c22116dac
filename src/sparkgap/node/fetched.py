"""Marks the files that sparkgap puts into the hub cache, which other tools fill too.

A mark lies in the file's own repository, so it moves and is deleted with it. It is written before the file gets its
name, and holds the file's size and time: a file that someone has since edited or fetched again is no longer ours.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from sparkgap.node.disk import read_json, write_whole

FOLDER = "sparkgap-fetched"
FORMAT = 1


def _mark_path(repository: Path, path: Path) -> Path:
    return repository / FOLDER / f"file-{hashlib.sha256(bytes(path.relative_to(repository))).hexdigest()[:32]}.json"


def _mark(repository: Path, path: Path, found: os.stat_result) -> dict[str, Any]:
    name = str(path.relative_to(repository))
    return {"format": FORMAT, "path": name, "size": found.st_size, "modified_ns": found.st_mtime_ns}


def is_ours(repository: Path, path: Path) -> bool:
    try:
        return read_json(_mark_path(repository, path)) == _mark(repository, path, path.lstat())
    except OSError:
        return False


def has_changed(repository: Path, path: Path) -> bool:
    return os.path.exists(_mark_path(repository, path)) and os.path.exists(path) and not is_ours(repository, path)


def put_in_place(repository: Path, new: Path, path: Path) -> None:
    """Renames a blob or a link. It becomes ours, unless it takes the place of another tool's."""
    if not os.path.lexists(path) or is_ours(repository, path):
        # Without a mark the file is merely kept, so neither a power cut nor another user's folder does harm.
        with contextlib.suppress(PermissionError):
            write_whole(_mark_path(repository, path), json.dumps(_mark(repository, path, new.lstat())), durable=False)
    new.replace(path)


def stale_marks(repository: Path) -> dict[Path, Path]:
    """Returns the marks whose files are gone, each with the path that its file had."""
    found = {}
    for mark in (repository / FOLDER).glob("file-*.json"):
        with contextlib.suppress(OSError):
            stored = read_json(mark)
            if not stored:  # A power cut has emptied it.
                found[mark] = mark
            elif stored.get("format") == FORMAT and not os.path.lexists(path := repository / stored.get("path", "")):
                found[mark] = path
    return found

"""Which of a folder's files this machine has, whether they are right, and the taking in of others."""

import hashlib
import json
from pathlib import Path
from typing import Any, BinaryIO

from sparkgap.node import CallError
from sparkgap.node.disk import own_folder, read_json, write_whole
from sparkgap.node.partial import CHUNK_BYTES, has_hash, link_blob, open_partial, partial_of, target_of

HEX_DIGITS = 64

File = dict[str, Any]


def _fits(path: Path, file: File) -> bool:
    try:
        found = path.stat()
    except OSError:
        return False
    return bool(found.st_size == file["size"] and file["modified"] in (None, int(found.st_mtime)))


def missing(folder: str, files: list[File]) -> list[str]:
    """By size, and for a file that is not the hub's by its time too."""
    return [file["name"] for file in files if not _fits(Path(folder, file["name"]), file)]


def holding(folder: str, files: list[File]) -> dict[str, Any]:
    found: dict[str, Any] = {"missing": [], "unverified": [], "altered": [], "begun_bytes": 0}
    for file in files:
        path, target = Path(folder, file["name"]), target_of(folder, file["name"], file["blob"])
        if file["blob"] and path.exists() and not _fits(path, file):
            found["altered"].append(file["name"])
        if _fits(path, file):
            found["unverified"] += [file["name"]] if file["blob"] and not _is_verified(path, file["blob"]) else []
        elif _fits(target, file):  # Another revision brought it.
            found["unverified"].append(file["name"])
        else:
            found["missing"].append(file["name"])
            found["begun_bytes"] += partial_of(target).stat().st_size if partial_of(target).exists() else 0
    return found


def _mark_path(path: Path) -> Path:
    return own_folder("cache") / "verified" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]


def _mark(path: Path, blob: str) -> dict[str, Any]:
    return {"format": 1, "blob": blob, "modified_ns": path.stat().st_mtime_ns}


def _is_verified(path: Path, blob: str) -> bool:
    return read_json(_mark_path(path)) == _mark(path, blob)


def mark_verified(path: Path, blob: str) -> None:
    """Note that the file has this hash for as long as it stays untouched."""
    write_whole(_mark_path(path), json.dumps(_mark(path, blob)))


def unmark_verified(path: Path) -> None:
    _mark_path(path).unlink(missing_ok=True)


def verify(folder: str, name: str, size: int, modified: int | None, blob: str) -> bool:
    """Whether a hub file that is here has the hub's hash."""
    path = Path(folder, name)
    linked = _fits(path, {"size": size, "modified": modified})
    found = path if linked else target_of(folder, name, blob)
    if not _is_verified(found, blob):
        if not has_hash(found, blob):
            return False
        mark_verified(found, blob)
    if not linked:
        link_blob(folder, name, blob)
    return True


def receive(stream: BinaryIO, folder: str, name: str, size: int, modified: int | None, blob: str) -> bool:
    """Whether the file came undamaged. One that has no hash from the hub is followed by its SHA-256."""
    with open_partial(
        folder, {"name": name, "size": size, "modified": modified, "blob": blob}, resume=False
    ) as partial:
        while partial.left:
            if not (data := stream.read(min(partial.left, CHUNK_BYTES))):
                raise CallError(f"the copy of {name} was cut off.")
            partial.write(data)
        if (whole := partial.finish(blob or stream.read(HEX_DIGITS).decode(errors="replace"))) and blob:
            mark_verified(Path(folder, name), blob)
        return whole

"""Finds, verifies and receives the files of a model or an input."""

import contextlib
import hashlib
import json
import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sparkgap.node import partial
from sparkgap.node.calls import CallError, call
from sparkgap.node.disk import own_folder, read_json, write_whole
from sparkgap.node.partial import ModelFile, partial_of, target_of

HEX_DIGITS = 64


@dataclass(frozen=True)
class SourceFiles:
    """Where a node keeps the files of a model or an input, and which of them it still needs."""

    folder: str
    files: list[ModelFile] = field(default_factory=list)  # all that this node is to have
    missing: list[ModelFile] = field(default_factory=list)
    unverified: list[ModelFile] = field(default_factory=list)  # of the right size, but not hashed since they changed
    altered: list[str] = field(default_factory=list)  # missing, with a file of another size in their place
    begun_bytes: int = 0  # of downloads that can resume
    shared: bool = False  # It is the head's copy, seen through a share, and the head verifies it.
    linked_folders: list[str] = field(default_factory=list)  # on other disks, which a container must see too


def _matches(path: Path, file: ModelFile) -> bool:
    try:
        found = path.stat()
    except OSError:
        return False
    return found.st_size == file.size and file.modified in (None, int(found.st_mtime))


@call()
def missing(folder: str, files: list[ModelFile]) -> list[ModelFile]:
    """Those of `files` that the folder lacks. It compares sizes, and for files not from the hub modification times."""
    return [file for file in files if not _matches(Path(folder, file.name), file)]


@call()
def survey(place: SourceFiles) -> SourceFiles:
    """Returns `place` with its missing, unverified and altered files filled in."""
    absent, unverified, altered, begun = [], [], [], 0
    for file in place.files:
        path, target = Path(place.folder, file.name), target_of(place.folder, file)
        if _matches(path, file):
            unverified += [file] if file.blob and not _is_verified(path, file.blob) else []
        elif _matches(target, file) and not path.exists():  # Another revision brought it.
            unverified.append(file)
        else:
            absent.append(file)
            altered += [file.name] if file.blob and (path.exists() or target.exists()) else []
            begun += partial_of(target).stat().st_size if partial_of(target).exists() else 0
    if any(file.blob for file in place.files):
        place = replace(place, linked_folders=_linked_folders(Path(place.folder)))
    return replace(
        place, missing=absent, unverified=[] if place.shared else unverified, altered=altered, begun_bytes=begun
    )


def _linked_folders(snapshot: Path) -> list[str]:
    """Returns where the folders of a hub repository lead that its owner has moved and replaced by links."""
    folders = (snapshot, snapshot.parent, snapshot.parents[1], snapshot.parents[1] / "blobs")
    return [os.path.normpath(folder.parent / folder.readlink()) for folder in folders if folder.is_symlink()]


def _mark_path(path: Path) -> Path:
    return own_folder("cache") / "verified" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]


def _mark(path: Path, blob: str) -> dict[str, Any]:
    return {"format": 1, "blob": blob, "modified_ns": path.stat().st_mtime_ns}


def _is_verified(path: Path, blob: str) -> bool:
    return read_json(_mark_path(path)) == _mark(path, blob)


def mark_verified(path: Path, blob: str) -> None:
    """Records that the file has this hash. The record holds until the file is modified."""
    write_whole(_mark_path(path), json.dumps(_mark(path, blob)))


def unmark_verified(path: Path) -> None:
    _mark_path(path).unlink(missing_ok=True)


@call(timeout_s=None)
def verify(folder: str, file: ModelFile) -> bool:
    """Returns whether a hub file on this machine has the hub's hash. If so, it links the file into the snapshot."""
    linked = _matches(path := Path(folder, file.name), file)
    found = path if linked else target_of(folder, file)
    if not _is_verified(found, file.blob):
        if not partial.has_hash(found, file.blob):
            return False
        mark_verified(found, file.blob)
    if not linked:
        partial.link_blob(folder, file)
    return True


def adopt_blob(folder: str, file: ModelFile) -> bool:
    """Links a hub file into the snapshot, and returns True, if its blob is here and has the hub's hash."""
    if found := _matches(target := target_of(folder, file), file) and partial.has_hash(target, file.blob):
        partial.link_blob(folder, file)
    return found


@call(timeout_s=None)
def receive(folder: str, file: ModelFile) -> bool:
    """Stores a file from stdin, and returns whether it is intact. One with no hub hash is followed by its SHA-256."""
    stream = sys.stdin.buffer
    with partial.open_partial(folder, file, resume=False) as copy:
        while copy.left:
            if not (data := stream.read(min(copy.left, partial.CHUNK_BYTES))):
                raise CallError(f"the copy of {file.name} was cut off.")
            copy.write(data)
        if (whole := copy.finish(file.blob or stream.read(HEX_DIGITS).decode(errors="replace"))) and file.blob:
            mark_verified(Path(folder, file.name), file.blob)
        return whole


@call(timeout_s=120)
def evict(folders: list[str]) -> None:
    """Drops every file under these folders from the page cache. It needs no root."""
    for path in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        with contextlib.suppress(OSError), path.open("rb") as file:
            partial.drop_page_cache(file)

"""Receives a model's files. A file appears only when it is whole and right."""

import hashlib
import os
from pathlib import Path
from typing import Any, BinaryIO

from sparkgap.node import Refusal

CHUNK_BYTES = 2**20
FLUSH_BYTES = 256 * 2**20


def missing(folder: str, files: list[dict[str, Any]]) -> list[str]:
    """A hub file is known by its revision and size; a file of the user's own by its size and time."""

    def present(file: dict[str, Any]) -> bool:
        try:
            found = Path(folder, file["name"]).stat()
        except OSError:
            return False
        return bool(found.st_size == file["size"] and file["modified"] in (None, int(found.st_mtime)))

    return [file["name"] for file in files if not present(file)]


def receive(stream: BinaryIO, folder: str, name: str, size: int, modified: int | None, blob: str) -> None:
    """With a `blob` hash, `folder` is a hub snapshot: the bytes go among its blobs, with a link to them."""
    path = Path(folder, name)
    target = Path(folder).parent.parent / "blobs" / blob if blob else path
    partial = target.with_name(f"{target.name}.sparkgap-partial")
    for parent in (path.parent, target.parent):
        parent.mkdir(parents=True, exist_ok=True)
    try:
        digest = _write(stream, partial, size, blob)
        if blob and digest != blob:
            raise Refusal(
                f"{name} does not have the hash that the hub gives for it.",
                fix=f"the head's copy is damaged; delete blobs/{blob} from the model's cache folder there.",
            )
        if modified is not None:
            os.utime(partial, (modified, modified))
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    if blob:
        path.unlink(missing_ok=True)
        path.symlink_to(os.path.relpath(target, path.parent))


def _write(stream: BinaryIO, path: Path, size: int, blob: str) -> str:
    # The hub names large files by SHA-256, and small ones as git does.
    digest = hashlib.sha1(b"blob %d\0" % size) if len(blob) == 40 else hashlib.sha256()
    with path.open("wb") as file:
        while left := size - file.tell():
            if not (data := stream.read(min(left, CHUNK_BYTES))):
                raise Refusal(f"the copy of {path.name} was cut off.")
            if blob:
                digest.update(data)
            file.write(data)
            if file.tell() % FLUSH_BYTES == 0 or file.tell() == size:
                # On a Spark, CUDA cannot take memory back from the page cache.
                file.flush()
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return digest.hexdigest()

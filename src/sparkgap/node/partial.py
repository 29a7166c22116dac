"""Writes a download or a copy. The file appears under its name only when it is whole and has the right hash."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sparkgap.node import fetched
from sparkgap.node.disk import temporary_name

CHUNK_BYTES = 2**20
FLUSH_BYTES = 32 * 2**20  # how often the page cache is dropped
SYNC_BYTES = 2**30  # how often a write waits for the disk, so that a slow one cannot fill the memory
PARTIAL = ".sparkgap-partial"
REPLACED = "sparkgap-replaced"  # the folder for files that someone may have edited


@dataclass(frozen=True)
class ModelFile:
    name: str
    size: int
    blob: str = ""  # the hub's hash
    modified: int | None = None  # of a file in the user's folder

    @classmethod
    def at(cls, folder: Path, path: Path) -> "ModelFile":
        found = path.stat()
        return cls(str(path.relative_to(folder)), found.st_size, modified=int(found.st_mtime))


def new_digest(blob: str, size: int) -> "hashlib._Hash":
    """The hub names large files by SHA-256, and small ones as git does."""
    return hashlib.sha1(b"blob %d\0" % size) if len(blob) == 40 else hashlib.sha256()


def drop_page_cache(file: BinaryIO) -> None:
    """Drops a file from the page cache, whose memory CUDA cannot take back on a Spark."""
    with contextlib.suppress(OSError):  # Some filesystems do not support it.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fdatasync(file.fileno())
    drop_page_cache(file)


def chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Yields the next `size` bytes, or as many as there are, and leaves none in the page cache."""
    done = 0
    while data := file.read(min(size - done, CHUNK_BYTES)):
        yield data
        if (done := done + len(data)) % FLUSH_BYTES == 0:
            drop_page_cache(file)
    drop_page_cache(file)


def target_of(folder: str, file: ModelFile) -> Path:
    """Where a file's bytes are stored. Those of a hub file are among the blobs; the snapshot `folder` has a link."""
    return Path(folder).parent.parent / "blobs" / file.blob if file.blob else Path(folder, file.name)


def partial_of(target: Path) -> Path:
    return target.with_name(target.name + PARTIAL)


def has_hash(path: Path, blob: str) -> bool:
    digest = new_digest(blob, size := path.stat().st_size)
    with path.open("rb") as file:
        for data in chunks(file, size):
            digest.update(data)
    return digest.hexdigest() == blob


def move_aside(path: Path, parent: Path, name: str) -> None:
    """Moves a file to `parent`/REPLACED, under its whole name and in a new folder, so that it overwrites no other."""
    (parent / REPLACED).mkdir(exist_ok=True)
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent / REPLACED), name)
    aside.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(path, aside)


def _move_aside_if_edited(path: Path, folder: str, file: ModelFile) -> None:
    """A file that is not the hub's may be someone's edit, so it is moved aside and not overwritten."""
    if path.is_file() and not path.is_symlink() and not has_hash(path, file.blob):
        move_aside(path, Path(folder).parent.parent, file.name)


def link_blob(folder: str, file: ModelFile) -> None:
    path = Path(folder, file.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    _move_aside_if_edited(path, folder, file)
    link = temporary_name(path)
    target = target_of(folder, file)
    relative = os.path.relpath(target, path.parent)
    # `..` leads elsewhere if the snapshot's folder is itself a link to another disk.
    link.symlink_to(relative if (path.parent / relative).resolve() == target.resolve() else target)
    fetched.put_in_place(Path(folder).parent.parent, link, path)


class PartialFile:
    """Appends to an unfinished file, and hashes both the bytes that it had and the new ones."""

    def __init__(self, folder: str, file: ModelFile, partial: BinaryIO) -> None:
        self._folder, self._file, self._partial = folder, file, partial
        self._digest, self.done = new_digest(file.blob, file.size), 0
        partial.seek(0)
        for data in chunks(partial, file.size):
            self._digest.update(data)
            self.done += len(data)

    @property
    def left(self) -> int:
        return self._file.size - self.done

    def write(self, data: bytes) -> None:
        self._digest.update(data)
        self._partial.write(data)
        self._partial.flush()  # A copy to a worker may be reading behind us.
        before, self.done = self.done, self.done + len(data)
        if before // SYNC_BYTES < self.done // SYNC_BYTES:
            sync_to_disk(self._partial)
        elif before // FLUSH_BYTES < self.done // FLUSH_BYTES:
            drop_page_cache(self._partial)  # It also starts the writing, but does not wait for the disk.

    def discard(self) -> None:
        partial_of(target_of(self._folder, self._file)).unlink()

    def finish(self, digest: str) -> bool:
        """Moves the file into place and returns True if it has this hash. Otherwise it deletes the file."""
        file, target = self._file, target_of(self._folder, self._file)
        if self._digest.hexdigest() != digest:
            self.discard()
            return False
        sync_to_disk(self._partial)
        if file.modified is not None:
            os.utime(self._partial.fileno(), (file.modified, file.modified))
        if file.blob:
            _move_aside_if_edited(target, self._folder, file)
            fetched.put_in_place(Path(self._folder).parent.parent, partial_of(target), target)
            link_blob(self._folder, file)
        else:
            partial_of(target).replace(target)
        return True


@contextlib.contextmanager
def open_partial(folder: str, file: ModelFile, *, resume: bool) -> Iterator[PartialFile]:
    """Opens and locks the unfinished file. Without `resume` it starts empty, and is deleted unless it is finished."""
    path = partial_of(target_of(folder, file))
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a+b") as partial:
            fcntl.flock(partial, fcntl.LOCK_EX)
            if not _is_at(partial, path):
                continue  # Whoever had the lock has finished it, or thrown it away.
            if not resume or os.fstat(partial.fileno()).st_size > file.size:
                partial.truncate(0)
            try:
                yield PartialFile(folder, file, partial)
            finally:
                if not resume and _is_at(partial, path):
                    path.unlink()
            return


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False

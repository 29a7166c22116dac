"""A file on its way to this machine. It appears under its name only when it is whole and has the right hash."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from hashlib import _Hash

CHUNK_BYTES = 2**20
FLUSH_BYTES = 32 * 2**20
SETTLE_BYTES = 2**30  # the most of a file that a slow disk leaves in memory
REPLACED = "sparkgap-replaced"  # beside a hub repository's blobs


@dataclass(frozen=True)
class ModelFile:
    name: str
    size: int
    blob: str = ""  # the hub's hash
    modified: int | None = None  # of a file in the user's folder


def new_digest(blob: str, size: int) -> "_Hash":
    """The hub names large files by SHA-256, and small ones as git does."""
    return hashlib.sha1(b"blob %d\0" % size) if len(blob) == 40 else hashlib.sha256()


def drop_from_memory(file: BinaryIO) -> None:
    """On a Spark, CUDA cannot take memory back from the page cache."""
    with contextlib.suppress(OSError):  # Some filesystems offer neither.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def settle(file: BinaryIO) -> None:
    file.flush()
    os.fdatasync(file.fileno())
    drop_from_memory(file)


def chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """The next `size` bytes, or as many as there are, leaving none in the page cache."""
    done = 0
    while data := file.read(min(size - done, CHUNK_BYTES)):
        yield data
        if (done := done + len(data)) % FLUSH_BYTES == 0:
            drop_from_memory(file)
    drop_from_memory(file)


def target_of(folder: str, file: ModelFile) -> Path:
    """With a `blob` hash, `folder` is a hub snapshot: the bytes go among its blobs, with a link to them."""
    return Path(folder).parent.parent / "blobs" / file.blob if file.blob else Path(folder, file.name)


def partial_of(target: Path) -> Path:
    return target.with_name(f"{target.name}.sparkgap-partial")


def has_hash(path: Path, blob: str) -> bool:
    digest = new_digest(blob, size := path.stat().st_size)
    with path.open("rb") as file:
        for data in chunks(file, size):
            digest.update(data)
    return digest.hexdigest() == blob


def _keep_if_other(path: Path, folder: str, file: ModelFile) -> None:
    """A file that is not the hub's may be someone's edit, so it is moved aside and not overwritten."""
    if path.is_file() and not path.is_symlink() and not has_hash(path, file.blob):
        aside = Path(folder).parent.parent / REPLACED / f"{path.stat().st_mtime_ns}-{Path(file.name).name}"
        aside.parent.mkdir(exist_ok=True)
        path.rename(aside)


def link_blob(folder: str, file: ModelFile) -> None:
    path = Path(folder, file.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    _keep_if_other(path, folder, file)
    link = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    link.symlink_to(os.path.relpath(target_of(folder, file), path.parent))
    link.replace(path)


class PartialFile:
    def __init__(self, folder: str, file: ModelFile, partial: BinaryIO) -> None:
        self._folder, self._file, self._partial = folder, file, partial
        self._digest, self.done = new_digest(file.blob, file.size), 0

    @property
    def left(self) -> int:
        return self._file.size - self.done

    def resume(self) -> None:
        self._partial.seek(0)
        for data in chunks(self._partial, self._file.size):
            self._digest.update(data)
            self.done += len(data)

    def write(self, data: bytes) -> None:
        self._digest.update(data)
        self._partial.write(data)
        self._partial.flush()  # A copy to a worker may be reading behind us.
        before, self.done = self.done, self.done + len(data)
        if before // SETTLE_BYTES < self.done // SETTLE_BYTES:
            settle(self._partial)
        elif before // FLUSH_BYTES < self.done // FLUSH_BYTES:
            drop_from_memory(self._partial)  # It also starts the writing, without making the line wait for the disk.

    def finish(self, digest: str) -> bool:
        """Put the file in its place if it has this hash, and else throw it away."""
        file, target = self._file, target_of(self._folder, self._file)
        if self._digest.hexdigest() != digest:
            partial_of(target).unlink()
            return False
        settle(self._partial)
        if file.modified is not None:
            os.utime(self._partial.fileno(), (file.modified, file.modified))
        if file.blob:
            _keep_if_other(target, self._folder, file)
        partial_of(target).replace(target)
        if file.blob:
            link_blob(self._folder, file)
        return True


@contextlib.contextmanager
def open_partial(folder: str, file: ModelFile, *, resume: bool) -> Iterator[PartialFile]:
    path = partial_of(target_of(folder, file))
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a+b") as partial:
            fcntl.flock(partial, fcntl.LOCK_EX)
            if not _still_named(partial, path):
                continue  # Whoever had the lock has finished it, or thrown it away.
            if not resume or os.fstat(partial.fileno()).st_size > file.size:
                partial.truncate(0)
            opened = PartialFile(folder, file, partial)
            opened.resume()
            try:
                yield opened
            finally:
                if not resume and _still_named(partial, path):
                    path.unlink()
            return


def _still_named(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False

"""Reads a mod's files from a folder or a zip file, hashes them, and packs them for a container."""

import contextlib
import hashlib
import io
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from sparkgap.core.errors import SparkgapError

MOST_FILES, MOST_BYTES = 20_000, 2**31
MOST_SCRIPT_BYTES = 2**20
# These change when nothing of the mod has.
LEFT_OUT = (".git", "__pycache__")
UNREADABLE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError)  # The last is an encrypted zip's.


@dataclass(frozen=True)
class Member:
    name: str
    mode: int
    size: int
    open: Callable[[], IO[bytes]]


@dataclass(frozen=True)
class ModFiles:
    digest: str = ""
    names: list[str] = field(default_factory=list)
    scripts: dict[str, str] = field(default_factory=dict)  # every .sh file, and the .py files at the top


def read(source: str, archive: tarfile.TarFile | None = None, dest: str = "") -> ModFiles:
    """Given an archive, it also packs the files under `dest`. The digest is of the very bytes that were packed."""
    digest, names, scripts = hashlib.sha256(), [], {}
    try:
        with contextlib.ExitStack() as stack:
            zipped = None if os.path.isdir(source) else stack.enter_context(zipfile.ZipFile(source))
            for member in _within_limits(source, _of_zip(zipped) if zipped else _of_folder(Path(source))):
                info, stream = _entry(member, dest)
                with stream:
                    hashed = _Hashed(stream)
                    if archive:
                        archive.addfile(info, hashed if info.isfile() else None)
                    while hashed.read(2**20):
                        pass
                    if isinstance(stream, io.BytesIO) and info.isfile():
                        scripts[member.name] = stream.getvalue().decode(errors="replace")
                digest.update(ascii((member.name, info.type, info.mode, info.linkname, hashed.hash.digest())).encode())
                names += [] if info.isdir() else [member.name]
    except UNREADABLE as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else f"{source}: {error}"
        raise SparkgapError(f"{cause}.", fix="make it readable, or get the mod again.") from error
    return ModFiles(digest.hexdigest(), names, scripts)


class _Hashed:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.hash = stream, hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        self.hash.update(data := self._stream.read(size))
        return data


def _entry(member: Member, dest: str) -> tuple[tarfile.TarInfo, IO[bytes]]:
    """A link stays a link, so that a mod cannot use one to take a file of this machine along."""
    info, stream = tarfile.TarInfo(f"{dest}/{member.name}".lstrip("/")), member.open()
    runs = member.mode & stat.S_IXUSR or stat.S_ISDIR(member.mode) or member.name == "run.sh"
    info.mode = 0o755 if runs else 0o644
    is_script = member.name.endswith(".sh") or (member.name.endswith(".py") and "/" not in member.name)
    if stat.S_ISDIR(member.mode):
        info.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(member.mode):
        info.type, info.linkname = tarfile.SYMTYPE, os.fsdecode(stream.read(4096))
    elif is_script and member.size <= MOST_SCRIPT_BYTES:
        with stream:
            text = stream.read()
        if member.name.endswith(".sh"):  # Saved on Windows, its first line would name no interpreter.
            text = text.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        info.size, stream = len(text), io.BytesIO(text)
    else:
        info.size = member.size
    return info, stream


def _within_limits(source: str, members: Iterable[Member]) -> list[Member]:
    kept, size = [], 0
    for member in members:
        if member.name.startswith("/") or ".." in PurePosixPath(member.name).parts:
            raise SparkgapError(f"{source} holds {member.name[:200]}, which lies outside it.", fix="pack it again.")
        kept.append(member)
        if (size := size + member.size) > MOST_BYTES or len(kept) > MOST_FILES:
            cause = f"{source} holds over {MOST_FILES:,} files or {MOST_BYTES // 2**30} GiB."
            raise SparkgapError(cause, fix="leave out what the container does not need.")
    return sorted(kept, key=lambda member: member.name)


def _of_folder(folder: Path, under: str = "") -> Iterator[Member]:
    for path in (path for path in folder.iterdir() if path.name not in LEFT_OUT):
        name, found = under + path.name, path.lstat()
        if stat.S_ISREG(found.st_mode):
            yield Member(name, found.st_mode, found.st_size, partial(_open, path))
        elif stat.S_ISLNK(found.st_mode):
            yield Member(name, found.st_mode, 0, partial(io.BytesIO, os.fsencode(path.readlink())))
        elif stat.S_ISDIR(found.st_mode):
            yield Member(name, found.st_mode, 0, io.BytesIO)
            yield from _of_folder(path, f"{name}/")


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def _of_zip(zipped: zipfile.ZipFile) -> Iterator[Member]:
    for info in zipped.infolist():
        mode = stat.S_IFDIR if info.is_dir() else info.external_attr >> 16
        yield Member(info.filename.rstrip("/"), mode, info.file_size, partial(zipped.open, info))

"""Copies files from the head to a worker, following those that are still being downloaded."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import BinaryIO

from sparkgap.cluster.copy_pool import CopyPool
from sparkgap.core.errors import SparkgapError
from sparkgap.core.ui import ProgressTask
from sparkgap.node import files
from sparkgap.node.partial import CHUNK_BYTES, FLUSH_BYTES, ModelFile, drop_page_cache, partial_of, target_of

GROWTH_POLL_S = 0.02


class CopySource:
    """A folder on the head, some of whose files are yet to be downloaded or verified."""

    def __init__(self, folder: str, pending: Sequence[ModelFile] = ()) -> None:
        self.folder = folder
        self._pending = {file.name: asyncio.Event() for file in pending}  # Each is set when its download begins.

    def began(self, name: str) -> None:
        self._pending[name].set()

    def finished(self, name: str) -> None:
        self._pending.pop(name).set()

    def is_finished(self, name: str) -> bool:
        return name not in self._pending

    async def wait(self, name: str, *, until_finished: bool) -> None:
        if begun := self._pending.get(name):
            await begun.wait()
        while until_finished and not self.is_finished(name):
            await asyncio.sleep(GROWTH_POLL_S)

    async def open(self, file: ModelFile) -> BinaryIO:
        while not self.is_finished(file.name):
            with contextlib.suppress(FileNotFoundError):  # It is just being renamed, or begun anew.
                return partial_of(target_of(self.folder, file)).open("rb", buffering=0)
            await asyncio.sleep(GROWTH_POLL_S)
        return Path(self.folder, file.name).open("rb", buffering=0)


async def copy_file(source: CopySource, file: ModelFile, pool: CopyPool, folder: str, task: ProgressTask) -> None:
    # The first try follows the download as it grows. If that went wrong, the second waits for the finished file.
    for until_finished in (False, True):
        await source.wait(file.name, until_finished=until_finished)
        async with pool.borrow() as worker:
            # Opened first: a worker that shares this cache makes a partial file of the same name.
            with await source.open(file) as stream:
                if await worker.send(_bytes_of(stream, source, file, task), files.receive, folder, file):
                    return
        task.advance(-file.size)
    files.unmark_verified(Path(source.folder, file.name))
    raise SparkgapError(
        f"{worker.name}: {file.name} arrived twice without the hash that it should have.",
        fix="try again: the head's copy is then verified, and fetched anew if it is damaged.",
    )


async def _bytes_of(stream: BinaryIO, source: CopySource, file: ModelFile, task: ProgressTask) -> AsyncIterator[bytes]:
    digest, dropped = None if file.blob else hashlib.sha256(), 0
    while left := file.size - stream.tell():
        was_finished = source.is_finished(file.name)
        if data := await asyncio.to_thread(_read, stream, min(left, 4 * CHUNK_BYTES), digest):
            yield data
            task.advance(len(data))
        elif was_finished:
            raise SparkgapError(f"{source.folder}/{file.name} shrank while it was being copied.", fix="try again.")
        else:
            await asyncio.sleep(GROWTH_POLL_S)
        if stream.tell() - dropped >= FLUSH_BYTES:
            os.posix_fadvise(stream.fileno(), 0, dropped := stream.tell(), os.POSIX_FADV_DONTNEED)
    drop_page_cache(stream)
    if digest:
        yield digest.hexdigest().encode()


def _read(stream: BinaryIO, size: int, digest: "hashlib._Hash | None") -> bytes:
    data = stream.read(size)
    if digest:
        digest.update(data)
    return data

"""One rank's blocks, in numbered slots of one file.

`NAME.blocks` has a block in each slot, followed by the model's fingerprint, the block's key and a checksum. So a read
needs to trust nothing else, and no write needs a lock or a sync. `NAME.keys` lists the slots' keys for the next start.
"""

import errno
import fcntl
import os
import time
import weakref
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from struct import Struct

from sparkgap_vllm.checkpoint.direct import SECTORS, Bytes, aligned_bytes

FORMAT = b"sparkgap kv 1\n"
STAMP = Struct("<32s32sI")  # fingerprint, key, CRC-32 of the block
RECORD = Struct("<32sQ")  # key, and when it was written; zeros for an empty slot
KEPT_FREE_BYTES = 4 * 2**30  # The cache does not grow into the last of a disk.

Place = tuple[int, bytes]  # a slot, and the key of the block that belongs in it


class Store:
    """Its methods raise OSError, also for a block that is missing or damaged. Several threads may read at once."""

    def __init__(self, folder: Path, name: str, fingerprint: bytes, block_bytes: int, most_bytes: int) -> None:
        """Empties files that another model wrote, and cuts those that are longer than `most_bytes` together."""
        self.folder, self._fingerprint, self._block_bytes = folder, fingerprint, block_bytes
        self._slot_bytes = block_bytes + STAMP.size + -(block_bytes + STAMP.size) % max(SECTORS)
        self._header = FORMAT + fingerprint + block_bytes.to_bytes(8, "little")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._keys, self._blocks = (self._open(folder / f"{name}.{kind}") for kind in ("keys", "blocks"))
        # The page cache takes its memory from a Spark's GPU.
        self._is_direct = _make_direct(self._blocks)
        if os.pread(self._keys, len(self._header), 0) != self._header:
            self.clear()
        held = os.fstat(self._blocks).st_size
        allowed = max(most_bytes - len(self._header), 0) // (self._slot_bytes + RECORD.size)
        self.slots = min(allowed, (held + max(self._spare_bytes(), 0)) // self._slot_bytes)
        self._cut(min(self.slots, held // self._slot_bytes))

    def records(self) -> bytes:
        """A `RECORD` for each slot."""
        size = self.slots * RECORD.size
        return os.pread(self._keys, size, len(self._header)).ljust(size, b"\0")

    def clear(self) -> None:
        self._cut(0)
        os.pwrite(self._keys, self._header, 0)

    def write(self, places: Sequence[Place], blocks: Bytes) -> None:
        """`blocks` has a row for each place."""
        for run in _runs(places):
            first, buffer = places[run[0]][0], self._buffer(len(run))
            for slot, row in zip(buffer, run, strict=True):
                slot[: self._block_bytes] = blocks[row]
                slot.data[self._block_bytes :] = self._trailer(places[row][1], slot)
            offset = first * self._slot_bytes
            fits = offset + buffer.nbytes <= os.fstat(self._blocks).st_size + max(self._spare_bytes(), 0)
            if not fits or os.pwrite(self._blocks, buffer.data, offset) < buffer.nbytes:
                raise OSError(errno.ENOSPC, "The disk is nearly full")
            records = b"".join(RECORD.pack(places[row][1], time.time_ns()) for row in run)
            os.pwrite(self._keys, records, len(self._header) + first * RECORD.size)
        self._drop_cache()

    def read(self, places: Sequence[Place]) -> Iterator[tuple[int, Bytes]]:
        """Each place's number in the list and its block, in the disk's order."""
        for run in _runs(places):
            buffer = self._buffer(len(run))
            is_whole = os.preadv(self._blocks, [buffer.data], places[run[0]][0] * self._slot_bytes) == buffer.nbytes
            for slot, row in zip(buffer, run, strict=True):
                if not is_whole or slot[self._block_bytes :].tobytes() != self._trailer(places[row][1], slot):
                    raise OSError(errno.EBADMSG, f"Slot {places[row][0]} is missing or damaged")
                yield row, slot[: self._block_bytes]
        self._drop_cache()

    def _open(self, path: Path) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        weakref.finalize(self, os.close, descriptor)
        os.fchmod(descriptor, 0o600)
        os.fchown(descriptor, self.folder.stat().st_uid, -1)  # In a container this process is root.
        return descriptor

    def _cut(self, slots: int) -> None:
        os.ftruncate(self._blocks, slots * self._slot_bytes)
        os.ftruncate(self._keys, len(self._header) + slots * RECORD.size)

    def _buffer(self, slots: int) -> Bytes:
        return aligned_bytes(slots * self._slot_bytes).reshape(slots, -1)

    def _trailer(self, key: bytes, slot: Bytes) -> bytes:
        stamp = STAMP.pack(self._fingerprint, key, zlib.crc32(slot[: self._block_bytes].data))
        return stamp.ljust(self._slot_bytes - self._block_bytes, b"\0")

    def _spare_bytes(self) -> int:
        disk = os.fstatvfs(self._blocks)
        return disk.f_bavail * disk.f_frsize - KEPT_FREE_BYTES

    def _drop_cache(self) -> None:
        if not self._is_direct:
            os.posix_fadvise(self._blocks, 0, 0, os.POSIX_FADV_DONTNEED)


def _make_direct(descriptor: int) -> bool:
    """False where the filesystem has no direct I/O."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    except OSError:
        return False
    return True


def _runs(places: Sequence[Place]) -> Iterator[list[int]]:
    """The places' numbers, in runs of neighbouring slots."""
    rows = sorted(range(len(places)), key=places.__getitem__)
    for _, run in groupby(enumerate(rows), key=lambda pair: places[pair[1]][0] - pair[0]):
        yield [row for _, row in run]

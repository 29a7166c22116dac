"""Reads that leave nothing in the page cache, which on a Spark takes its memory from the GPU."""

import errno
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sparkgap_vllm.errors import Refusal

Bytes = NDArray[np.uint8]
SECTORS = (512, 4096)


def aligned_bytes(size: int) -> Bytes:
    buffer = np.empty(size + mmap.PAGESIZE, np.uint8)
    return buffer[-buffer.ctypes.data % mmap.PAGESIZE :][:size]


class DirectFile:
    """A file opened for direct I/O, or for ordinary reads where its filesystem has none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        sector = next((sector for sector in SECTORS if _reads_directly(path, sector)), None)
        self.is_direct, self.sector = sector is not None, sector or SECTORS[0]
        self.descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if self.is_direct else 0))
        weakref.finalize(self, os.close, self.descriptor)
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def read(self, offset: int, size: int, room: Bytes | None = None) -> Bytes:
        """`room` is memory to read into. It begins at a page, and holds the whole sectors."""
        lead = offset % self.sector
        whole = lead + size + -(lead + size) % self.sector
        buffer = aligned_bytes(whole) if room is None else room[:whole]
        done = 0
        while done < lead + size:
            try:
                count = os.preadv(self.descriptor, [buffer[done:].data], offset - lead + done)
            except OSError as error:
                raise self.failure(offset, error.errno) from None
            done += count
            if done < lead + size and (count == 0 or count % self.sector):
                raise self.failure(offset, None)
        if not self.is_direct:
            self.drop_cache()
        return buffer[lead : lead + size]

    def drop_cache(self) -> None:
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def failure(self, offset: int, code: int | None) -> Refusal:
        """`code` is the system's error, or None for a read that came back short."""
        cause = f"{os.strerror(code)}. Check the disk." if code else "the file ends early. Download it again."
        return Refusal(f"cannot read {self.path} at byte {offset:,}: {cause}")


def _reads_directly(path: Path, sector: int) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            os.preadv(descriptor, [aligned_bytes(sector).data], 0)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True

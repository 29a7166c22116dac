"""Linux's asynchronous I/O: thousands of reads in a few system calls, with no Python between them.

io_uring would do as well, but Docker's default seccomp profile forbids it. libaio is only these calls under other
names, and an engine's image may lack it.
"""

import ctypes
import errno
import os
import platform
import weakref

import numpy as np
from numpy.typing import NDArray

from sparkgap_vllm.errors import Refusal

SYSTEM_CALLS = {
    "x86_64": {"io_setup": 206, "io_destroy": 207, "io_getevents": 208, "io_submit": 209},
    "aarch64": {"io_setup": 0, "io_destroy": 1, "io_submit": 2, "io_getevents": 4},
}
# struct iocb and struct io_event of <linux/aio_abi.h>. The fields left out stay zero, which asks for a plain read.
REQUEST = np.dtype(
    {
        "names": ["index", "descriptor", "address", "size", "offset"],
        "formats": ["i8", "i4", "i8", "i8", "i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
EVENT = np.dtype({"names": ["index", "result"], "formats": ["i8", "i8"], "offsets": [0, 16], "itemsize": 32})

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


class Queue:
    """Fill in the first `count` of `requests`, then call `run(count)`. One thread at a time."""

    def __init__(self, depth: int) -> None:
        self.requests = np.zeros(depth, REQUEST)
        self.requests["index"] = np.arange(depth)
        self._pointers = self.requests.ctypes.data + REQUEST.itemsize * np.arange(depth)
        self._events = np.zeros(depth, EVENT)
        context = ctypes.c_ulong()
        try:
            _call("io_setup", depth, ctypes.addressof(context))
        except OSError as error:
            raise Refusal(
                f"Engram on disk needs Linux's asynchronous I/O, which was refused: {error.strerror}. "
                "Raise the sysctl fs.aio-max-nr, or let the container call io_setup."
            ) from None
        self._context = context.value
        weakref.finalize(self, _call, "io_destroy", self._context).atexit = False

    def run(self, count: int) -> NDArray[np.int64]:
        """For each request the bytes that it read, or minus its error's number."""
        sent = ended = 0
        try:
            while sent < count:
                sent += _call("io_submit", self._context, count - sent, self._pointers[sent:].ctypes.data)
        finally:  # Reads that were sent write to their buffers, whatever became of the others.
            while left := sent - ended:
                ended += _call("io_getevents", self._context, left, left, self._events[ended:].ctypes.data, 0)
        results = np.empty(count, np.int64)
        results[self._events["index"][:count]] = self._events["result"][:count]
        return results


def _call(name: str, *arguments: int) -> int:
    number = SYSTEM_CALLS[platform.machine()][name]
    while (result := _libc.syscall(*map(ctypes.c_long, (number, *arguments)))) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, f"{name}: {os.strerror(code)}")
    return int(result)

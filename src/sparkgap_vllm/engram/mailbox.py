"""Lets the GPU ask for rows in the middle of a step, or of a CUDA graph, while a thread of the host reads them.

`native/mailbox.h` has the protocol, `server.c` the thread and `mailbox.cuh` the kernels.
"""

import atexit
import logging
import struct
import threading
import weakref

import numpy as np
import torch

from sparkgap_vllm.engram.library import SOURCES, library
from sparkgap_vllm.engram.reader import Reader
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3.jit import Kernel, Stream, compile_ahead

MAILBOX = np.dtype(
    {
        "names": ["asked", "count", "waited_ns", "served", "limit_ns", "rows", "out"],
        "formats": ["i8"] * 7,
        "offsets": [0, 8, 16, 128, 136, 144, 152],
        "itemsize": 256,
    }
)
FAILED = -1
LIMIT_S = 90  # Linux gives an NVMe read 30 s, and may then reset the drive and try again.
ROW_BYTES, WARP = 264, 32
HEADER = str(SOURCES / "mailbox.cuh")
ASK, WAIT, DECODE = KERNELS = (
    Kernel(HEADER, "engram_ask", 512),
    Kernel(HEADER, "engram_wait", 1),
    Kernel(HEADER, "engram_decode", 256),
)

log = logging.getLogger(__name__)


def is_supported(reader: Reader, device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9 and reader.row_bytes == ROW_BYTES


class Mailboxes:
    """One for each of the reader's tables, for steps of up to `tokens`. Nothing else may call `reader.read`."""

    def __init__(self, reader: Reader, tokens: int, device: torch.device) -> None:
        def pinned(*shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")

        tables, columns = reader.shape
        self.reader = reader
        self.rows = pinned(tables, tokens, columns, dtype=torch.int32)
        self.fetched = pinned(tables, tokens, columns, reader.row_bytes)
        self.boxes = pinned(tables * MAILBOX.itemsize).numpy().view(MAILBOX)
        self.boxes["limit_ns"] = LIMIT_S * 10**9
        self.boxes["rows"] = [each.data_ptr() for each in self.rows]
        self.boxes["out"] = [each.data_ptr() for each in self.fetched]
        compile_ahead(KERNELS, device)
        self._server = library().server_open()
        weakref.finalize(self, library().server_close, self._server).atexit = False
        self.start()

    def start(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="engram-server", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # before CUDA frees the memory that it watches

    def stop(self) -> None:
        atexit.unregister(self.stop)
        library().server_stop(self._server)
        self._thread.join(1)  # A drive that hangs must not keep the process.

    def wake(self) -> None:
        """Call this before a step. The thread naps when it is idle, and a request would wait for the nap's end."""
        library().server_wake(self._server)

    def ask(self, table: int, hashes: torch.Tensor, is_padding: torch.Tensor | None) -> None:
        """`hashes` is I32 [tokens, columns], with any strides. Tokens that are padding get zeros."""
        assert hashes.dtype == torch.int32 and self.rows[table, : len(hashes)].shape == hashes.shape
        addresses = self._box(table), self.rows[table].data_ptr(), hashes.data_ptr()
        padding = 0 if is_padding is None else is_padding.data_ptr()
        arguments = _pack("P", *addresses, padding) + _pack("i", *hashes.shape, *hashes.stride())
        Stream(hashes.device).launch(ASK, 1, *arguments)

    def receive(self, table: int, out: torch.Tensor) -> None:
        """Makes the GPU wait for the rows that it asked for, and decode them to `out`: BF16 [tokens, columns, values].

        If a read fails, or the rows take longer than the limit, the GPU stops with a failed assertion.
        """
        stream, rows = Stream(out.device), out.shape[0] * out.shape[1]
        stream.launch(WAIT, 1, *_pack("P", self._box(table)))
        arguments = _pack("P", self.fetched[table].data_ptr(), out.data_ptr()) + _pack("i", rows)
        stream.launch(DECODE, -(-rows * WARP // DECODE.threads), *arguments)

    def waited_ns(self) -> list[int]:
        """For each table, how long the GPU has waited for its rows in all."""
        return list(self.boxes["waited_ns"].tolist())

    def _box(self, table: int) -> int:
        return int(self.boxes.ctypes.data + table * MAILBOX.itemsize)

    def _serve(self) -> None:
        library().server_run(self._server, self.reader.handle, self._box(0), len(self.boxes))
        try:
            self.reader.check()
        except Refusal as refusal:
            log.error("%s", refusal)  # first, because the GPU's error does not name the file
            self.boxes["served"] = FAILED


def _pack(code: str, *values: int) -> list[bytes]:
    return [struct.pack(code, value) for value in values]

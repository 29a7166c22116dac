"""Brings many small matrices to the GPU with few reads and copies. V4.1 has 47,000, of three tensors each."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from queue import SimpleQueue

import torch

from sparkgap_vllm.checkpoint.direct import SECTORS, Bytes, DirectFile, aligned_bytes
from sparkgap_vllm.checkpoint.pack import Piece
from sparkgap_vllm.checkpoint.read_ahead import READERS, read_ahead
from sparkgap_vllm.checkpoint.shards import Stored
from sparkgap_vllm.exl3 import Matrix

BATCH_BYTES = 24 * 2**20
PAGE = max(SECTORS)
GAP_BYTES = 4 * PAGE  # A gap that is shorter costs less to read than to skip.


@dataclass
class Extent:
    """Bytes of a file that one read brings, and where they go in a batch's buffer."""

    file: DirectFile
    start: int  # of a page
    end: int
    place: int

    @property
    def next_place(self) -> int:
        return self.place + self.end - self.start + -self.end % PAGE


def read_matrices(pieces: Iterable[Piece], device: torch.device) -> Iterator[Matrix]:
    """In order. A matrix may be a view of its whole batch, so copy it and let it go."""
    stream = torch.get_device_module(device).current_stream(device)
    with _buffers(device) as buffers:
        read = partial(_read, device, stream, buffers)
        reads = ((sum(map(_most_bytes, batch)), partial(read, batch)) for batch in _batches(pieces))
        with closing(read_ahead(reads)) as batches:
            yield from chain.from_iterable(batches)


@contextmanager
def _buffers(device: torch.device) -> Iterator[SimpleQueue[Bytes]]:
    """One for each reader. Pinned, they copy twice as fast; torch's own pinned memory would never be given back."""
    room, buffers = aligned_bytes(READERS * BATCH_BYTES), SimpleQueue[Bytes]()
    for buffer in room.reshape(READERS, -1):
        buffers.put(buffer)
    with ExitStack() as pinned:
        if device.type == "cuda":
            cuda = torch.cuda.cudart()  # type: ignore[no-untyped-call]
            torch.cuda.check_error(cuda.cudaHostRegister(room.ctypes.data, room.nbytes, 0))
            pinned.callback(cuda.cudaHostUnregister, room.ctypes.data)
        yield buffers


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = list[Piece](), 0
    for piece in pieces:
        if (size := size + (own := _most_bytes(piece))) > BATCH_BYTES and batch:
            yield batch
            batch, size = [], own
        batch.append(piece)
    if batch:
        yield batch


def _most_bytes(piece: Piece) -> int:
    """What the piece can add to a buffer."""
    return piece.trellis.nbytes + piece.suh.nbytes + piece.svh.nbytes + 3 * (GAP_BYTES + 2 * PAGE)


def _read(
    device: torch.device, stream: torch.Stream, buffers: SimpleQueue[Bytes], batch: Sequence[Piece]
) -> Iterable[Matrix]:
    """The views are left to the caller's thread, since several threads would only fight over the interpreter."""
    if _most_bytes(batch[0]) > BATCH_BYTES:
        return [batch[0].read()]
    extents, places = _extents([tensor for piece in batch for tensor in (piece.trellis, piece.suh, piece.svh)])
    buffer = buffers.get()
    try:
        for extent in extents:
            extent.file.read(extent.start, extent.end - extent.start, buffer[extent.place :])
        with torch.get_device_module(device).stream(stream):  # On another, torch would reuse the memory too soon.
            data = torch.from_numpy(buffer[: extents[-1].next_place]).to(device, copy=True)
    finally:
        buffers.put(buffer)
    return _matrices(batch, data, iter(places))


def _extents(tensors: Sequence[Stored]) -> tuple[list[Extent], list[int]]:
    """The reads that cover the tensors, and each tensor's place in the buffer."""
    extents, places = list[Extent](), [0] * len(tensors)
    for number, tensor in sorted(enumerate(tensors), key=lambda pair: (id(pair[1].file), pair[1].offset)):
        if not extents or extents[-1].file is not tensor.file or tensor.offset > extents[-1].end + GAP_BYTES:
            start = tensor.offset - tensor.offset % PAGE
            extents.append(Extent(tensor.file, start, start, extents[-1].next_place if extents else 0))
        last = extents[-1]
        last.end = max(last.end, tensor.offset + tensor.nbytes)
        places[number] = last.place + tensor.offset - last.start
    return extents, places


def _matrices(batch: Sequence[Piece], data: torch.Tensor, places: Iterator[int]) -> Iterator[Matrix]:
    def view(tensor: Stored) -> torch.Tensor:
        raw = data[(place := next(places)) : place + tensor.nbytes]
        return (raw.clone() if place % 4 else raw).view(tensor.dtype)  # The trellis is read in words of four bytes.

    for piece in batch:
        trellis = view(piece.trellis).view(piece.trellis.shape)[:, piece.output_tiles]
        yield Matrix(trellis, view(piece.suh), view(piece.svh), piece.codebook)

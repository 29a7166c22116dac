"""Streams a checkpoint into a model that vLLM has built, holding only a little of it at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from sparkgap_vllm.adapter import log
from sparkgap_vllm.adapter.methods import Destination, Exl3Method
from sparkgap_vllm.checkpoint.pack import SUFFIXES, Pack
from sparkgap_vllm.checkpoint.shards import Stored
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3 import reference

READERS = 8
AHEAD_BYTES = 256 * 2**20
MAP_FROM_BYTES = 256 * 2**20  # the embedding and a plain head, of which vLLM takes a rank's rows

T = TypeVar("T")


def load(model: Any, pack: Pack) -> set[str]:
    """Loads all of `pack.tensors`, and returns the names of the parameters that got a value."""
    destinations, packed = _take_destinations(model)
    try:
        loaded = set(model.load_weights(_others(pack, packed)))
    except KeyError as error:
        raise Refusal(f"the model has no place for {error}. Use the config.json that came with it.") from error
    reads = ((piece.trellis.nbytes, piece.read) for piece, _ in destinations)
    for (_, deliver), matrix in zip(destinations, _read_ahead(reads), strict=True):
        deliver(matrix)
    if destinations:
        log.info("sparkgap: loaded %d EXL3 matrices.", len(destinations))
    return loaded


def check_complete(model: Any, loaded: set[str]) -> None:
    """vLLM would serve a parameter that nothing was loaded into, with whatever its memory held."""
    missing = [name for name, _ in model.named_parameters() if name not in loaded and _is_stored(model, name)]
    if missing:
        raise Refusal(
            f"the checkpoint has nothing for {len(missing)} of the model's parameters, such as {missing[0]}. "
            "Use a complete one."
        )


def _is_stored(model: Any, parameter: str) -> bool:
    """A native quantization method may add parameters that it fills itself."""
    method = getattr(model.get_submodule(parameter.rpartition(".")[0]), "quant_method", None)
    return method is None or type(method).__name__.startswith("Unquantized")


def _take_destinations(model: Any) -> tuple[list[Destination], set[str]]:
    """This rank's pieces in the disk's order, and the names of all matrices that stay packed on any rank."""
    destinations: list[Destination] = []
    packed: set[str] = set()
    for module in model.modules():
        if isinstance(method := getattr(module, "quant_method", None), Exl3Method):
            destinations += method.destinations
            packed.update(piece.name for piece in method.pieces)
            method.pieces, method.destinations = [], []  # closes the files, once they are read
    return sorted(destinations, key=lambda pair: (pair[0].trellis.file.path, pair[0].trellis.offset)), packed


def _others(pack: Pack, packed: set[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """What goes through vLLM's own loading code."""
    plain: dict[str, Stored] = {}
    unpacked = []
    for name, tensor in pack.tensors.items():
        matrix, _, suffix = name.rpartition(".")
        if suffix not in SUFFIXES or not pack.is_exl3(matrix):
            plain[name] = tensor
        elif suffix == "trellis" and matrix not in packed:
            unpacked.append(matrix)
    yield from _read_plain(plain)
    for matrix in unpacked:  # vLLM builds the compressors and the index keys' projection unquantized.
        yield f"{matrix}.weight", reference.bf16_weight(pack.piece(matrix).read())


def _read_plain(tensors: Mapping[str, Stored]) -> Iterator[tuple[str, torch.Tensor]]:
    """The largest come first, while nothing else is held."""
    for name, tensor in tensors.items():
        if tensor.nbytes >= MAP_FROM_BYTES:
            with tensor.mapped() as unread:
                yield name, unread
    small = {name: tensor for name, tensor in tensors.items() if tensor.nbytes < MAP_FROM_BYTES}
    yield from zip(small, _read_ahead((tensor.nbytes, tensor.read) for tensor in small.values()), strict=True)


def _read_ahead(reads: Iterable[tuple[int, Callable[[], T]]]) -> Iterator[T]:
    """The results in order. Direct reads get no read-ahead from the kernel, so several run at once."""
    pending: deque[tuple[int, Future[T]]] = deque()
    held = 0
    with ThreadPoolExecutor(READERS, "sparkgap-load") as pool:
        for size, read in reads:
            while pending and held + size > AHEAD_BYTES:
                held -= pending[0][0]
                yield pending.popleft()[1].result()
            pending.append((size, pool.submit(read)))
            held += size
        while pending:
            yield pending.popleft()[1].result()

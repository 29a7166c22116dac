"""Where each tensor of a folder of safetensors files lies, and how to read it or a part of it."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sparkgap_vllm.checkpoint.direct import DirectFile
from sparkgap_vllm.errors import Refusal

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
BAND_BYTES = 8 * 2**20
DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor in a file."""

    file: DirectFile
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, rows: slice) -> "Stored":
        first, last, _ = rows.indices(self.shape[0])
        offset = self.offset + first * self.nbytes // self.shape[0]
        return Stored(self.file, offset, self.dtype, (last - first, *self.shape[1:]))

    def read(self) -> torch.Tensor:
        """Into ordinary memory. On GB10 a copy to the GPU from a mapped file crawls, or never ends."""
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        raw = torch.from_numpy(self.file.read(self.offset, self.nbytes))
        aligned = raw.clone() if self.offset % self.dtype.itemsize else raw
        return aligned.view(self.dtype).view(self.shape)

    def read_columns(self, columns: slice) -> torch.Tensor:
        """A slice of the second axis. The disk is quicker with whole rows, so those are read a band at a time."""
        height, width, *rest = self.shape
        if (kept := len(range(width)[columns])) == width:
            return self.read()
        out = torch.empty(height, kept, *rest, dtype=self.dtype, device="cpu")
        step = max(1, BAND_BYTES * height // self.nbytes)
        for band in (slice(first, first + step) for first in range(0, height, step)):
            out.numpy()[band] = self.rows(band).read().numpy()[:, columns]  # torch would start threads for each copy
        return out


def checkpoint_in(folder: Path, prefix: str = "") -> dict[str, Stored]:
    """The tensors of each file in which the index lists a name with this prefix. With no index, those of all files."""
    if not (index := folder / INDEX).exists():
        return tensors_in(folder)
    try:
        files = json.loads(index.read_bytes())["weight_map"]
        names = sorted({file for tensor, file in files.items() if tensor.startswith(prefix)})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Refusal(f"{index} is not an index of safetensors files. Download it again.") from None
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise Refusal(f"{folder} lacks {len(missing)} of the model's files, such as {missing[0]}. Finish the download.")
    return _tensors(folder / name for name in names)


def tensors_in(folder: Path) -> dict[str, Stored]:
    if not (paths := sorted(folder.glob("*.safetensors"))):
        raise Refusal(f"{folder} is not a folder with safetensors files. Check the path, and that it is on every node.")
    return _tensors(paths)


def _tensors(paths: Iterable[Path]) -> dict[str, Stored]:
    """In the order in which they lie on the disk."""
    return dict(item for path in paths for item in sorted(_header(path).items(), key=lambda item: item[1].offset))


def _header(path: Path) -> dict[str, Stored]:
    try:
        file, size = DirectFile(path), path.stat().st_size
    except OSError as error:
        raise Refusal(f"cannot open {path}: {error.strerror}. Check the file and who may read it.") from None
    damaged = Refusal(f"{path} is not a safetensors file of weights. Download it again.")
    if (length := int.from_bytes(file.read(0, 8).tobytes(), "little")) > MAX_HEADER_BYTES:
        raise damaged
    text = file.read(8, length).tobytes()
    try:
        entries = json.loads(text).items()
        tensors = {name: _stored(file, 8 + length, entry) for name, entry in entries if name != "__metadata__"}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise damaged from None
    if (end := max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)) > size:
        raise Refusal(f"{path} has {size:,} of its {end:,} bytes. Finish the download.")
    return tensors


def _stored(file: DirectFile, data_start: int, entry: dict[str, Any]) -> Stored:
    first, end = entry["data_offsets"]
    tensor = Stored(file, data_start + first, DTYPES[entry["dtype"]], tuple(entry["shape"]))
    are_counts = all(type(number) is int and number >= 0 for number in (first, *tensor.shape))
    if not are_counts or tensor.nbytes != end - first:
        raise ValueError(entry)
    return tensor

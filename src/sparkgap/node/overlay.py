"""Makes a model with some tensors replaced. Shards that hold none of them are links to the stock files."""

import json
import math
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from sparkgap.node import CallError, children, derived
from sparkgap.node.partial import FLUSH_BYTES, chunks, settle

MOST_HEADER_BYTES = 100 * 10**6  # the format's own limit
WRONG_PACK = "use an overlay that was made for this very pack."


class Tensor(NamedTuple):
    path: Path
    start: int
    size: int
    dtype: str
    shape: list[int]


class Shard(NamedTuple):
    tensors: dict[str, Tensor]  # in the order of their bytes
    metadata: dict[str, Any]


def _read(path: Path) -> Shard:
    try:
        with path.open("rb") as file:
            if (length := int.from_bytes(file.read(8), "little")) > MOST_HEADER_BYTES:
                raise ValueError("its header is too large")
            header = json.loads(file.read(length))
        metadata, tensors = header.pop("__metadata__", None), {}
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = entry["data_offsets"]
            if not 0 <= start <= end <= path.stat().st_size - 8 - length:
                raise ValueError(f"it ends before the bytes of {name}")
            if not (kind := re.fullmatch(r"BOOL|(?:BF|[CFIU])(4|6|8|16|32|64)(?:_E\dM\d\w*)?", entry["dtype"])):
                raise ValueError(f"{name} has the unknown dtype {entry['dtype']}")
            if math.prod(entry["shape"]) * int(kind[1] or 8) != 8 * (end - start):
                raise ValueError(f"the size of {name} is not that of its shape")
            tensors[name] = Tensor(path, 8 + length + start, end - start, entry["dtype"], entry["shape"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        fix = "fetch it again, or name another."
        raise CallError(f"{path} is not a whole safetensors file.", detail=str(error)[:200], fix=fix) from error
    return Shard(tensors, {"__metadata__": metadata} if metadata else {})


def apply(progress: children.Progress, folder: str, model: str, names: list[str], overlay: str, whole: bool) -> None:
    """`whole` is false on a worker that has only some shards, and so not every tensor."""
    new = _read(Path(overlay)).tensors
    touched = {}
    for name in (name for name in names if name.endswith(".safetensors")):
        if new.keys() & (shard := _read(Path(model, name))).tensors.keys():
            touched[name] = shard
    _require_fit(new, {name: each for shard in touched.values() for name, each in shard.tensors.items()}, whole)
    with derived.making(folder) as partial:
        needed, free = sum(Path(model, name).stat().st_size for name in touched), shutil.disk_usage(partial).free
        if needed > free:
            cause = f"the overlay needs {needed / 2**30:.1f} GiB on disk, and {free / 2**30:.1f} GiB is free."
            raise CallError(cause, fix=f"make room in {partial.parent}.")
        derived.take_over(model, [name for name in names if name not in touched], partial)
        for name, shard in touched.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            _write(progress, partial / name, {key: new.get(key, old) for key, old in shard.tensors.items()}, shard)


def _require_fit(new: dict[str, Tensor], stock: dict[str, Tensor], whole: bool) -> None:
    if not new:
        raise CallError("the overlay holds no tensor.", fix=WRONG_PACK)
    for name, tensor in new.items():
        if whole and name not in stock:
            raise CallError(f"the overlay has the tensor {name}, and the model has none such.", fix=WRONG_PACK)
        if name in stock and stock[name].shape != tensor.shape:
            cause = f"the overlay's {name} has the shape {tensor.shape}, and the model's {stock[name].shape}."
            raise CallError(cause, fix=WRONG_PACK)


def _write(progress: children.Progress, path: Path, tensors: dict[str, Tensor], stock: Shard) -> None:
    header, offset = dict(stock.metadata), 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.size]}
        offset += tensor.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        settled = file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            with tensor.path.open("rb") as source:
                source.seek(tensor.start)
                for data in chunks(source, tensor.size):
                    file.write(data)
                    if file.tell() - settled > FLUSH_BYTES:
                        settle(file)
                        settled = file.tell()
                        progress(f"{path.name}: {settled / offset:.0%}")  # It also ends us if the head has gone.

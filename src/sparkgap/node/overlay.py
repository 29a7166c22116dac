"""Makes a model with some tensors replaced. Shards that hold none of them are links to the stock files."""

import json
import shutil
from pathlib import Path

from sparkgap.node import derived
from sparkgap.node.calls import CallError, call, progress
from sparkgap.node.headers import Header, Tensor, read_header
from sparkgap.node.partial import FLUSH_BYTES, chunks, sync_to_disk

WRONG_PACK = "use an overlay that was made for this very pack."


@call(timeout_s=None)
def apply(folder: str, model: str, names: list[str], overlay: str, whole: bool) -> None:
    """Makes `folder` from the files `names` of `model`. `whole` is false on a worker that has only some shards."""
    new = read_header(Path(overlay))
    touched = {}
    for name in (name for name in names if name.endswith(".safetensors")):
        if new.tensors.keys() & (shard := read_header(Path(model, name))).tensors.keys():
            touched[name] = shard
    stock = {name: each for shard in touched.values() for name, each in shard.tensors.items()}
    _require_fit(new.tensors, stock, whole)
    with derived.making(folder) as partial:
        needed, free = sum(Path(model, name).stat().st_size for name in touched), shutil.disk_usage(partial).free
        if needed > free:
            cause = f"the overlay needs {needed / 2**30:.1f} GiB on disk, and {free / 2**30:.1f} GiB is free."
            raise CallError(cause, fix=f"make room in {partial.parent}.")
        derived.link_or_copy(model, [name for name in names if name not in touched], partial)
        for name, shard in touched.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            _write(partial / name, Path(model, name), shard, Path(overlay), new)


def _require_fit(new: dict[str, Tensor], stock: dict[str, Tensor], whole: bool) -> None:
    if not new:
        raise CallError("the overlay holds no tensor.", fix=WRONG_PACK)
    for name, tensor in new.items():
        if whole and name not in stock:
            raise CallError(f"the overlay has the tensor {name}, and the model has none such.", fix=WRONG_PACK)
        if name in stock and stock[name].shape != tensor.shape:
            cause = (
                f"the overlay's {name} has the shape {list(tensor.shape)}, and the model's {list(stock[name].shape)}."
            )
            raise CallError(cause, fix=WRONG_PACK)


def _write(path: Path, stock_path: Path, stock: Header, overlay_path: Path, overlay: Header) -> None:
    """Writes the stock shard again, in the same order, with the overlay's tensors in place of its own."""
    header: dict[str, object] = {"__metadata__": stock.metadata} if stock.metadata else {}
    pieces, offset = [], 0
    for name in sorted(stock.tensors, key=lambda name: stock.tensors[name][2:]):
        source_path, source = (overlay_path, overlay) if name in overlay.tensors else (stock_path, stock)
        dtype, shape, start, end = source.tensors[name]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset := offset + end - start]}
        pieces.append((source_path, source.data_start + start, end - start))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        synced = file.write(len(text).to_bytes(8, "little") + text)
        for source_path, start, size in pieces:
            with source_path.open("rb") as piece:
                piece.seek(start)
                for data in chunks(piece, size):
                    file.write(data)
                    if file.tell() - synced > FLUSH_BYTES:
                        sync_to_disk(file)
                        synced = file.tell()
                        progress(f"{path.name}: {synced / offset:.0%}")  # It raises if the head has gone.

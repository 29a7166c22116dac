"""Repacks one rank's columns of DeepSeek-V4.1's Engram tables for the vLLM plugin, so that a row takes one read.

The original shards keep a row's values and its scales 98 GB apart. Here each column is a safetensors file with one U8
tensor, `layers.L.engram.embed.from_row.FIRST`, in which a row's scales follow its values.
"""

import itertools
import json
import math
import shutil
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sparkgap.node import derived
from sparkgap.node.calls import CallError, call, progress
from sparkgap.node.disk import read_json
from sparkgap.node.headers import read_header
from sparkgap.node.partial import drop_page_cache, sync_to_disk

DESCRIPTION, FORMAT = "engram.json", 1  # The plugin's engram/tables.py reads these.
BAND_ROWS, BANDS_A_FLUSH = 2**13, 32
HEADER_BYTES = 4096
UNCHECKED = "unchecked"
WRONG_TABLES = "use the shards of the original model, of the pack's own release."


class Part(NamedTuple):
    """A table's values, or its scales."""

    path: Path
    offset: int
    rows: int
    width: int


@dataclass(frozen=True)
class Column:
    layer: int
    rows: range
    parts: tuple[Part, Part]

    @property
    def name(self) -> str:
        return f"layers.{self.layer}.engram.embed.from_row.{self.rows.start}"

    @property
    def row_bytes(self) -> int:
        return sum(part.width for part in self.parts)


@call(timeout_s=None)
def run(folder: str, shards: str, model: str, rank: int, ranks: int) -> None:
    """Makes `folder` from the tables in the folder `shards`. A run that is cut short keeps its finished columns."""
    finished = Path(f"{folder}.columns")
    with derived.making(folder) as partial:
        for line in repack(finished, Path(shards), Path(model), rank, ranks):
            progress(line)  # It raises if the head has gone.
        finished.replace(partial)


def repack(folder: Path, shards: Path, model: Path, rank: int = 0, ranks: int = 1) -> Iterator[str]:
    """Writes the columns that `folder` lacks, and then its description. Yields a line of progress before each."""
    paths = {each: folder / f"{each.name}.safetensors" for each in columns_of(shards, model, rank, ranks)}
    left = [column for column, path in paths.items() if not path.exists()]
    folder.mkdir(exist_ok=True)
    (folder / UNCHECKED).unlink(missing_ok=True)
    needed, free = sum(len(each.rows) * each.row_bytes for each in left), shutil.disk_usage(folder).free
    if needed > free:
        raise CallError(
            f"repacking Engram's tables needs {needed / 2**30:.1f} GiB on disk, and {free / 2**30:.1f} GiB is free.",
            fix=f"make room in {folder.parent}, or turn off the setting that repacks them.",
        )
    for number, column in enumerate(left, len(paths) - len(left) + 1):
        yield f"column {number} of {len(paths)}"
        _write(column, paths[column])
    (folder / DESCRIPTION).write_text(json.dumps({"format": FORMAT, "rank": rank, "ranks": ranks}))


def columns_of(shards: Path, model: Path, rank: int, ranks: int) -> list[Column]:
    """Returns that rank's columns of every table. They are dealt to the ranks in turn, as the plugin deals them."""
    parts = {}
    for path in sorted(shards.glob("*.safetensors")):
        header = read_header(path)
        for name, (dtype, shape, start, _) in header.tensors.items():
            if len(shape) == 2 and dtype.startswith("F8_"):
                parts[name] = Part(path, header.data_start + start, shape[0], shape[1])
    columns = []
    for layer, (rows, heights) in _tables(model / "config.json").items():
        values, scales = (parts.get(f"layers.{layer}.engram.embed.{part}") for part in ("weight", "scale"))
        if not (values and scales and values.rows == scales.rows == rows >= sum(heights)):
            raise CallError(f"{shards} lacks layer {layer}'s Engram table of {rows:,} rows.", fix=WRONG_TABLES)
        bounds = list(itertools.pairwise(itertools.accumulate(heights, initial=0)))
        columns += [Column(layer, range(first, stop), (values, scales)) for first, stop in bounds[rank::ranks]]
    return columns


def _tables(config_path: Path) -> dict[int, tuple[int, list[int]]]:
    """Returns each layer's rows, and the heights of its columns: the next primes from `engram_vocab_size` on."""
    whole: Any = read_json(config_path)
    config = whole.get("text_config", whole)
    try:
        count = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"]
        primes = filter(_is_prime, itertools.count(config["engram_vocab_size"]))
        sizes = zip(config["engram_layer_ids"], config["engram_num_embeddings"], strict=True)
        return {layer: (rows, list(itertools.islice(primes, count))) for layer, rows in sizes}
    except (LookupError, TypeError, ValueError):
        cause = f"{config_path} does not describe Engram tables."
        raise CallError(cause, fix="repack them only for DeepSeek-V4.1.") from None


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def _write(column: Column, path: Path) -> None:
    """The file gets its name only after it has been read back from the disk, and compared with the shards."""
    unchecked = path.with_name(UNCHECKED)
    with unchecked.open("w+b") as file:
        for number, band in enumerate(_content(column)):
            file.write(band)
            if number % BANDS_A_FLUSH == 0:
                sync_to_disk(file)
        sync_to_disk(file)
        file.seek(0)
        for number, band in enumerate(_content(column)):
            if file.read(len(band)) != band:
                raise CallError(
                    f"{unchecked} does not read back as it was written.", fix="check the disk, and try again."
                )
            if number % BANDS_A_FLUSH == 0:
                drop_page_cache(file)
        drop_page_cache(file)
    unchecked.rename(path)


def _content(column: Column) -> Iterator[bytes]:
    """Yields the column's file: its header, and then bands of rows."""
    shape = [len(column.rows), column.row_bytes]
    header = json.dumps({column.name: {"dtype": "U8", "shape": shape, "data_offsets": [0, math.prod(shape)]}})
    yield struct.pack("<Q", HEADER_BYTES - 8) + header.encode().ljust(HEADER_BYTES - 8)
    for values, scales in zip(*(_bands(part, column.rows) for part in column.parts), strict=True):
        pieces = [b""] * (2 * len(values))
        pieces[0::2], pieces[1::2] = values, scales
        yield b"".join(pieces)


def _bands(part: Part, rows: range) -> Iterator[tuple[bytes, ...]]:
    """Yields these rows in bands, and leaves none in the page cache. `struct` cuts them up faster than slices would."""
    with part.path.open("rb") as file:
        file.seek(part.offset + rows.start * part.width)
        for number, first in enumerate(rows[::BAND_ROWS]):
            count = min(BAND_ROWS, rows.stop - first)
            yield struct.unpack(f"{part.width}s" * count, file.read(count * part.width))
            if number % BANDS_A_FLUSH == 0:
                drop_page_cache(file)
        drop_page_cache(file)

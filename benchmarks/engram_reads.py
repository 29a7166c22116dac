"""Counts the disk reads that a token of real text costs each of two ranks, with Engram's levers off and on.

    python -m benchmarks.engram_reads TOKENIZER.json [FILE ...] [--tokens 131072] [--json]

The text is one prompt to a server that has just started. It is hashed with vLLM's constants for V4.1's real tables, and
goes through the plugin's own reader and cache, on sparse files of the real size. Without files the texts are Python's
manual and its library. It needs vLLM and V4.1's tokenizer, and no GPU.
"""

import argparse
import functools
import json
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from vllm.models.deepseek_v41.common import engram

from sparkgap.node import repack
from sparkgap_vllm.checkpoint.shards import tensors_in
from sparkgap_vllm.engram import tables
from sparkgap_vllm.engram.hashing import Hash
from sparkgap_vllm.engram.read_ahead import ReadAhead
from sparkgap_vllm.engram.reader import Reader
from tests.plugin import checkpoints

RANKS = 2
CONFIG = checkpoints.FULL_SIZE | {"engram_compressed_vocab_size": 99_092}


@dataclass(frozen=True)
class Levers:
    repacked: bool
    cache_mib: int
    step_tokens: int = 4096


LEVERS = {"off": Levers(repacked=False, cache_mib=0), "on": Levers(repacked=True, cache_mib=128)}


def reads_per_token(
    tokens: Sequence[int], tokenizer: Path, levers: dict[str, Levers] = LEVERS
) -> dict[str, list[float]]:
    """For "off" and for "on", the reads a token of each rank. `tokenizer` is V4.1's tokenizer.json."""
    with tempfile.TemporaryDirectory() as folder:
        found = sparse_tables(Path(folder))
        return {
            name: [count(tokens, real_hash(tokenizer), found[each.repacked], rank, each) for rank in range(RANKS)]
            for name, each in levers.items()
        }


@functools.cache
def real_hash(tokenizer: Path) -> Hash:
    layout = engram.EngramLayout(SimpleNamespace(**CONFIG))
    token_map, size = engram.build_compressed_token_map(PreTrainedTokenizerFast(tokenizer_file=str(tokenizer)))
    if size != layout.compressed_vocab_size:
        raise SystemExit(f"{tokenizer} is not the tokenizer of DeepSeek-V4.1.")
    multipliers = engram.compute_hash_multipliers(layout.layer_ids, layout.max_ngram_size, size)
    return Hash(np.array(token_map), token_map[layout.pad_token_id], multipliers.numpy(), np.array(layout.primes))


def sparse_tables(folder: Path) -> dict[bool, list]:
    """By whether they are repacked."""
    shards, repacked, config = folder / "shards", folder / "repacked", SimpleNamespace(**CONFIG)
    checkpoints.write_sparse_tables(shards, CONFIG)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    columns = {each.name: ("U8", (len(each.rows), each.row_bytes)) for each in repack.columns_of(shards, folder, 0, 1)}
    checkpoints.write_sparse(repacked / "columns.safetensors", columns)
    (repacked / repack.DESCRIPTION).write_text(json.dumps({"format": repack.FORMAT}))
    return {False: tables.find(tensors_in(shards), shards, config), True: tables.find_repacked(repacked, config)}


def count(tokens: Sequence[int], hash: Hash, found: list, rank: int, levers: Levers) -> float:
    share, step = tables.share_of(rank, RANKS), levers.step_tokens
    columns = [tables.columns_of(table, hash.primes[n].ravel().tolist(), share) for n, table in enumerate(found)]
    reader = Reader(columns, step, levers.cache_mib, threads=1)
    (ahead := ReadAhead(reader, hash, share, step, lambda ids: ids < 0)).add("prompt", tokens)
    rows = hash.rows(np.array(tokens), np.zeros(len(tokens), bool), share)
    out = np.empty((step, reader.shape[1], reader.row_bytes), np.uint8)
    for first in range(0, len(tokens), step):
        ahead.step({"prompt": range(first, first + step)})
        for table, of_table in enumerate(rows[:, first : first + step]):
            reader.read(table, of_table, out[: len(of_table)])
    return round(reader.counters()["reads"] / len(tokens), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer", type=Path, metavar="TOKENIZER.json")
    parser.add_argument("files", type=Path, nargs="*", metavar="FILE")
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[8192, 131072], help="lengths at which to cut each text"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if absent := [path for path in (options.tokenizer, *options.files) if not path.is_file()]:
        parser.error(f"{absent[0]} is not a file.")
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = {str(path): path.read_text() for path in options.files} or {
        "prose": "\n".join(dict.fromkeys(topics.values())),
        "code": "\n".join(path.read_text() for path in library),
    }
    results = []
    for name, text in texts.items():
        ids = Tokenizer.from_file(str(options.tokenizer)).encode(text[: 10 * max(options.tokens)]).ids
        for length in sorted({min(length, len(ids)) for length in options.tokens if length > 0} - {0}):
            results.append({"text": name, "tokens": length} | reads_per_token(ids[:length], options.tokenizer))
    lines = ("{text:12}{tokens:9,} tokens   off {off}   on {on}".format(**each) for each in results)
    print(json.dumps(results, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()

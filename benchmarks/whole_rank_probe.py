"""An extension of vLLM's worker for whole_rank.py. vLLM imports it before it loads the model."""

import json
from pathlib import Path
from typing import Any

from vllm.v1.worker.workspace import current_workspace_manager

from benchmarks import scripted, serving_probe
from sparkgap_vllm.checkpoint import shards
from sparkgap_vllm.checkpoint.direct import DirectFile

INDEX_KEY_BYTES = 132
FLASHINFER_WORKSPACE_BYTES = 128 * 2**20  # which GB10's attention has, and Hopper's does not
in_files = shards.checkpoint_in


def with_repeated_experts(folder: Path, prefix: str = "") -> dict[str, shards.Stored]:
    """Each block gets a file under its own name, so that the loader cannot read two blocks as one."""
    found, repeats = in_files(folder, prefix), json.loads((folder / "repeats.json").read_text())
    files: dict[str, DirectFile] = {}
    for name, hole in found.items():
        block, is_expert, rest = name.partition(".ffn.experts.")
        if is_expert and block in repeats:
            stored = found[repeats[block] + is_expert + rest]
            if block not in files:
                files[block] = DirectFile(stored.file.path)
                files[block].path = hole.file.path
            found[name] = shards.Stored(files[block], stored.offset, stored.dtype, stored.shape)
    return found


shards.checkpoint_in = with_repeated_experts


class Probe(serving_probe.Probe, scripted.Scripted):
    def hopper_only_bytes(self: Any) -> int:
        """vLLM's scratch buffer is as large as its largest user: Hopper's attention here, the indexers on a GB10."""
        manager = current_workspace_manager()
        scratch = sum(each.nbytes for each in manager._current_workspaces if each is not None)
        keys = max(getattr(module, "max_total_seq_len", 0) for module in self.get_model().modules())
        return int(scratch - keys * INDEX_KEY_BYTES - FLASHINFER_WORKSPACE_BYTES)

    def engram_reads(self: Any) -> int:
        return int(self.get_model().engram_rows.counters()["reads"])

    def chunk_tokens(self: Any) -> int:
        """The most of a lone prompt in one step."""
        return int(self.scheduler_config.max_num_scheduled_tokens or self.scheduler_config.max_num_batched_tokens)

"""An extension of vLLM's worker for whole_rank.py. vLLM imports it before it loads the model."""

import json
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.v1.worker.workspace import current_workspace_manager

from benchmarks import serving_probe
from sparkgap_vllm.checkpoint import shards
from sparkgap_vllm.exl3 import Experts

INDEX_KEY_BYTES = 132
FLASHINFER_WORKSPACE_BYTES = 128 * 2**20  # which GB10's attention has, and Hopper's does not
in_files, run_experts = shards.checkpoint_in, Experts.__call__
# By rows and layer, the tensor into which a CUDA graph writes its choice of experts. Keeping it adds no kernel.
routes: dict[int, dict[Experts, torch.Tensor]] = {}


def with_repeated_experts(folder: Path) -> dict[str, shards.Stored]:
    found, repeats = in_files(folder), json.loads((folder / "repeats.json").read_text())
    for name in found:
        block, is_expert, rest = name.partition(".ffn.experts.")
        if is_expert and block in repeats:
            found[name] = found[repeats[block] + is_expert + rest]
    return found


def keeping_routes(experts: Experts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    # Decode steps replay whole graphs. vLLM captures piecewise ones of the same sizes for prompts.
    is_capturing = torch.cuda.is_current_stream_capturing()
    if is_capturing and get_forward_context().cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE:
        routes.setdefault(len(x), {})[experts] = ids
    return run_experts(experts, x, ids, weights)


shards.checkpoint_in, Experts.__call__ = with_repeated_experts, keeping_routes


class Probe(serving_probe.Probe):
    def hopper_only_bytes(self: Any) -> int:
        """vLLM's scratch buffer is as large as its largest user: Hopper's attention here, the indexers on a GB10."""
        scratch = sum(each.nbytes for each in current_workspace_manager()._current_workspaces if each is not None)
        keys = max(getattr(module, "max_total_seq_len", 0) for module in self.get_model().modules())
        return int(scratch - keys * INDEX_KEY_BYTES - FLASHINFER_WORKSPACE_BYTES)

    def distinct_experts(self: Any, streams: str) -> float:
        """The mean over the model's layers, in the last decode step of that many streams."""
        top_k = self.model_config.hf_text_config.num_experts_per_tok  # The drafter's layers choose fewer.
        chosen = routes[int(streams) * self.model_runner.decode_query_len].values()
        return mean(len(ids[ids >= 0].unique()) for ids in chosen if ids.shape[1] == top_k)

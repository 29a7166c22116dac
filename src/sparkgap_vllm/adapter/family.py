"""Which of a checkpoint's matrices make each of vLLM's layers, with tensor names as ExLlamaV3 writes them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count, product
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from sparkgap_vllm.adapter.methods import Exl3LinearMethod, Exl3MoEMethod, check_experts
from sparkgap_vllm.adapter.options import Options
from sparkgap_vllm.checkpoint.pack import Pack
from sparkgap_vllm.checkpoint.shards import Stored
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3 import Kernel

# ExLlamaV3 stores these parts one by one, even where the original checkpoint has them fused.
FUSED: Mapping[str, Sequence[str]] = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
EXPERT_PARTS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
# It also splits a vision tower's `qkv`, and keeps the original beside the parts.
SPLIT_QKV = re.compile(r"\.[qkv]_proj\.\w+$")


class Family:
    """Serves any model of vLLM's standard layers. A subclass adds what one architecture needs besides."""

    is_known = False  # If not, its loading code and its pack's scales are checked at each load.

    def __init__(self, tensors: Mapping[str, Stored], options: Options, root: str = "") -> None:
        """`root` is the prefix that vLLM puts before the names of a whole model's layers, if any."""
        self.pack = Pack({name: tensor for name, tensor in tensors.items() if not _is_spare_copy(name, tensors)})
        self.fused, self.options, self._root = dict(FUSED), options, root
        self._turns = count()
        split = (name.rpartition(".") for name in tensors)
        self._stored_as = {matrix: matrix for matrix, _, suffix in split if suffix in ("trellis", "weight")}

    def building(self) -> AbstractContextManager[None]:
        """Surrounds the building of the model."""
        return nullcontext()

    def kernels(self, model: Any) -> set[Kernel]:
        """Those that the model needs besides its matrices' own."""
        return set()

    def compile_stock_kernels(self) -> None:
        """vLLM's own, while the weights still leave memory for a compiler."""

    def built(self, model: Any) -> None:
        """Called once the model is built, before anything is loaded."""

    def supplied_tensors(self) -> dict[str, torch.Tensor]:
        """Tensors that the model wants and the checkpoint may lack, by the names that they would have there."""
        return {}

    def add_mapper(self, mapper: Any) -> None:
        """Learns vLLM's names for the matrices from one of the model's `WeightsMapper`s."""
        renamed = mapper.apply_dict({f"{name}.weight": matrix for name, matrix in self._stored_as.items()})
        self._stored_as |= {name.removesuffix(".weight"): matrix for name, matrix in renamed.items()}

    def method_for(self, layer: Any, prefix: str) -> Any:
        """None stands for plain weights, except in a linear layer."""
        if isinstance(layer, RoutedExperts):
            experts = self.experts_of(layer, prefix)
            matrices = [matrix for expert in experts for matrix in expert]
            if any(map(self.pack.is_exl3, matrices)):
                check_experts(layer)
                piece = self.pack.piece
                pieces = [(piece(gate), piece(up), piece(down)) for gate, up, down in experts]
                return Exl3MoEMethod(layer.moe_config, pieces, next(self._turns))
        elif isinstance(layer, LinearBase | ParallelLMHead):
            matrices = self.matrices_of(prefix)
            # vLLM can fuse only like with like, so a layer with a plain part gets its other parts decoded.
            if any(map(self.pack.is_exl3, matrices)) and not any(map(self.pack.is_plain, matrices)):
                return Exl3LinearMethod([self.pack.piece(matrix) for matrix in matrices], self.options.unpack_dense)
        else:
            return None
        return self.other_method(layer, prefix, matrices)

    def other_method(self, layer: Any, prefix: str, matrices: Sequence[str]) -> Any:
        """The method for a layer that is not EXL3."""
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def matrices_of(self, prefix: str) -> list[str]:
        """The checkpoint's names for the matrices of the dense layer `prefix`, in the order of their outputs."""
        if self._is_stored(prefix):
            return [self._stored_name(prefix)]
        path, dot, leaf = prefix.rpartition(".")
        if self._is_stored(f"{path}{dot}{self.fused.get(leaf, [leaf])[0]}.slice.0"):
            raise Refusal(f"the checkpoint has {prefix} in slices, which the plugin cannot serve. Use another format.")
        return [self._stored_name(f"{path}{dot}{part}") for part in self.fused.get(leaf, [leaf])]

    def experts_of(self, layer: Any, prefix: str) -> list[list[str]]:
        """The checkpoint's names for the gate, up and down of each routed expert."""
        own = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        paths = prefix, prefix.replace(".mlp.", ".block_sparse_moe.")  # as MiniMax-M2 stores what vLLM calls `mlp`
        spellings = product(paths, (own, *EXPERT_PARTS))
        found = ((path, parts) for path, parts in spellings if self._is_stored(f"{path}.0.{parts[-1]}"))
        path, parts = next(found, (prefix, own))
        experts = range(layer.moe_config.num_logical_experts)
        return [[self._stored_name(f"{path}.{expert}.{part}") for part in parts] for expert in experts]

    def _is_stored(self, name: str) -> bool:
        return name.removeprefix(f"{self._root}.") in self._stored_as

    def _stored_name(self, name: str) -> str:
        name = name.removeprefix(f"{self._root}.")
        return self._stored_as.get(name, name)


def _is_spare_copy(name: str, tensors: Mapping[str, Stored]) -> bool:
    split = SPLIT_QKV.search(name)
    return split is not None and f"{name[: split.start()]}.qkv.weight" in tensors

"""vLLM's dense and expert layers, computed by the EXL3 kernels. Their weights are not torch parameters."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.models.deepseek_v4.common.grouped_wo_a import DeepseekV4GroupedWoA
from vllm.models.deepseek_v41.quant_config import DeepseekV4FP8Config

from sparkgap_vllm.adapter.quantization import Exl3Config
from sparkgap_vllm.checkpoint.pack import Pack, Piece
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3 import Experts, Linear, Matrix
from sparkgap_vllm.exl3.layers import Role

Destination = tuple[Piece, Callable[[Matrix], None]]


def choose(pack: Pack, layer: Any, prefix: str) -> Any:
    """The method for a layer that is EXL3 or native. None stands for plain weights, except in a linear layer."""
    if not isinstance(layer, LinearBase | RoutedExperts | ParallelLMHead):
        return None
    matrices = pack.matrices_of(prefix)
    if any(map(pack.is_exl3, matrices)):
        pieces = [pack.piece(matrix) for matrix in matrices]
        return Exl3MoEMethod(layer.moe_config, pieces) if isinstance(layer, RoutedExperts) else Exl3LinearMethod(pieces)
    if f"{matrices[0]}.scale" in pack.tensors:
        native = DeepseekV4FP8Config(weight_block_size=Exl3Config.weight_block_size)
        return native.get_quant_method(layer, prefix)
    if f"{matrices[0]}.weight" not in pack.tensors:
        raise Refusal(f"the checkpoint lacks {matrices[0]}. Use a complete one; DSpark needs its `mtp` tensors.")
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class Exl3Method:
    """Holds whole matrices until its layer is made, and from then this rank's share, until the loader takes them."""

    pieces: Sequence[Piece]
    destinations: list[Destination]


class Exl3LinearMethod(Exl3Method, LinearMethodBase):
    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **__: Any
    ) -> None:
        pieces, widths = self.pieces, output_partition_sizes
        # A replicated layer also knows the group's size, so only its shape tells whether it is cut.
        rank, ranks = (layer.tp_rank, layer.tp_size) if _is_cut(layer, widths) else (0, 1)
        if isinstance(layer, DeepseekV4GroupedWoA):
            groups = len(pieces) // ranks
            pieces, widths = pieces[rank * groups : (rank + 1) * groups], [widths[0] // groups] * groups
        elif isinstance(layer, RowParallelLinear):
            pieces = [piece.cut_inputs(rank, ranks) for piece in pieces]
        else:
            pieces = [piece.cut_outputs(rank, ranks) for piece in pieces]
        for piece, width in zip(pieces, widths, strict=True):
            _check_shape(piece, input_size_per_partition, width)
        self.linear = Linear([piece.spec for piece in pieces], _building_on())
        self.destinations = [(piece, partial(self.linear.load, part)) for part, piece in enumerate(pieces)]

    def apply(self, layer: Any, x: torch.Tensor, bias: None = None) -> torch.Tensor:
        if x.dim() == 2:
            return self.linear(x)
        return torch.unflatten(self.linear(x.flatten(0, -2)), 0, x.shape[:-1])


class Exl3MoEMethod(Exl3Method, FusedMoEMethodBase):
    def __init__(self, moe: Any, pieces: Sequence[Piece]) -> None:
        """`pieces` are gate, up and down of each expert in turn."""
        super().__init__(moe)
        self.pieces = pieces

    def create_weights(self, layer: Any, hidden_size: int, intermediate_size_per_partition: int, **_: Any) -> None:
        rank, ranks = self.moe.tp_rank, self.moe.tp_size
        shares: dict[Role, list[Piece]] = {
            "gate": [piece.cut_outputs(rank, ranks) for piece in self.pieces[0::3]],
            "up": [piece.cut_outputs(rank, ranks) for piece in self.pieces[1::3]],
            "down": [piece.cut_inputs(rank, ranks) for piece in self.pieces[2::3]],
        }
        _check_shape(shares["gate"][0], hidden_size, intermediate_size_per_partition)
        specs = [(gate.spec, up.spec, down.spec) for gate, up, down in zip(*shares.values(), strict=True)]
        self.experts = Experts(specs, layer.swiglu_limit or math.inf, _building_on())
        self.destinations = [
            (piece, partial(self.experts.load, expert, role))
            for role, pieces in shares.items()
            for expert, piece in enumerate(pieces)
        ]

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        """vLLM runs the shared expert beside this, and adds up the ranks."""
        return self.experts(x, topk_ids, topk_weights)


def _is_cut(layer: Any, output_partition_sizes: list[int]) -> bool:
    return isinstance(layer, RowParallelLinear) or sum(output_partition_sizes) < layer.output_size


def _check_shape(piece: Piece, inputs: int, outputs: int) -> None:
    if (piece.spec.inputs, piece.spec.outputs) != (inputs, outputs):
        raise Refusal(
            f"this rank's share of {piece.name} is {piece.spec}, but config.json asks for {inputs} x {outputs}. "
            "Use the config.json that came with these weights."
        )


def _building_on() -> torch.device:
    """vLLM builds a model inside `with device:`."""
    return torch.empty(0).device

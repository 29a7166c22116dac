"""vLLM's dense and expert layers, computed by the EXL3 kernels. Their weights are not torch parameters."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args
from weakref import WeakValueDictionary

import torch
from torch.nn.functional import pad
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from sparkgap_vllm.checkpoint.pack import Piece
from sparkgap_vllm.checkpoint.shares import Axis, Expert, padded, share_dense, share_experts
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3 import Codebook, Experts, Kernel, Linear, Matrix, Spec, experts_kernels, linear_kernels
from sparkgap_vllm.exl3.layers import MAX_TOP_K, Role

Destination = tuple[Piece, Callable[[Matrix], None]]


class Exl3Method(ABC):
    """Building the model only works out this rank's share. The loader then compiles its kernels and allocates it."""

    matrices: list[str]  # the checkpoint's names for the whole layer's
    codebook: Codebook

    @abstractmethod
    def kernels(self) -> set[Kernel]: ...

    @abstractmethod
    def allocate(self, device: torch.device) -> list[Destination]:
        """Makes room for the share and hands over its pieces, so that their files close once they are read."""


class Exl3LinearMethod(Exl3Method, LinearMethodBase):
    by_handle: WeakValueDictionary[int, "Exl3LinearMethod"] = WeakValueDictionary()

    def __init__(self, pieces: list[Piece], unpacks: bool) -> None:
        self.matrices, self._pieces, self._unpacks = [piece.name for piece in pieces], pieces, unpacks
        self.codebook = pieces[0].spec.codebook

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        share = share_dense(self._pieces, *axes_of(layer))
        self._pieces, self._padding, self._kept = share.pieces, share.padding, share.kept
        self.widths, self._outputs = share.widths, sum(layer.output_partition_sizes)
        if sum(columns.stop - columns.start for columns in share.kept) != self._outputs:
            raise Refusal(
                f"vLLM pads {layer.prefix} wider than {self.matrices[-1]} is. Use a pack that leaves it plain."
            )
        self.is_whole_blocks = not any(share.padding) and sum(p.spec.outputs for p in share.pieces) == self._outputs

    def kernels(self) -> set[Kernel]:
        return linear_kernels([piece.spec for piece in self._pieces])

    def allocate(self, device: torch.device) -> list[Destination]:
        pieces, self._pieces = self._pieces, []
        self.linear = Linear([piece.spec for piece in pieces], device, unpacks=self._unpacks)
        self._handle = torch.zeros(1, device=device)
        self.by_handle[self._handle.data_ptr()] = self
        return [(piece, partial(self.linear.load, part)) for part, piece in enumerate(pieces)]

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """ExLlamaV3 quantizes a copy of a tied embedding as the head, which is fewer bytes to read at each step."""
        return layer

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if x.dim() != 2:
            return torch.unflatten(self.apply(layer, x.flatten(0, -2), bias), 0, x.shape[:-1])
        out = _compiled_linear(x, self._handle, self._outputs) if torch.compiler.is_compiling() else self.multiply(x)
        return out if bias is None else out + bias

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        out = self.linear(pad(x, self._padding) if any(self._padding) else x)
        return out if out.shape[1] == self._outputs else torch.cat([out[:, columns] for columns in self._kept], 1)


@torch.library.custom_op("sparkgap::exl3_linear", mutates_args=())
def _compiled_linear(x: torch.Tensor, handle: torch.Tensor, outputs: int) -> torch.Tensor:
    """What torch.compile sees of a dense layer. Experts need no such op: vLLM calls them from inside one of its own.

    The handle's address says which layer. A name would be a constant of the graph, and layers could not share one.
    """
    return Exl3LinearMethod.by_handle[handle.data_ptr()].multiply(x)


@_compiled_linear.register_fake
def _(x: torch.Tensor, handle: torch.Tensor, outputs: int) -> torch.Tensor:
    return x.new_empty(x.shape[0], outputs)


class Exl3MoEMethod(Exl3Method, FusedMoEMethodBase):
    def __init__(self, moe: Any, experts: Sequence[Expert], turn: int) -> None:
        super().__init__(moe)
        self._turn, self.codebook = turn, experts[0][0].spec.codebook
        self.matrices, self._pieces = [piece.name for expert in experts for piece in expert], experts

    def create_weights(self, layer: Any, hidden_size: int, **_: Any) -> None:
        self.hidden_size = hidden_size
        width, rank, ranks = self.moe.intermediate_size, self.moe.tp_rank, self.moe.tp_size
        self._pieces = share_experts(self._pieces, hidden_size, width, rank, ranks, self._turn)
        self.width = self._pieces[0][0].spec.outputs  # this rank's share of an expert
        self._swiglu_limit, self._padding = layer.swiglu_limit or math.inf, padded(hidden_size) - hidden_size

    def kernels(self) -> set[Kernel]:
        return experts_kernels(self._specs(), self.moe.experts_per_token)

    def allocate(self, device: torch.device) -> list[Destination]:
        self.experts = Experts(self._specs(), self._swiglu_limit, device)
        experts, self._pieces = self._pieces, []
        return [
            (piece, partial(self.experts.load, index, role))
            for index, expert in enumerate(experts)
            for role, piece in zip(get_args(Role), expert, strict=True)
        ]

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        """vLLM runs the shared expert beside this, and adds up the ranks."""
        if not self._padding:
            return self.experts(x, topk_ids, topk_weights)
        return self.experts(pad(x, (0, self._padding)), topk_ids, topk_weights)[:, : -self._padding].contiguous()

    def _specs(self) -> list[tuple[Spec, Spec, Spec]]:
        return [(gate.spec, up.spec, down.spec) for gate, up, down in self._pieces]


def check_experts(layer: Any) -> None:
    """Refuses routed experts that compute something other than what the kernels do."""
    moe = layer.moe_config
    unserved = {
        f"the activation {moe.activation.value}": moe.activation.value != "silu",
        "a scaled or shifted SwiGLU": layer.swiglu_alpha not in (None, 1) or layer.swiglu_beta,
        "biases": moe.has_bias,
        "routing weights on their inputs": layer.apply_router_weight_on_input,
        f"more than {MAX_TOP_K} choices a token": moe.experts_per_token > MAX_TOP_K,
        "shared or redundant experts among them": moe.num_local_experts != moe.num_logical_experts,
    }
    if found := [trait for trait, is_found in unserved.items() if is_found]:
        raise Refusal(
            f"the EXL3 kernels compute plain SwiGLU experts, but {layer.layer_name} have {' and '.join(found)}. "
            "Serve this model in another format."
        )


def axes_of(layer: Any) -> tuple[Axis, list[Axis]]:
    """The inputs of one of vLLM's dense layers, and the outputs of each of its parts."""
    widths, rank = layer.output_partition_sizes, layer.tp_rank
    if isinstance(layer, RowParallelLinear):
        return Axis.split(layer.input_size_per_partition, rank, layer.tp_size), [Axis.split(layer.output_size, 0, 1)]
    inputs = Axis.split(layer.input_size, 0, 1)
    if isinstance(layer, ParallelLMHead):
        return inputs, [Axis(layer.org_vocab_size, Axis.split(widths[0], rank, layer.tp_size).own)]
    # A replicated layer also knows the group's size, so only its shape tells whether it is cut.
    ranks = layer.output_size // sum(widths)
    copies = [1] * len(widths)
    if isinstance(layer, QKVParallelLinear):  # With fewer heads of keys and values than ranks, some ranks share one.
        copies[1:3] = [layer.num_kv_head_replicas] * 2
    return inputs, [Axis.split(width, rank % ranks // n, ranks // n) for width, n in zip(widths, copies, strict=True)]

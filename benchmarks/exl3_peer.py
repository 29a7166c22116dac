"""ExLlamaV3's ways of running a layer, each as a call that can be captured in a CUDA graph.

Where there is a choice, it goes in ExLlamaV3's favour: the benchmark takes its fastest way, and the sorting and
planning that its prefill does with the host's help are done here before the clock starts.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import torch

from sparkgap_vllm.exl3 import Matrix

Call = Callable[[], torch.Tensor]

MCG, MUL1, SILU = False, True, 0
NO_SOFT_CAP = 0.0
DECODE_SLOTS = 256  # the most that its decode kernel holds
FUSED_TIERS = ((33, 256, 64), (17, 32, 32), (1, 16, 16))  # fewest and most rows of an expert, rows of a tile
RECONSTRUCT_GROUP = 16
GEMV_BITS, GEMV_ROWS, INT8_ROWS, GEMM_ROWS = 4, 8, 2, 144


def _addresses(matrices: Sequence[Matrix]) -> list[torch.Tensor]:
    columns = ([getattr(matrix, name).data_ptr() for matrix in matrices] for name in ("trellis", "suh", "svh"))
    return [torch.tensor(column, device="cuda") for column in columns]


def _halves(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float16, device="cuda")


def dense_ways(peer: ModuleType, matrix: Matrix, x: torch.Tensor) -> dict[str, Call]:
    spec, rows = matrix.spec, len(x)
    out, rotated = _halves(rows, spec.outputs), _halves(rows, spec.inputs)
    operands = (x, matrix.trellis, out, matrix.suh, rotated, matrix.svh)
    addresses = _addresses([matrix])

    def gemm(allow_int8: bool) -> torch.Tensor:
        peer.allow_int8(allow_int8)
        peer.gemm(*operands, 0, MCG, MUL1, 0)
        return out

    def gemv() -> torch.Tensor:
        peer.gemv(*operands, MCG, MUL1)
        return out

    def decode_then_cublas() -> torch.Tensor:
        weight = _halves(1, spec.inputs, spec.outputs)
        peer.reconstruct(weight, *addresses, spec.bits, MCG, MUL1)
        return x @ weight[0]

    ways: list[tuple[str, Call, bool]] = [
        ("gemm", partial(gemm, allow_int8=False), rows <= GEMM_ROWS),
        ("int8", partial(gemm, allow_int8=True), rows <= INT8_ROWS),
        ("gemv", gemv, rows <= GEMV_ROWS and spec.bits == GEMV_BITS),
        ("cublas", decode_then_cublas, rows > GEMM_ROWS),
    ]
    return {name: call for name, call, applies in ways if applies}


class PeerExperts:
    def __init__(self, peer: ModuleType, experts: Sequence[Sequence[Matrix]], swiglu_limit: float) -> None:
        self.peer, self.limit, self.count = peer, swiglu_limit, len(experts)
        self.specs = [matrix.spec for matrix in experts[0]]
        self.hidden, self.width = self.specs[0].inputs, self.specs[0].outputs
        self.bits = [spec.bits for spec in self.specs]
        self.addresses = [_addresses(role) for role in zip(*experts, strict=True)]
        self.tables = [table for role in self.addresses for table in role]
        self.decode_scratch = [
            *(_halves(DECODE_SLOTS, size) for size in (self.hidden,) * 2 + (self.width,) * 3),
            torch.zeros(DECODE_SLOTS, self.hidden, device="cuda"),
            torch.zeros(8192, dtype=torch.int32, device="cuda"),
        ]
        groups = peer.prefill_concurrency(torch.cuda.current_device())
        self.prefill_scratch = [
            _halves(groups, FUSED_TIERS[0][1], size) for size in (self.hidden,) * 2 + (self.width,) * 2
        ]

    def ways(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> dict[str, Call]:
        x, ids, weights = x.half(), ids.long(), weights.half()
        if ids.numel() <= DECODE_SLOTS:
            return {"decode": partial(self._decode, x, ids, weights, torch.zeros_like(x, dtype=torch.float32))}
        return {"fused": self._prefill(x, ids, weights, FUSED_TIERS), "cublas": self._prefill(x, ids, weights, ())}

    def _decode(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        all_experts, no_biases, gated, no_shared_expert = (-1, -1), (None,) * 3, True, (None,) * 2
        routing = (x, ids, weights, *all_experts, self.hidden)
        settings = (*self.bits, MCG, MUL1, SILU, self.limit, NO_SOFT_CAP, gated)
        self.peer.decode_experts(
            *routing, *self.tables, *no_biases, *settings, *self.decode_scratch, out, *no_shared_expert
        )
        return out

    def _prefill(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, tiers: Sequence[tuple[int, int, int]]
    ) -> Call:
        """Experts with too many rows for the fused kernel's `tiers` are decoded and left to cuBLAS, as it does."""
        order = ids.flatten().argsort()
        rows, weights = order // ids.shape[1], weights.flatten()[order]
        counts = torch.bincount(ids.flatten(), minlength=self.count + 1)
        sizes = counts.tolist()
        launches = [_launch(sizes, *tier) for tier in tiers]
        fused_rows = max((high for _, high, _ in tiers), default=0)
        groups = [self._padded(group, sizes, rows, weights) for group in _alike_groups(sizes, above=fused_rows)]

        def call() -> torch.Tensor:
            out = torch.zeros_like(x, dtype=torch.float32)
            operands = (x, out, counts, rows, weights, *self.prefill_scratch, SILU, *self.bits, *self.tables)
            for active, *tier in launches:
                settings = (*(MCG, MUL1) * 3, self.limit, NO_SOFT_CAP)
                self.peer.prefill_experts(*operands, *settings, active, None, None, *tier)
            for group in groups:
                self._decode_then_cublas(x, out, *group)
            return out

        return call

    def _padded(
        self, group: list[int], sizes: list[int], rows: torch.Tensor, weights: torch.Tensor
    ) -> tuple[list[list[torch.Tensor]], torch.Tensor, torch.Tensor]:
        spans = [slice(sum(sizes[:expert]), sum(sizes[: expert + 1])) for expert in group]
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        addresses = [[table[group] for table in role] for role in self.addresses]
        return addresses, pad([rows[span] for span in spans]), pad([weights[span] for span in spans]).float()

    def _decode_then_cublas(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        addresses: list[list[torch.Tensor]],
        rows: torch.Tensor,
        weights: torch.Tensor,
    ) -> None:
        gate, up, down = matrices = [_halves(len(rows), spec.inputs, spec.outputs) for spec in self.specs]
        for matrix, tables, bits in zip(matrices, addresses, self.bits, strict=True):
            self.peer.reconstruct(matrix, *tables, bits, MCG, MUL1)
        inputs = x[rows]
        hidden = torch.nn.functional.silu((inputs @ gate).clamp_(max=self.limit)) * (inputs @ up).clamp_(
            -self.limit, self.limit
        )
        out.index_add_(0, rows.flatten(), ((hidden @ down) * weights[..., None]).flatten(0, 1))


def _launch(sizes: list[int], fewest: int, most: int, tile: int) -> tuple[int, int, int, int, torch.Tensor | None]:
    """One tier's count of experts, its bounds and its tile. The tallest tier also gets its experts largest first."""
    experts = sorted((e for e, size in enumerate(sizes) if fewest <= size <= most), key=lambda e: -sizes[e])
    ordered = experts and (fewest, most, tile) == FUSED_TIERS[0]
    return (
        len(experts),
        fewest,
        most,
        tile,
        torch.tensor(experts, dtype=torch.int32, device="cuda") if ordered else None,
    )


def _alike_groups(sizes: list[int], above: int) -> list[list[int]]:
    """The experts with more than `above` rows, in batches that need little padding."""
    groups: list[list[int]] = []
    for expert in sorted((e for e, size in enumerate(sizes) if size > above), key=lambda e: -sizes[e]):
        if not groups or len(groups[-1]) == RECONSTRUCT_GROUP or 1.5 * sizes[expert] < sizes[groups[-1][0]]:
            groups.append([])
        groups[-1].append(expert)
    return groups

"""The layers of V4.1-Flash on one of two ranks, with random weights: each one's time, floor and error."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import get_args

import torch

from sparkgap_vllm.benchmark.timing import Ceilings, median_us
from sparkgap_vllm.exl3 import DECODE_ROWS, Codebook, Experts, Linear, Matrix, Spec, reference
from sparkgap_vllm.exl3.layers import Role
from sparkgap_vllm.exl3.synthetic import activations_with_outliers, random_matrix

EXPERTS, HIDDEN, EXPERT_WIDTH, TOP_K, SWIGLU_LIMIT = 384, 5120, 1152, 6, 10.0
FEW_ROWS = (1, 4, 6, 12, 24)
EXPERT_ROWS = {2: FEW_ROWS, 3: (*FEW_ROWS, 2048, 8192), 4: FEW_ROWS}
CHECKED_ROWS = 6
Matrices = list[tuple[Matrix, Matrix, Matrix]]
L2_TURNOVERS = 5  # a graph reads this many times the L2's size before it comes back to the same weights


@dataclass(frozen=True)
class DenseLayer:
    name: str
    inputs: int
    part_outputs: tuple[int, ...]
    bits: int
    rows: tuple[int, ...] = (*FEW_ROWS, 2048)
    sliced: bool = False

    @property
    def parts(self) -> list[Spec]:
        return [Spec(self.inputs, outputs, self.bits, Codebook.MUL1) for outputs in self.part_outputs]


DENSE_LAYERS = (
    DenseLayer("wq_a+wkv", HIDDEN, (1280, 512), 5),
    DenseLayer("wq_b", 1280, (16384,), 5),
    DenseLayer("wo_a", 4096, (1024,) * 4, 5, sliced=True),
    DenseLayer("wo_b", 4096, (HIDDEN,), 5),
    DenseLayer("shared w1+w3", HIDDEN, (EXPERT_WIDTH,) * 2, 4),
    DenseLayer("shared w2", EXPERT_WIDTH, (HIDDEN,), 4),
    DenseLayer("engram wkv", 6144, (12800,), 4),
    DenseLayer("head", HIDDEN, (64640,), 6, rows=FEW_ROWS),
)


@dataclass(frozen=True)
class Result:
    op: str
    layer: str
    bits: int
    rows: int
    routing: str | None
    ours_us: float
    floor_us: float
    error: float

    def __str__(self) -> str:
        return (
            f"{self.layer:<13}{self.bits:>5}{self.rows:>6} {self.routing or '':<8}{self.ours_us:>9.1f}"
            f"{self.floor_us:>9.1f}{self.floor_us / self.ours_us:>9.0%}{self.error:>9.1e}"
        )


HEADING = "layer         bits  rows routing   ours_us floor_us of floor    error"


@dataclass(frozen=True)
class ExpertsCall:
    """What was timed, so that a peer can be given the same. `exact` answers the first rows of the first draw."""

    x: torch.Tensor
    draws: list[torch.Tensor]
    weights: torch.Tensor
    exact: torch.Tensor


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found[: len(exact)] - exact).norm() / exact.norm())


def copies_to_outgrow_l2(weight_bytes: float) -> int:
    return max(int(L2_TURNOVERS * torch.cuda.get_device_properties().L2_cache_size / weight_bytes) + 1, 4)


def draw_routing(rows: int, routing: str) -> torch.Tensor:
    """In a skewed routing the nth most popular expert has weight 1 / n. The order is new in each draw."""
    popularity = 1 / (1 + torch.randperm(EXPERTS, device="cuda")) if routing == "skewed" else torch.ones(EXPERTS).cuda()
    return torch.multinomial(popularity.expand(rows, -1), TOP_K).int()


def random_experts(bits: int) -> tuple[Experts, Matrices]:
    inward = Spec(HIDDEN, EXPERT_WIDTH, bits, Codebook.MUL1)
    specs = (inward, inward, Spec(EXPERT_WIDTH, HIDDEN, bits, Codebook.MUL1))
    layer = Experts([specs] * EXPERTS, SWIGLU_LIMIT)
    make = partial(random_matrix, device="cuda")
    matrices = [(make(specs[0]), make(specs[1]), make(specs[2])) for _ in range(EXPERTS)]
    for expert, roles in enumerate(matrices):
        for role, matrix in zip(get_args(Role), roles, strict=True):
            layer.load(expert, role, matrix)
    return layer, matrices


def time_experts(ours: Experts, matrices: Matrices, ceilings: Ceilings) -> Iterator[tuple[Result, ExpertsCall]]:
    bits, expert_weights = int(matrices[0][0].spec.bits), 3 * HIDDEN * EXPERT_WIDTH
    for routing in ("uniform", "skewed"):
        for rows in EXPERT_ROWS[bits]:
            x = activations_with_outliers(rows, HIDDEN, device="cuda")
            weights = torch.rand(rows, TOP_K, device="cuda").softmax(-1)
            draws = [draw_routing(rows, routing) for _ in range(32 if rows <= DECODE_ROWS else 1)]
            first = slice(CHECKED_ROWS)
            exact = reference.experts(x[first], draws[0][first], weights[first], matrices.__getitem__, SWIGLU_LIMIT)
            error = relative_error(ours(x, draws[0], weights, torch.float32), exact)
            ours_us = median_us([partial(ours, x, ids, weights) for ids in draws])
            distinct = statistics.mean(len(torch.unique(ids)) for ids in draws)
            floor_us = ceilings.floor_us(distinct * expert_weights * bits / 8, 2 * rows * TOP_K * expert_weights)
            result = Result("moe", "experts", bits, rows, routing, ours_us, floor_us, error)
            yield result, ExpertsCall(x, draws, weights, exact)


def loaded_linear(parts: Sequence[Matrix]) -> Linear:
    layer = Linear([matrix.spec for matrix in parts])
    for part, matrix in enumerate(parts):
        layer.load(part, matrix)
    return layer


def time_dense(layer: DenseLayer, ceilings: Ceilings) -> Iterator[tuple[Result, torch.Tensor]]:
    """Yields each result with the input of the layer's first part."""
    parts = [random_matrix(spec, "cuda") for spec in layer.parts]
    weight_bytes = sum(matrix.trellis.nbytes for matrix in parts)
    ours = [loaded_linear(parts) for _ in range(copies_to_outgrow_l2(weight_bytes))]
    part_weights = [reference.weight(matrix) for matrix in parts]
    for rows in layer.rows:
        slices = activations_with_outliers(rows, len(parts), layer.inputs, device="cuda")
        if not layer.sliced:
            slices = slices[:, :1].contiguous().expand_as(slices)
        checked = slices[:CHECKED_ROWS].double()
        exact = torch.cat([checked[:, part] @ weight for part, weight in enumerate(part_weights)], dim=1)
        given = slices if layer.sliced else slices[:, 0]
        error = relative_error(ours[0](given, torch.float32), exact)
        ours_us = median_us([partial(copy, given) for copy in ours])
        floor_us = ceilings.floor_us(weight_bytes, 2 * rows * layer.inputs * sum(layer.part_outputs))
        yield Result("dense", layer.name, layer.bits, rows, None, ours_us, floor_us, error), slices[:, 0]

"""Times the EXL3 kernels beside ExLlamaV3's and the GPU's floor, at V4.1-Flash's shapes for one of two ranks.

    python benchmarks/exl3_kernels.py [--json] [--only moe|dense] [--peer-wheel FILE]

docs/exl3.md describes the method and holds the results.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType

import exl3_peer_build
import torch
from exl3_peer import PeerExperts, dense_ways
from exl3_timing import Ceilings, median_us

from sparkgap_vllm.exl3 import DECODE_ROWS, Codebook, Experts, Linear, Matrix, Spec, reference
from sparkgap_vllm.exl3.synthetic import activations_with_outliers, random_matrix

EXPERTS, HIDDEN, EXPERT_WIDTH, TOP_K, SWIGLU_LIMIT = 384, 5120, 1152, 6, 10.0
FEW_ROWS = (1, 4, 6, 12, 24)
EXPERT_ROWS = {2: FEW_ROWS, 3: (*FEW_ROWS, 2048, 8192), 4: FEW_ROWS}
CHECKED_ROWS = 6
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
    peer_us: float
    peer_way: str
    peer_error: float

    def __str__(self) -> str:
        return (
            f"{self.layer:<13}{self.bits:>5}{self.rows:>6} {self.routing or '':<8}{self.ours_us:>9.1f}"
            f"{self.peer_us:>9.1f} {self.peer_way:<7}{self.floor_us:>9.1f}{self.peer_us / self.ours_us:>8.2f}"
            f"{self.floor_us / self.ours_us:>9.0%}{self.error:>9.1e}{self.peer_error:>11.1e}"
        )


HEADING = "layer         bits  rows routing   ours_us  peer_us way     floor_us  x peer of floor    error peer error"


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found[: len(exact)] - exact).norm() / exact.norm())


def fastest_way(
    ways: Sequence[Mapping[str, Callable[[], torch.Tensor]]], exact: torch.Tensor
) -> tuple[float, str, float]:
    """`ways` has the peer's choices for each call of a graph, and `exact` is the answer to the first."""
    time, name = min((median_us([choices[name] for choices in ways]), name) for name in ways[0])
    return time, name, relative_error(ways[0][name](), exact)


def copies_to_outgrow_l2(weight_bytes: float) -> int:
    return int(L2_TURNOVERS * torch.cuda.get_device_properties().L2_cache_size / weight_bytes) + 1


def draw_routing(rows: int, routing: str) -> torch.Tensor:
    """In a skewed routing the nth most popular expert has weight 1 / n. The order is new in each draw."""
    popularity = 1 / (1 + torch.randperm(EXPERTS, device="cuda")) if routing == "skewed" else torch.ones(EXPERTS).cuda()
    return torch.multinomial(popularity.expand(rows, -1), TOP_K).int()


def random_experts(bits: int) -> tuple[Experts, list[tuple[Matrix, Matrix, Matrix]]]:
    inward = Spec(HIDDEN, EXPERT_WIDTH, bits, Codebook.MUL1)
    specs = (inward, inward, Spec(EXPERT_WIDTH, HIDDEN, bits, Codebook.MUL1))
    layer = Experts([specs] * EXPERTS, SWIGLU_LIMIT)
    matrices = [tuple(random_matrix(spec, "cuda") for spec in specs) for _ in range(EXPERTS)]
    for expert, roles in enumerate(matrices):
        for role, matrix in zip(("gate", "up", "down"), roles, strict=True):
            layer.load(expert, role, matrix)
    return layer, matrices


def time_experts(bits: int, peer: ModuleType, ceilings: Ceilings) -> Iterator[Result]:
    ours, matrices = random_experts(bits)
    theirs = PeerExperts(peer, matrices, SWIGLU_LIMIT)
    expert_weights = 3 * HIDDEN * EXPERT_WIDTH
    for routing in ("uniform", "skewed"):
        for rows in EXPERT_ROWS[bits]:
            x = activations_with_outliers(rows, HIDDEN, device="cuda")
            weights = torch.rand(rows, TOP_K, device="cuda").softmax(-1)
            draws = [draw_routing(rows, routing) for _ in range(32 if rows <= DECODE_ROWS else 1)]
            checked = (tensor[:CHECKED_ROWS] for tensor in (x, draws[0], weights))
            exact = reference.experts(*checked, matrices.__getitem__, SWIGLU_LIMIT)
            error = relative_error(ours(x, draws[0], weights, torch.float32), exact)
            ours_us = median_us([partial(ours, x, ids, weights) for ids in draws])
            distinct = statistics.mean(len(ids.unique()) for ids in draws)
            floor_us = ceilings.floor_us(distinct * expert_weights * bits / 8, 2 * rows * TOP_K * expert_weights)
            best = fastest_way([theirs.ways(x, ids, weights) for ids in draws], exact)
            yield Result("moe", "experts", bits, rows, routing, ours_us, floor_us, error, *best)


def loaded_linear(parts: Sequence[Matrix]) -> Linear:
    layer = Linear([matrix.spec for matrix in parts])
    for part, matrix in enumerate(parts):
        layer.load(part, matrix)
    return layer


def time_dense(layer: DenseLayer, peer: ModuleType, ceilings: Ceilings) -> Iterator[Result]:
    parts = [random_matrix(spec, "cuda") for spec in layer.parts]
    # The peer gets the parts as one plain matrix, which is less work than keeping their scales apart.
    whole = random_matrix(replace(layer.parts[0], outputs=sum(layer.part_outputs)), "cuda")
    copies = range(max(copies_to_outgrow_l2(whole.trellis.nbytes), 4))
    ours = [loaded_linear(parts) for _ in copies]
    theirs = [replace(whole, trellis=whole.trellis.clone()) for _ in copies]
    part_weights, whole_weight = [reference.weight(matrix) for matrix in parts], reference.weight(whole)
    for rows in layer.rows:
        slices = activations_with_outliers(rows, len(parts), layer.inputs, device="cuda")
        if not layer.sliced:
            slices = slices[:, :1].contiguous().expand_as(slices)
        checked = slices[:CHECKED_ROWS].double()
        exact = torch.cat([checked[:, part] @ weight for part, weight in enumerate(part_weights)], dim=1)
        given = slices if layer.sliced else slices[:, 0]
        error = relative_error(ours[0](given, torch.float32), exact)
        ours_us = median_us([partial(copy, given) for copy in ours])
        floor_us = ceilings.floor_us(whole.trellis.nbytes, 2 * rows * whole_weight.numel())
        x = slices[:, 0].half().contiguous()
        best = fastest_way([dense_ways(peer, copy, x) for copy in theirs], checked[:, 0] @ whole_weight)
        yield Result("dense", layer.name, layer.bits, rows, None, ours_us, floor_us, error, *best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object; the table goes to standard error")
    parser.add_argument("--only", choices=("moe", "dense"))
    parser.add_argument("--peer-wheel", type=Path, help=f"the wheel of {exl3_peer_build.RELEASE}; else pip fetches it")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU and a CUDA build of torch.")
    say = partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)

    peer = exl3_peer_build.build(options.peer_wheel)
    torch.manual_seed(0)
    ceilings, device = Ceilings.measure(), torch.cuda.get_device_name()
    say(
        f"{device}: {ceilings.bytes_per_us / 1e3:.0f} GB/s, {ceilings.flops_per_us / 1e6:.0f} TFLOP/s in F16\n{HEADING}"
    )
    series = [time_experts(bits, peer, ceilings) for bits in EXPERT_ROWS if options.only != "dense"]
    series += [time_dense(layer, peer, ceilings) for layer in DENSE_LAYERS if options.only != "moe"]
    results = []
    for results_of_layer in series:
        for result in results_of_layer:
            say(result)
            results.append(asdict(result))
    if options.json:
        print(json.dumps({"device": device, "peer": exl3_peer_build.RELEASE, **asdict(ceilings), "results": results}))


if __name__ == "__main__":
    main()

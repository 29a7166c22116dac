"""Times the EXL3 kernels beside ExLlamaV3's and the GPU's floor, at V4.1-Flash's shapes for one of two ranks.

    python benchmarks/exl3_kernels.py [--json] [--only moe|dense] [--peer-wheel FILE]

docs/exl3.md describes the method and holds the results.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType

import exl3_peer_build
import torch
from exl3_peer import PeerExperts, dense_ways

from sparkgap_vllm.benchmark import layers
from sparkgap_vllm.benchmark.layers import CHECKED_ROWS, DENSE_LAYERS, EXPERT_ROWS, DenseLayer, relative_error
from sparkgap_vllm.benchmark.timing import Ceilings, median_us
from sparkgap_vllm.exl3 import reference
from sparkgap_vllm.exl3.synthetic import random_matrix

HEADING = f"{layers.HEADING}  peer_us way      x peer peer error"


@dataclass(frozen=True)
class Result(layers.Result):
    peer_us: float
    peer_way: str
    peer_error: float

    def __str__(self) -> str:
        peer = f"{self.peer_us:>9.1f} {self.peer_way:<7}{self.peer_us / self.ours_us:>8.2f}{self.peer_error:>11.1e}"
        return super().__str__() + peer


def fastest_way(
    ways: Sequence[Mapping[str, Callable[[], torch.Tensor]]], exact: torch.Tensor
) -> tuple[float, str, float]:
    """`ways` has the peer's choices for each call of a graph, and `exact` is the answer to the first."""
    time, name = min((median_us([choices[name] for choices in ways]), name) for name in ways[0])
    return time, name, relative_error(ways[0][name](), exact)


def time_experts(bits: int, peer: ModuleType, ceilings: Ceilings) -> Iterator[Result]:
    ours, matrices = layers.random_experts(bits)
    theirs = PeerExperts(peer, matrices, layers.SWIGLU_LIMIT)
    for result, call in layers.time_experts(ours, matrices, ceilings):
        best = fastest_way([theirs.ways(call.x, ids, call.weights) for ids in call.draws], call.exact)
        yield Result(*astuple(result), *best)


def time_dense(layer: DenseLayer, peer: ModuleType, ceilings: Ceilings) -> Iterator[Result]:
    # The peer gets the parts as one plain matrix, which is less work than keeping their scales apart.
    whole = random_matrix(replace(layer.parts[0], outputs=sum(layer.part_outputs)), "cuda")
    copies = range(layers.copies_to_outgrow_l2(whole.trellis.nbytes))
    theirs, weight = [replace(whole, trellis=whole.trellis.clone()) for _ in copies], reference.weight(whole)
    for result, given in layers.time_dense(layer, ceilings):
        x = given.half().contiguous()
        best = fastest_way([dense_ways(peer, copy, x) for copy in theirs], given[:CHECKED_ROWS].double() @ weight)
        yield Result(*astuple(result), *best)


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
    say(f"{device}: {ceilings}\n{HEADING}")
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

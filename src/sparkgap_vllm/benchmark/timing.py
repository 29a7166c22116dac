"""Timing in CUDA graphs, and the two ceilings of the GPU at hand."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

Call = Callable[[], object]

WARM_UP_MS, TIMED_MS = 10, 30


def median_us(calls: Sequence[Call]) -> float:
    """The time of one call, from replays of a graph that makes all the calls in turn."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    _replay_ms(graph, WARM_UP_MS)
    return 1e3 * statistics.median(_replay_ms(graph, TIMED_MS)) / len(calls)


def _replay_ms(graph: torch.cuda.CUDAGraph, at_least_ms: float) -> list[float]:
    times: list[float] = []
    while sum(times) < at_least_ms:
        # Replays are queued back to back, so that the GPU does not wait for the host between the events.
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]  # type: ignore[no-untyped-call]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        times += [start.elapsed_time(end) for start, end in pairwise(events)]
    return times


@dataclass(frozen=True)
class Ceilings:
    bytes_per_us: float
    flops_per_us: float

    @classmethod
    def measure(cls) -> "Ceilings":
        source = torch.empty(2**29, dtype=torch.int16, device="cuda").random_()
        target = torch.empty_like(source)
        # A kernel, because a graph gives a plain copy to the slower copy engine.
        copy_us = median_us([lambda: torch.bitwise_not(source, out=target)])
        side = 8192
        a, b = torch.randn(2, side, side, dtype=torch.float16, device="cuda")
        return cls(2 * source.nbytes / copy_us, 2 * side**3 / median_us([lambda: a @ b]))

    def __str__(self) -> str:
        return f"{self.bytes_per_us / 1e3:.0f} GB/s, {self.flops_per_us / 1e6:.0f} TFLOP/s in F16"

    def floor_us(self, weight_bytes: float, flops: float) -> float:
        return max(weight_bytes / self.bytes_per_us, flops / self.flops_per_us)

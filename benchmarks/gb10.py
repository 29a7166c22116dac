"""Projects what two Sparks would do from what one rank's share did on another GPU. A projection, never a measurement.

Nothing here is fitted. The constants are owners' measurements of a GB10's parts; docs/speed.md has their sources.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

BYTES_A_MS = 240e6
SM_CYCLES_A_MS = 48 * 2.2e6
OPERATIONS_A_MS = 100e9
DISK_READS_A_MS = 112
ALL_REDUCE_MS, LINK_BYTES_A_MS = 0.04, 22e6
HIDDEN_BYTES = 5120 * 2
LAYERS, DRAFTER_LAYERS, DRAFTS = 40, 3, 5
# A long prompt passes through only these layers. The others see its last rows.
PROMPT_LAYERS = 20
TAIL_EXPERTS = 245  # in each of those others, if three of each row's six are chosen at random
SLOT_BYTES = 2 * 3 * (5120 + 1152)  # of the inputs and outputs of one expert's three matrices, for one row
# A kernel is of the first class whose pattern its name has.
KERNEL_CLASSES = {
    "attention": r"attn|attention|mla|mqa|indexer|sparse",
    "matrices": r"\b(decode|prefill|unpack)<|gemm|gemv|nvjet",
    "other": "",
}
# Owners' decode steps of one stream on two Sparks: the engine, live rows, distinct experts a layer, and ms.
PUBLISHED_STEPS = [
    ("TensorFold", 1, 6, 25.4),
    ("TensorFold", 4, 15, 38.7),
    ("TensorFold", 6, 21, 46.1),
    ("patched vLLM", 1, 6, 32.3),
    ("patched vLLM", 6, 21, 48.1),
]


@dataclass(frozen=True)
class Weights:
    """The bytes that one of two ranks reads."""

    target: int  # in every step, without the routed experts
    expert: int  # one routed expert of every layer
    drafter: int  # in one pass
    screened: int  # of those, the bytes that the Markov screen spares

    @classmethod
    def of(cls, sizes: Mapping[str, int]) -> Self:
        """From the size of each tensor of whole_rank_model.py's checkpoint, whose head is not yet halved."""

        def total(pattern: str) -> int:
            return sum(size for name, size in sizes.items() if re.match(pattern, name))

        head = total(r"head\.") // 2
        chosen = DRAFTS * 3  # Each draft picks three experts, which other drafts seldom share.
        drafter = total(r"mtp\.\d+\.(?!ffn\.experts|markov_head)") + chosen * total(r"mtp\.\d+\.ffn\.experts\.0\.")
        markov = DRAFTS * total(r"mtp\.\d+\.markov_head\.head")
        return cls(
            target=total(r"layers\.\d+\.(?!ffn\.experts)") + head,
            expert=total(r"layers\.\d+\.ffn\.experts\.0\."),
            drafter=drafter + head + markov,
            screened=markov * 3 // 4,  # It reads 4 bits for every 16.
        )


@dataclass(frozen=True)
class Gpu:
    """The GPU that was measured."""

    sm_cycles_a_ms: float  # of all its SMs together
    bytes_a_ms: float

    def cycles_on_gb10_ms(self, ms: float) -> float:
        return ms * self.sm_cycles_a_ms / SM_CYCLES_A_MS


def by_class(kernels_ms: Mapping[str, float]) -> dict[str, float]:
    totals = dict.fromkeys(KERNEL_CLASSES, 0.0)
    for name, ms in kernels_ms.items():
        totals[next(kind for kind, pattern in KERNEL_CLASSES.items() if re.search(pattern, name, re.I))] += ms
    return {kind: round(ms, 3) for kind, ms in totals.items()}


def decode_tok_s(weights: Weights, gpu: Gpu, step: Mapping[str, Any], levers_on: bool) -> float:
    """From the means of a step. A Spark's CPU is taken to be as fast as the measured host's."""
    passes = step["drafter_passes"]
    if levers_on:
        weights = replace(weights, drafter=weights.drafter - weights.screened)
    kernels = _kernels_ms(weights, gpu, step["kernels_ms"], step["distinct_experts"], passes)
    disk = step["engram_reads"] / DISK_READS_A_MS
    link = _link_ms(LAYERS + passes * DRAFTER_LAYERS, step["rows"])
    if not levers_on:  # The GPU waits for the host in every step.
        return 1e3 * step["tokens"] / (kernels + disk + link + max(0, step["wall_ms"] - step["gpu_ms"]))
    # One layer comes before the first table, and thirteen more before the second.
    disk = max(0, disk / 2 - kernels / LAYERS, disk - 14 * kernels / LAYERS)
    # The host prepares the next step beside the GPU, and took at most the measured step's time for that.
    return 1e3 * step["tokens"] / max(kernels + disk + link, step["wall_ms"])


def _kernels_ms(weights: Weights, gpu: Gpu, measured: Mapping[str, float], experts: float, passes: float) -> float:
    """A step's few rows stay in L2, so only the weights count as bytes."""
    read = weights.target + experts * weights.expert + passes * weights.drafter
    matrices = max(read / BYTES_A_MS, gpu.cycles_on_gb10_ms(measured["matrices"]))
    return matrices + gpu.cycles_on_gb10_ms(measured["attention"] + measured["other"])


def prefill_tok_s(weights: Weights, gpu: Gpu, prompt: Mapping[str, Any], skips_tails: bool) -> float:
    """A chunk's activations are far larger than L2, so the kernels that only pass over them are bound by memory."""
    tokens, chunks, measured, share = prompt["tokens"], prompt["chunks"], prompt["kernels_ms"], PROMPT_LAYERS / LAYERS
    # Two operations for each weight, at about five bits in the dense layers and three in the six experts.
    dense = 2 * tokens * share * weights.target * 8 / 5 / OPERATIONS_A_MS
    experts_bytes = chunks * share * 384 * weights.expert + tokens * PROMPT_LAYERS * 6 * SLOT_BYTES
    experts = max(experts_bytes / BYTES_A_MS, 2 * tokens * share * 6 * weights.expert * 8 / 3 / OPERATIONS_A_MS)
    tails = (1 if skips_tails else chunks) * (1 - share) * (weights.target + TAIL_EXPERTS * weights.expert) / BYTES_A_MS
    matrices = max(dense + experts + tails, gpu.cycles_on_gb10_ms(measured["matrices"]))
    other = max(measured["other"] * gpu.bytes_a_ms / BYTES_A_MS, gpu.cycles_on_gb10_ms(measured["other"]))
    link = chunks * _link_ms(PROMPT_LAYERS, tokens / chunks)
    kernels = matrices + other + gpu.cycles_on_gb10_ms(measured["attention"]) + link
    disk, layer = prompt["engram_reads"] / DISK_READS_A_MS, (kernels - tails) / chunks / PROMPT_LAYERS
    # The disk works ahead, on one table after the other. They are needed in layers 1 and 14 of each chunk.
    waits = (
        (chunk + table / 2) * disk / chunks - (chunk * PROMPT_LAYERS + needed_in) * layer
        for chunk in range(chunks)
        for table, needed_in in ((1, 1), (2, 14))
    )
    return 1e3 * tokens / (kernels + max(0, *waits))


def _link_ms(layers: float, rows: float) -> float:
    return 2 * layers * (ALL_REDUCE_MS + rows * HIDDEN_BYTES / LINK_BYTES_A_MS)


def against_published(weights: Weights, gpu: Gpu, six_rows_ms: Mapping[str, float]) -> list[dict[str, object]]:
    """The method's error on other engines' steps, as if they ran our small kernels and hid their Engram reads."""
    found: list[dict[str, object]] = []
    for engine, rows, experts, published in PUBLISHED_STEPS:
        projected = _kernels_ms(weights, gpu, {**six_rows_ms, "matrices": 0}, experts, 1)
        projected += _link_ms(LAYERS + DRAFTER_LAYERS, rows)
        times = {"published_ms": published, "projected_ms": round(projected, 1)}
        found.append({"engine": engine, "live_rows": rows, **times, "error": round(projected / published - 1, 2)})
    return found

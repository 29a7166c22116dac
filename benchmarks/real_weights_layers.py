"""Each quantized layer by itself, on the rows that really enter it: the kernels' error, and a sample for the tests."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks import real_weights_model as granite
from benchmarks.real_weights_model import EXPERTS
from benchmarks.real_weights_pack import ATTENTION, ROLES, Folders, expert_name
from sparkgap_vllm.exl3 import DECODE_ROWS, Experts, Linear, Matrix, reference

SAMPLE_ROWS, SAMPLE_OUTPUTS = 16, 256
TOLERANCE = 3e-3  # that of the tests
CREDIT = (
    "Weights of ibm-granite/granite-3.1-1b-a400m-instruct (IBM, Apache-2.0), quantized by ExLlamaV3 (turboderp, MIT), "
    "with rows that entered them and the original weights' results. Made by benchmarks/real_weights.py."
)

Tensors = dict[str, torch.Tensor]


class Survey:
    """Keeps every row's error against float64, and of each kind of layer the one with the largest outlier."""

    def __init__(self, folders: Folders, top_k: int) -> None:
        self._folders, self._top_k = folders, top_k
        self._errors: defaultdict[str, list[torch.Tensor]] = defaultdict(list)
        self._samples: dict[str, tuple[float, str, Tensors]] = {}

    def visit(self, layer: int, rows: Mapping[str, torch.Tensor]) -> None:
        packed, plain = self._folders.pack_layer(layer), self._folders.original_layer(layer)
        for source, names in ATTENTION.items():
            self._attention(layer, names, rows[source].bfloat16(), packed, plain)
        self._experts(layer, rows[EXPERTS].bfloat16(), packed, plain)

    def errors(self) -> dict[str, Any]:
        """By kind of layer and of arithmetic. A sequence's first token has the largest outliers."""
        by_position = {name: torch.cat(rows).view(-1, granite.PIECE_TOKENS) for name, rows in self._errors.items()}
        return {
            name: {
                "rows": errors.numel(),
                "median": errors.median().item(),
                "worst_at_first_token": errors[:, 0].max().item(),
                "worst_elsewhere": errors[:, 1:].max().item(),
                "rows_over_tolerance": (errors > TOLERANCE).sum().item(),
            }
            for name, errors in by_position.items()
        }

    def outliers(self) -> dict[str, Any]:
        return {kind: {"matrix": name, "peak_over_median": size} for kind, (size, name, _) in self._samples.items()}

    def save_sample(self, path: Path) -> None:
        named = {f"{kind}.{n}": t for kind, (*_, tensors) in self._samples.items() for n, t in tensors.items()}
        sources = {kind: name for kind, (_, name, _) in self._samples.items()}
        save_file({name: t.contiguous().cpu() for name, t in named.items()}, path, sources | {"credit": CREDIT})

    def _attention(self, layer: int, names: tuple[str, ...], x: torch.Tensor, packed: Tensors, plain: Tensors) -> None:
        matrices = [Matrix.read(name, packed) for name in names]
        linear = Linear([matrix.spec for matrix in matrices], x.device)
        for part, matrix in enumerate(matrices):
            linear.load(part, matrix)
        exact = torch.cat([reference.linear(x, matrix) for matrix in matrices], dim=1)
        self._compare("attention", linear, [x], exact, x @ torch.cat(list(map(reference.bf16_weight, matrices))).T)
        size, rows = _largest_outliers(x)
        share = matrices[-1].cut_outputs(0, matrices[-1].spec.outputs // SAMPLE_OUTPUTS)
        original = x[rows].float() @ plain[f"{names[-1]}.weight"][:SAMPLE_OUTPUTS].float().T
        tensors = _tensors("matrix", share) | {"rows": x[rows], "original": original.bfloat16()}
        self._offer("attention", size, f"model.layers.{layer}.{names[-1]}", tensors)

    def _experts(self, layer: int, x: torch.Tensor, packed: Tensors, plain: Tensors) -> None:
        scores, ids = (x.float() @ plain[f"{EXPERTS}.router.layer.weight"].float().T).topk(self._top_k)
        originals = list(zip(*granite.expert_weights(plain), strict=True))
        matrices = [tuple(Matrix.read(expert_name(e, role), packed) for role in ROLES) for e in range(len(originals))]
        experts = Experts([tuple(matrix.spec for matrix in expert) for expert in matrices], device=x.device)
        for expert, roles in enumerate(matrices):
            for role, matrix in zip(("gate", "up", "down"), roles, strict=True):
                experts.load(expert, role, matrix)
        inputs = [x, ids, scores.softmax(-1)]
        exact = reference.experts(*inputs, matrices.__getitem__)
        self._compare("experts", experts, inputs, exact, _experts_in_bf16(*inputs, matrices))
        for expert, (gate, up, down) in enumerate(originals):
            if len(routed := x[(ids == expert).any(1)]) < SAMPLE_ROWS:
                continue
            hidden = granite.swiglu(routed.float(), gate, up)
            size, rows = _largest_outliers(hidden)
            tensors = {"rows": routed[rows], "original": (hidden[rows] @ down.float().T).bfloat16()}
            for role, matrix in zip(("gate", "up", "down"), matrices[expert], strict=True):
                tensors |= _tensors(role, matrix)
            self._offer("expert", size, f"model.layers.{layer}.{EXPERTS}.experts.{expert}", tensors)

    def _compare(
        self, kind: str, layer: Linear | Experts, inputs: list[torch.Tensor], exact: torch.Tensor, bf16: torch.Tensor
    ) -> None:
        call = partial(layer, out_dtype=torch.float32)
        batches = zip(*(tensor.split(DECODE_ROWS) for tensor in inputs), strict=True)
        results = {"prefill": call(*inputs), "decode": torch.cat([call(*batch) for batch in batches]), "bf16": bf16}
        for arithmetic, found in results.items():
            self._errors[f"{kind}_{arithmetic}"].append((found - exact).norm(dim=1) / exact.norm(dim=1))

    def _offer(self, kind: str, size: float, name: str, tensors: Tensors) -> None:
        if kind not in self._samples or size > self._samples[kind][0]:
            self._samples[kind] = size, name, tensors


def _experts_in_bf16(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, matrices: list[tuple[Matrix, ...]]
) -> torch.Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert, roles in enumerate(matrices):
        gate, up, down = map(reference.bf16_weight, roles)
        rows, choices = torch.nonzero(ids == expert, as_tuple=True)
        total[rows] += (granite.swiglu(x[rows], gate, up) @ down.T) * weights[rows, choices, None]
    return total


def _largest_outliers(x: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The largest magnitude over the median one, and the rows with the largest peaks."""
    peaks, rows = x.abs().amax(1).topk(SAMPLE_ROWS)
    return peaks[0].item() / x.abs().median().item(), rows


def _tensors(prefix: str, matrix: Matrix) -> Tensors:
    """As a checkpoint has them. Of the codebook's marker only the name counts."""
    tensors = {"trellis": matrix.trellis, "suh": matrix.suh, "svh": matrix.svh, matrix.codebook.value: torch.tensor(0)}
    return {f"{prefix}.{suffix}": tensor for suffix, tensor in tensors.items()}

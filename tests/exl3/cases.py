"""Random layers that also know their float64 answer."""

import torch

from sparkgap_vllm.exl3 import Codebook, Experts, Linear, Spec, reference
from sparkgap_vllm.exl3.synthetic import activations_with_outliers, random_matrix

TOLERANCE = 3e-3
FORMATS = [(codebook, bits) for codebook in Codebook for bits in codebook.widths]


def worst_row_error(found, exact):
    assert found.shape == exact.shape
    return ((found - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-300)).max().item()


class DenseCase:
    def __init__(self, specs, device="cuda"):
        self.device = device
        self.matrices = [random_matrix(spec, device) for spec in specs]
        self.layer = Linear(specs, device)
        for part, matrix in enumerate(self.matrices):
            self.layer.load(part, matrix)

    @classmethod
    def small(cls, codebook=Codebook.MUL1, bits=5, device="cuda"):
        return cls([Spec(640, 384, bits, codebook), Spec(640, 128, bits, codebook)], device)

    def inputs(self, rows):
        return (activations_with_outliers(rows, self.matrices[0].spec.inputs, device=self.device),)

    def exact(self, x):
        slices = x.unbind(1) if x.dim() == 3 else [x] * len(self.matrices)
        return torch.cat([reference.linear(*pair) for pair in zip(slices, self.matrices, strict=True)], dim=1)

    def error(self, x):
        return worst_row_error(self.layer(x, torch.float32), self.exact(x))


class ExpertsCase:
    """`widths` has each expert's bits for gate, up and down. The gain makes the SwiGLU limit bite."""

    def __init__(self, widths, codebook, hidden=384, inner=640, top_k=3, limit=10.0, device="cuda"):
        self.hidden, self.top_k, self.limit, self.device = hidden, top_k, limit, device
        shapes = ((hidden, inner), (hidden, inner), (inner, hidden))
        specs = [[Spec(*shape, bits, codebook) for shape, bits in zip(shapes, row, strict=True)] for row in widths]
        self.matrices = [[random_matrix(spec, device, gain=3) for spec in expert] for expert in specs]
        self.layer = Experts(specs, limit, device)
        for expert, matrices in enumerate(self.matrices):
            for role, matrix in zip(("gate", "up", "down"), matrices, strict=True):
                self.layer.load(expert, role, matrix)

    @classmethod
    def small(cls, codebook=Codebook.MUL1, bits=3, device="cuda"):
        return cls([(bits,) * 3] * 8, codebook, device=device)

    def inputs(self, rows):
        """The routing is skewed, so that one call has both crowded experts and nearly empty ones."""
        popularity = torch.arange(1.0, len(self.matrices) + 1, device=self.device) ** -2
        ids = torch.multinomial(popularity.expand(rows, -1), self.top_k).int()
        weights = torch.rand(rows, self.top_k, device=self.device).softmax(-1)
        return activations_with_outliers(rows, self.hidden, device=self.device), ids, weights

    def exact(self, x, ids, weights):
        held = torch.where(ids < len(self.matrices), ids, -1)
        return reference.experts(x, held, weights, self.matrices.__getitem__, self.limit)

    def error(self, *inputs):
        return worst_row_error(self.layer(*inputs, torch.float32), self.exact(*inputs))

"""Random EXL3 matrices and activations, for tests and benchmarks. Any bits at all are a valid trellis."""

import torch

from sparkgap_vllm.exl3.format import Matrix, Spec


def random_matrix(spec: Spec, device: torch.device | str = "cpu", gain: float = 1.0) -> Matrix:
    """A matrix that scales a random row's size by about `gain`, with scales that differ from channel to channel."""

    def scales(count: int, size: float) -> torch.Tensor:
        signs = 2 * torch.randint(2, (count,), device=device) - 1
        return (signs * (0.5 + torch.rand(count, device=device)) * size).half()

    trellis = torch.randint(-(2**15), 2**15, spec.trellis_shape, dtype=torch.int16, device=device)
    return Matrix(trellis, scales(spec.inputs, spec.inputs**-0.5), scales(spec.outputs, gain), spec.codebook)


def activations_with_outliers(*shape: int, device: torch.device | str = "cpu") -> torch.Tensor:
    """BF16 rows in which about one value in a thousand is a hundred times the size of the others."""
    outliers = torch.rand(shape, device=device) < 1e-3
    return (torch.randn(shape, device=device) * torch.where(outliers, 100, 1)).bfloat16()

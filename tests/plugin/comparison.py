"""How far apart two models' logits are."""

import torch

TOLERANCE = 0.03
FAULTS = ["swapped_slices", "wrong_row_offset", "stale_rows"]


def row_errors(found, exact):
    found, exact = (rows - rows.mean(1, keepdim=True) for rows in (found, exact))
    return (found - exact).norm(dim=1) / exact.norm(dim=1)


def differences(found, exact):
    """Medians, since a near tie in a router sends a few positions to another expert."""
    errors = {phase: row_errors(found[phase], exact[phase]) for phase in ("prefill", "decode")}
    medians = {name: rows.median().item() for name, rows in (errors | {"all": torch.cat([*errors.values()])}).items()}
    print(medians)
    return medians

"""Runs each kind of kernel once, at ragged sizes, for compute-sanitizer to watch."""

import torch

from sparkgap_vllm import in_place
from sparkgap_vllm.exl3 import Codebook, Spec
from sparkgap_vllm.fused.router import Router, route
from tests.exl3.cases import DenseCase, ExpertsCase
from tests.exl3.test_fused import Layer, randn
from tests.exl3.test_in_place import random_boundary

# cuBLAS would multiply by an unpacked matrix, and racecheck finds hazards inside its kernels.
torch.mm = lambda *_, **__: None

for codebook, bits in ((Codebook.MUL1, 2.5), (Codebook.MUL1, 3), (Codebook.MCG, 8)):
    dense = DenseCase([Spec(2176, 384, bits, codebook), Spec(2176, 128, bits, codebook)])
    experts = ExpertsCase.small(codebook, bits)
    for rows in (1, 7, 64, 65, 500, 1025):
        dense.layer(*dense.inputs(rows))
        x, ids, weights = experts.inputs(rows)
        ids[-1, -1] = -1
        experts.layer(x, ids, weights)

# Enough panels for a decode ring to go round.
wide = DenseCase([Spec(5120, 4096, 5, Codebook.MUL1)])
for rows in (1, 13):
    wide.layer(*wide.inputs(rows))

boundary, collapsing = random_boundary(5, 1280)
boundary.collapse(*collapsing, updates=True)
with torch.device("cuda"):
    in_place.Mixer(torch.ones(3), torch.ones(24), 1, 1, 1, 1, 2).coefficients(torch.ones(2, 5, 24), torch.ones(2, 5), 8)
    in_place.rotate_heads(torch.ones(5, 3, 512).bfloat16(), torch.arange(5), torch.ones(5, 64))

fused = Layer(Codebook.MUL1, hidden=640, query=128, inner=256)
router = Router(fused.norms[0], randn(40, 640).bfloat16(), randn(40), randn(40), range(3, 8), 6, 1.5)
for rows in (1, 9):
    fused(*fused.inputs(rows))
    route(router, fused.routed.inputs(rows)[0], torch.arange(rows, device="cuda"), None)
torch.cuda.synchronize()
print("every kernel ran")

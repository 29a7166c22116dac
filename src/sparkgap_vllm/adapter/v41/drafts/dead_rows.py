"""Makes a row whose draft is -1 dead: it reads no expert, and it is rejected.

One mask does both, vLLM's `is_padding`. With two, a row that had lost its experts could be accepted.
"""

import dataclasses
from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler


def mark(batch: Any) -> None:
    """The embedding and Engram's hash cannot take -1, so dead rows get token 0."""
    tokens = batch.input_ids[: batch.num_tokens]
    torch.lt(tokens, 0, out=batch.is_padding[: batch.num_tokens])
    tokens.clamp_(min=0)


class DeadRowSampler(RejectionSampler):
    def __call__(self, logits: torch.Tensor, input_batch: Any, draft_logits: Any = None) -> Any:
        """At a draft of -1, vLLM stops and samples from the model's own distribution."""
        tokens = torch.where(input_batch.is_padding, -1, input_batch.input_ids)
        return super().__call__(logits, dataclasses.replace(input_batch, input_ids=tokens), draft_logits)

"""What a scripted request is given. Random weights accept no drafts, so the reply is forced and the drafts are made up.

The drafter's confidence in each draft is drawn from Beta(2p, 2 - 2p), where p is a published rate of acceptance, and
the draft is right with that chance. Such confidences tell right drafts from wrong about as well as the real head's do.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The chance of each of DSpark's five drafts, given those before it. docs/speed.md has the sources.
ACCEPTANCE = {
    "prose": [0.57] * 5,
    "mixed": [0.679, 0.643, 0.613, 0.672, 0.663],
    "code": [0.88, 0.80, 0.82, 0.85, 0.77],
    "rewrite": [0.97] * 5,
}
LONGEST_REPLY = 16384


def body(prompt: Sequence[int], reply: Sequence[int], acceptance: Sequence[float], seed: int = 0) -> dict[str, Any]:
    """For /v1/completions, less the model's name."""
    script = {"reply": list(reply), "acceptance": list(acceptance), "script_seed": seed}
    return {
        "prompt": list(prompt),
        "max_tokens": len(reply),
        "temperature": 0,
        "ignore_eos": True,
        "vllm_xargs": script,
    }


def drafter(reply: Sequence[int], acceptance: Sequence[float], seed: int) -> tuple[NDArray, NDArray]:
    """Tokens and confidences, [reply, drafts]. Row n has the drafts that follow the reply's first n tokens."""
    random, rates = np.random.default_rng(seed), np.array(acceptance).clip(1e-6, 1 - 1e-6)
    confidences = random.beta(2 * rates, 2 - 2 * rates, (len(reply), len(rates))).astype(np.float32)
    right = np.lib.stride_tricks.sliding_window_view(np.pad(reply, (0, len(rates) - 1), "edge"), len(rates))
    return np.where(random.random(right.shape) < confidences, right, right ^ 1), confidences

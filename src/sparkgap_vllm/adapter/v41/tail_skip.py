"""Keeps vLLM's tail skip for requests that have no image, on a server that takes images.

The layers past the last source of keys run only on a chunk's last 128 rows, and only the prompt's last rows are read
again. So in a chunk far from the prompt's end, one row will do. vLLM turns that off for the whole server, because an
image can cut its request's chunk so short that it runs in a CUDA graph, which would read the skipped rows. A request
with no image is cut only where the step is full, and a full step fits no graph.
"""

from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from vllm.models.deepseek_v41.nvidia import model_state
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

WHOLE_PROMPT = 2**30  # a tail that leaves nothing to skip
LONG_STEP = 1024  # In a shorter one the drafter has too little to skip.


def skip_for_text(model: Any) -> None:
    """Extends the model state that the model has so far."""
    stock: Any = model.get_model_state_cls()

    class TailSkipModelState(stock):
        def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(vllm_config, *args, **kwargs)
            layers = self.decoder_replay_layers
            self.text_tail = _tail_without_images(vllm_config, layers.window) if layers else WHOLE_PROMPT
            self._tails = np.full(self.max_num_reqs, WHOLE_PROMPT)

        def add_request(self, req_index: int, new_req_data: Any) -> None:
            super().add_request(req_index, new_req_data)
            self._tails[req_index] = WHOLE_PROMPT if new_req_data.mm_features else self.text_tail

        def _prepare_replay_batch(self, input_batch: Any, *args: Any, **kwargs: Any) -> None:
            # vLLM subtracts its one number from the prompts' lengths, so it can be one for each request.
            self._skip_tail_min_remaining = self._tails[input_batch.idx_mapping_np[: input_batch.num_reqs]]
            super()._prepare_replay_batch(input_batch, *args, **kwargs)

    model.get_model_state_cls = lambda: TailSkipModelState


def skip_in_drafter(runner: Any) -> None:
    """DSpark projects every row of a step to its own width, but the rows that were skipped are zeros and stay so."""
    drafter, layers = runner.speculator, runner.model_state.decoder_replay_layers
    if not (layers and isinstance(drafter, DSparkSpeculator)):
        return
    stock = drafter._store_hidden_states

    def store(num_tokens: int, last: Any, states: list[torch.Tensor] | None, num_graph_tokens: int = 0) -> None:
        if not (layers.replay_batch and states and num_tokens >= LONG_STEP):
            return stock(num_tokens, last, states, num_graph_tokens)  # type: ignore[no-any-return]
        if num_graph_tokens:  # The drafter's graph projects the first rows again.
            stock(min(num_tokens, num_graph_tokens), last, states, num_graph_tokens)
        rows = layers.replay_batch.rows
        kept = drafter.model.combine_hidden_states(torch.cat([each[rows] for each in states], 1).to(drafter.dtype))
        drafter.hidden_states[:num_tokens].zero_().index_copy_(0, rows, kept)

    drafter._store_hidden_states = store


def _tail_without_images(config: Any, window: int) -> int:
    """How many of a prompt's last rows vLLM would keep. It may have another reason to keep them all."""
    with patch.object(type(config.model_config), "supports_multimodal_inputs", False):
        return model_state._skip_tail_min_remaining(config, window) or WHOLE_PROMPT

"""Keeps vLLM's tail skip for requests that have no image, on a server that takes images.

The layers past the last source of keys run only on a chunk's last 128 rows, and only the prompt's last rows are read
again. So in a chunk far from the prompt's end, one row will do. vLLM turns that off for the whole server, because an
image can cut its request's chunk so short that it runs in a CUDA graph, which would read the skipped rows. A request
with no image is cut only where the step is full, and a full step fits no graph.
"""

from typing import Any
from unittest.mock import patch

import numpy as np
from vllm.models.deepseek_v41.nvidia import model_state

WHOLE_PROMPT = 2**30  # a tail that leaves nothing to skip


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


def _tail_without_images(config: Any, window: int) -> int:
    """How many of a prompt's last rows vLLM would keep. It may have another reason to keep them all."""
    with patch.object(type(config.model_config), "supports_multimodal_inputs", False):
        return model_state._skip_tail_min_remaining(config, window) or WHOLE_PROMPT

"""Extends the model state that vLLM chose for this GPU with dead rows and wide steps."""

from typing import Any

from sparkgap_vllm.adapter.v41.drafts import dead_rows
from sparkgap_vllm.adapter.v41.drafts.rings import Rings


def extend(model: Any, rings: Rings | None) -> None:
    stock: Any = model.get_model_state_cls()

    class DraftingModelState(stock):
        def __init__(self, vllm_config: Any, *args: Any) -> None:
            super().__init__(vllm_config, *args)
            if graphs := getattr(self, "graphs", None):
                _record_every_width(graphs, vllm_config)

        def preprocess_state(self, input_batch: Any, block_tables: Any, kv_cache_config: Any, *args: Any) -> None:
            """The first hook after the step's tokens and blocks are gathered, and before anything reads them."""
            dead_rows.mark(input_batch)
            if rings:
                rings.assign(input_batch.idx_mapping, block_tables, kv_cache_config.kv_cache_groups)
            super().preprocess_state(input_batch, block_tables, kv_cache_config, *args)

        def custom_sampler(self, sampler: Any) -> tuple[Any, Any]:
            return sampler, dead_rows.DeadRowSampler(sampler, self.vllm_config.speculative_config, self.device)

    model.get_model_state_cls = lambda: DraftingModelState


def _record_every_width(graphs: Any, config: Any) -> None:
    """On Hopper without `indexer_sparse_logits`, vLLM has graphs for attention's metadata, but only of one width."""
    widths = sorted(config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len), reverse=True)
    graphs.capture_keys = lambda: [key for rows in widths for key in type(graphs)(config, rows).capture_keys()]

"""What vLLM's planner makes of the cache that the plugin asks for."""

from types import SimpleNamespace
from unittest import mock

from vllm.model_executor.model_loader import base_loader, dummy_loader
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu_worker import Worker

from sparkgap_vllm.adapter.v41 import cache
from sparkgap_vllm.adapter.v41.drafts.options import DraftOptions
from sparkgap_vllm.adapter.v41.drafts.rings import Rings
from tests.plugin.inside import engine


def fitted(argv, meeting, cases, **where):
    """For each context and given size: the cache's bytes, and how many such requests vLLM finds it to hold."""
    unloaded = mock.patch.object(dummy_loader.DummyModelLoader, "load_weights")
    unprocessed = mock.patch.object(base_loader, "process_weights_after_loading")
    with unloaded, unprocessed, engine.worker(argv, meeting, device="meta", **where) as built:
        config = built.config
        if (drafts := DraftOptions.of(config)) and drafts.copy_drafts:
            Rings(built.model, drafts.copy_drafts + 1, config.scheduler_config.max_num_seqs, "meta")
        current_platform.update_block_size_for_backend(config)
        layers = get_kv_cache_layer_configs(config)
        worker = SimpleNamespace(vllm_config=config, get_kv_cache_layer_configs=layers.copy)
        layouts = Worker.get_supported_kv_cache_layouts(worker)
        resolve_kv_cache_layout(config, [layouts], list(layers.values()))
        groups, found = kv_cache_planning.get_global_kv_cache_groups(config, [layers]), []
        for config.model_config.max_model_len, config.cache_config.kv_cache_memory_bytes in cases:
            cache.fit(worker)
            size = config.cache_config.kv_cache_memory_bytes
            plan, _ = kv_cache_planning.plan_kv_cache(config, [layers], [size], groups)
            found.append((size, kv_cache_utils.get_max_concurrency_for_kv_cache_config(config, plan)))
        return found

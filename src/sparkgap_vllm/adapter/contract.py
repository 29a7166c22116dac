"""The names inside vLLM that the plugin calls, extends, rebinds or reads. Any release that has them all is let in.

An entry is a module, and its names: `Class.member` is a method or a slot, and `function(a,b)` must take those
arguments first. What a list of names cannot show, `rebinding` and `staging` check while the model is built and run.
"""

import importlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from sparkgap_vllm.adapter import log
from sparkgap_vllm.errors import Refusal

OLDEST, TESTED = (0, 35), "0.36.0"  # The launcher reads these before it downloads a model.
FIX = f"Use vLLM {TESTED}, or a later sparkgap."

COMMON = {
    "vllm.model_executor.layers.fused_moe": """RoutedExperts.weight_loader
        FusedMoEMethodBase.create_weights FusedMoEMethodBase.get_fused_moe_quant_config
        FusedMoEMethodBase.apply(self,layer,x,topk_weights,topk_ids)""",
    "vllm.model_executor.layers.linear": """LinearBase QKVParallelLinear.weight_loader
        RowParallelLinear.weight_loader StackedColumnParallelLinear.pop_missing_shards UnquantizedLinearMethod
        LinearMethodBase.create_weights(self,layer) LinearMethodBase.apply(self,layer,x,bias)""",
    "vllm.model_executor.layers.quantization": "QUANTIZATION_METHODS register_quantization_config",
    "vllm.model_executor.layers.quantization.base_config": """QuantizationConfig.override_quantization_method
        QuantizationConfig.apply_vllm_mapper QuantizationConfig.get_quant_method(self,layer,prefix)""",
    "vllm.model_executor.layers.vocab_parallel_embedding": "ParallelLMHead.tie_weights ParallelLMHead.weight_loader",
    "vllm.model_executor.models.utils": "WeightsMapper.apply_dict",
    "vllm.model_executor.model_loader": "register_model_loader",
    "vllm.model_executor.model_loader.base_loader": """BaseModelLoader.load_weights(self,model,model_config)
        BaseModelLoader.create_model(self,vllm_config,model_config,prefix)""",
}

V41 = {
    "vllm": "SamplingParams",
    "vllm.config": """get_current_vllm_config ModelConfig.supports_multimodal_inputs
        VllmConfig.get_decode_cudagraph_query_lens""",
    "vllm.envs": "VLLM_MOE_SKIP_PADDING",
    "vllm.forward_context": "get_forward_context ForwardContext.is_padding",
    "vllm.models.deepseek_v4.common.grouped_wo_a": """DeepseekV4GroupedWoA.grouped_forward
        DeepseekV4GroupedWoA.grouped_input""",
    "vllm.models.deepseek_v4.common.vision": "encode_images",
    "vllm.models.deepseek_v41.attention": "DeepseekV4GroupedWoA DeepseekV4Indexer get_max_prefill_buffer_size",
    "vllm.models.deepseek_v41.common.engram": """ParallelEngramEmbedding._allocate_weights
        Engram._create_embedding(self,layout,layer_hash_index) Engram.prepare_embeddings(self,hash_ids)
        Engram._ready_rows(self,num_tokens) Engram.embed(self,hash_ids) Engram._prefetch_stream Engram._prefetch_done
        Engram._init_staging(self,max_tokens,head_dim)
        NgramHashState.forward(self,input_ids,positions,query_start_loc,dead_mask,lookback_token_ids,lookback_dead_mask)
        """,
    "vllm.models.deepseek_v41.common.mm_preprocess": "image_sentinel_mask",
    "vllm.models.deepseek_v41.nvidia.model": "Engram ParallelLMHead DeepseekV41LLMForCausalLM.get_model_state_cls",
    "vllm.models.deepseek_v41.nvidia.model_state": """DeepseekV41ModelState.prepare_inputs(self,input_batch,req_states)
        DeepseekV41ModelState.remove_request(self,req_id) DeepseekV41ModelState.preprocess_state(self,input_batch)
        DeepseekV41ModelState.add_request(self,req_index,new_req_data)
        DeepseekV41ModelState.prepare_dummy_inputs(self,num_reqs,num_tokens)
        DeepseekV41ModelState._prepare_replay_batch(self,input_batch) _skip_tail_min_remaining(vllm_config,window)""",
    "vllm.models.deepseek_v41.quant_config": "DeepseekV4FP8Config.get_quant_method",
    "vllm.utils.gpu_sync_debug": "gpu_sync_allowed",
    "vllm.v1.attention.backends.mla.indexer": "get_max_prefill_buffer_size(vllm_config)",
    "vllm.v1.core.kv_cache_config_builder": "get_kv_cache_config_builder",
    "vllm.v1.core.kv_cache_planning": "get_global_kv_cache_groups _pool_bytes_per_block_from_builder",
    "vllm.v1.core.sched.async_scheduler": "AsyncScheduler._effective_long_prefill_threshold(self,num_eligible_reqs)",
    "vllm.v1.core.sched.output": """SchedulerOutput.make_empty
        NewRequestData.from_request(request,block_ids,prefill_token_ids)""",
    "vllm.v1.request": "Request",
    "vllm.v1.worker.gpu.input_batch": """InputBatch.input_ids InputBatch.positions InputBatch.query_start_loc
        InputBatch.num_tokens InputBatch.num_reqs InputBatch.has_prefill InputBatch.is_prefilling_np
        InputBatch.num_scheduled_tokens InputBatch.num_computed_prefill_tokens_np InputBatch.prefill_len_np
        InputBatch.idx_mapping_np InputBatch.req_ids""",
    "vllm.v1.worker.gpu.spec_decode.dspark.speculator": """
        DSparkSpeculator._store_hidden_states(self,num_tokens,last_hidden_states,aux_hidden_states,num_graph_tokens)""",
    "vllm.v1.worker.gpu.warmup": "_run_step _warmup_block_counter",
    "vllm.v1.worker.gpu_worker": """Worker.determine_available_memory Worker._maybe_activate_jit_monitor
        Worker.get_kv_cache_layer_configs""",
}

# The speculative method `sparkgap`. A release that cannot register it still serves with its own methods.
DRAFT_METHOD = {"vllm.v1.worker.gpu.spec_decode.speculator_config": "register_speculative_method"}
DRAFTS = {
    "vllm.config": "VllmConfig.get_decode_cudagraph_query_lens",
    "vllm.distributed": "get_tp_group",
    "vllm.models.deepseek_v41.compressor": "DeepseekCompressor CompressorStateCache.get_kv_cache_config",
    "vllm.models.deepseek_v41.nvidia.dspark": """DSparkDeepseekV4ForCausalLM.compute_confidence
        DSparkDeepseekV4ForCausalLM.markov_bias_weight""",
    "vllm.triton_utils": "tl triton",
    "vllm.v1.core.sched.async_scheduler": """AsyncScheduler.schedule
        AsyncScheduler.update_from_output(self,scheduler_output,model_runner_output)
        AsyncScheduler.make_spec_decoding_stats(self,spec_decoding_stats,num_draft_tokens,num_accepted_tokens)""",
    "vllm.v1.outputs": "ModelRunnerOutput.num_drafted_tokens_per_req",
    "vllm.v1.worker.gpu.buffer_utils": "UvaBuffer.uva",
    "vllm.v1.worker.gpu.input_batch": """InputBatch.is_padding InputBatch.idx_mapping InputBatch.cu_num_logits
        InputBatch.num_draft_tokens""",
    "vllm.v1.worker.gpu.model_states.interface": """ModelState.custom_sampler(self,sampler)
        ModelState.preprocess_state(self,input_batch,block_tables,kv_cache_config)""",
    "vllm.v1.worker.gpu.spec_decode.dspark.config": """DSparkSpeculatorConfig.apply_options
        DSparkSpeculatorConfig.num_query_tokens DSparkSpeculatorConfig.prefer_dense_token_history""",
    "vllm.v1.worker.gpu.spec_decode.dspark.speculator": """DSparkSpeculator.add_request DSparkSpeculator.reset_state
        DSparkSpeculator._confidence(self,hidden,markov_embeds,shape)
        DSparkSpeculator._sample_markov_chain(self,base_logits,hidden,prev,idx_map,sample_pos,out_tokens,prev_indices)
        DSparkSpeculator.propose(self,input_batch,attn_metadata,slot_mappings,last_hidden_states,aux_hidden_states,num_sampled)
        """,
    "vllm.v1.worker.gpu.spec_decode.rejection_sampler": "RejectionSampler.__call__(self,logits,input_batch)",
    "vllm.v1.worker.gpu.warmup": "_cap_num_warmup_reqs",
}

IN_PLACE = {
    "vllm.model_executor.kernels.mhc.tilelang": "_hc_prenorm_gemm_outputs(x,fn,hidden_size,hc_mult)",
    "vllm.model_executor.kernels.mhc.warmup": "compute_mhc_pre_num_splits(input_size,num_tokens)",
    "vllm.utils.deep_gemm": "is_deep_gemm_supported tf32_hc_prenorm_gemm(x,fn,out,sqrsum)",
    "vllm.models.deepseek_v41.attention": """DeepseekV4Attention.forward_kv(self,positions,hidden_states)
        DeepseekV4Attention._alloc_attn_out(self,num_tokens,hidden_states)
        DeepseekV4Attention.forward_mqa(self,q,kv,positions,output)
        DeepseekV4Attention._fused_qnorm_rope_kv_insert(self,q,kv,positions,attn_metadata)""",
    "vllm.models.deepseek_v41.common.engram": """Engram.forward(self,hidden_states,hash_ids,token_mask)
        Engram._post_wkv(self,hidden_states,kv,token_mask,num_kv_tokens)""",
    "vllm.models.deepseek_v41.nvidia.model": """mhc_post_tilelang mhc_shifted_post_pre
        DeepseekV4DecoderLayer.write_kv(self,x,positions,input_ids,pre_mix,post_mix,res_mix,residual)""",
    "vllm.models.deepseek_v41.nvidia.ops.mhc": """mhc_post_tilelang(x,residual,post_layer_mix,comb_res_mix)
        mhc_shifted_post_pre(x,residual,post_layer_mix,comb_res_mix,fn,hc_scale,hc_base,rms_eps,hc_pre_eps)""",
}

FUSED_DECODE = {
    "vllm.distributed": "get_tp_group GroupCoordinator.all_reduce",
    "vllm.forward_context": "get_forward_context in_piecewise_cudagraph",
    "vllm.model_executor.kernels.mhc.tilelang": "mhc_post_tilelang(x,residual,post_layer_mix,comb_res_mix)",
    "vllm.model_executor.layers.fused_moe.router.base_router": "get_moe_padding_mask(num_tokens)",
    "vllm.models.deepseek_v41.attention": """DeepseekV4Attention.accepts_unnormed_unroped_query
        DeepseekV4Attention._alloc_attn_out(self,num_tokens,hidden_states) DeepseekV4Attention._sparse_indexer_and_attn
        DeepseekV4Indexer._produce_k(self,latent,positions,rotary_emb)
        DeepseekV4Indexer.forward_q(self,qr,qr_scale,indexer_weights,positions,rotary_emb)
        """,
    "vllm.models.deepseek_v41.common.ops": """
        compute_global_topk_indices_and_lens(topk_indices,token_to_req_indices,block_table,block_size,is_valid_token)
        """,
    "vllm.models.deepseek_v41.compressor": "DeepseekCompressor.forward DeepseekCompressor.insert_cache",
    "vllm.models.deepseek_v41.nvidia.dspark": "_insert_context_kv(attn,kv,positions,slot_mapping)",
    "vllm.models.deepseek_v41.nvidia.model": """
        DeepseekV4DecoderLayer.forward(self,x,positions,input_ids,pre_mix,post_mix,res_mix,residual,engram_hashes,engram_mask)
        """,
    "vllm.models.deepseek_v41.nvidia.ops.mhc": "hc_expand(x,hc_mult)",
}

STOCK_KERNELS = {
    "vllm.model_executor.warmup.jit_warmup": """JitWarmupRegistry._active JitWarmupRegistry.activate
        JitWarmupRegistry.register JitWarmupRegistry.warmup""",
    "vllm.model_executor.warmup.kernel_warmup": "_warmup_ll_bf16_router_gemm(model)",
}

DISK_CACHE = {
    "vllm.distributed": "get_tensor_model_parallel_rank",
    "vllm.distributed.kv_transfer.kv_connector.v1.base": """SupportsHMA.request_finished_all_groups
        KVConnectorBase_V1.bind_kv_cache_manager KVConnectorBase_V1.get_handshake_metadata
        KVConnectorBase_V1.set_xfer_handshake_metadata KVConnectorBase_V1.get_transfer_results
        KVConnectorBase_V1.update_connector_output KVConnectorTransferResults.failed_recving""",
    "vllm.v1.core.kv_cache_manager": "KVCacheManager.get_blocks KVCacheManager.prefix_cache_lookup_enabled",
    "vllm.v1.core.kv_cache_utils": "get_block_hash",
    "vllm.v1.kv_cache_interface": "KVCacheConfig.prefix_cacheable_group_ids KVCacheTensor.block_stride",
    "vllm.v1.metrics.cache_hit_source": "CacheHitSource.DISK",
    "vllm.v1.request": "Request.get_max_cache_hit_length",
}


def require(names: Mapping[str, str]) -> None:
    if refusal := objection(names):
        raise refusal


def objection(names: Mapping[str, str]) -> Refusal | None:
    """What this vLLM lacks of these names, if anything."""
    lacking = "; ".join(_missing(names))
    return Refusal(f"vLLM {_version()} lacks what the plugin needs: {lacking}. {FIX}") if lacking else None


def is_tested() -> bool:
    return _version() == TESTED


def warn_if_untested() -> None:
    if not is_tested():
        log.warning("sparkgap: the plugin was tested with vLLM %s, not %s. Run `sparkgap verify`.", TESTED, _version())


def _version() -> str:
    return str(importlib.import_module("vllm.version").__version__).partition("+")[0]


def _missing(names: Mapping[str, str]) -> Iterator[str]:
    for module_name, wanted in names.items():
        try:
            module = importlib.import_module(module_name)
        except ImportError as error:
            yield f"{module_name} ({error})"
            continue
        if absent := [name for name in wanted.split() if not _has(module, name)]:
            yield f"{', '.join(absent)} in {module_name}"


def _has(owner: Any, name: str) -> bool:
    path, _, arguments = name.removesuffix(")").partition("(")
    for part in path.split("."):
        if not hasattr(owner, part):
            return False
        owner = getattr(owner, part)
    wanted = arguments.split(",")
    return not arguments or list(inspect.signature(owner).parameters)[: len(wanted)] == wanted

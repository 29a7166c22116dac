"""Small configurations with the published models' dimensions: only the keys that the tests need."""

_FLASH = {
    "head_dim": 512,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "o_groups": 8,
    "num_experts_per_tok": 6,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 128,
    "max_position_embeddings": 2**20,
    "dspark_block_size": 5,
}

V4 = _FLASH | {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8"},
    "num_hidden_layers": 43,
    "hidden_size": 4096,
    "rms_norm_eps": 1e-6,
    "rope_scaling": {"factor": 16, "original_max_position_embeddings": 2**16},
    "n_routed_experts": 256,
    "num_nextn_predict_layers": 1,  # as published, though three are stored
}
V4_VISION = V4 | {"num_nextn_predict_layers": 3, "rms_norm_eps": 1e-20, "vision_n_layers": 32}

# Laid over the plugin's `SIX_LAYERS`, this gives the whole model.
V41_TEXT = _FLASH | {
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "rms_norm_eps": 1e-20,
    "n_routed_experts": 384,
    "num_nextn_predict_layers": 3,
    "dspark_n_routed_experts": 128,
    "dspark_target_layer_ids": [37, 38, 39],
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, *range(20, 40, 4)],
    "candidate_source_layer_id": 20,
    "engram_layer_ids": [1, 14],
    "engram_vocab_size": 16_000_000,
    "engram_num_embeddings": [384_006_168, 384_016_682],
}
V41 = {
    "model_type": "deepseek_v41",
    "architectures": ["DeepseekV41ForCausalLM"],
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8"},
    "text_config": V41_TEXT,
    "vision_config": {"num_hidden_layers": 32},
}
V41_EXL3 = V41 | {"quantization_config": {"quant_method": "exl3"}}

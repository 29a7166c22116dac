"""Small configurations with the published models' dimensions: only the keys that the checks read."""

_FLASH = {
    "head_dim": 512,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "o_groups": 8,
    "num_experts_per_tok": 6,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 128,
    "max_position_embeddings": 2**20,
    "rope_scaling": {"factor": 16, "original_max_position_embeddings": 2**16},
    "dspark_block_size": 5,
}

V4 = _FLASH | {
    "model_type": "deepseek_v4",
    "architectures": ["DeepseekV4ForCausalLM"],
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8"},
    "num_hidden_layers": 43,
    "hidden_size": 4096,
    "n_routed_experts": 256,
    "num_nextn_predict_layers": 1,  # as published, though three are stored
}
V4_VISION = V4 | {"num_nextn_predict_layers": 3, "vision_n_layers": 32}

V41_TEXT = _FLASH | {
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "n_routed_experts": 384,
    "num_nextn_predict_layers": 3,
    "dspark_n_routed_experts": 128,
    "engram_layer_ids": [1, 14],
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

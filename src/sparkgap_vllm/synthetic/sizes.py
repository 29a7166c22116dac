"""The `text_config` of the models that can be generated."""

from typing import Any

Config = dict[str, Any]

# V4.1-Flash's widths, with one layer of each kind and small Engram tables.
SIX_LAYERS: Config = {
    "vocab_size": 129280,
    "hidden_size": 5120,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-20,
    "tie_word_embeddings": False,
    "num_hidden_layers": 6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    # Attention
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1280,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "sliding_window": 128,
    "max_position_embeddings": 2**20,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 65536,
    },
    "compress_ratios": [0, 0, 2, 1, 1, 1, 0, 0, 0],
    "kv_source_layer_ids": [2, 3],
    "index_source_layer_ids": [2, 3, 4],
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 512,
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    # Experts
    "n_routed_experts": 32,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2304,
    "swiglu_limit": 10.0,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    # Engram
    "engram_layer_ids": [1, 2],
    "engram_vocab_size": 16_000,
    "engram_num_embeddings": [400_000, 400_000],
    "engram_max_ngram_size": 4,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 2,
    # The drafter
    "num_nextn_predict_layers": 3,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
    "dspark_target_layer_ids": [3, 4, 5],
    "dspark_markov_rank": 256,
    "dspark_n_routed_experts": 32,
    "dspark_num_experts_per_tok": 3,
}

# V4.1-Flash itself, but for the size of Engram's tables.
FORTY_LAYERS: Config = SIX_LAYERS | {
    "num_hidden_layers": 40,
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "candidate_source_layer_id": 20,
    "n_routed_experts": 384,
    "engram_layer_ids": [1, 14],
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_n_routed_experts": 128,
}

# About the least that two ranks can share. vLLM builds it and loads it, but its attention kernels would refuse it.
TINY: Config = SIX_LAYERS | {
    "vocab_size": 1024,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 4,
    "max_position_embeddings": 4096,
    "rope_scaling": SIX_LAYERS["rope_scaling"] | {"original_max_position_embeddings": 256},
    "index_n_heads": 2,
    "n_routed_experts": 8,
    "moe_intermediate_size": 256,
    "engram_vocab_size": 100,
    "engram_num_embeddings": [4000, 8000],
    "dspark_noise_token_id": 1000,
    "dspark_markov_rank": 32,
    "dspark_n_routed_experts": 4,
}

VISION: Config = {
    "num_hidden_layers": 1,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "intermediate_size": 2816,
    "patch_size": 14,
    "downsample_ratio": 3,
}

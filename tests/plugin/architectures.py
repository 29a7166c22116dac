"""Tiny random checkpoints of other architectures, named and padded as ExLlamaV3 1.7.4 writes them.

Hardly a width is a multiple of 128, so that every layer is padded, and two ranks cut most of them inside a block.
"""

import json
from dataclasses import dataclass, replace

import torch
from safetensors.torch import save_file

from sparkgap_vllm.checkpoint.shares import padded
from sparkgap_vllm.exl3 import Codebook, Spec, reference
from sparkgap_vllm.exl3.synthetic import random_matrix

HIDDEN, HEADS, HEAD, WIDTH, EXPERTS, VOCABULARY = 192, 6, 32, 320, 3, 300
SIZES = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "vocab_size": VOCABULARY, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": HEADS, "num_key_value_heads": 2, "head_dim": HEAD, "num_experts_per_tok": 2}
SIZES |= {"dtype": "bfloat16", "tie_word_embeddings": False, "eos_token_id": 1, "pad_token_id": 0, "bos_token_id": 2}
LAYER = "model.layers.0"


@dataclass
class Dense:
    name: str
    inputs: int
    outputs: int
    bits: int | None = 3  # None leaves it plain, though still padded
    bias: bool = False

    def draw(self):
        """Its tensors in the pack, and in the pack's decoded twin."""
        matrix = random_matrix(Spec(padded(self.inputs), padded(self.outputs), self.bits or 8, Codebook.MUL1))
        matrix.svh[self.outputs :] = 0
        weight = reference.bf16_weight(matrix)
        packed = {"trellis": matrix.trellis, "suh": matrix.suh, "svh": matrix.svh, "mul1": torch.tensor(0).int()}
        packed = packed if self.bits else {"weight": weight.half()}
        decoded = {"weight": weight[: self.outputs, : self.inputs].contiguous()}
        if self.bias:
            packed["bias"] = torch.randn(padded(self.outputs)).half()
            decoded["bias"] = packed["bias"][: self.outputs].bfloat16()
        return [{f"{self.name}.{suffix}": tensor for suffix, tensor in form.items()} for form in (packed, decoded)]


class Split:
    """One matrix of the original, which ExLlamaV3 stores in parts."""

    def __init__(self, name, parts):
        self.name, self.parts = name, parts

    def draw(self):
        packed, decoded = zip(*(part.draw() for part in self.parts), strict=True)
        whole = torch.cat([weight for part in decoded for weight in part.values()])
        return [{name: tensor for part in packed for name, tensor in part.items()}, {f"{self.name}.weight": whole}]


class Plain:
    def __init__(self, name, *shape):
        self.name, self.shape = name, shape

    def draw(self):
        return [{self.name: (torch.randn(self.shape) / 4 + (len(self.shape) == 1)).bfloat16()}] * 2


def ends(model="model", head=6):
    yield Plain(f"{model}.embed_tokens.weight", VOCABULARY, HIDDEN)
    yield Plain(f"{model}.norm.weight", HIDDEN)
    if head:
        yield Dense("lm_head", HIDDEN, VOCABULARY, head)


def norms(layer):
    return [Plain(f"{layer}.{name}_layernorm.weight", HIDDEN) for name in ("input", "post_attention")]


def attention(layer=LAYER, kv_heads=2, bias=False, head_norms=False):
    yield from norms(layer)
    for part, heads, bits in (("q", HEADS, 3), ("k", kv_heads, 5), ("v", kv_heads, 6)):
        yield Dense(f"{layer}.self_attn.{part}_proj", HIDDEN, heads * HEAD, bits, bias)
    yield Dense(f"{layer}.self_attn.o_proj", HEADS * HEAD, HIDDEN, 4)
    if head_norms:
        yield from (Plain(f"{layer}.self_attn.{part}_norm.weight", HEAD) for part in "qk")


def mlp(path, parts=("gate_proj", "up_proj", "down_proj"), bias=False):
    yield Dense(f"{path}.{parts[0]}", HIDDEN, WIDTH, 2, bias)
    yield Dense(f"{path}.{parts[1]}", HIDDEN, WIDTH, 3, bias)
    yield Dense(f"{path}.{parts[2]}", WIDTH, HIDDEN, 4, bias)


def experts(path, router="gate", **names):
    yield Plain(f"{path}.{router}.weight", EXPERTS, HIDDEN)
    for expert in range(EXPERTS):
        yield from mlp(f"{path}.experts.{expert}", **names)


def granite():
    """Its head is the embedding."""
    config = {"architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe", "tie_word_embeddings": True}
    routed = experts(f"{LAYER}.block_sparse_moe", "router.layer")
    return config | {"num_local_experts": EXPERTS, "attention_multiplier": 0.2}, [
        *ends(head=None),
        *attention(),
        *routed,
    ]


def llama():
    """vLLM builds it from Transformers' model. Two ranks share its keys, and its tied head has a quantized copy."""
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": True}
    config |= {"num_key_value_heads": 1, "mlp_bias": True}
    return config, [*ends(), *attention(kv_heads=1), *mlp(f"{LAYER}.mlp", bias=True)]


def qwen2():
    """Its values are plain, so the queries and keys are decoded."""
    parts = [replace(part, bits=None) if "v_proj" in part.name else part for part in attention(bias=True)]
    return {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}, [*ends(), *parts, *mlp(f"{LAYER}.mlp")]


def qwen2_moe():
    """vLLM builds it from Transformers' model, where the router's weight has two names."""
    config = {"architectures": ["Qwen2MoeForCausalLM"], "model_type": "qwen2_moe", "num_experts": EXPERTS}
    config |= {"moe_intermediate_size": WIDTH, "shared_expert_intermediate_size": WIDTH}
    shared = [*mlp(f"{LAYER}.mlp.shared_expert"), Plain(f"{LAYER}.mlp.shared_expert_gate.weight", 1, HIDDEN)]
    return config, [*ends(), *attention(bias=True), *experts(f"{LAYER}.mlp"), *shared]


def qwen3_moe():
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    config |= {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH}
    return config, [*ends(), *attention(head_norms=True), *experts(f"{LAYER}.mlp")]


def minimax_m2():
    """vLLM knows its experts by another name than the checkpoint does."""
    config = {"architectures": ["MiniMaxM2ForCausalLM"], "model_type": "minimax_m2", "num_local_experts": EXPERTS}
    config |= {"rotary_dim": HEAD // 2, "scoring_func": "sigmoid", "use_routing_bias": False}
    parts = [Plain(f"{LAYER}.self_attn.{name}_norm.weight", heads * HEAD) for name, heads in (("q", HEADS), ("k", 2))]
    return config, [*ends(), *attention(), *parts, *experts(f"{LAYER}.block_sparse_moe", parts=("w1", "w3", "w2"))]


def mixtral():
    config = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": EXPERTS}
    return config, [*ends(), *attention(), *experts(f"{LAYER}.block_sparse_moe", parts=("w1", "w3", "w2"))]


def glm4_moe():
    """It has a shared expert, and a second layer that is its drafter."""
    config = {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "attention_bias": True}
    config |= {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "moe_intermediate_size": WIDTH}
    config |= {"first_k_dense_replace": 0, "num_nextn_predict_layers": 1, "routed_scaling_factor": 2.5}
    parts = [*ends(), Dense("model.layers.1.eh_proj", 2 * HIDDEN, HIDDEN)]
    parts += [Plain(f"model.layers.1.{name}.weight", HIDDEN) for name in ("enorm", "hnorm", "shared_head.norm")]
    for layer in (LAYER, "model.layers.1"):
        parts += [*attention(layer, bias=True), *experts(f"{layer}.mlp"), *mlp(f"{layer}.mlp.shared_experts")]
        parts += [Plain(f"{layer}.mlp.gate.e_score_correction_bias", EXPERTS)]
    return config, parts


def qwen3_5():
    """vLLM renames its tensors, and one of its matrices fills three parts of a layer."""
    config = {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text"}
    config |= {"layer_types": ["linear_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    config |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_conv_kernel_dim": 4}
    layer = "model.language_model.layers.0"
    mixer = f"{layer}.linear_attn"
    parts = [*ends("model.language_model"), *norms(layer), *mlp(f"{layer}.mlp")]
    parts += [Dense(f"{mixer}.in_proj_qkv", HIDDEN, 512), Dense(f"{mixer}.in_proj_z", HIDDEN, 256, 4)]
    parts += [Dense(f"{mixer}.out_proj", 256, HIDDEN), Plain(f"{mixer}.conv1d.weight", 512, 1, 4)]
    parts += [Plain(f"{mixer}.in_proj_{name}.weight", 4, HIDDEN) for name in "ab"]
    return config, [
        *parts,
        *(Plain(f"{mixer}.{n}", 4) for n in ("A_log", "dt_bias")),
        Plain(f"{mixer}.norm.weight", 64),
    ]


def phi3():
    """vLLM's model knows only the fused names, and takes the gate and up as one part."""
    first, second, *qkv, out = attention()
    *gate_up, down = mlp(f"{LAYER}.mlp")
    fused = [Split(f"{LAYER}.self_attn.qkv_proj", qkv), Split(f"{LAYER}.mlp.gate_up_proj", gate_up)]
    return {"architectures": ["Phi3ForCausalLM"], "model_type": "phi3"}, [*ends(), first, second, out, down, *fused]


def llama4():
    """vLLM reorders the rows of its queries and keys, so it is refused."""
    config = {"architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text", "intermediate_size_mlp": WIDTH}
    return config | {"interleave_moe_layer_step": 2}, [*ends(), *attention(), *mlp(f"{LAYER}.feed_forward")]


ARCHITECTURES = [granite, llama, qwen2, phi3, qwen2_moe, qwen3_moe, mixtral, minimax_m2, glm4_moe, qwen3_5]


def write(folder, architecture):
    """Writes the pack to `folder/exl3`, and the same weights in BF16 to `folder/decoded`."""
    torch.manual_seed(0)
    config, parts = architecture()
    extras = {"exl3": {"quantization_config": {"quant_method": "exl3"}}, "decoded": {}}
    for (form, extra), drawn in zip(extras.items(), zip(*(part.draw() for part in parts), strict=True), strict=True):
        (folder / form).mkdir(parents=True)
        (folder / form / "config.json").write_text(json.dumps(SIZES | config | extra))
        tensors = {name: tensor for each in drawn for name, tensor in each.items()}
        save_file(tensors, folder / form / "model.safetensors")

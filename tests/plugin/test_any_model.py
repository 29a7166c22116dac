"""EXL3 packs of other architectures inside vLLM's real Python code. The oracle is stock vLLM on the decoded weights."""

import functools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from sparkgap_vllm.exl3 import Codebook, Spec, experts_kernels, linear_kernels
from tests.plugin import architectures
from tests.plugin.checkpoints import with_plugin
from tests.plugin.ranks import error

pytestmark = pytest.mark.engine

TOLERANCE = 0.02  # A whole pass, in which the twin's weights and both sides' activations are rounded to BF16.
FLAGS = {"glm4_moe": ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}']}
GPT_OSS = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "num_local_experts": architectures.EXPERTS}
DECODED = {
    "qwen2": ["model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.q_proj"],
    "glm4_moe": ["model.layers.1.eh_proj"],
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def written(architecture):
        architectures.write(folder := tmp_path_factory.mktemp(architecture.__name__), architecture)
        return folder

    return written


@pytest.mark.parametrize("architecture", architectures.ARCHITECTURES)
def test_logits_are_those_of_the_decoded_weights_on_one_rank_and_on_two(ranks, folder_of, architecture):
    folder, flags = folder_of(architecture), FLAGS.get(architecture.__name__, [])
    exl3 = [*with_plugin(folder / "exl3"), *flags]
    ranks.begin(0, "any_model:describe", exl3)
    ranks.begin(1, "any_model:describe", [folder / "decoded", *flags])
    alone, stock = ranks.both_results()
    for found in (alone, *ranks.two("any_model:describe", exl3)):
        print(error(found["logits"], stock["logits"]))
        assert error(found["logits"], stock["logits"]) < TOLERANCE
        assert found["decoded"] == DECODED.get(architecture.__name__, [])


def test_vllms_torch_compile_takes_the_whole_model_for_any_number_of_rows(ranks, folder_of):
    results, is_compiled = ranks.one("any_model:compiled", with_plugin(folder_of(architectures.granite) / "exl3"))
    assert is_compiled
    for found, eager in zip(results[::2], results[1::2], strict=True):
        assert error(found, eager) < TOLERANCE


def test_every_kernel_is_compiled_before_a_matrix_is_allocated_or_read(ranks, folder_of):
    order, kernels = ranks.one("any_model:order_of_work", with_plugin(folder_of(architectures.granite) / "exl3"))
    assert order == ["compile", "allocate", "read"]
    qkv = [Spec(256, outputs, bits, Codebook.MUL1) for outputs, bits in ((256, 3), (128, 5), (128, 6))]
    expert = Spec(256, 384, 2, Codebook.MUL1), Spec(256, 384, 3, Codebook.MUL1), Spec(384, 256, 4, Codebook.MUL1)
    dense = linear_kernels(qkv) | linear_kernels([Spec(256, 256, 4, Codebook.MUL1)])
    assert kernels == dense | experts_kernels([expert] * architectures.EXPERTS, 2)


def without(text):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if text not in name}


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def with_copy_of_a_matrix(tensors):
    return tensors | {name.replace("o_proj", "x_proj"): tensor.clone() for name, tensor in tensors.items()}


def with_quantized_embedding(tensors):
    table = {f"model.embed_tokens.{name}": torch.zeros(2, 2) for name in ("trellis", "signs")}
    return without("embed_tokens")(tensors) | table


def with_ups_divided(tensors):
    return {name: tensor / 128 if name.endswith("up_proj.suh") else tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("architecture", "config", "change", "complaint"),
    [
        ("granite", {"hidden_size": 384}, dict, r"q_proj is 256 x 256 at 3 bits \(mul1\), but .* asks for 384 x 384"),
        (
            "granite",
            {"num_local_experts": 4},
            dict,
            r"lacks model.layers.0.block_sparse_moe.experts.3.gate_proj.trellis",
        ),
        ("granite", {"num_local_experts": 2}, dict, r"no quantized layer for model.layers.0.*experts.2."),
        ("granite", {}, with_copy_of_a_matrix, "no place for model.layers.0.self_attn.x_proj.weight"),
        ("granite", {"num_hidden_layers": 2}, dict, r"nothing for \d+ .* such as model.layers.1.self_attn"),
        ("granite", {"dtype": "float16"}, dict, "Add --dtype bfloat16"),
        ("granite", {"quantization_config": None}, dict, r'for models whose config.json has "quant_method": "exl3"'),
        ("granite", {}, without("k_proj"), r"lacks model.layers.0.self_attn.k_proj.trellis"),
        ("granite", {}, without("o_proj.suh"), r"lacks model.layers.0.self_attn.o_proj.suh"),
        ("granite", {}, renamed("v_proj.mul1", "v_proj.mcg"), r"cannot serve .*q_proj\. .* same inputs and codebook"),
        ("granite", {}, renamed("o_proj", "o_proj.slice.0"), r"has model.layers.0.self_attn.o_proj in slices"),
        ("granite", {}, with_quantized_embedding, "model.embed_tokens is a quantized embedding"),
        ("glm4_moe", {}, without("k_proj.bias"), r"nothing for 1 .* such as model.layers.0.self_attn.qkv_proj.bias.k"),
        ("glm4_moe", {"architectures": ["LagunaForCausalLM"]}, dict, "rescales the weights of LagunaForCausalLM"),
        ("granite", {}, with_ups_divided, r"experts.0.up_proj is far smaller than its gate"),
        ("llama4", {}, dict, r"loading code for this model reorders model.layers.0.self_attn.q_proj\."),
        ("qwen3_moe", GPT_OSS, dict, r"layers.0.mlp.experts have the activation swigluoai and biases"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name_before_a_matrix_is_read(
    ranks, folder_of, tmp_path, architecture, config, change, complaint
):
    pack = folder_of(getattr(architectures, architecture)) / "exl3"
    (tmp_path / "config.json").write_text(json.dumps(json.loads((pack / "config.json").read_text()) | config))
    save_file(change(load_file(pack / "model.safetensors")), tmp_path / "model.safetensors")
    message, matrices_read = ranks.one("any_model:refusal", with_plugin(tmp_path))
    assert re.search(complaint, message) and not matrices_read, message


@pytest.mark.parametrize(
    ("planted", "complaint"),
    [
        ("swaps_keys_and_values", "moves model.layers.0.self_attn.k_proj."),
        ("swaps_gates_and_ups", "moves model.layers.0.block_sparse_moe.experts.0.gate_proj."),
        ("drops_a_matrix", "leaves out all or part of model.layers.0.self_attn.o_proj."),
        ("folds_a_scale_in_afterwards", "applies `mul_` to model.layers.0.self_attn.o_proj."),
        ("replaces_a_parameter", "replaces model.layers.0.self_attn.o_proj."),
    ],
)
def test_loading_code_that_would_change_a_matrix_is_refused_before_one_is_read(ranks, folder_of, planted, complaint):
    argv = with_plugin(folder_of(architectures.granite) / "exl3")
    message, matrices_read = ranks.one("planted:refusal", argv, planted=planted)
    assert complaint in message and not matrices_read, message


def test_experts_may_have_either_set_of_names(ranks, folder_of, tmp_path):
    shutil.copy((pack := folder_of(architectures.granite) / "exl3") / "config.json", tmp_path)
    tensors = load_file(pack / "model.safetensors")
    for old, new in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
        tensors = renamed(old, new)(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    found, exact = (ranks.one("any_model:describe", with_plugin(folder))["logits"] for folder in (tmp_path, pack))
    assert torch.equal(found, exact)


def test_options_of_v41_are_refused_for_another_model(ranks, folder_of):
    argv = with_plugin(folder_of(architectures.granite) / "exl3", engram="/tables")
    assert "is only for DeepSeek-V4.1" in ranks.one("any_model:refusal", argv)[0]


def test_another_plugin_keeps_its_exl3_models_unless_ours_is_named(ranks):
    method = functools.partial(ranks.processes[0].call, "tests.plugin.inside.any_model:method_beside_another_plugin")
    assert method(None) is None and method("sparkgap_exl3") == "sparkgap_exl3"

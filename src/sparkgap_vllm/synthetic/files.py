"""Writes a random checkpoint, shard by shard."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from sparkgap_vllm.checkpoint.shards import INDEX
from sparkgap_vllm.exl3 import Codebook
from sparkgap_vllm.synthetic import layout, tokenizer
from sparkgap_vllm.synthetic.sizes import VISION, Config
from sparkgap_vllm.synthetic.tensors import Form, Lookup, Weight

NATIVE_QUANTIZATION = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [32, 32],
    "scale_fmt": "ue8m0",
    "expert_dtype": "fp4",
}


def write_checkpoint(
    folder: Path, config: Config, form: Form, codebook: Codebook = Codebook.MUL1, device: str = "cpu"
) -> None:
    """The EXL3 form lacks the Engram tables, as the real packs do."""
    write_description(folder, config, form, codebook)
    write_weights(folder, config, form, codebook, device)


def write_weights(
    folder: Path,
    config: Config,
    form: Form,
    codebook: Codebook = Codebook.MUL1,
    device: str = "cpu",
    each: Callable[..., Iterable[dict[str, int]]] = map,
) -> None:
    """`each` may be the `map` of a pool of processes."""
    files, write = shards(config, form), partial(_write_shard, form=form, codebook=codebook, device=device)
    sizes = dict(zip(files, each(write, [folder / file for file in files], files.values()), strict=True))
    weight_map = {name: file for file in sizes for name in sizes[file]}
    size = sum(sum(of_file.values()) for of_file in sizes.values())
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}))


def write_description(
    folder: Path, config: Config, form: Form, codebook: Codebook = Codebook.MUL1, vision: Config = VISION
) -> None:
    """`config.json` and the tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    texts = tokenizer.files(config["vocab_size"]) | {"config.json": _config_file(config, vision, form, codebook)}
    for name, content in texts.items():
        (folder / name).write_text(json.dumps(content))


def write_engram(folder: Path, config: Config, device: str = "cpu") -> None:
    """The shards of the native form that hold the tables."""
    folder.mkdir(parents=True, exist_ok=True)
    for file, weights in shards(config, Form.NATIVE).items():
        if any(isinstance(weight, Lookup) for weight in weights):
            _write_shard(folder / file, weights, Form.NATIVE, Codebook.MUL1, device)


def shards(config: Config, form: Form) -> dict[str, list[Weight]]:
    """Each file's weights. A weight lies in the shard with the longest prefix of its name."""
    prefixes = _exl3_prefixes(config) if form is Form.EXL3 else _native_prefixes(config)
    files = [f"model-{number:05}-of-{len(prefixes):05}.safetensors" for number in range(1, len(prefixes) + 1)]
    file_of = {prefix: file for file, several in zip(files, prefixes, strict=True) for prefix in several}
    contents: dict[str, list[Weight]] = {file: [] for file in files}
    for weight in layout.weights(config):
        if not (form is Form.EXL3 and isinstance(weight, Lookup)):
            contents[file_of[max(filter(weight.name.startswith, file_of), key=len)]].append(weight)
    return contents


def _native_prefixes(config: Config) -> list[list[str]]:
    return [
        ["vision", "aligner"],
        ["embed", "image"],
        *([f"layers.{layer}."] for layer in range(config["num_hidden_layers"])),
        ["head", "norm"],
        *([f"mtp.{stage}."] for stage in range(config["num_nextn_predict_layers"])),
        *([f"layers.{layer}.engram."] for layer in config["engram_layer_ids"]),
    ]


def _exl3_prefixes(config: Config) -> list[list[str]]:
    layers = [[f"layers.{layer}.", f"layers.{layer + 1}.engram."] for layer in range(config["num_hidden_layers"])]
    layers[-1] += ["head", "norm"]
    last_stage = f"mtp.{config['num_nextn_predict_layers'] - 1}."
    return [["embed"], *layers, ["mtp."], [last_stage, "vision", "aligner", "image"]]


def _write_shard(path: Path, weights: Iterable[Weight], form: Form, codebook: Codebook, device: str) -> dict[str, int]:
    drawn = (weight.draw(form, codebook, device) for weight in weights)
    tensors = {name: tensor.cpu() for several in drawn for name, tensor in several.items()}
    save_file(tensors, path, {"format": "pt"})
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def _config_file(config: Config, vision: Config, form: Form, codebook: Codebook) -> dict[str, Any]:
    exl3 = {"quant_method": "exl3", "codebook": codebook.value}
    quantization = {Form.EXL3: exl3, Form.EXPERTS: exl3, Form.NATIVE: NATIVE_QUANTIZATION}.get(form)
    folded = {"engram_compressed_vocab_size": config["vocab_size"] - tokenizer.FOLDED_TOKENS}
    return {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "dtype": "bfloat16",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 2,
        "image_token_id": tokenizer.image_token_id(config["vocab_size"]),
        "text_config": {"model_type": "deepseek_v41_text", **config, **folded},
        "vision_config": {"model_type": "deepseek_v41_vision", **vision},
    } | ({"quantization_config": quantization} if quantization else {})

"""Checkpoints with real names, types and shapes but no weights, from a list of tensor patterns."""

import functools
import itertools
import json
import math
import re
from collections import defaultdict

from sparkgap.checkpoint.contents import Contents, Group
from tests.data import configs, read_inventory

# The inventory and the configuration of each.
MODELS = {
    "exl3": ("deepseek-v4.1-flash.exl3-2.9bpw-43shard", configs.V41_EXL3),
    "v41": ("deepseek-v4.1-flash.native", configs.V41),
    "v4": ("deepseek-v4-flash-0731.native", configs.V4),
    "vision": ("deepseek-v4-flash-vision-exp.native", configs.V4_VISION),
}


def read(model):
    inventory, config = MODELS[model]
    return read_inventory(inventory), config


def names(entry, **fixed):
    values = {
        key: [n for first, last in spans for n in range(first, last + 1)] for key, spans in entry["index"].items()
    }
    values |= {key: [value] for key, value in fixed.items()}
    for chosen in itertools.product(*values.values()):
        yield entry["pattern"].format(**dict(zip(values, chosen, strict=True)))


@functools.cache
def contents(model):
    """What reading the headers would give, with no file."""
    inventory, config = read(model)
    groups = [
        Group(name, entry["dtype"], tuple(entry["shape"]), sum(b - a + 1 for a, b in entry["index"].get("E", [[0, 0]])))
        for entry in inventory["tensors"]
        for name in names(entry, E="N")
    ]
    return Contents(config=config, groups=groups, complete=True)


def shard_start(entries):
    text = json.dumps(entries, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text


def write_shard(path, tensors):
    """`tensors` are name, dtype, shape and size. The data is a hole, so the file takes no room."""
    entries, end = {}, 0
    for name, dtype, shape, size in tensors:
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    with path.open("wb") as file:
        file.truncate(file.write(shard_start(entries)) + end)


def write(model, folder):
    inventory, config = read(model)
    homes = {prefix: shard["file"] for shard in inventory["shards"] for prefix in shard["prefixes"]}
    longest = re.compile("|".join(map(re.escape, sorted(homes, key=len, reverse=True))))
    shards = defaultdict(list)
    for entry in inventory["tensors"]:
        for name in names(entry):
            shards[homes[longest.match(name)[0]]].append((name, entry["dtype"], entry["shape"], entry["bytes_each"]))
    folder.mkdir(parents=True)
    for file, tensors in shards.items():
        write_shard(folder / file, tensors)
    index = {"weight_map": {tensor[0]: file for file, tensors in shards.items() for tensor in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_llama(folder, layers=2, **changes):
    """A Llama in bfloat16, one shard a layer and one for the rest."""
    config = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    config |= {"num_hidden_layers": layers, "max_position_embeddings": 131072, **changes}
    matrices = {"self_attn.q_proj": [4096, 4096], "self_attn.o_proj": [4096, 4096], "mlp.down_proj": [4096, 14336]}
    matrices |= {"self_attn.k_proj": [1024, 4096], "self_attn.v_proj": [1024, 4096], "input_layernorm": [4096]}
    matrices |= {"mlp.gate_proj": [14336, 4096], "mlp.up_proj": [14336, 4096]}
    shards = [{f"model.layers.{n}.{name}.weight": shape for name, shape in matrices.items()} for n in range(layers)]
    shards.append({"model.embed_tokens.weight": [128256, 4096], "lm_head.weight": [128256, 4096]})
    folder.mkdir(parents=True)
    index = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_shard(folder / file, [(name, "BF16", shape, 2 * math.prod(shape)) for name, shape in shapes.items()])
        index |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder

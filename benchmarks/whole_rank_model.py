"""A random model that weighs on one GPU what V4.1's 2.9-bit pack weighs on each of two Sparks.

It has all 40 layers, the drafter and 384 experts, but half the heads, half of each expert and half of Engram's columns.
The vocabulary stays whole, which is 0.85 GiB too much; the vision tower has one layer, which is 0.85 GiB too little.

Only one layer's experts of each bit width are stored. The other layers' are holes in a sparse file, which the probe
points at the stored ones, so the checkpoint takes 11 GB and its headers still tell the true size.
"""

import json
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from triton.testing import do_bench

from benchmarks import gb10
from sparkgap_vllm.checkpoint.shards import checkpoint_in
from sparkgap_vllm.exl3 import Codebook
from sparkgap_vllm.synthetic import FORTY_LAYERS, Form, files, layout, write_engram
from sparkgap_vllm.synthetic.sizes import Config
from sparkgap_vllm.synthetic.tensors import Lookup, Weight
from tests.plugin.checkpoints import DTYPE_NAMES, write_sparse

SHARE = FORTY_LAYERS | {"num_attention_heads": 32, "o_groups": 4, "moe_intermediate_size": 1152, "engram_n_heads": 4}
# Tables of 2 GB each, so that a row which the cache has is one that the text repeats.
SHARE |= {"engram_vocab_size": 600_000, "engram_num_embeddings": [7_300_000] * 2}
# In real text each further row of a step brings about three new experts a layer, not six. So three experts get a bias
# that makes every token choose them, which gives 6, 9, 15 and 21 distinct experts for 1, 2, 4 and 6 rows.
COMMON_EXPERTS, COMMON_BIAS = 3, 100.0
REPEATS = "repeats.json"  # for each block whose experts are holes, the block that has them
EXPERT = re.compile(r"(\w+\.\d+)\.(ffn\.experts\..*)")


def write_and_weigh(folder: Path, experts: int) -> tuple[gb10.Weights, gb10.Gpu]:
    """Writes the model with the GPU's help, and returns what a projection must know of both."""
    write(folder, SHARE | {"n_routed_experts": experts, "dspark_n_routed_experts": min(experts, 128)}, "cuda")
    sizes = {name: stored.nbytes for name, stored in checkpoint_in(folder / "model").items()}
    query = ["nvidia-smi", "--query-gpu=clocks.max.sm", "--format=csv,noheader,nounits", "--id=0"]
    cycles = 1e3 * int(subprocess.check_output(query)) * torch.cuda.get_device_properties().multi_processor_count
    block = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    return gb10.Weights.of(sizes), gb10.Gpu(cycles, 2 * block.nbytes / do_bench(block.clone))


def write(folder: Path, config: Config, device: str) -> None:
    """To `model` and `engram` in the folder."""
    files.write_description(model := folder / "model", config, Form.EXL3)
    write_engram(folder / "engram", config, device)
    blocks: dict[str, list[Weight]] = {}
    for weight in layout.weights(config):
        if not isinstance(weight, Lookup):
            blocks.setdefault(found[1] if (found := EXPERT.match(weight.name)) else "dense", []).append(weight)

    dense = _draw(blocks.pop("dense"), device)
    for name, bias in dense.items():
        if re.fullmatch(r"layers\.\d+\.ffn\.gate\.bias", name):
            bias[:COMMON_EXPERTS] = COMMON_BIAS
    save_file(dense, model / "dense.safetensors")
    weight_map, repeats, stored = dict.fromkeys(dense, "dense.safetensors"), {}, {}
    for block, weights in blocks.items():
        path, kind = model / f"{block}.safetensors", (len(weights), weights[0].bits)
        if kind in stored:
            repeats[block], forms = stored[kind]
            write_sparse(path, {f"{block}.{name}": form for name, form in forms.items()})
        else:
            save_file(tensors := _draw(weights, device), path)
            forms = {n.removeprefix(f"{block}."): (DTYPE_NAMES[t.dtype], t.shape) for n, t in tensors.items()}
            stored[kind] = block, forms
        weight_map |= {f"{block}.{name}": path.name for name in forms}
    (model / files.INDEX).write_text(json.dumps({"weight_map": weight_map}))
    (model / REPEATS).write_text(json.dumps(repeats))


def _draw(weights: Iterable[Weight], device: str) -> dict[str, torch.Tensor]:
    drawn = (weight.draw(Form.EXL3, Codebook.MUL1, device) for weight in weights)
    return {name: tensor.cpu() for several in drawn for name, tensor in several.items()}

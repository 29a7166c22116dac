"""Writes Granite as an EXL3 pack, and its twin: the pack's weights decoded to BF16, in the original's layout."""

import json
import multiprocessing
import shutil
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks import real_weights_model as granite
from benchmarks import real_weights_quantizer as quantizer
from benchmarks.real_weights_model import EXPERTS, OUTPUT, QKV
from benchmarks.real_weights_quantizer import ATTENTION_BITS, EXPERT_BITS
from sparkgap_vllm.exl3 import Matrix, reference

PROCESSES = 4  # One alone would leave the GPU idle while it prepares each matrix.
ATTENTION = {QKV: ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), OUTPUT: (OUTPUT,)}
ROLES = GATE, UP, DOWN = "w1", "w3", "w2"


@dataclass(frozen=True)
class Folders:
    exllamav3: Path
    original: Path
    work: Path

    @property
    def pack(self) -> Path:
        return self.work / "granite-exl3"

    @property
    def twin(self) -> Path:
        return self.work / "granite-twin"

    def hessians(self, layer: int) -> Path:
        return self.work / f"hessians-{layer}.safetensors"

    def original_layer(self, layer: int) -> dict[str, torch.Tensor]:
        return granite.layer_tensors(self.original / "model.safetensors", layer)

    def pack_layer(self, layer: int) -> dict[str, torch.Tensor]:
        return granite.layer_tensors(self.pack / _shard(layer), layer)


def expert_name(expert: int, role: str) -> str:
    return f"{EXPERTS}.experts.{expert}.{role}"


def write(folders: Folders, calibration: torch.Tensor) -> None:
    """Does nothing if an earlier run has written both."""
    if (folders.pack / "config.json").exists():
        return
    config = json.loads((folders.original / "config.json").read_text())
    for folder in (folders.pack, folders.twin):
        folder.mkdir(exist_ok=True)
    quantizer.build(folders.exllamav3)
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        jobs = []

        def start(layer: int, rows: Mapping[str, torch.Tensor]) -> None:
            save_file(_hessians(folders.original_layer(layer), rows), folders.hessians(layer))
            jobs.append(pool.submit(_write_layer, folders, layer))

        granite.visit_inputs(granite.load(folders.original), calibration, start)
        for job in jobs:
            job.result()
    _write_the_rest(folders.original, folders.twin, config)
    _write_the_rest(folders.original, folders.pack, config | {"quantization_config": {"quant_method": "exl3"}})


def _hessians(tensors: Mapping[str, torch.Tensor], rows: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Every expert sees every row, as in ExLlamaV3's converter."""

    def hessian(x: torch.Tensor) -> torch.Tensor:
        return x.T @ x / len(x)

    gates, ups, _ = granite.expert_weights(tensors)
    downs = [hessian(granite.swiglu(rows[EXPERTS], *pair)) for pair in zip(gates, ups, strict=True)]
    return {name: hessian(x) for name, x in rows.items()} | {DOWN: torch.stack(downs)}


def _write_layer(folders: Folders, layer: int) -> None:
    plain, hessians = folders.original_layer(layer), load_file(folders.hessians(layer), str(granite.DEVICE))
    gates, ups, downs = (
        {expert_name(expert, role): weight for expert, weight in enumerate(weights)}
        for role, weights in zip(ROLES, granite.expert_weights(plain), strict=True)
    )
    groups = [
        *(({n: plain[f"{n}.weight"] for n in names}, [hessians[x]], ATTENTION_BITS) for x, names in ATTENTION.items()),
        (gates | ups, [hessians[EXPERTS]], EXPERT_BITS),
        (downs, list(hessians[DOWN]), EXPERT_BITS),
    ]
    packed: dict[str, torch.Tensor] = {}
    for group in groups:
        packed |= quantizer.quantize(folders.exllamav3, *group, seed=1000 * layer + len(packed))

    def decoded(name: str) -> torch.Tensor:
        return reference.bf16_weight(Matrix.read(name, packed))

    gate, up, down = (torch.stack([decoded(name) for name in names]) for names in (gates, ups, downs))
    twin = {f"{name}.weight": decoded(name) for names in ATTENTION.values() for name in names}
    twin |= {f"{EXPERTS}.input_linear.weight": torch.cat([gate, up], dim=1), f"{EXPERTS}.output_linear.weight": down}
    unquantized = {name: tensor for name, tensor in plain.items() if name not in twin}
    for folder, tensors in ((folders.pack, packed), (folders.twin, twin)):
        named = {f"model.layers.{layer}.{name}": tensor.cpu() for name, tensor in (unquantized | tensors).items()}
        save_file(named, folder / _shard(layer), {"format": "pt"})
    folders.hessians(layer).unlink()


def _write_the_rest(original: Path, folder: Path, config: Mapping[str, object]) -> None:
    """The tensors outside the layers, the index and the tokenizer. config.json comes last, and marks the end."""
    outside = {name: t for name, t in load_file(original / "model.safetensors").items() if ".layers." not in name}
    save_file(outside, folder / "model-outside-layers.safetensors", {"format": "pt"})
    shards = {name: file.name for file in folder.glob("*.safetensors") for name in safe_open(file, "pt").offset_keys()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(original / name, folder / name)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _shard(layer: int) -> str:
    return f"model-layer-{layer:02}.safetensors"

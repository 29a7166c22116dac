"""Granite in FP32, run by transformers: the text that it reads, its logits, and what enters each layer."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVICE = torch.device("cuda", 0)
CORPORA = ("wiki", "code")  # Wikipedia and source code, from the text that ExLlamaV3 ships
PIECES, PIECE_TOKENS = 64, 1024
# The modules whose input is that of a group of matrices.
QKV, OUTPUT, EXPERTS = "self_attn.q_proj", "self_attn.o_proj", "block_sparse_moe"


def texts(package: Path, source: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids, [sequences, tokens], for calibration and for measuring. They come from different pieces of a file."""
    tokenizer, calibration, measured = AutoTokenizer.from_pretrained(source), [], []
    for corpus in CORPORA:
        text = (package / "conversion" / "standard_cal_data" / f"{corpus}.utf8").read_text("utf-8")
        length = len(text) // PIECES
        pieces = [text[index * length : (index + 1) * length] for index in range(PIECES)]
        sequences = tokenizer(pieces, truncation=True, max_length=PIECE_TOKENS)["input_ids"]
        calibration += sequences[0::2]
        measured += sequences[1::4]
    return torch.tensor(calibration), torch.tensor(measured)


def load(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager").to(DEVICE)


@torch.no_grad()
def logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens.to(DEVICE), use_cache=False).logits


@torch.no_grad()
def visit_inputs(model: Any, tokens: torch.Tensor, visit: Callable[[int, dict[str, torch.Tensor]], None]) -> None:
    """Calls `visit` for each layer, with its number and the rows that entered QKV, OUTPUT and EXPERTS."""
    rows: dict[str, torch.Tensor] = {}
    with ExitStack() as hooks:
        for number, layer in enumerate(model.model.layers):
            for name in (QKV, OUTPUT, EXPERTS):
                hooks.enter_context(
                    layer.get_submodule(name).register_forward_pre_hook(
                        lambda _, inputs, name=name: rows.update({name: inputs[0].flatten(0, 1)})
                    )
                )
            hooks.enter_context(layer.register_forward_hook(lambda *_, number=number: visit(number, rows)))
        model.model(tokens.to(DEVICE), use_cache=False)


def layer_tensors(file: Path, layer: int) -> dict[str, torch.Tensor]:
    """One layer of a checkpoint, by the names inside the layer."""
    prefix = f"model.layers.{layer}."
    with safe_open(file, "pt", str(DEVICE)) as tensors:
        names = [name for name in tensors.keys() if name.startswith(prefix)]  # noqa: SIM118 (it is no dict)
        return {name.removeprefix(prefix): tensors.get_tensor(name) for name in names}


def expert_weights(tensors: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Gate, up and down of a plain layer, each [experts, outputs, inputs]."""
    gates, ups = tensors[f"{EXPERTS}.input_linear.weight"].chunk(2, dim=1)
    return gates, ups, tensors[f"{EXPERTS}.output_linear.weight"]


def swiglu(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(x @ gate.to(x.dtype).T) * (x @ up.to(x.dtype).T)

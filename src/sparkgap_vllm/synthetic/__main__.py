"""Writes a six-layer DeepSeek-V4.1 with real widths and random weights to FOLDER/model, for EXL3 with FOLDER/engram."""

import argparse
import shutil
import sys
from pathlib import Path

import torch
from safetensors import SafetensorError

from sparkgap_vllm.exl3 import Codebook
from sparkgap_vllm.synthetic import SIX_LAYERS, Form, write_checkpoint, write_engram


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sparkgap_vllm.synthetic", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--form", choices=[form.value for form in Form], default=Form.EXL3.value)
    parser.add_argument("--codebook", choices=[book.value for book in Codebook], default=Codebook.MUL1.value)
    parser.add_argument("--experts", type=int, choices=(8, 16, 32, 64, 128, 256, 384), default=32)
    options = parser.parse_args()
    if options.folder.exists() and not (options.folder.is_dir() and not any(options.folder.iterdir())):
        parser.error(f"{options.folder} is in use. Name a new or empty folder.")
    config = SIX_LAYERS | {"n_routed_experts": options.experts, "dspark_n_routed_experts": min(options.experts, 128)}
    form, device = Form(options.form), "cuda" if torch.cuda.is_available() else "cpu"
    model, engram = options.folder / "model", options.folder / "engram"
    try:
        write_checkpoint(model, config, form, Codebook(options.codebook), device)
        if form is Form.EXL3:
            write_engram(engram, config, device)
    except (OSError, SafetensorError) as error:
        for unfinished in (model, engram):
            shutil.rmtree(unfinished, ignore_errors=True)
        sys.exit(f"Cannot write to {options.folder}: {error}. Name a folder that you may write to, with room to spare.")


if __name__ == "__main__":
    main()

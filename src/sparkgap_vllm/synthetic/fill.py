"""`python -m sparkgap_vllm.synthetic.fill FOLDER` writes random weights for the V4.1 that FOLDER/config.json describes.

A rehearsal runs it, on the real model's configuration cut down and beside its tokenizer.
"""

import json
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from sparkgap_vllm.exl3 import Codebook
from sparkgap_vllm.synthetic.files import write_engram, write_weights
from sparkgap_vllm.synthetic.sizes import VISION
from sparkgap_vllm.synthetic.tensors import Form

SHARDS_AT_ONCE = 4  # Drawing random numbers takes one core.


def fill(folder: Path, pool: Executor) -> None:
    """Engram's tables go into the same folder, in either form."""
    whole = json.loads((folder / "config.json").read_text())
    config = whole["text_config"] | {"vision": VISION | whole.get("vision_config", {})}
    quantization = whole.get("quantization_config", {})
    if quantization.get("quant_method") == "exl3":
        tables = pool.submit(write_engram, folder, config)
        codebook = Codebook(quantization.get("codebook", Codebook.MUL1.value))
        write_weights(folder, config, Form.EXL3, codebook, each=pool.map)
        tables.result()
    else:
        write_weights(folder, config, Form.NATIVE if quantization else Form.DECODED, each=pool.map)


if __name__ == "__main__":
    with ProcessPoolExecutor(SHARDS_AT_ONCE, get_context("fork"), torch.set_num_threads, (1,)) as workers:
        fill(Path(sys.argv[1]), workers)

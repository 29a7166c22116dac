"""`python -m sparkgap_vllm.synthetic.fill FOLDER` writes random weights for the V4.1 that FOLDER/config.json describes.

A rehearsal runs it, on the real model's configuration cut down and beside its tokenizer.
"""

import json
import sys
from pathlib import Path

from sparkgap_vllm.exl3 import Codebook
from sparkgap_vllm.synthetic.files import write_engram, write_weights
from sparkgap_vllm.synthetic.sizes import VISION
from sparkgap_vllm.synthetic.tensors import Form


def fill(folder: Path) -> None:
    """Engram's tables go into the same folder, in either form."""
    whole = json.loads((folder / "config.json").read_text())
    config = whole["text_config"] | {"vision": VISION | whole.get("vision_config", {})}
    quantization = whole.get("quantization_config", {})
    if quantization.get("quant_method") == "exl3":
        write_weights(folder, config, Form.EXL3, Codebook(quantization.get("codebook", Codebook.MUL1.value)))
        write_engram(folder, config)
    else:
        write_weights(folder, config, Form.NATIVE if quantization else Form.DECODED)


if __name__ == "__main__":
    fill(Path(sys.argv[1]))

"""Real engines and small real models for the CPU."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.bed.head import Head

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparkgap-testbed"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"

# With no fixed cache size, vLLM asks for 92% of the machine's memory.
VLLM_ARGS = ["--enforce-eager", "--max-model-len", "2048", "--kv-cache-memory-bytes", "256M"]
VLLM_ARGS += ["--dtype", "float32"]  # A CPU without AVX-512 takes four to seven times as long in bfloat16.
VLLM_ENV = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
QUICK_VLLM = Path(__file__).with_name("quick_vllm.py")
TOOL_ARGS = ["--chat-template", str(Path(__file__).with_name("tools.jinja")), "--enable-auto-tool-choice"]
TOOL_ARGS += ["--tool-call-parser", "hermes", "--reasoning-parser", "olmo3"]


def vllm():
    """The `vllm` program, installed at first use."""
    subprocess.run([Path(__file__).with_name("install-vllm.sh"), CACHE / "vllm"], check=True)
    program = CACHE / "vllm/bin/quick-vllm"
    draft = program.with_suffix(f".{os.getpid()}")  # Another test may be starting it.
    draft.write_text(f"#!{program.with_name('python')}\n{QUICK_VLLM.read_text()}")
    draft.chmod(0o755)
    return draft.replace(program)


def download(model, revision):
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "*.txt"]
    return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns="onnx/*"))


def two_rank_files():
    """The text model for a stand-in hub, with one head a rank so that prompts are quick. It needs dummy weights."""
    source = download(*TEXT_MODEL)
    files = {path.name: path if path.suffix == ".safetensors" else path.read_bytes() for path in source.iterdir()}
    changes = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 2**14}
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


def with_even_heads(target):
    """The text model with a fourth, all-zero group of heads: the same function, but two ranks can split it."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(source := download(*TEXT_MODEL), target, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(source / "model.safetensors")
    for name, matrix in weights.items():
        if ".self_attn." in name:
            axis = 1 if "o_proj" in name else 0
            weights[name] = torch.cat([matrix, torch.zeros_like(matrix.chunk(3, axis)[0])], axis)
    save_file({name: each.float() for name, each in weights.items()}, target / "model.safetensors", {"format": "pt"})
    config = json.loads((target / "config.json").read_text())
    config |= {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
    (target / "config.json").write_text(json.dumps(config))
    return target


@contextlib.contextmanager
def serving_vllm(folder, model, *flags, **keys):
    """Real vLLM on a hub model, started by `sparkgap up`. Yields the Head; the model's name is `m`."""
    head = Head(folder)
    recipe = {"engine": "vllm", "model": model[0], "model_revision": model[1], "entrypoint": [str(vllm()), "serve"]}
    try:
        head.up(head.recipe(**recipe, args=[*VLLM_ARGS, *flags], env=VLLM_ENV, **keys), served_name="m")
        yield head
    finally:
        head.close()

"""Serves DeepSeek-V4.1-Flash's architecture with `sparkgap up`, on one GPU and the `vllm` that is on the PATH.

The model has the real widths, six layers and random weights, and takes 53 GiB. It shows that stock vLLM's code
paths run under sparkgap, with CUDA graphs and DSpark. Its text is noise, and it accepts no drafts.
"""

import argparse
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import tomlkit

from sparkgap.state.deployment import Deployment
from tests.bed import engine_socket

MODEL, REVISION = "deepseek-ai/DeepSeek-V4.1-Flash-1017", "1bae0e1088993b9b82de08f59de5be5a34e42170"
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
# One layer of each kind, and Engram tables small enough for host memory.
SIX_LAYERS = {
    "num_hidden_layers": 6,
    "compress_ratios": [0, 0, 2, 1, 1, 1, 0, 0, 0],
    "kv_source_layer_ids": [2, 3],
    "index_source_layer_ids": [2, 3, 4],
    "candidate_source_layer_id": 3,
    "engram_layer_ids": [1, 2],
    "engram_vocab_size": 16_000,
    "engram_num_embeddings": [400_000, 400_000],
    "dspark_target_layer_ids": [3, 4, 5],
}
FLAGS = {
    "--load-format": "dummy",
    "--max-model-len": "8192",
    "--max-num-seqs": "4",
    "--max-num-batched-tokens": "2048",
    "--kv-cache-memory-bytes": str(2**30),
    "--gpu-memory-utilization": "0.05",  # With a fixed cache size, this is only the least that must be free.
    "--kernel-config": '{"enable_jit_warmup":false,"enable_cutedsl_warmup":false}',
    "--speculative-config": '{"method":"dspark","num_speculative_tokens":5}',
}
TOKENS = 256


def write_recipe(source: Path | None, folder: Path) -> Path:
    if source is None:
        from huggingface_hub import snapshot_download

        source = Path(snapshot_download(MODEL, revision=REVISION, allow_patterns=FILES))
    (model := folder / "v41-six-layers").mkdir()
    for name in FILES:
        shutil.copyfile(source / name, model / name)
    config = json.loads((model / "config.json").read_text())
    config["text_config"] |= SIX_LAYERS
    (model / "config.json").write_text(json.dumps(config))
    args = ["--language-model-only", *(word for pair in FLAGS.items() for word in pair)]
    (recipe := folder / "v41-six-layers.toml").write_text(
        tomlkit.dumps({"engine": "vllm", "model": str(model), "args": args})
    )
    return recipe


def sparkgap(*args: str) -> "subprocess.Popen[bytes]":
    return subprocess.Popen([sys.executable, "-m", "sparkgap", *args], stdout=subprocess.PIPE)


def output(*args: str) -> str:
    text = (process := sparkgap(*args)).communicate()[0].decode()
    if process.returncode:
        sys.exit(f"sparkgap {args[0]} failed.")
    return text


def engine_url() -> str:
    """The running vLLM's own socket, behind the gateway, as the start of a URL for `fetch`."""
    plan = Deployment().last_plan()
    assert plan
    return f"unix:{plan.ranks[0].private_file}:"


def fetch(url: str, body: dict[str, Any] | None = None) -> str:
    data = json.dumps(body).encode() if body else None
    if url.startswith("unix:"):
        path, _, route = url.removeprefix("unix:").partition(":")
        return engine_socket.call(path, route, data, 1800)
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=1800) as reply:
        return str(reply.read().decode())


def decode_rate(url: str, model: str) -> float:
    """The time for one token is taken off, so that the prompt's is left out."""
    seconds = []
    for tokens in (1, TOKENS + 1):
        began = time.monotonic()
        fetch(
            f"{url}/v1/completions",
            {"model": model, "prompt": "Hello", "max_tokens": tokens, "ignore_eos": True, "temperature": 0},
        )
        seconds.append(time.monotonic() - began)
    return round(TOKENS / (seconds[1] - seconds[0]), 1)


def measure(recipe: Path) -> dict[str, Any]:
    began = time.monotonic()
    status = json.loads(output("up", str(recipe), "--json"))
    result: dict[str, Any] = {"up_s": round(time.monotonic() - began, 1)}
    with sparkgap("chat", "Hello!", "--max-tokens", str(TOKENS)) as chat:
        assert chat.stdout
        pieces = list(iter(functools.partial(os.read, chat.stdout.fileno(), 2**16), b""))
    result |= {"chat_pieces": len(pieces), "chat_begins": b"".join(pieces).decode(errors="replace")[:60]}
    url = status["endpoint"].removesuffix("/v1")
    for name, base in (("gateway", url), ("direct", engine_url())):
        result[f"decode_tok_s_{name}"] = [decode_rate(base, status["model"]) for _ in range(3)]
    drafted = re.search(r"^vllm:spec_decode_num_draft_tokens_total\S* (\S+)", fetch(f"{url}/metrics"), re.MULTILINE)
    graphs = re.search(r"Graph capturing finished.*", output("logs"))
    result |= {"drafted_tokens": drafted and float(drafted[1]), "cuda_graphs": graphs and graphs[0]}
    return result | {"ok": bool(chat.returncode == 0 and len(pieces) > 1 and result["drafted_tokens"] and graphs)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help=f"a folder with {', '.join(FILES)}; default: from the hub")
    parser.add_argument("--log", type=Path, help="where to keep vLLM's log")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SPARKGAP_HOME"] = folder
        try:
            result = measure(write_recipe(options.source, Path(folder)))
        finally:
            output("down")
            if options.log:
                options.log.write_text(output("logs"))
    print(json.dumps(result, indent=2, ensure_ascii=False))
    sys.exit(not result["ok"])


if __name__ == "__main__":
    main()

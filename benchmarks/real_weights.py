"""Quantizes a trained mixture of experts with ExLlamaV3, serves it with `sparkgap up`, and measures what comes out.

    python -m benchmarks.real_weights FOLDER [--model FOLDER] [--peer-wheel FILE]

It prints one JSON object, and fails if a bound is broken. It needs a GPU with 80 GB, and nvcc, ninja and `vllm` on the
PATH. The pack, its twin and the servers' logs stay in FOLDER (12 GB at the peak), and a second run uses the pack again.
docs/exl3.md describes the method and holds the results.
"""

import argparse
import json
import math
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from huggingface_hub import snapshot_download

from benchmarks import exl3_peer_build
from benchmarks import real_weights_model as granite
from benchmarks import real_weights_pack as pack
from benchmarks import real_weights_servers as servers
from benchmarks.real_weights_layers import Survey
from benchmarks.v41_on_one_gpu import output

MODEL, REVISION = "ibm-granite/granite-3.1-1b-a400m-instruct", "0da7a48b0276d500ce5922fd2b33944091fc6c09"
MAX_KL_RATIO, MAX_PERPLEXITY_GAP = 1.5, 0.005
PHASES = {"prefill": granite.PIECE_TOKENS, "decode": 1}  # how many of a sequence's tokens are its prompt
QUESTIONS = (
    "What is the capital of France?",
    "Write a Python function that tells whether a number is prime.",
    "In two sentences, why is the sky blue?",
)
COUNTED_PROMPT, COUNTED_STEPS = 100, 10

Logits = Sequence[torch.Tensor]  # [tokens, vocabulary] for each sequence


def note(step: str, result: object) -> None:
    print(f"{step}: {json.dumps(result)}", file=sys.stderr, flush=True)


def mean_kl(exact: Logits, found: Logits) -> float:
    """KL(exact || found) in nats, over all positions."""

    def of_sequence(p: torch.Tensor, q: torch.Tensor) -> float:
        log_p, log_q = (logits.to(granite.DEVICE).double().log_softmax(-1) for logits in (p, q))
        return (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()

    return mean(of_sequence(*pair) for pair in zip(exact, found, strict=True))


def perplexity(found: Logits, tokens: torch.Tensor) -> float:
    losses = (
        torch.nn.functional.cross_entropy(logits[:-1].to(granite.DEVICE).double(), sequence[1:].to(granite.DEVICE))
        for logits, sequence in zip(found, tokens, strict=True)
    )
    return math.exp(mean(loss.item() for loss in losses))


def serve_pack(folder: Path, tokens: torch.Tensor) -> tuple[dict[str, Logits], dict[str, Any]]:
    with servers.with_plugin(folder) as server:
        replies = {question: output("chat", question, "--max-tokens", "200").strip() for question in QUESTIONS}
        note("replies", replies)
        logits = {phase: server.logits(tokens, prompt) for phase, prompt in PHASES.items()}
        launches = server.launches(tokens[0, : COUNTED_PROMPT + COUNTED_STEPS].tolist(), COUNTED_PROMPT)
        return logits, {"replies": replies, "launches": launches}


def serve_twin(folder: Path, tokens: torch.Tensor) -> dict[str, Logits]:
    with servers.stock(folder) as server:
        return {phase: server.logits(tokens, prompt) for phase, prompt in PHASES.items()}


def run_in_fp32(folders: pack.Folders, tokens: torch.Tensor) -> tuple[Logits, dict[str, Any]]:
    """The logits of the twin's weights, and what the kernels make of the rows that enter each of its layers."""
    model = granite.load(folders.twin)
    survey = Survey(folders, model.config.num_experts_per_tok)
    granite.visit_inputs(model, tokens[::4], survey.visit)
    survey.save_sample(folders.work / "granite-sample.safetensors")
    note("layers", layers := {"layer_error": survey.errors(), "outliers": survey.outliers()})
    return granite.logits(model, tokens), layers


def measure(folders: pack.Folders) -> dict[str, Any]:
    calibration, tokens = granite.texts(folders.exllamav3, folders.original)
    pack.write(folders, calibration)
    note("pack", str(folders.pack))
    with ThreadPoolExecutor() as pool:  # The servers spend most of their time starting.
        ours, theirs = pool.submit(serve_pack, folders.pack, tokens), pool.submit(serve_twin, folders.twin, tokens)
        original = perplexity(granite.logits(granite.load(folders.original), tokens), tokens)
        exact, layers = run_in_fp32(folders, tokens)
        note("perplexity", in_fp32 := {"original": original, "fp32": perplexity(exact, tokens)})
        (exl3, seen), twin = ours.result(), theirs.result()
    served = {"exl3": exl3, "twin": twin}
    phases = {
        phase: {
            "kl": {name: mean_kl(exact, logits[phase]) for name, logits in served.items()},
            "perplexity": {name: perplexity(logits[phase], tokens) for name, logits in served.items()},
        }
        for phase in PHASES
    }
    return {
        "device": torch.cuda.get_device_name(),
        "quantizer": exl3_peer_build.RELEASE,
        "tokens": tokens.numel(),
        "kl": {name: mean(each["kl"][name] for each in phases.values()) for name in served},
        "perplexity": {name: mean(each["perplexity"][name] for each in phases.values()) for name in served} | in_fp32,
        **phases,
        **layers,
        **seen,
    }


def within_bounds(result: dict[str, Any]) -> bool:
    figures = [(result[phase]["kl"], result[phase]["perplexity"]) for phase in PHASES]
    return (
        all(kl["exl3"] <= MAX_KL_RATIO * kl["twin"] for kl, _ in figures)
        and all(abs(each["exl3"] / each["twin"] - 1) <= MAX_PERPLEXITY_GAP for _, each in figures)
        and result["launches"].get("cudaGraphLaunch", 0) >= COUNTED_STEPS
        and {"decode", "prefill"} <= result["launches"].keys()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--model", type=Path, help=f"a folder with {MODEL}; else it comes from the hub")
    parser.add_argument("--peer-wheel", type=Path, help=f"the wheel of {exl3_peer_build.RELEASE}; else pip fetches it")
    options = parser.parse_args()
    if not (torch.cuda.is_available() and shutil.which("vllm")):
        parser.error("this needs an NVIDIA GPU, a CUDA build of torch and `vllm` on the PATH.")
    options.folder.mkdir(parents=True, exist_ok=True)
    original = options.model or Path(snapshot_download(MODEL, revision=REVISION))
    result = measure(pack.Folders(exl3_peer_build.unpack(options.peer_wheel), original, options.folder.resolve()))
    ok = within_bounds(result)
    print(json.dumps(result | {"ok": ok}, indent=2, ensure_ascii=False))
    sys.exit(not ok)


if __name__ == "__main__":
    main()

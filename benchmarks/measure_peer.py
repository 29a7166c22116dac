"""`bench` beside `vllm bench serve`, in turns on one running vLLM server and with the same decode prompts.

python -m benchmarks.measure_peer http://127.0.0.1:8000/v1 --vllm VENV/bin/vllm --tokenizer MODEL_FOLDER
"""

import argparse
import asyncio
import json
import secrets
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

from sparkgap.measure.bench.prompts import prompts
from sparkgap.measure.bench.run import bench
from sparkgap.measure.filler import filler
from sparkgap.measure.results import Workload
from sparkgap.measure.target import Target

STREAMS, REPLY_TOKENS, PREFILL_TOKENS = (1, 4), 48, 256
WORKLOAD = Workload(
    kinds=("prose",), streams=STREAMS, reply_tokens=REPLY_TOKENS, prefill_sizes=(PREFILL_TOKENS,), repeats=1
)


def peer(options: argparse.Namespace, model: str, texts: list[str], reply_tokens: int) -> dict[str, float]:
    """All of `texts` at once. The ShareGPT layout is the one that needs no further package."""
    with tempfile.TemporaryDirectory() as folder:
        dataset, result = Path(folder, "prompts.json"), Path(folder, "result.json")
        dataset.write_text(json.dumps([{"conversations": [{"value": text}, {"value": "-"}]} for text in texts]))
        arguments = {
            "backend": "openai-chat",
            "base-url": options.url.removesuffix("/v1"),
            "endpoint": "/v1/chat/completions",
            "model": model,
            "tokenizer": options.tokenizer,
            "dataset-name": "sharegpt",
            "dataset-path": dataset,
            "sharegpt-output-len": reply_tokens,
            "num-prompts": len(texts),
            "temperature": 0,
            "extra-body": json.dumps({"min_tokens": reply_tokens}),
            "result-filename": result,
        }
        flags = [f"--{name}={value}" for name, value in arguments.items()]
        command = [options.vllm, "bench", "serve", "--ignore-eos", "--save-result", *flags]
        subprocess.run(command, check=True, capture_output=True)
        return dict(json.loads(result.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--vllm", default="vllm")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    ours, theirs = defaultdict(list), defaultdict(list)
    for done in range(1, options.rounds + 1):
        run = asyncio.run(bench(Target(options.url), WORKLOAD, lambda _: None))
        for row in run.decode:
            ours[f"{row.label}, each"].append(row.per_stream_tok_s)
            measured = peer(options, run.setup.model, prompts("prose", row.streams, REPLY_TOKENS), REPLY_TOKENS)
            theirs[f"{row.label}, each"].append(1000 / measured["mean_tpot_ms"])
        ours["prefill"].append(run.prefill[0].tok_s)
        measured = peer(options, run.setup.model, [filler(4 * PREFILL_TOKENS, secrets.randbits(64))], 1)
        theirs["prefill"].append(1000 * measured["total_input_tokens"] / measured["mean_ttft_ms"])
        print(f"round {done}:", *(f"{ours[name][-1]:.2f} and {theirs[name][-1]:.2f};" for name in ours), flush=True)
    print(f"{'tok/s, mean ± deviation':26} {'sparkgap':>14} {'vllm bench':>14}")
    for name in ours:
        print(f"{name:26}", *(f"{fmean(side[name]):7.2f} ±{stdev(side[name]):5.2f}" for side in (ours, theirs)))


if __name__ == "__main__":
    main()

"""The two servers of real_weights.py: the EXL3 pack under `sparkgap up`, and its twin under stock `vllm serve`."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
import torch

from benchmarks.v41_on_one_gpu import engine_url, fetch, output, sparkgap

FLAGS = [
    *("--max-model-len", "2048", "--max-num-seqs", "32", "--max-num-batched-tokens", "2048"),
    *("--kv-cache-memory-bytes", str(2**32), "--gpu-memory-utilization", "0.05", "--no-enable-prefix-caching"),
    # Decode runs in CUDA graphs. There is no torch.compile, which needs the exact torch that vLLM asks for.
    *("--compilation-config", '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}'),
    *("--kernel-config", '{"enable_jit_warmup":false,"enable_cutedsl_warmup":false}'),
    *("--worker-extension-cls", "benchmarks.real_weights_probe.Probe"),
    *("--enable-scale-out", "--enable-trace-replay"),  # for requests that dictate the tokens of their reply
]
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).resolve().parents[1]), os.getenv("PYTHONPATH")])),
    "VLLM_SERVER_DEV_MODE": "1",  # for the probe
    "VLLM_NO_USAGE_STATS": "1",
}


@dataclass(frozen=True)
class Server:
    """vLLM's own port, since the gateway does not pass on calls to the probe."""

    url: str
    scratch: Path

    def logits(self, tokens: torch.Tensor, prompt_tokens: int) -> list[torch.Tensor]:
        """At every position of every sequence. Those after the first `prompt_tokens` are decoded one by one."""
        sequences = tokens.tolist()
        self._probe("watch_logits")
        with ThreadPoolExecutor(len(sequences)) as pool:
            list(pool.map(lambda sequence: self._replay(sequence, prompt_tokens), sequences))
        self._probe("save_logits", str(self.scratch))
        found = {tuple(fed.tolist()): logits for fed, logits in torch.load(self.scratch, mmap=True)}
        self.scratch.unlink()
        return [found[tuple(sequence)] for sequence in sequences]

    def launches(self, sequence: list[int], prompt_tokens: int) -> dict[str, int]:
        self._probe("watch_launches")
        self._replay(sequence, prompt_tokens)
        return dict(self._probe("count_launches"))

    def _replay(self, sequence: list[int], prompt_tokens: int) -> None:
        reply = [*sequence[prompt_tokens:], 0]  # A reply's last token is never fed to the model.
        sampling = {"temperature": 0, "max_tokens": len(reply), "trace_decode_token_ids": reply}
        fetch(f"{self.url}/inference/v1/generate", {"token_ids": sequence[:prompt_tokens], "sampling_params": sampling})

    def _probe(self, method: str, *arguments: str) -> Any:
        return json.loads(fetch(f"{self.url}/collective_rpc", {"method": method, "args": arguments}))["results"][0]


@contextmanager
def with_plugin(pack: Path) -> Iterator[Server]:
    """The recipe, sparkgap's state and vLLM's log go beside the pack."""
    os.environ["SPARKGAP_HOME"] = str(pack.with_name("sparkgap-home"))
    args = ["--load-format", "sparkgap", *FLAGS]
    recipe = {"engine": "vllm", "model": str(pack), "plugin": True, "args": args, "env": ENVIRONMENT}
    (path := pack.with_suffix(".toml")).write_text(tomlkit.dumps(recipe))
    try:
        output("up", str(path))
        yield Server(engine_url(), pack.with_suffix(".logits"))
    finally:
        output("down")
        pack.with_suffix(".log").write_bytes(sparkgap("logs").communicate()[0])  # none, if it never started


@contextmanager
def stock(model: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["vllm", "serve", str(model), "--host", "127.0.0.1", "--port", str(port), *FLAGS]
    environment = os.environ | ENVIRONMENT | {"VLLM_PLUGINS": ""}
    with (
        model.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            while not _answers(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    raise SystemExit(f"Stock vLLM did not start. Its log is {log.name}.")
                time.sleep(1)
            yield Server(url, model.with_suffix(".logits"))
        finally:
            process.terminate()


def _answers(url: str) -> bool:
    try:
        fetch(f"{url}/health")
    except OSError:
        return False
    return True

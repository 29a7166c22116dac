"""Stock vLLM with native weights against the plugin with EXL3, through `sparkgap up` and `sparkgap bench`.

    python -m benchmarks.serving FOLDER [--only exl3|native]

It needs one GPU with 60 GiB, vLLM 0.36.0 on the PATH and 52 GB free under FOLDER. Each six-layer model with 384 experts
is generated, served with Engram in memory and removed in turn. Both have the same routers. vLLM's logs and each
model's results stay in FOLDER, so the two halves may be run apart.
"""

import argparse
import json
import os
import random
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import tomlkit
import torch

from benchmarks.v41_on_one_gpu import engine_url, fetch, output
from sparkgap_vllm.synthetic import SIX_LAYERS, Form, write_checkpoint, write_engram

CONFIG = SIX_LAYERS | {"n_routed_experts": 384, "dspark_n_routed_experts": 1}  # The drafter is not loaded.
FORMS = (Form.EXL3, Form.NATIVE)
NEEDED_BYTES = 52e9
STREAMS, PROMPT_TOKENS, TRACED_STEPS = (1, 4), 8192, 128
BENCH = ["--kinds", "prose", "--streams", ",".join(map(str, STREAMS)), "--prefill", "8K", "--repeats", "7"]
FLAGS = {
    "--max-model-len": "16384",
    "--max-num-seqs": "4",
    "--max-num-batched-tokens": "2048",
    "--kv-cache-memory-bytes": str(2**31),
    "--gpu-memory-utilization": "0.05",  # With a fixed cache size, this is only the least that must be free.
    "--kernel-config": '{"enable_jit_warmup":false,"enable_cutedsl_warmup":false}',
    "--worker-extension-cls": "benchmarks.serving_probe.Probe",
}


def write_recipe(folder: Path, form: Form) -> Path:
    write_checkpoint(folder / "model", CONFIG, form, device="cuda")
    args = ["--language-model-only", *(word for pair in FLAGS.items() for word in pair)]
    if form is Form.EXL3:
        write_engram(folder / "engram", CONFIG, "cuda")
        extra = json.dumps({"engram": str(folder / "engram"), "engram_in_memory": True})
        args += ["--load-format", "sparkgap", "--model-loader-extra-config", extra]
    torch.cuda.empty_cache()
    paths = filter(None, [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")])
    env = {"PYTHONPATH": os.pathsep.join(paths), "VLLM_SERVER_DEV_MODE": "1"}  # for the probe
    recipe = {"engine": "vllm", "model": str(folder / "model"), "plugin": form is Form.EXL3, "args": args, "env": env}
    (path := folder / f"{form.value}.toml").write_text(tomlkit.dumps(recipe))
    return path


@dataclass(frozen=True)
class Engine:
    """A server. Only vLLM's own socket takes calls to the probe: the gateway does not pass them on."""

    url: str
    model: str

    def probe(self, method: str, *args: str) -> Any:
        return json.loads(fetch(f"{self.url}/collective_rpc", {"method": method, "args": args}))["results"][0]

    def complete(self, prompt: object, tokens: int) -> Any:
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        return json.loads(fetch(f"{self.url}/v1/completions", body))

    def gpu_busy_ms(self, streams: int, prompt_tokens: int, reply_tokens: int) -> float:
        """Six layers leave the GPU waiting for the host in decode, so tokens a second hardly show the kernels."""
        prompts = [random.choices(range(1000, 100_000), k=prompt_tokens) for _ in range(streams)]
        self.probe("watch_gpu")
        self.complete(prompts, reply_tokens)
        return float(sum(self.probe("kernels_ms").values()))

    def route_spread(self) -> dict[str, float]:
        self.probe("watch_routes")
        self.complete(__doc__, 1)
        return dict(self.probe("route_spread"))


def measure(recipe: Path, bench_file: Path) -> dict[str, float]:
    model = json.loads(output("up", str(recipe), "--json"))["model"]
    bench_file.write_text(output("bench", *BENCH, "--json"))
    bench = json.loads(bench_file.read_text())
    engine = Engine(engine_url(), model)
    return {
        "weights_gib": float(re.findall(r"Model loading took ([\d.]+) GiB", output("logs"))[-1]),
        **{f"decode_tok_s_at_{each['streams']}": median(each["total_samples"]) for each in bench["decode"]},
        "prefill_tok_s_at_8k": median(bench["prefill"][0]["samples"]),  # Its first round is slow.
        **{f"gpu_ms_a_step_at_{n}": engine.gpu_busy_ms(n, 1, TRACED_STEPS) / TRACED_STEPS for n in STREAMS},
        "gpu_ms_of_8k_prefill": engine.gpu_busy_ms(1, PROMPT_TOKENS, 1),
        **engine.route_spread(),
    }


def serve(folder: Path, form: Form) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        os.environ["SPARKGAP_HOME"] = f"{scratch}/home"
        recipe = write_recipe(Path(scratch), form)
        try:
            return measure(recipe, folder / f"{form.value}-bench.json")
        finally:
            output("down")
            (folder / f"{form.value}.log").write_text(output("logs"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", choices=[form.value for form in FORMS])
    options = parser.parse_args()
    folder = options.folder.resolve()
    if not (torch.cuda.is_available() and shutil.which("vllm")):
        parser.error("this needs an NVIDIA GPU, a CUDA build of torch and `vllm` on the PATH.")
    if not folder.is_dir() or shutil.disk_usage(folder).free < NEEDED_BYTES:
        parser.error(f"FOLDER must be a folder with {NEEDED_BYTES / 1e9:.0f} GB free.")
    files = {form: folder / f"{form.value}.json" for form in FORMS}
    for form in [Form(options.only)] if options.only else FORMS:
        files[form].write_text(json.dumps(result := serve(folder, form)))
        print(json.dumps({form.value: result}), flush=True)
    if all(file.exists() for file in files.values()):
        exl3, native = (json.loads(file.read_text()) for file in files.values())
        print(json.dumps({"ratio": {name: value / native[name] for name, value in exl3.items()}}))


if __name__ == "__main__":
    main()

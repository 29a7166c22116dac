"""Stock vLLM with native weights against the plugin with EXL3, through `sparkgap up` and `sparkgap bench`.

    python -m benchmarks.serving FOLDER [--only exl3|native]

It needs one GPU with 60 GiB, vLLM 0.35.0 on the PATH and 52 GB free under FOLDER. Each six-layer model with 384 experts
is generated, served with Engram in memory and removed in turn. Both have the same routers. vLLM's logs and each
model's results stay in FOLDER, so the two halves may be run apart.
"""

import argparse
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import tomlkit
import torch

from benchmarks.v41_on_one_gpu import fetch, output
from sparkgap_vllm.synthetic import SIX_LAYERS, Form, write_checkpoint, write_engram

CONFIG = SIX_LAYERS | {"n_routed_experts": 384, "dspark_n_routed_experts": 1}  # The drafter is not loaded.
FORMS = (Form.EXL3, Form.NATIVE)
NEEDED_BYTES = 52e9
FLAGS = {
    "--max-model-len": "16384",
    "--max-num-seqs": "4",
    "--max-num-batched-tokens": "2048",
    "--kv-cache-memory-bytes": str(2**31),
    "--gpu-memory-utilization": "0.05",  # With a fixed cache size, this is only the least that must be free.
    "--kernel-config": '{"enable_jit_warmup":false,"enable_cutedsl_warmup":false}',
    "--worker-extension-cls": "benchmarks.serving_routes.RouteCounter",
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
    env = {"PYTHONPATH": os.pathsep.join(paths), "VLLM_SERVER_DEV_MODE": "1"}  # for the route counter
    recipe = {"engine": "vllm", "model": str(folder / "model"), "plugin": form is Form.EXL3, "args": args, "env": env}
    (path := folder / f"{form.value}.toml").write_text(tomlkit.dumps(recipe))
    return path


def route_spread(recipe: Path, model: str) -> dict[str, float]:
    argv = json.loads(output("up", str(recipe), "--dry-run", "--json"))["ranks"][0]["argv"]
    engine = f"http://127.0.0.1:{argv[argv.index('--port') + 1]}"
    fetch(f"{engine}/collective_rpc", {"method": "watch_routes"})
    fetch(f"{engine}/v1/completions", {"model": model, "prompt": __doc__, "max_tokens": 1})
    return dict(json.loads(fetch(f"{engine}/collective_rpc", {"method": "route_spread"}))["results"][0])


def measure(recipe: Path) -> dict[str, float]:
    model = json.loads(output("up", str(recipe), "--json"))["model"]
    bench = json.loads(output("bench", "--kinds", "prose", "--streams", "1,4", "--prefill", "8K", "--json"))
    return {
        "weights_gib": float(re.findall(r"Model loading took ([\d.]+) GiB", output("logs"))[-1]),
        **{f"decode_tok_s_at_{each['streams']}": each["total_tok_s"] for each in bench["decode"]},
        "prefill_tok_s_at_8k": bench["prefill"][0]["tok_s"],
        **route_spread(recipe, model),
    }


def serve(folder: Path, form: Form) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        os.environ["SPARKGAP_HOME"] = f"{scratch}/home"
        recipe = write_recipe(Path(scratch), form)
        try:
            return measure(recipe)
        finally:
            output("down")
            (folder / f"{form.value}.log").write_text(output("logs"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", choices=[form.value for form in FORMS])
    options = parser.parse_args()
    folder = options.folder.resolve()
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU and a CUDA build of torch.")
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

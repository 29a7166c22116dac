"""Times `sparkgap check --rehearse` for the plugin's recipe, as one rank on one GPU and the `vllm` that is on the PATH.

The recipe keeps its flags, inputs and steps. A stand-in for the hub serves the model's description and no weights.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import tomlkit

from tests.bed.head import free_port
from tests.bed.standin_hub import standin_hub
from tests.plugin.one_gpu import recipe_outside_its_image

FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
SAMPLE_S = 0.5


def nvidia_smi(query: str) -> list[list[int]]:
    text = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True)
    return [[int(cell) for cell in line.split(",")] for line in text.splitlines() if "N/A" not in line]


def memory_bytes(command: psutil.Process) -> tuple[int, int]:
    """The GPU's and the host's, which on a Spark come out of one pool. Shared pages count once."""
    pids, host = set(), 0
    for process in (command, *command.children(recursive=True)):
        try:
            host += process.memory_full_info().pss
            pids.add(process.pid)
        except psutil.Error:
            continue
    own = [mib for pid, mib in nvidia_smi("--query-compute-apps=pid,used_memory") if pid in pids]
    return sum(own) * 2**20, host


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("description", type=Path, help=f"a folder with the EXL3 pack's {', '.join(FILES)}")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    options = parser.parse_args()
    recipe = recipe_outside_its_image()
    tables = recipe["inputs"]["engram"]
    with tempfile.TemporaryDirectory() as folder, standin_hub({}) as hub:
        files = {name: (options.description / name).read_bytes() for name in FILES}
        hub.publish(recipe["model"], files, recipe["model_revision"])
        hub.publish(tables["hub"], dict.fromkeys(tables["files"], b"never fetched"), tables["revision"])
        (path := Path(folder, "deepseek-v4.1-flash-vllm.toml")).write_text(tomlkit.dumps(recipe | {"fallbacks": []}))
        env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": f"{folder}/hub", "HF_HUB_OFFLINE": "0"}
        settings = [f"--set={each}" for each in (f"port={free_port()}", "waive=disk-space", *options.set)]
        words = [sys.executable, "-m", "sparkgap", "check", str(path), "--rehearse", "--json", *settings]
        began, peak = time.monotonic(), (0, 0)
        with subprocess.Popen(words, env=env, stdout=subprocess.PIPE) as command:
            watched = psutil.Process(command.pid)
            while command.poll() is None:
                peak = max(peak, memory_bytes(watched), key=sum)
                time.sleep(SAMPLE_S)
            done = json.loads(command.communicate()[0])["rehearsal"]
        seconds = time.monotonic() - began
    for step in done["steps"]:
        print(f"{step['result']}  {step['name']:<11} {step['seconds']:6.1f} s  {step['detail']}")
    gpu, host = (size / 2**30 for size in peak)
    print(f"{done['result']} in {seconds:.0f} s, with {hub.sent.total() / 1e6:.1f} MB fetched. {done['reason']}")
    print(f"At most {gpu + host:.1f} GiB: {gpu:.1f} on the GPU and {host:.1f} on the host.")
    sys.exit(done["result"] != "pass")


if __name__ == "__main__":
    main()

"""How long `sparkgap check` takes for the 192,495-tensor EXL3 pack on two hosts, and to refuse a bad header.

Run it as root from the checkout: python -m benchmarks.check_time
The pack's headers are rebuilt from the tests' inventory, and its weights are holes.
The hosts are network namespaces with real sshd, and the engine that is probed is the tests' real vLLM.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from tests.bed import engines, hosts
from tests.bed.head import Head
from tests.checks import inventory


def timed_check(head: Head, recipe: str) -> tuple[float, dict]:
    began = time.monotonic()
    output, _ = head.spawn("check", recipe, "--json").communicate()
    return time.monotonic() - began, json.loads(output)


def show(title: str, times: list[float]) -> None:
    print(f"{title}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})", flush=True)


def measure(head: Head, folder: Path, rounds: int) -> None:
    pack = inventory.write("exl3", folder / "pack")
    keys = {"engine": "vllm", "entrypoint": [str(engines.vllm()), "serve"], "required_nodes": 2}
    recipe = head.recipe(model=str(pack), args=["--speculative-config.method=dspark"], **keys)
    first, answer = timed_check(head, recipe)
    show("First run, with the stack probe", [first])
    print(f"  {answer['memory']['weights_bytes_per_rank'] / 2**30:.1f} GiB a rank; not checked: {answer['unchecked']}")
    fresh = []
    for _ in range(rounds):
        shutil.rmtree(head.folder / "home/cache/headers")
        fresh.append(timed_check(head, recipe)[0])
    show("Probe cached, headers read anew", fresh)
    show("Both cached", [timed_check(head, recipe)[0] for _ in range(rounds)])

    lie = {"t": {"dtype": "F32", "shape": [2**30, 2**30], "data_offsets": [0, 8]}}
    starts = {"huge": (2**35).to_bytes(8, "little"), "lying": inventory.shard_start(lie)}
    starts["100 MB of nothing"] = (10**8).to_bytes(8, "little")
    for title, start in starts.items():
        model = inventory.write_llama(folder / title)
        with next(model.glob("*00001-of*")).open("r+b") as shard:
            shard.write(start)
        recipe = head.recipe(model=str(model), **keys)
        runs = [timed_check(head, recipe) for _ in range(rounds + 1)][1:]
        assert all("shard-damaged" in [each["id"] for each in answer["findings"]] for _, answer in runs)
        show(f"A header that is {title}", [seconds for seconds, _ in runs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, hosts.Bed(Path(name, "bed"), 2, private=[name]) as bed:
        measure(bed.head(Path(name, "head")), Path(name), args.rounds)


if __name__ == "__main__":
    main()

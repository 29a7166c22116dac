"""python -m sparkgap_vllm.benchmark [FILE]: prints a row for each layer, and adds it to FILE as it goes."""

import os
import sys
from collections.abc import Iterator

import torch

from sparkgap_vllm.benchmark import layers
from sparkgap_vllm.benchmark.timing import Ceilings


def lines() -> Iterator[str]:
    torch.manual_seed(0)
    ceilings = Ceilings.measure()
    yield f"{torch.cuda.get_device_name()}: {ceilings}; torch {torch.__version__}"
    yield layers.HEADING
    for bits in layers.EXPERT_ROWS:
        torch.cuda.empty_cache()  # On a Spark, what torch keeps is taken from the whole machine.
        yield from (str(result) for result, _ in layers.time_experts(*layers.random_experts(bits), ceilings))
    for layer in layers.DENSE_LAYERS:
        torch.cuda.empty_cache()
        yield from (str(result) for result, _ in layers.time_dense(layer, ceilings))


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU and a CUDA build of torch.")
    with open(sys.argv[1] if sys.argv[1:] else os.devnull, "a") as file:
        for line in lines():
            print(line, flush=True)
            print(line, file=file, flush=True)


if __name__ == "__main__":
    main()

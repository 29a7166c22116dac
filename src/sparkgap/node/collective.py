"""A small all-reduce and a short load on the GPU. It runs under the engine's Python, which has PyTorch."""

import datetime
import importlib
import socket
import time
from collections.abc import Callable
from typing import Any

SMALL_BYTES = 16 * 2**10  # about what one decoded token sends
LARGE_BYTES = {"cuda": 64 * 2**20, "cpu": 4 * 2**20}
MATRIX, LOAD_S = 8192, 5


def run(rank: int, world: int, head: str, port: int, wait_s: float) -> dict[str, Any]:
    torch = importlib.import_module("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    found = _load_gpu(torch) if device == "cuda" else {}
    if world > 1:
        _join(torch.distributed, "nccl" if device == "cuda" else "gloo", rank, world, head, port, wait_s)
        small, large = (_all_reduce(torch, device, size, world) for size in (SMALL_BYTES, LARGE_BYTES[device]))
        # The bus bandwidth, as NCCL's own tests count it.
        found |= {"small_us": small * 1e6, "gbyte_s": LARGE_BYTES[device] * 2 * (world - 1) / world / large / 1e9}
        torch.distributed.destroy_process_group()
    return found | {"device": device}


def _join(distributed: Any, backend: str, rank: int, world: int, head: str, port: int, wait_s: float) -> None:
    timeout = datetime.timedelta(seconds=wait_s)
    # Left to itself, the store would listen on every address.
    own = {} if rank else {"master_listen_fd": socket.create_server((head, port)).detach()}
    store = distributed.TCPStore(head, port, world, rank == 0, timeout, **own)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)


def _timed(torch: Any, device: str, work: Callable[[], object], times: int) -> float:
    """Seconds for one call, after one that warms up."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    work()
    wait()
    began = time.perf_counter()
    for _ in range(times):
        work()
    wait()
    return (time.perf_counter() - began) / times


def _all_reduce(torch: Any, device: str, size: int, world: int) -> float:
    values = torch.ones(size // 4, device=device)
    torch.distributed.all_reduce(values)
    if not bool((values == world).all()):
        raise RuntimeError("the all-reduce gave a wrong sum")
    values.zero_()
    return _timed(torch, device, lambda: torch.distributed.all_reduce(values), 20)


def _load_gpu(torch: Any) -> dict[str, Any]:
    """Multiplies matrices for a few seconds and returns the TFLOPS. A stuck clock shows only under load."""
    matrix = torch.randn(MATRIX, MATRIX, device="cuda", dtype=torch.bfloat16)
    times = max(1, int(LOAD_S / _timed(torch, "cuda", lambda: matrix @ matrix, 3)))
    seconds = _timed(torch, "cuda", lambda: matrix @ matrix, times)
    return {"tflops": 2 * MATRIX**3 / seconds / 1e12}

"""What `check --deep` measures on a node: its disk, its link to another node, and an all-reduce with the others."""

import contextlib
import mmap
import os
import random
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sparkgap.node import inside, programs, python_path
from sparkgap.node.calls import call
from sparkgap.node.stack_scan import interpreter

BLOCK = 4096
SAMPLE_BYTES = 64 * 2**20
STREAMS, SOCKET_TIMEOUT_S = 4, 5
COLLECTIVE_S = 240
_listeners: list[socket.socket] = []


@dataclass(frozen=True)
class Measurement:
    """The figures of one measurement, or why it failed."""

    why_not: str = ""
    median_us: float = 0  # of a disk's reads
    slow_us: float = 0
    gbit_s: float = 0  # of a link
    device: str = ""  # of a collective
    small_us: float = 0
    gbyte_s: float = 0
    tflops: float = 0


@call(timeout_s=120)
def time_reads(folder: str, seconds: float) -> Measurement:
    """Times random 4 KiB reads that bypass the page cache, one at a time."""
    try:
        with _sample(Path(folder)) as path, open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", 0) as file:
            took = sorted(_reads(file.fileno(), seconds))
            return Measurement(median_us=took[len(took) // 2] * 1e6, slow_us=took[len(took) * 99 // 100] * 1e6)
    except OSError as error:
        return Measurement(why_not=str(error.strerror))


@contextlib.contextmanager
def _sample(folder: Path) -> Iterator[str]:
    """Yields the folder's largest file, or else a temporary file on the disk where the folder will be."""
    sizes = [(path.stat().st_size, str(path)) for path in folder.glob("*") if path.is_file()]
    if sizes and max(sizes)[0] >= SAMPLE_BYTES:
        yield max(sizes)[1]
        return
    with tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.is_dir())) as file:
        file.write(os.urandom(SAMPLE_BYTES))
        file.flush()
        os.fdatasync(file.fileno())
        yield f"/proc/self/fd/{file.fileno()}"


def _reads(handle: int, seconds: float) -> list[float]:
    blocks, took = os.fstat(handle).st_size // BLOCK, list[float]()
    deadline = time.perf_counter() + seconds
    with mmap.mmap(-1, BLOCK) as aligned:
        while (began := time.perf_counter()) < deadline or not took:
            os.preadv(handle, [aligned], random.randrange(blocks) * BLOCK)
            took.append(time.perf_counter() - began)
    return took


@call()
def open_link(address: str) -> int:
    """Listens on the link's address alone, until `receive` is done. Returns the port."""
    _listeners.append(listener := socket.create_server((address, 0)))
    listener.settimeout(SOCKET_TIMEOUT_S)
    return int(listener.getsockname()[1])


@call()
def receive(peer: str) -> Measurement:
    """Measures how fast the data of `send` arrives from that address."""
    try:
        with _listeners.pop() as listener, contextlib.ExitStack() as closing:
            accepted = [listener.accept() for _ in range(STREAMS)]
            streams = [closing.enter_context(stream) for stream, _ in accepted]
            if any(origin[0] != peer for _, origin in accepted):
                return Measurement(why_not=f"a connection came from another address than {peer}")
            began = time.perf_counter()
            with ThreadPoolExecutor(STREAMS) as pool:
                return Measurement(gbit_s=sum(pool.map(_drain, streams)) * 8e-9 / (time.perf_counter() - began))
    except OSError as error:
        return Measurement(why_not=error.strerror or "nothing arrived")


def _drain(stream: socket.socket) -> int:
    stream.settimeout(SOCKET_TIMEOUT_S)
    room, count = bytearray(2**20), 0
    while size := stream.recv_into(room):
        count += size
    return count


@call()
def send(source: str, address: str, port: int, seconds: float) -> Measurement:
    def flood(_: int) -> None:
        with socket.create_connection((address, port), SOCKET_TIMEOUT_S, (source, 0)) as stream:
            data, deadline = bytes(2**20), time.perf_counter() + seconds
            while time.perf_counter() < deadline:
                stream.sendall(data)

    try:
        with ThreadPoolExecutor(STREAMS) as pool:
            list(pool.map(flood, range(STREAMS)))
    except OSError as error:
        return Measurement(why_not=error.strerror or "no answer")
    return Measurement()


@call(timeout_s=150)
def gpus_in_image(runtime: str, image: str, options: list[str]) -> tuple[bool, str]:
    """Whether a container gets the GPUs, and their names or the error. NVIDIA's runtime puts nvidia-smi into it."""
    start = [runtime, "run", "--rm", "--pull", "never", "--network", "none", *options, "--entrypoint", "nvidia-smi"]
    return programs.run(*start, image, "--query-gpu=name", "--format=csv,noheader", timeout_s=120)


@call(timeout_s=COLLECTIVE_S + 120)
def collective(
    runtime: str, image: str, options: list[str], program: str, env: dict[str, str], group: dict[str, object]
) -> Measurement:
    """Runs `collective.run(**group)` with the engine's own PyTorch and NCCL."""
    env = python_path.resolved(env, runtime, image)
    try:
        if image:
            options = [*options, *(word for name, value in env.items() for word in ("--env", f"{name}={value}"))]
            return Measurement(**inside.in_image(runtime, image, options, "collective:run", COLLECTIVE_S, **group))
        python = interpreter(shutil.which(program, path=env.get("PATH")), env)
        return Measurement(**inside.under([python], env, "collective:run", COLLECTIVE_S, **group))
    except inside.NoAnswer as error:
        return Measurement(why_not=str(error))

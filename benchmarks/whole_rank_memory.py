"""What whole_rank.py asks of a server that has just started: its first requests, and then its peak of memory."""

import json
import random
import string
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from benchmarks.v41_on_one_gpu import fetch, output
from benchmarks.whole_rank_server import Server, seconds
from sparkgap.measure.verify.images import with_picture

GIB = 2**30
FIRST_PROMPTS = 20, 50, 300, 3000
SAMPLE_S = 0.5


class PeakMemory:
    """Samples the server's memory in the background."""

    def __init__(self, server: Server) -> None:
        self._server, self._done, self._pool = server, threading.Event(), ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        self.peak = self._pool.submit(self._watch)
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._pool.shutdown()

    def _watch(self) -> tuple[int, int]:
        samples = []
        while not self._done.wait(SAMPLE_S):
            samples.append(self._server.memory_bytes())
        return max([*samples, self._server.memory_bytes()], key=sum)


def text(tokens: int) -> str:
    """The model's tokenizer makes a token of each character."""
    return "".join(random.choices(string.ascii_letters + string.digits + string.punctuation + " " * 16, k=tokens))


def first_requests(server: Server) -> Iterator[tuple[str, Any]]:
    times = {tokens: round(seconds(server.gateway.complete, text(tokens), 4), 3) for tokens in FIRST_PROMPTS}
    yield "first_requests_s", times
    yield "slowest_first_request_s", max(times.values())


def fill_memory(server: Server, idle: tuple[int, int], prompt_tokens: int) -> Iterator[tuple[str, Any]]:
    """The long prompt, then four streams, then an image, all through the gateway."""
    gateway = server.gateway
    with PeakMemory(server) as watch:
        began = time.monotonic()
        yield "prompt_tokens", gateway.complete(text(prompt_tokens), 16)["usage"]["prompt_tokens"]
        yield "prompt_s", round(time.monotonic() - began, 1)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(gateway.complete, [text(3000) for _ in range(4)], [64] * 4))
        picture = {"model": gateway.model, "messages": with_picture("red", "?"), "max_tokens": 16}
        fetch(f"{gateway.url}/v1/chat/completions", picture)
    peak = watch.peak.result()
    plan = json.loads(output("check", *server.launch, "--json"))["memory"]
    settings = json.loads(output("up", *server.launch, "--dry-run", "--json"))["settings"]
    sizes = {"idle": sum(idle), "idle_host": idle[1], "peak": sum(peak), "peak_host": peak[1]}
    sizes["hopper_only"] = int(server.engine.probe("hopper_only_bytes"))
    sizes["planned"] = plan["weights_bytes_per_rank"] + plan["kv_bytes"] + plan["workspace_bytes"]
    # The plan is for a prompt as long as the context.
    sizes["planned"] -= 1024 * settings["prompt_kib"] * (plan["context"] - prompt_tokens)
    yield "memory", {f"{name}_gib": round(size / GIB, 2) for name, size in sizes.items()}

"""What the gateway costs, beside a direct connection and beside LiteLLM's proxy.

Run it from the checkout: python -m benchmarks.gateway_cost --litellm PATH/bin/litellm
The engine is a paced stand-in (this file, with --serve), since no real one here makes 6,400 chunks a second.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp
from aiohttp import web

STREAMS, CHUNKS_A_SECOND, STREAM_S = 64, 100, 5
FIRST_TOKENS, REQUESTS = 500, 10_000
KEY = f"sk-{secrets.token_hex(16)}"  # LiteLLM wants one


async def paced_chat(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    head = {"id": "c", "created": 1, "model": "m"}
    if not body.get("stream"):
        return web.json_response(head | {"choices": [{"message": {"role": "assistant", "content": "word"}}]})

    def event(delta: dict[str, str], finish: str | None) -> bytes:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk', 'choices': choices})}\n\n".encode()

    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    began = time.monotonic()
    for count in range(body["max_tokens"]):
        await asyncio.sleep(began + count / CHUNKS_A_SECOND - time.monotonic())
        await response.write(event({body["messages"][0]["content"]: f"word{count}"}, None))
    await response.write(event({}, "stop") + b"data: [DONE]\n\n")
    return response


def serve(port: int) -> None:
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", paced_chat)])
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, print=None)


async def stream(session: aiohttp.ClientSession, url: str, tokens: int, field: str = "content") -> float:
    """Reads a whole reply, whose words come in `field`, and returns the time to its first."""
    body = {"model": "m", "stream": True, "max_tokens": tokens, "messages": [{"role": "user", "content": field}]}
    began, first, seen = time.perf_counter(), 0.0, 0
    async with session.post(f"{url}/v1/chat/completions", json=body) as reply:
        async for line in reply.content:
            if b'"word' in line:
                first, seen = first or time.perf_counter() - began, seen + 1
    if seen != tokens:
        raise ValueError(f"{url} answered {reply.status} with {seen} of {tokens} chunks")
    return first


async def throughput(session: aiohttp.ClientSession, url: str, field: str) -> float:
    began, tokens = time.perf_counter(), CHUNKS_A_SECOND * STREAM_S
    await asyncio.gather(*(stream(session, url, tokens, field) for _ in range(STREAMS)))
    return STREAMS * tokens / (time.perf_counter() - began)


def resident_mb(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


async def measure(urls: dict[str, str], pids: dict[str, int]) -> None:
    headers = {"Authorization": f"Bearer {KEY}"}
    async with aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0)) as session:
        firsts: dict[str, list[float]] = {name: [] for name in urls}
        for _ in range(FIRST_TOKENS):
            for name, url in urls.items():
                firsts[name].append(await stream(session, url, 1) * 1000)
                await asyncio.sleep(0.01)  # so that one proxy's afterwork is not in the next one's time
        print("way        first token: median, p90 (ms)   chunks a second: text, thinking")
        for name, url in urls.items():
            deciles = statistics.quantiles(firsts[name][20:], n=10)
            rates = [await throughput(session, url, field) for field in ("content", "reasoning_content")]
            print(f"{name:10} {deciles[4]:16.2f} {deciles[8]:6.2f} {rates[0]:28.0f} {rates[1]:6.0f}")
        sizes = []
        for done in range(1, REQUESTS // 10 + 1):
            await asyncio.gather(*(stream(session, urls["sparkgap"], 1) for _ in range(10)))
            if done % 100 == 0:
                sizes.append(f"{resident_mb(pids['supervisor']):.1f}")
        print("supervisor and gateway, MB after each 1,000 requests:", *sizes)
        print("resident MB:", ", ".join(f"{name} {resident_mb(pid):.1f}" for name, pid in pids.items()))


@contextlib.contextmanager
def litellm_proxy(program: str, engine_url: str, folder: Path) -> Iterator[tuple[str, int]]:
    from tests.bed.head import Head, eventually

    model = {"model": "openai/m", "api_base": f"{engine_url}/v1", "api_key": "unused"}
    (config := folder / "litellm.yaml").write_text(
        json.dumps({"model_list": [{"model_name": "m", "litellm_params": model}]})
    )
    env = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR", "LITELLM_MASTER_KEY": KEY}
    client = Head(folder)
    command = [
        program,
        "--config",
        str(config),
        "--host",
        "127.0.0.1",
        "--port",
        str(client.port),
        "--telemetry",
        "False",
    ]

    def answers() -> bool:
        with contextlib.suppress(OSError):
            return bool(client.http("/health/liveliness")[0] == 200)
        return False

    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(answers, 120)
            yield client.url, process.pid
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", help="the litellm program; without it, that peer is left out")
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    from sparkgap.node import processes
    from tests.bed.head import Head

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        head = stack.enter_context(contextlib.closing(Head(folder)))
        engine = [sys.executable, str(Path(__file__).resolve()), "--serve", "{engine_port}"]
        status = head.up(recipe := head.recipe(engine="command", args=engine), served_name="m")
        port = head.json("up", recipe, "--dry-run")["ranks"][0]["argv"][-1]
        urls = {"direct": f"http://127.0.0.1:{port}", "sparkgap": head.url}
        pids = {"supervisor": status["supervisor_pid"], "guard": status["ranks"][0]["guard_pid"]}
        pids["node program"] = processes.descendants(status["supervisor_pid"])[0].pid
        if options.litellm:
            peer = litellm_proxy(options.litellm, urls["direct"], Path(folder))
            urls["LiteLLM"], pids["LiteLLM"] = stack.enter_context(peer)
        asyncio.run(measure(urls, pids))


if __name__ == "__main__":
    main()

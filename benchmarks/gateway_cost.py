"""What the gateway costs, beside a direct connection and beside LiteLLM's proxy.

Run it from the checkout: python -m benchmarks.gateway_cost --litellm PATH/bin/litellm
The engine is a paced stand-in (this file, with --serve), since no real one here makes 6,400 chunks a second.
The gateway asks for a named key, applies every repair, and writes its request log.
"""

import argparse
import asyncio
import contextlib
import gzip
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

STREAMS, CHUNKS_A_SECOND, STREAM_S = 64, 100, 5
FIRST_TOKENS, LONG_FIRST_TOKENS, REQUESTS = 500, 100, 10_000
CHAT, MIB = "/v1/chat/completions", 2**20
# About as many as DeepSeek's tokenizer has.
CONTROL_TOKENS = [
    "<\uff5cUser\uff5c>",
    "<think>",
    *(f"<\uff5cplace\u2581holder\u2581no\u2581{n}\uff5c>" for n in range(1280)),
]
CODE = 'if (count < limit) { rows.push(`<li class="row">${name}</li>`); }  // one \u2192 many\n'


async def paced_chat(request: web.Request) -> web.StreamResponse:
    # A long body is not parsed, so that the engine's own time hides none of a proxy's.
    sent = await request.read()
    body = (
        json.loads(sent)
        if len(sent) < 10_000
        else {"stream": True, "max_tokens": 1, "messages": [{"content": "content"}]}
    )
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
    app = web.Application(client_max_size=256 * MIB)
    app.add_routes([web.post(CHAT, paced_chat)])
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, print=None)


def request_of(messages: list[dict[str, Any]], tokens: int = 1) -> bytes:
    body = {"model": "m", "stream": True, "max_tokens": tokens, "messages": messages}
    return json.dumps(body, ensure_ascii=False).encode()


def short_request(tokens: int = 1, field: str = "content") -> bytes:
    """The reply's words come in `field`."""
    return request_of([{"role": "user", "content": field}], tokens)


def agents_request() -> bytes:
    """1 MB: 250 tool calls, each with 4 KB of code as its result. A control token in each has to be repaired."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Find the bug."}]
    for number in range(250):
        function = {"name": "read", "arguments": json.dumps({"path": f"src/{number}.js", "from": CODE})}
        call = {"id": f"call{number}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "reasoning_content": "Next file.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": CODE * 42 + CONTROL_TOKENS[0]})
    return request_of(messages)


def huge_request() -> bytes:
    """30 MB of a costly kind: both halves need a repair, and an emoji makes each character of one four bytes."""
    text = "word " * 3_000_000 + CONTROL_TOKENS[0]
    return request_of([{"role": "user", "content": each} for each in (text, "\N{ROCKET}".join(text.rpartition(" ")))])


async def stream(session: aiohttp.ClientSession, url: str, body: bytes, tokens: int = 1) -> float:
    """Reads a whole reply, and returns the time to its first word."""
    began, first, seen = time.perf_counter(), 0.0, 0
    async with session.post(url + CHAT, data=body) as reply:
        async for line in reply.content:
            if b'"word' in line:
                first, seen = first or time.perf_counter() - began, seen + 1
    if seen != tokens:
        raise ValueError(f"{url} answered {reply.status} with {seen} of {tokens} chunks")
    return first


async def first_tokens(session: aiohttp.ClientSession, urls: dict[str, str], body: bytes, rounds: int) -> None:
    firsts: dict[str, list[float]] = {name: [] for name in urls}
    for _ in range(rounds):
        for name, url in urls.items():
            firsts[name].append(await stream(session, url, body) * 1000)
            await asyncio.sleep(0.01)  # so that one proxy's afterwork is not in the next one's time
    print(f"first token for a body of {len(body):,} bytes, in ms: median, p90, and the median over direct's")
    deciles = {name: statistics.quantiles(times[rounds // 25 :], n=10) for name, times in firsts.items()}
    for name, each in deciles.items():
        print(f"  {name:10} {each[4]:8.2f} {each[8]:8.2f} {each[4] - deciles['direct'][4]:+8.2f}")


async def throughput(session: aiohttp.ClientSession, url: str, field: str) -> float:
    began, tokens = time.perf_counter(), CHUNKS_A_SECOND * STREAM_S
    await asyncio.gather(*(stream(session, url, short_request(tokens, field), tokens) for _ in range(STREAMS)))
    return STREAMS * tokens / (time.perf_counter() - began)


def memory_bytes(pid: int, figure: str = "VmRSS") -> int:
    return int(re.findall(rf"{figure}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


async def growth(session: aiohttp.ClientSession, url: str, pid: int) -> None:
    """Sends large bodies all at once, and prints how far the gateway's peak memory rose over what it began with."""

    async def status(body: bytes, coding: str) -> int:
        async def pieces() -> AsyncIterator[bytes]:
            for start in range(0, len(body), MIB):
                yield body[start : start + MIB]

        async with session.post(url + CHAT, data=pieces(), headers={"Content-Encoding": coding}) as reply:
            await reply.read()
            return reply.status

    before = memory_bytes(pid)
    print("growth in MiB: at the peak, and afterwards")
    for name, body, coding in (
        ("1 MB of gzip that holds 1,000 MiB", gzip.compress(bytes(100 * MIB)) * 10, "gzip"),
        ("30 MB", huge_request(), "identity"),
    ):
        for count in (8, 80):
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
            statuses = Counter(await asyncio.gather(*(status(body, coding) for _ in range(count))))
            peak, after = ((memory_bytes(pid, figure) - before) / MIB for figure in ("VmHWM", "VmRSS"))
            print(f"  {count:2} times {name:34} {peak:6.0f} {after:6.0f}   statuses: {dict(statuses)}")


async def measure(urls: dict[str, str], pids: dict[str, int], key: str) -> None:
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(900)
    async with aiohttp.ClientSession(headers=headers, connector=connector, timeout=timeout) as session:
        await first_tokens(session, urls, short_request(), FIRST_TOKENS)
        await first_tokens(session, urls, agents_request(), LONG_FIRST_TOKENS)
        print("chunks a second: text, thinking")
        for name, url in urls.items():
            rates = [await throughput(session, url, field) for field in ("content", "reasoning_content")]
            print(f"  {name:10} {rates[0]:8.0f} {rates[1]:8.0f}")
        sizes = []
        for done in range(1, REQUESTS // 10 + 1):
            await asyncio.gather(*(stream(session, urls["sparkgap"], short_request()) for _ in range(10)))
            if done % 100 == 0:
                sizes.append(f"{memory_bytes(pids['supervisor']) / 1e6:.1f}")
        print("supervisor and gateway, MB after each 1,000 requests:", *sizes)
        print("resident MB:", ", ".join(f"{name} {memory_bytes(pid) / 1e6:.1f}" for name, pid in pids.items()))
        await growth(session, urls["sparkgap"], pids["supervisor"])


@contextlib.contextmanager
def litellm_proxy(program: str, engine_url: str, folder: Path, key: str) -> Iterator[tuple[str, int]]:
    from tests.bed.head import Head, eventually

    model = {"model": "openai/m", "api_base": f"{engine_url}/v1", "api_key": "unused"}
    (config := folder / "litellm.yaml").write_text(
        json.dumps({"model_list": [{"model_name": "m", "litellm_params": model}]})
    )
    env = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR", "LITELLM_MASTER_KEY": key}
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
    from sparkgap.recipes.recipe import REPAIRS
    from tests.bed.head import Head

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        head = stack.enter_context(contextlib.closing(Head(folder)))
        engine = [sys.executable, str(Path(__file__).resolve()), "--serve", "{engine_port}"]
        (model := head.folder / "model").mkdir()
        (model / "tokenizer.json").write_text(json.dumps({"added_tokens": [{"content": t} for t in CONTROL_TOKENS]}))
        recipe = head.recipe(engine="command", model=str(model), args=engine, repairs=list(REPAIRS))
        status, key = head.up(recipe, served_name="m", api_key="on"), head.json("key", "add", "bench")["key"]
        port = head.json("up", recipe, "--dry-run")["ranks"][0]["argv"][-1]
        urls = {"direct": f"http://127.0.0.1:{port}", "sparkgap": head.url}
        pids = {"supervisor": status["supervisor_pid"], "guard": status["ranks"][0]["guard_pid"]}
        pids["node program"] = processes.descendants(status["supervisor_pid"])[0].pid
        if options.litellm:
            peer = litellm_proxy(options.litellm, urls["direct"], Path(folder), key)
            urls["LiteLLM"], pids["LiteLLM"] = stack.enter_context(peer)
        asyncio.run(measure(urls, pids, key))
        print("requests in the log:", head.json("key", "list")["keys"][-1]["requests"])


if __name__ == "__main__":
    main()

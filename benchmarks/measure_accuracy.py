"""How close `bench` and `compare` come to known speeds, in real time, against the tests' stand-in server.

python -m benchmarks.measure_accuracy
"""

import asyncio
import multiprocessing
from multiprocessing.connection import Connection

from sparkgap.measure.bench.run import bench
from sparkgap.measure.compare import compare
from sparkgap.measure.results import BenchRun, Workload
from sparkgap.measure.target import Target
from tests.measure.scripted import Script, ScriptedServer

WORKLOAD = Workload(kinds=("prose",), streams=(1, 16), reply_tokens=256, prefill_sizes=(4096,), repeats=3)
STEP_S, TOKENS_PER_STEP, PREFILL_TOK_S = 0.04, 4, 4000


def serve(step_s: float, pipe: Connection) -> None:
    # The first chunk is as full as the others, which is the harder case: its tokens were made before it was timed.
    script = Script(step_s, 0, TOKENS_PER_STEP, first_chunk_tokens=TOKENS_PER_STEP, prefill_tok_s=PREFILL_TOK_S)

    async def run() -> None:
        async with ScriptedServer(script).serving() as server:
            pipe.send(server.url)
            await asyncio.Event().wait()

    asyncio.run(run())


def measure(step_s: float) -> BenchRun:
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(step_s, theirs), daemon=True)
    server.start()
    try:
        return asyncio.run(bench(Target(ours.recv()), WORKLOAD, lambda _: None))
    finally:
        server.terminate()


def show(name: str, measured: float, true: float) -> None:
    print(f"{name:32} {measured:8.1f} tok/s, truly {true:6.0f}: {measured / true - 1:+.2%}")


def main() -> None:
    first = measure(STEP_S)
    for row in first.decode:
        show(f"{row.label}, each", row.per_stream_tok_s, TOKENS_PER_STEP / STEP_S)
        show(f"{row.label}, in total", row.total_tok_s, row.streams * TOKENS_PER_STEP / STEP_S)
    show(first.prefill[0].label, first.prefill[0].tok_s, PREFILL_TOK_S)
    for name, step_s in (("the same server again", STEP_S), ("decode 10% slower", STEP_S / 0.9)):
        comparison = compare(first, measure(step_s))
        decode = comparison.speeds[0]
        print(f"{name:32} {comparison.verdict}: {decode.ratio:.3f} ({decode.low:.3f} to {decode.high:.3f})")


if __name__ == "__main__":
    main()

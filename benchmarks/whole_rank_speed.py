"""The timed work of whole_rank.py: scripted replies and cold prompts, by the clock and by the GPU's kernels."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from benchmarks import gb10, scripted_text
from benchmarks.v41_on_one_gpu import fetch
from benchmarks.whole_rank_server import Server, seconds
from benchmarks.whole_rank_text import Exchange, Texts, Tokens

KINDS, STREAMS = ("prose", "code", "rewrite"), (1, 4)
PROMPT_TOKENS, LONG_PROMPT_TOKENS, ROUNDS = 8192, 131_072, 3
TRACED_TOKENS = 400


class Round(NamedTuple):
    wall_ms: float  # of a step
    exchanges: list[Exchange]


@dataclass(frozen=True)
class Timer:
    server: Server
    texts: Texts

    def everything(self) -> Iterator[tuple[str, Any]]:
        """All clock times come first, since a process that has been traced stays a little slower."""
        self._reply("mixed", self.texts.fresh_exchanges(1))  # compiles the script's own kernels
        work = {kind: self._one_by_one(kind, self.texts.exchanges(kind)) for kind in KINDS}
        # A reply takes about a second, so one pause of the host would decide a lone round.
        rounds = {streams: sorted(self._mixed_round(streams) for _ in range(ROUNDS)) for streams in STREAMS}
        prompts = [self.prompt(self.texts.unseen(PROMPT_TOKENS)) for _ in range(ROUNDS)]
        yield "long_prefill", self.prompt(self.texts.unseen(LONG_PROMPT_TOKENS))

        yield "decode", [{"streams": streams} | self._beside_gpu_time(each) for streams, each in rounds.items()]
        for kind, figures in work.items():
            prompt, reply = self.texts.exchanges(kind)[0]
            yield kind, figures | _kernels(self._kernels_a_step(kind, [(prompt, reply[:TRACED_TOKENS])]))
        typical = sorted(prompts, key=lambda each: each["tok_s"])[ROUNDS // 2]
        traced = self._traced(self.server.engine.complete, self.texts.unseen(PROMPT_TOKENS), 1)
        chunks = math.ceil(PROMPT_TOKENS / int(self.server.engine.probe("chunk_tokens")))
        yield "prefill", typical | {"chunks": chunks} | _kernels(traced)

    def prompt(self, tokens: Tokens) -> dict[str, Any]:
        reads, began = self._reads(), time.monotonic()
        usage = self.server.engine.complete(tokens, 1)["usage"]
        took, cached = time.monotonic() - began, (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        counts = {"tokens": len(tokens), "cached_tokens": cached, "engram_reads": self._reads() - reads}
        return {"tok_s": round(len(tokens) / took), "seconds": round(took, 3)} | counts

    def _mixed_round(self, streams: int) -> Round:
        took, groups, _ = self._timed("mixed", exchanges := self.texts.fresh_exchanges(streams))
        return Round(round(1e3 * took / _steps(groups), 2), exchanges)

    def _beside_gpu_time(self, rounds: Sequence[Round]) -> dict[str, Any]:
        """Traces the median round again. The rounds are in the order of their times."""
        wall_ms, exchanges = rounds[len(rounds) // 2]
        gpu_ms = round(sum(self._kernels_a_step("mixed", exchanges).values()), 2)
        return {"wall_ms": wall_ms, "gpu_ms": gpu_ms, "rounds_wall_ms": [each.wall_ms for each in rounds]}

    def _one_by_one(self, kind: str, exchanges: Sequence[Exchange]) -> dict[str, float]:
        """The rate, and the means of a step."""
        times, groups_of_each, reads = zip(*(self._timed(kind, [each], "routes") for each in exchanges), strict=True)
        groups = [group for groups in groups_of_each for group in groups]
        steps, tokens = _steps(groups), sum(group["tokens"] for group in groups)
        sums = {"tokens": tokens, "wall_ms": 1e3 * sum(times), "engram_reads": sum(reads)}
        sums["drafter_passes"] = sum(group["drafter_passes"] for group in groups)
        for name in ("rows", "live_rows", "distinct_experts"):
            sums[name] = sum(group[name] * group["steps"] for group in groups)
        means = {name: round(total / steps, 2) for name, total in sums.items()}
        return {"tok_s": round(tokens / sum(times), 1), "steps": steps} | means

    def _timed(self, kind: str, exchanges: Sequence[Exchange], routes: str = "") -> tuple[float, list[Any], int]:
        """The seconds, steps and disk reads from the first token on. The prompts are cached by then."""
        self._reply(kind, first_tokens := _first_tokens(exchanges))
        before = median(seconds(self._reply, kind, first_tokens) for _ in range(ROUNDS))
        reads = self._reads()
        self.server.engine.probe("start_steps", routes)
        took = seconds(self._reply, kind, exchanges)
        return took - before, self.server.engine.probe("steps"), self._reads() - reads

    def _kernels_a_step(self, kind: str, exchanges: Sequence[Exchange]) -> dict[str, float]:
        before = self._traced(self._reply, kind, _first_tokens(exchanges))
        self.server.engine.probe("start_steps")
        kernels = self._traced(self._reply, kind, exchanges)
        steps = _steps(self.server.engine.probe("steps"))
        return {name: (ms - before.get(name, 0)) / steps for name, ms in kernels.items()}

    def _traced(self, work: Callable[..., object], *args: object) -> dict[str, float]:
        self.server.engine.probe("watch_gpu")
        work(*args)
        return dict(self.server.engine.probe("kernels_ms"))

    def _reply(self, kind: str, exchanges: Sequence[Exchange]) -> None:
        def send(seed: int, exchange: Exchange) -> None:
            body = scripted_text.body(*exchange, scripted_text.ACCEPTANCE[kind], seed + sum(exchange[0]))
            answer = json.loads(fetch(f"{engine.url}/v1/completions", body | {"model": engine.model}))
            assert answer["usage"]["completion_tokens"] == len(exchange[1]), answer["usage"]

        engine = self.server.engine
        with ThreadPoolExecutor(len(exchanges)) as pool:
            list(pool.map(send, range(len(exchanges)), exchanges))

    def _reads(self) -> int:
        return int(self.server.engine.probe("engram_reads"))


def _first_tokens(exchanges: Sequence[Exchange]) -> list[Exchange]:
    return [(prompt, reply[:1]) for prompt, reply in exchanges]


def _steps(groups: Sequence[dict[str, Any]]) -> int:
    return sum(group["steps"] for group in groups)


def _kernels(ms: dict[str, float]) -> dict[str, Any]:
    longest = {name: round(each, 3) for name, each in Counter(ms).most_common(40)}
    return {"gpu_ms": round(sum(ms.values()), 2), "kernels_ms": gb10.by_class(ms), "longest_kernels_ms": longest}

"""A whole benchmark: warm up, repeat every measurement in rounds, and say what casts doubt on the figures."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import product

from sparkgap.core.errors import UsageError
from sparkgap.measure.bench import decode, prefill
from sparkgap.measure.bench.prompts import REWRITE, prompts
from sparkgap.measure.client import Json, now
from sparkgap.measure.ladder import Ladder
from sparkgap.measure.reply import Refused, ServerError
from sparkgap.measure.results import BenchRun, Workload, prefill_label, size_label
from sparkgap.measure.server import Server, connect
from sparkgap.measure.target import Target

WARM_UP_TOKENS = 16
LEAST_CHARS_PER_TOKEN = 3  # in code
# Token counts in every chunk (vLLM, SGLang), and draft counts in the last (SGLang).
MORE_DETAIL = {
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "return_spec_tokens_details": True,
}

Progress = Callable[[str], None]


async def bench(target: Target, workload: Workload, progress: Progress) -> BenchRun:
    async with connect(target) as server:
        if REWRITE in workload.kinds:
            _check_rewrite_fits(workload, server.context)
        benchmark = _Benchmark(server, workload, progress)
        try:
            await benchmark.warm_up()
            await benchmark.repeat()
        except ServerError as error:
            stopped = f"The benchmark stopped at {benchmark.doing}"
            # A server that dies at its longest prompt should not take the rest of the figures with it.
            if benchmark.batches or benchmark.prefills:
                return benchmark.result().model_copy(update={"failure": f"{stopped}: {error.cause}"})
            fix = error.fix or "`sparkgap verify` says more about what is wrong with the server."
            raise ServerError(f"{stopped}.", detail=error.cause, fix=fix) from None
        return benchmark.result()


def _check_rewrite_fits(workload: Workload, context: int) -> None:
    texts = prompts(REWRITE, max(workload.streams, default=1), workload.reply_tokens)
    needed = max(map(len, texts)) // LEAST_CHARS_PER_TOKEN + workload.reply_tokens
    if needed > context:
        cause = f"A rewrite of {workload.reply_tokens:,} tokens needs a context of {needed:,}, and has {context:,}."
        raise UsageError(cause, fix="give fewer --tokens, or a longer context.")


class _Benchmark:
    def __init__(self, server: Server, workload: Workload, progress: Progress) -> None:
        self.server, self.workload, self.progress = server, workload, progress
        self.deployment = server.target.deployment
        self.doing = "the first request"
        self.fields: Json = {}
        self.ladder = Ladder(self.deployment.read_memory)
        self.batches: dict[tuple[str, int], list[decode.Batch]] = defaultdict(list)
        self.prefills: dict[tuple[int, int], list[prefill.Batch]] = defaultdict(list)
        self.clocks: dict[str, int] = {}
        self.notes: list[str] = []
        self.prefill_cases = list(product(self._sizes_that_fit(), workload.prefill_prompts))

    def _sizes_that_fit(self) -> list[int]:
        context, wanted = self.server.context, sorted(self.workload.prefill_sizes)
        sizes = [size for size in wanted if size <= context]
        if sizes != wanted:
            unknown = "" if self.server.stated_context else " (assumed, as the server does not say; see --context)"
            self.notes.append(f"Prompts beyond the context of {context:,} tokens{unknown} were left out.")
        if wanted and not sizes:
            self.notes.append("Half the context was measured instead.")
            return [context // 2]
        return sizes

    def _begin(self, doing: str) -> None:
        self.doing = doing
        self.progress(doing)

    def _prompts(self, kind: str, streams: int) -> list[str]:
        return prompts(kind, streams, self.workload.reply_tokens)

    async def warm_up(self) -> None:
        """Engines compile and capture on first meeting a batch size or a long prompt."""
        self._begin("the warm-up")
        await self.server.greet()
        detail = MORE_DETAIL if await self.server.accepts(MORE_DETAIL) else {}
        self.fields = detail | await self.server.fixed_length(self.workload.reply_tokens)
        # A file to rewrite goes into the prefix cache now, or the first round alone would have to read it.
        kinds = [kind for kind in self.workload.kinds if kind in (self.workload.kinds[0], REWRITE)]
        for kind, streams in product(kinds, self.workload.streams):
            await decode.run_batch(self.server, self._prompts(kind, streams), WARM_UP_TOKENS, detail)
        for size, _ in self.prefill_cases[:1]:
            await self.server.chat(await self.server.fresh_text(min(size // 2, 4096)), 1)

    async def repeat(self) -> None:
        """Each round measures everything once, so that drift in the machine shows in the spread."""
        started = now()
        for done in range(self.workload.repeats):
            if done >= 2 and self.workload.enough_s and now() - started > self.workload.enough_s:
                break
            stage = f"round {done + 1} of {self.workload.repeats}"
            await self._decode_round(stage)
            # Read at once, while the GPUs are still at their working clocks, but never during a measurement.
            self.clocks = self.clocks or await asyncio.to_thread(self.deployment.read_clocks)
            await self._prefill_round(stage)

    async def _decode_round(self, stage: str) -> None:
        for kind, streams in product(self.workload.kinds, self.workload.streams):
            self._begin(f"{stage}, {kind} x {streams}")
            texts = self._prompts(kind, streams)
            try:
                batch = await decode.run_batch(self.server, texts, self.workload.reply_tokens, self.fields)
            except Refused as refusal:
                fix = refusal.fix or "it gave the warm-up's short replies, so try fewer --tokens."
                raise ServerError(refusal.cause, fix=fix) from None
            if not batch.timed:
                raise ServerError("Each reply came all at once.", fix="turn off buffering in any proxy on the way.")
            self.batches[kind, streams].append(batch)

    async def _prefill_round(self, stage: str) -> None:
        for position, (size, count) in enumerate(self.prefill_cases):
            self._begin(f"{stage}, {prefill_label(size, count)}")
            if obstacle := await self._prefill(size, count):
                self.notes.append(f"Prefill {obstacle}.")
                del self.prefill_cases[position:]
                return

    async def _prefill(self, size: int, count: int) -> str:
        if objection := self.ladder.objection(size):
            return objection
        try:
            batch = await prefill.run_prefill(self.server, self.ladder, size, count)
        except Refused as refusal:
            return f"of {size_label(size, count)} was refused ({refusal.cause})"
        self.prefills[size, count].append(batch)
        return ""

    def result(self) -> BenchRun:
        return BenchRun(
            **self.server.stamp("bench", gpu_clocks_mhz=self.clocks),
            workload=self.workload,
            decode=tuple(decode.summarise(kind, batches) for (kind, _), batches in self.batches.items()),
            prefill=tuple(prefill.summarise(size, each, self.ladder) for (size, _), each in self.prefills.items()),
            published=self.deployment.published,
            warnings=tuple(self._warnings()),
            notes=tuple(self.notes),
        )

    def _warnings(self) -> Iterable[str]:
        for text in missing_from(self.deployment.read_log(), self.deployment.expect_log):
            yield f"A fast path may be off: the log lacks '{text}'."
        batches = [batch for repeats in self.batches.values() for batch in repeats]
        if decode.shared_with_others(batches):
            yield "The server was also generating for someone else, which lowers these figures."
        lengths = [reply.completion_tokens for batch in batches for reply in batch.replies]
        if lengths and min(lengths) < self.workload.reply_tokens / 2:
            yield f"The server ended replies early, one after {min(lengths)} tokens, which makes totals less exact."


def missing_from(log: Iterable[str], expected: Iterable[str]) -> list[str]:
    missing = list(expected)
    for line in log if missing else ():
        missing = [text for text in missing if text not in line]
    return missing

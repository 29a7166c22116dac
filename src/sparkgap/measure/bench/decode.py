"""Decode speed: one batch of streams, and the figures that several batches give."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from sparkgap.core.tasks import gather_or_cancel
from sparkgap.measure.client import Json
from sparkgap.measure.counters import Counters, read_counters
from sparkgap.measure.reply import Reply, ServerError
from sparkgap.measure.results import DecodeResult, Speculation
from sparkgap.measure.server import Server
from sparkgap.measure.stats import percentile


@dataclass(frozen=True)
class Batch:
    replies: Sequence[Reply]
    counted: Counters  # what the engine's counters gained meanwhile

    @property
    def timed(self) -> list[Reply]:
        """A reply that came all at once has no speed."""
        return [reply for reply in self.replies if reply.arrivals and decode_s(reply) > 0 and timed_tokens(reply) > 0]

    @property
    def total_tok_s(self) -> float:
        timed = self.timed
        window = max(reply.arrivals[-1] for reply in timed) - min(reply.arrivals[0] for reply in timed)
        return sum(map(timed_tokens, timed)) / window


def shared_with_others(batches: Sequence[Batch]) -> bool:
    """Whether the engine generated more than we asked for. Some leeway covers a health probe or a late counter."""
    ours = sum(reply.completion_tokens for batch in batches for reply in batch.replies)
    return sum(batch.counted.generated for batch in batches) > 1.05 * ours


def decode_s(reply: Reply) -> float:
    return reply.arrivals[-1] - reply.arrivals[0]


def timed_tokens(reply: Reply) -> int:
    """Tokens from usage, less those of the first chunk, which were made before the clock started."""
    first = reply.first_chunk_tokens
    if not first:
        by_length = reply.completion_tokens * reply.first_chunk_chars / reply.chars
        first = max(1, round(min(by_length, reply.completion_tokens / len(reply.arrivals))))
    return reply.completion_tokens - first


async def run_batch(server: Server, prompts: Sequence[str], tokens: int, fields: Json) -> Batch:
    before = await read_counters(server.client)
    replies = await gather_or_cancel(server.chat(prompt, tokens, stream=True, **fields) for prompt in prompts)
    if not all(reply.completion_tokens for reply in replies):
        raise ServerError(
            "The server's streams carry no token counts, and a chunk may hold any number of tokens.",
            fix="use a server, or a proxy setting, that honours stream_options.include_usage.",
        )
    return Batch(replies, (await read_counters(server.client)).since(before))


def summarise(kind: str, batches: Sequence[Batch]) -> DecodeResult:
    replies = [reply for batch in batches for reply in batch.timed]
    gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals)]
    totals = [round(batch.total_tok_s, 3) for batch in batches]
    first = batches[0].replies[0]
    return DecodeResult(
        kind=kind,
        streams=len(batches[0].replies),
        per_stream_tok_s=round(fmean(timed_tokens(reply) / decode_s(reply) for reply in replies), 3),
        total_tok_s=round(fmean(totals), 3),
        total_samples=tuple(totals),
        first_token_ms=round(1000 * median(reply.first_token_s for reply in replies), 1),
        gap_p50_ms=round(1000 * median(gaps), 1),
        gap_p99_ms=round(1000 * percentile(gaps, 0.99), 1),
        speculation=_speculation(batches, replies),
        reply=first.reasoning + first.text,
    )


def _speculation(batches: Sequence[Batch], replies: Sequence[Reply]) -> Speculation | None:
    counted = [batch.counted for batch in batches]
    drafted, accepted = sum(r.drafted_tokens for r in replies), sum(r.accepted_tokens for r in replies)
    if not drafted and not shared_with_others(batches):
        drafted, accepted = round(sum(c.drafted for c in counted)), round(sum(c.accepted for c in counted))
    tokens = sum(reply.completion_tokens - 1 for reply in replies)
    # A step gives one token and the drafts it accepts. This also counts steps that drafted nothing, which
    # the engines' own figures leave out, and which are the mark of one kind of broken drafter.
    steps = tokens - accepted
    if drafted <= 0 or steps <= 0:
        return None
    drafts = sum(c.drafts for c in counted)
    positions = sorted(counted[-1].accepted_by_position) if drafts > 0 else []
    seconds_per_token = sum(map(decode_s, replies)) / sum(map(timed_tokens, replies))
    return Speculation(
        step_ms=round(1000 * seconds_per_token * tokens / steps, 2),
        tokens_per_step=round(tokens / steps, 3),
        acceptance=round(accepted / drafted, 3),
        acceptance_by_position=tuple(
            round(sum(c.accepted_by_position.get(at, 0) for c in counted) / drafts, 3) for at in positions
        ),
    )

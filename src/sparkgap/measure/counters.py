"""The few Prometheus figures that checks and benchmarks use, under each engine's names."""

from collections import defaultdict
from dataclasses import dataclass

from sparkgap.core.prometheus import samples
from sparkgap.measure.client import Client
from sparkgap.measure.reply import ServerError

RUNNING = (
    "vllm:num_requests_running",
    "sglang:num_running_reqs",
    "tensorfold:requests_running",
    "llamacpp:requests_processing",
)
GENERATED = ("vllm:generation_tokens_total", "sglang:generation_tokens_total", "tensorfold:generation_tokens_total")
DRAFTED = ("vllm:spec_decode_num_draft_tokens_total", "tensorfold:mtp_drafted_total")
ACCEPTED = ("vllm:spec_decode_num_accepted_tokens_total", "tensorfold:mtp_accepted_total")
DRAFTS = ("vllm:spec_decode_num_drafts_total",)
BY_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos_total"


@dataclass(frozen=True)
class Counters:
    running: float | None
    generated: float
    drafts: float
    drafted: float
    accepted: float
    accepted_by_position: dict[int, float]

    def since(self, earlier: "Counters") -> "Counters":
        return Counters(
            self.running,
            self.generated - earlier.generated,
            self.drafts - earlier.drafts,
            self.drafted - earlier.drafted,
            self.accepted - earlier.accepted,
            {at: count - earlier.accepted_by_position.get(at, 0) for at, count in self.accepted_by_position.items()},
        )


def parse_counters(text: str) -> Counters:
    totals: dict[str, float] = defaultdict(float)
    by_position: dict[int, float] = defaultdict(float)
    for sample in samples(text, "|".join([*RUNNING, *GENERATED, *DRAFTED, *ACCEPTED, *DRAFTS, BY_POSITION])):
        totals[sample.name] += sample.value
        if sample.name == BY_POSITION and (position := sample.labels.get("position", "")[:9]).isdecimal():
            by_position[int(position)] += sample.value

    def first(names: tuple[str, ...]) -> float | None:
        return next((totals[name] for name in names if name in totals), None)

    counts = (first(names) or 0 for names in (GENERATED, DRAFTS, DRAFTED, ACCEPTED))
    generated, drafts, drafted, accepted = counts
    return Counters(first(RUNNING), generated, drafts, drafted, accepted, dict(by_position))


async def read_counters(client: Client) -> Counters:
    try:
        return parse_counters((await client.fetch("/metrics")).decode(errors="replace"))
    except ServerError:
        return parse_counters("")

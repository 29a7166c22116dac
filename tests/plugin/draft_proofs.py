"""What the CPU's and the GPU's tests of drafts share: the engine's flags, and what a recorded run must show."""

import json
from typing import NamedTuple

from sparkgap_vllm.adapter.v41.drafts import METHOD, SCHEDULER
from tests.plugin.comparison import row_errors


def drafting(sampling="greedy", **options):
    spec = {"method": METHOD, "num_speculative_tokens": 5, "draft_sample_method": sampling}
    return ["--speculative-config", json.dumps(spec | {"speculator_options": options}), "--scheduler-cls", SCHEDULER]


class Errors(NamedTuple):
    """Over a run's tokens. A near tie in a router sends a few to another expert."""

    median: float
    ninth_decile: float
    worst: float


def errors(found, exact, part="logits"):
    rows = row_errors(*(run[part].nan_to_num(neginf=0) for run in (found, exact)))
    print(part, spread := Errors(*(round(rows.quantile(share).item(), 4) for share in (0.5, 0.9, 1))))
    return spread


def rows_a_stream(run):
    return {step["rows"] // step["streams"] for step in run["steps"]}


def per_step(run, figure):
    """A mean over the decode steps, of their `tokens` or their `live_rows`."""
    steps = run["steps"]
    total = sum(step[figure] * (1 if figure == "tokens" else step["steps"]) for step in steps)
    return total / sum(step["steps"] for step in steps)

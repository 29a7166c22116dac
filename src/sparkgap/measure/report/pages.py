"""What the report of a `verify` or a `bench` run says."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sparkgap.measure.compare import setup_facts
from sparkgap.measure.report.blocks import Block, Heading, Line, Plot, Plots, Point, Tone, table
from sparkgap.measure.results import AnyRun, BenchRun, CheckResult, DecodeResult, PrefillResult, Reference, VerifyRun
from sparkgap.measure.stats import spread

Row = dict[str, str | Line]

TONES: dict[str, Tone] = {"pass": "good", "fail": "bad", "skip": "dim"}
# Coarser than `compare`, which has the repeats of both runs to go by.
NOTABLE_DROP = 0.9
SHOWN_POSITIONS = 8  # Drafts that are copied from the context have up to 31.


def page(runs: Sequence[AnyRun]) -> list[Block]:
    blocks: list[Block] = []
    for run in runs:
        blocks += _verify(run) if isinstance(run, VerifyRun) else _bench(run)
    return blocks


def index(runs: Sequence[AnyRun]) -> list[Block]:
    rows: list[Row] = [
        {"Run": run.id, "Model": run.setup.model, "Server": run.setup.recipe or run.setup.url}
        for run in sorted(runs, key=lambda run: run.started)
    ]
    return [table(rows, text=["Run", "Model", "Server"]) if rows else Line("No run is stored yet.")]


def speed(tok_s: float) -> str:
    return f"{tok_s:,.{0 if tok_s >= 1000 else 1}f}"


def _opening(title: str, run: AnyRun) -> Iterator[Block]:
    yield Heading(f"{title}: {run.setup.model}")
    facts = [f"{name} {value}" for name, value in setup_facts(run.setup).items() if name != "model"]
    took = f"{run.seconds:.0f} s" if run.seconds < 120 else f"{run.seconds / 60:.0f} min"
    yield Line(" · ".join([f"{run.started:%Y-%m-%d %H:%M %Z}", took, *facts, f"sparkgap {run.sparkgap}"]), "dim")


def _verify(run: VerifyRun) -> Iterator[Block]:
    yield from _opening("Checks", run)
    yield table([_check_row(check) for check in run.checks], text=["Check", "Result", "Cause", "Detail"])
    if run.needles:
        rows: list[Row] = [
            {"Needles in": f"{rung.tokens:,} tokens"}
            | {
                f"At {depth}": Line("found", "good") if hit else Line("missed", "warn")
                for depth, hit in sorted(rung.found.items())
            }
            | {"Time": f"{rung.seconds:.1f} s"}
            | _memory(rung.low_water_gib)
            for rung in run.needles
        ]
        yield table(rows, text=[])
    groups = Counter(task.group for task in run.tasks)
    if len(groups) > 1:
        right = Counter(task.group for task in run.tasks if task.right)
        yield Line("Right answers: " + ", ".join(f"{name} {right[name]}/{count}" for name, count in groups.items()))
    counts = Counter(check.result for check in run.checks)
    summary = f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped."
    yield Line(summary, "bad" if counts["fail"] else "good")


def _check_row(check: CheckResult) -> Row:
    tone: Tone = "warn" if check.result == "skip" and check.cause in ("model", "known") else TONES[check.result]
    return {"Check": check.name, "Result": Line(check.result, tone), "Cause": check.cause or "", "Detail": check.detail}


def _memory(low_water_gib: dict[str, float]) -> Row:
    return {f"least free on {host}": f"{low:.1f} GiB" for host, low in low_water_gib.items()}


def _bench(run: BenchRun) -> Iterator[Block]:
    yield from _opening("Speed", run)
    if run.failure:
        yield Line(run.failure, "bad")
    yield from (Line(warning, "warn") for warning in run.warnings)
    yield Plots(list(_plots(run)))
    if run.decode:
        yield table([_decode_row(row, run) for row in run.decode], text=["Decode"])
    if drafts := [row for row in map(_speculation_row, run.decode) if row]:
        yield table(drafts, text=["Drafts", "By position"])
    if run.prefill:
        yield table([_prefill_row(row, run) for row in run.prefill], text=[])
    yield from (Line(note, "dim") for note in [*run.notes, *_method(run)])


def _decode_row(row: DecodeResult, run: BenchRun) -> Row:
    return {
        "Decode": row.kind,
        "Streams": str(row.streams),
        "Each tok/s": speed(row.per_stream_tok_s),
        "Total tok/s": speed(row.total_tok_s),
        "Spread": _spread(row.total_samples),
        "First token ms": f"{row.first_token_ms:,.0f}",
        "Gap ms p50/p99": f"{row.gap_p50_ms:.0f}/{row.gap_p99_ms:.0f}",
        **_beside(row.label, row.total_tok_s, run),
    }


def _speculation_row(row: DecodeResult) -> Row:
    if not (drafts := row.speculation):
        return {}
    return {
        "Drafts": row.kind,
        "Streams": str(row.streams),
        "Step ms": f"{drafts.step_ms:.1f}",
        "Tokens a step": f"{drafts.tokens_per_step:.2f}",
        "Accepted": f"{drafts.acceptance:.0%}",
        "By position": " ".join(f"{share:.0%}" for share in drafts.acceptance_by_position[:SHOWN_POSITIONS]),
    }


def _prefill_row(row: PrefillResult, run: BenchRun) -> Row:
    return {
        "Prefill tokens": f"{row.tokens:,}",
        "Prompts": str(row.prompts) if run.workload.prefill_prompts != (1,) else "",
        "Tok/s": speed(row.tok_s),
        "Spread": _spread(row.samples),
        "First token s": f"{row.first_token_s:,.2f}",
        **_beside(row.label, row.tok_s, run),
        **_memory(row.low_water_gib),
    }


def _spread(samples: Sequence[float]) -> str:
    share = spread(samples)
    return "" if share is None else f"±{share:.1%}"


def _beside(label: str, tok_s: float, run: BenchRun) -> Row:
    def find(references: Sequence[Reference]) -> float:
        return next((reference.tok_s for reference in references if reference.label == label), 0)

    last, published = find(run.last), find(run.published)
    change = Line(f"{tok_s / last - 1:+z.0%}", "warn" if tok_s < NOTABLE_DROP * last else "") if last else ""
    return {"Since last": change, "Published": speed(published) if published else ""}


def _method(run: BenchRun) -> Iterator[str]:
    repeats = max(map(len, run.samples.values()), default=0)
    yield f"Means of {repeats} round{'s' * (repeats != 1)} after a warm-up; the spread is their standard deviation."
    if run.decode:
        yield f"Greedy replies of {run.workload.reply_tokens} tokens, thinking off."
    if run.prefill:
        yield "Prefill on varied, uncached text."
    if last := {reference.source for reference in run.last if reference.label in run.speeds}:
        yield f"The last run is {last.pop()}; `sparkgap compare` tells a change from noise."
    if sources := sorted({reference.source for reference in run.published if reference.label in run.speeds}):
        yield f"Published: {'; '.join(sources)}. Their prompts differ, which alone can move a speed by a third."


def _plots(run: BenchRun) -> Iterator[Plot]:
    kinds = {row.kind: [same for same in run.decode if same.kind == row.kind] for row in run.decode}
    if kinds:
        totals = {k: [Point(r.streams, r.total_tok_s, r.total_samples) for r in rows] for k, rows in kinds.items()}
        yield Plot("Decode in total, tok/s", "streams", totals)
        each = {kind: [Point(row.streams, row.per_stream_tok_s) for row in rows] for kind, rows in kinds.items()}
        yield Plot("Decode for each stream, tok/s", "streams", each)
    if run.prefill:
        curves: dict[str, list[Point]] = {}
        for row in run.prefill:
            name = "prefill" if row.prompts == 1 else f"in {row.prompts} prompts"
            curves.setdefault(name, []).append(Point(row.size, row.tok_s, row.samples))
        yield Plot("Prefill, tok/s", "prompt tokens", curves)
    by_position = {
        kind: [Point(at, 100 * min(share, 1)) for at, share in enumerate(rows[0].speculation.acceptance_by_position, 1)]
        for kind, rows in kinds.items()
        if rows[0].speculation and rows[0].speculation.acceptance_by_position
    }
    if by_position:
        yield Plot("Drafts accepted, %", "position in the draft", by_position)

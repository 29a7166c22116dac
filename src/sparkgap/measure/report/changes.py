"""What the reports of `compare` and `tune` say."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from sparkgap.measure.compare import Change, Comparison, ScoreChange
from sparkgap.measure.report.blocks import Block, Heading, Line, Tone, table
from sparkgap.measure.report.pages import NOTABLE_DROP, Row, speed
from sparkgap.measure.stats import LEAST_DIFFERENCE, Ratio
from sparkgap.measure.tune import Decision, Tuning, spelled

TONES: dict[str, Tone] = {"faster": "good", "better": "good", "kept": "good", "slower": "bad", "worse": "bad"}
EXCERPT_CHARS = 70


def comparison_page(comparison: Comparison) -> Iterator[Block]:
    yield Heading(f"From A, {comparison.before}, to B, {comparison.after}")
    yield from _changed("Setup", comparison.setup)
    if comparison.speeds:
        rows: list[Row] = [
            {
                "Speed": change.label,
                "A tok/s": speed(change.before_tok_s) if change.before_tok_s else "",
                "B tok/s": speed(change.after_tok_s) if change.after_tok_s else "",
                **_ratio(change),
                "Verdict": _toned(change.verdict),
            }
            for change in comparison.speeds
        ]
        yield table(rows, text=["Speed", "Verdict"])
        method = f"With 95% confidence, every interval is right. A change under {LEAST_DIFFERENCE:.0%} is ignored."
        yield Line(method, "dim")
    yield from _changed("Check", comparison.checks)
    yield from _changed("Changed reply", [_where_they_part(change) for change in comparison.replies])
    if comparison.score:
        yield from _score(comparison.score)
    yield from (Line(note, "warn") for note in comparison.notes)
    floors = [change.low / change.ratio for change in comparison.speeds if change.low]
    if comparison.verdict == "no difference" and floors and max(floors) < NOTABLE_DROP:
        yield Line(f"These runs are too noisy to show a loss under {1 - max(floors):.0%}; raise --repeats.", "warn")
    yield Line(f"B against A: {comparison.verdict}.", TONES.get(comparison.verdict, ""))


def _toned(verdict: str) -> Line:
    return Line(verdict, TONES.get(verdict, ""))


def _ratio(ratio: Ratio | None) -> Row:
    interval = f"{ratio.low:.3f} to {ratio.high:.3f}" if ratio and ratio.low and ratio.high else ""
    return {"Ratio": f"{ratio.ratio:.3f}" if ratio else "", "Interval": interval}


def _changed(title: str, changes: Sequence[Change]) -> Iterator[Block]:
    if changes:
        yield table([{title: c.name, "A": c.before, "B": c.after} for c in changes], text=[title, "A", "B"])


def _where_they_part(change: Change) -> Change:
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(change.before, change.after, strict=False))
    start = max(0, len(list(shared)) - 20)
    end = start + EXCERPT_CHARS
    before, after = (
        "…" * (start > 0) + text[start:end] + "…" * (len(text) > end) for text in (change.before, change.after)
    )
    return Change(name=change.name, before=before, after=after)


def _score(score: ScoreChange) -> Iterator[Block]:
    counts = f"Right answers: {score.before} in A, {score.after} in B, of {score.tasks}"
    yield Line(f"{counts}: {score.verdict} (McNemar's p = {score.p_value:.2g}).", TONES.get(score.verdict, ""))
    for title, names in (("Lost", score.lost), ("Gained", score.gained)):
        if names:
            yield Line(f"{title}: {', '.join(names)}")


def tuning_page(tuning: Tuning) -> Iterator[Block]:
    if tuning.decisions:
        yield table([_decision_row(decision) for decision in tuning.decisions], text=["Tried", "Verdict", "Why"])
    if not tuning.finished:
        yield Line(
            "No time is left for another candidate. Run the command again, with enough --minutes, to go on.", "warn"
        )
    if tuning.best == tuning.baseline:
        yield Line(f"Serving with the settings as they were: {spelled(tuning.best)}")
    else:
        yield Line(f"Serving with {spelled(tuning.best)}, {tuning.gain - 1:.0%} faster than before.", "good")


def _decision_row(decision: Decision) -> Row:
    own, control = decision.restart_s, decision.control_restart_s
    return {
        "Tried": spelled({decision.setting: decision.value}),
        **_ratio(decision.ratio),
        "Restart s": "" if own is None or control is None else f"{own:.0f} against {control:.0f}",
        "Verdict": _toned(decision.verdict),
        "Why": decision.reason,
    }

"""What changed between two runs of the same command."""

from collections.abc import Iterator

from sparkgap.core.errors import UsageError
from sparkgap.measure.results import FORMAT, AnyRun, BenchRun, Record, Setup, VerifyRun
from sparkgap.measure.stats import RISK, Ratio, mcnemar, overall, speed_ratio


class SpeedChange(Ratio):
    label: str
    before_tok_s: float | None = None
    after_tok_s: float | None = None


class Change(Record):
    name: str
    before: str
    after: str


class ScoreChange(Record):
    tasks: int
    before: int
    after: int
    lost: tuple[str, ...]
    gained: tuple[str, ...]
    p_value: float

    @property
    def verdict(self) -> str:
        return "no difference" if self.p_value >= RISK else "worse" if self.after < self.before else "better"


class Comparison(Record):
    format: int = FORMAT
    before: str
    after: str
    verdict: str
    setup: tuple[Change, ...]
    speeds: tuple[SpeedChange, ...] = ()
    checks: tuple[Change, ...] = ()
    score: ScoreChange | None = None
    replies: tuple[Change, ...] = ()
    notes: tuple[str, ...] = ()


def compare(before: AnyRun, after: AnyRun) -> Comparison:
    setup = _changes(setup_facts(before.setup), setup_facts(after.setup), missing="-")
    bare = Comparison(before=before.id, after=after.id, verdict="", setup=setup)
    if isinstance(before, BenchRun) and isinstance(after, BenchRun):
        return bare.model_copy(update=_compare_speeds(before, after))
    if isinstance(before, VerifyRun) and isinstance(after, VerifyRun):
        return bare.model_copy(update=_compare_checks(before, after))
    raise UsageError(f"{before.id} and {after.id} come from different commands.", fix="give two runs of one command.")


def setup_facts(setup: Setup) -> dict[str, str]:
    facts = {"model": setup.model, "url": setup.url, "engine": setup.engine, "recipe": setup.recipe}
    facts |= {"image": setup.image, "nodes": ", ".join(setup.nodes)}
    facts |= {f"{name} revision": revision for name, revision in setup.revisions.items()}
    facts |= {f"{host} GPU clock": f"{mhz} MHz" for host, mhz in setup.gpu_clocks_mhz.items()}
    return {name: value for name, value in (facts | setup.settings).items() if value}


def _changes(before: dict[str, str], after: dict[str, str], missing: str | None = None) -> tuple[Change, ...]:
    """Names on one side only are left out, unless `missing` says what to show for them."""
    pairs = ((name, before.get(name, missing), after.get(name, missing)) for name in before | after)
    return tuple(
        Change(name=name, before=old, after=new)
        for name, old, new in pairs
        if old is not None and new is not None and old != new
    )


def _compare_speeds(before: BenchRun, after: BenchRun) -> dict[str, object]:
    shared = [label for label in before.samples if label in after.samples]
    if not shared:
        raise UsageError("The two runs measured nothing in common.", fix="run `sparkgap bench` with the same options.")
    speeds = tuple(_speed_changes(before, after, shared))
    verdicts = {change.verdict for change in speeds}
    moved = " and ".join(sorted(verdicts & {"faster", "slower"}))
    notes = []
    if before.workload.reply_tokens != after.workload.reply_tokens:
        notes.append("The runs asked for replies of different lengths, which changes decode speed by itself.")
    if alone := sorted(set(before.samples) ^ set(after.samples)):
        notes.append(f"Measured in one run only: {'; '.join(alone)}.")
    notes += [f"{run.id}: {warning}" for run in (before, after) for warning in (run.failure, *run.warnings) if warning]
    # With several streams the batch changes the rounding, so only a solo reply should repeat.
    old, new = ({row.label: row.reply for row in run.decode if row.streams == 1} for run in (before, after))
    return {
        "verdict": moved or ("no difference" if "no difference" in verdicts else "too few repeats"),
        "speeds": speeds,
        "replies": _changes(old, new),
        "notes": tuple(notes),
    }


def _speed_changes(before: BenchRun, after: BenchRun, shared: list[str]) -> Iterator[SpeedChange]:
    members = {
        "decode overall": [row.label for row in before.decode if row.label in shared],
        "prefill overall": [row.label for row in before.prefill if row.label in shared],
    }
    summaries = {name: labels for name, labels in members.items() if len(labels) > 1}
    # The risk of a false alarm is for the whole table. The summaries get half of it, which makes them the keenest.
    risk = RISK / 2 if summaries else RISK
    for name, labels in summaries.items():
        old, new = (overall(run.samples[label] for label in labels) for run in (before, after))
        yield SpeedChange(label=name, **dict(speed_ratio(old, new, risk / len(summaries))))
    for label in shared:
        ratio = speed_ratio(before.samples[label], after.samples[label], risk / len(shared))
        yield SpeedChange(
            label=label, before_tok_s=before.speeds[label], after_tok_s=after.speeds[label], **dict(ratio)
        )


def score_change(before: VerifyRun, after: VerifyRun) -> ScoreChange | None:
    now_right = {task.name: task.right for task in after.tasks}
    paired = [task for task in before.tasks if task.name in now_right]
    if not paired:
        return None
    lost = tuple(task.name for task in paired if task.right and not now_right[task.name])
    gained = tuple(task.name for task in paired if not task.right and now_right[task.name])
    solved = sum(task.right for task in paired)
    return ScoreChange(
        tasks=len(paired),
        before=solved,
        after=solved - len(lost) + len(gained),
        lost=lost,
        gained=gained,
        p_value=mcnemar(len(lost), len(gained)),
    )


def _compare_checks(before: VerifyRun, after: VerifyRun) -> dict[str, object]:
    if not {check.name for check in before.checks} & {check.name for check in after.checks}:
        raise UsageError("The two runs have no check in common.", fix="run `sparkgap verify` with the same options.")
    checks = _changes({c.name: c.result for c in before.checks}, {c.name: c.result for c in after.checks})
    score = score_change(before, after)
    moves = {"worse" if change.after == "fail" or change.before == "pass" else "better" for change in checks}
    if score and score.verdict != "no difference":
        moves.add(score.verdict)
    old, new = ({task.name: task.reply for task in run.tasks} for run in (before, after))
    verdict = " and ".join(sorted(moves)) or "no difference"
    return {"verdict": verdict, "checks": checks, "score": score, "replies": _changes(old, new)}

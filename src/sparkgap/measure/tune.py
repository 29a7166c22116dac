"""The search for faster settings: one setting at a time, each candidate between two runs of the control.

A launch takes minutes, so every trial goes into a journal. A resumed search replays it and reaches the same place.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from typing import Literal, Protocol

from sparkgap.core.errors import SparkgapError
from sparkgap.core.store import Format
from sparkgap.measure.compare import score_change
from sparkgap.measure.results import FORMAT, BenchRun, Record, Samples, VerifyRun
from sparkgap.measure.stats import LEAST_DIFFERENCE, Ratio, overall, speed_ratio
from sparkgap.measure.store import read_record, write_record
from sparkgap.measure.verify.soundness import KNOWN_GROUP

Settings = dict[str, str]

# A candidate, the control after it, and the winner's confirmation.
TRIALS_PER_CANDIDATE = 3


class Rig(Protocol):
    """The deployment being tuned. Each method raises SparkgapError when it cannot do its part."""

    def launch(self, settings: Settings) -> None:
        """Return once a server with these settings answers."""

    def bench(self) -> BenchRun: ...

    def verify(self) -> VerifyRun: ...


class Trial(Record):
    settings: Settings
    seconds: float
    launch_s: float | None = None
    speeds: Samples | None = None
    measured: tuple[str, ...] = ()
    verified: VerifyRun | None = None
    error: str = ""


class Journal(Record):
    format: int = FORMAT
    subject: str  # all that must be the same for old trials to count
    baseline: Settings
    trials: tuple[Trial, ...] = ()


class Decision(Record):
    setting: str
    value: str
    verdict: Literal["kept", "slower", "no difference", "wrong", "failed"]
    ratio: Ratio | None = None
    reason: str = ""
    # How long the restart into the candidate took, and the one back into the control. They decide nothing.
    restart_s: float | None = None
    control_restart_s: float | None = None


class Tuning(Record):
    format: int = FORMAT
    baseline: Settings
    best: Settings
    gain: float
    finished: bool
    decisions: tuple[Decision, ...]


def spelled(settings: Settings) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


JOURNAL = Format("an unfinished search", Journal.model_validate)
FRESH = "start anew with --fresh."


def set_aside_path(path: Path, subject: str) -> Path:
    return path.with_stem(f"{path.stem}-{subject.encode().hex()[:16]}")


def open_journal(path: Path, subject: str, running: Settings, say: Callable[[str], None]) -> Journal:
    """The unfinished search, if it was for this subject and nobody has changed the settings since.

    One for another subject is set aside, and comes back when that is asked for again.
    """
    if path.exists() and (other := read_record(path, JOURNAL, FRESH).subject) != subject:
        path.replace(set_aside_path(path, other))
        say("An unfinished search had another recipe, settings or workload. It resumes when you tune those again.")
    with suppress(FileNotFoundError):
        set_aside_path(path, subject).replace(path)
    if path.exists():
        journal = read_record(path, JOURNAL, FRESH)
        if journal.subject == subject and running in (journal.baseline, *(t.settings for t in journal.trials)):
            say(f"Resuming an unfinished search at trial {len(journal.trials) + 1}.")
            return journal
    return Journal(subject=subject, baseline=running)


class Search:
    def __init__(
        self,
        rig: Rig,
        journal: Journal,
        path: Path,
        say: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._rig, self._journal, self._path, self._say, self._clock = rig, journal, path, say, clock
        self._replayed = 0
        self.best = journal.baseline
        self._decisions: list[Decision] = []

    def run(self, space: Mapping[str, Sequence[str]], budget_s: float) -> Tuning:
        """However this ends, Ctrl-C included, a server with verified settings is left running."""
        try:
            finished = self._explore(space, self._clock() + budget_s)
        finally:
            self._settle()
        if finished:
            self._path.unlink(missing_ok=True)
        kept = [decision.ratio.ratio for decision in self._decisions if decision.verdict == "kept" and decision.ratio]
        return Tuning(
            baseline=self._journal.baseline,
            best=self.best,
            gain=math.prod(kept),
            finished=finished,
            decisions=tuple(self._decisions),
        )

    def _explore(self, space: Mapping[str, Sequence[str]], deadline: float) -> bool:
        control = self._trial(self.best, "control", verify=True, required=True)
        for check in control.verified.failures if control.verified else ():
            self._say(f"{check.name} fails already, so no candidate is rejected for it: {check.detail}")
        for name, values in space.items():
            others = [value for value in dict.fromkeys(values) if value != self.best[name]]
            if not others:
                self._say(f"{name}={self.best[name]} is in use already, and there is no other value to try.")
            for value in others:
                if not self._has_time(deadline):
                    return False
                decision, control = self._challenge(control, name, value)
                self._decisions.append(decision)
                self._say(f"{name}={value}: {decision.verdict}" + (f", {decision.reason}" if decision.reason else ""))
        return True

    def _has_time(self, deadline: float) -> bool:
        trials = self._journal.trials
        typical = max(trial.seconds for trial in trials[-TRIALS_PER_CANDIDATE:])
        return self._replayed < len(trials) or self._clock() + TRIALS_PER_CANDIDATE * typical <= deadline

    def _challenge(self, before: Trial, name: str, value: str) -> tuple[Decision, Trial]:
        """The decision on one candidate, and the trial that is the control from here on."""
        settings = self.best | {name: value}
        candidate = self._trial(settings, "candidate")
        if not candidate.speeds:
            return Decision(setting=name, value=value, verdict="failed", reason=candidate.error), before
        after = self._trial(self.best, "control", required=True)
        ratio = _against(candidate, before, after)
        decision = Decision(
            setting=name, value=value, verdict="kept", restart_s=candidate.launch_s, control_restart_s=after.launch_s
        )
        if ratio.verdict != "faster":
            verdict = "slower" if ratio.verdict == "slower" else "no difference"
            return decision.model_copy(update={"verdict": verdict, "ratio": ratio}), after
        # The best of several noisy trials is partly luck, so it has to win again on a launch of its own.
        again = self._trial(settings, "confirmation", verify=True)
        decision = self._confirm(again, before, after, decision)
        if decision.verdict != "kept":
            return decision, after
        self.best = settings
        return decision, again

    def _confirm(self, again: Trial, before: Trial, after: Trial, decision: Decision) -> Decision:
        reference = self._journal.trials[0].verified
        if not (again.verified and reference):
            return decision.model_copy(update={"verdict": "failed", "reason": again.error})
        ratio = _against(again, before, after)
        if reason := regression(reference, again.verified):
            return decision.model_copy(update={"verdict": "wrong", "ratio": ratio, "reason": reason})
        if ratio.verdict != "faster":
            update = {"verdict": "no difference", "ratio": ratio, "reason": "the gain did not repeat"}
            return decision.model_copy(update=update)
        return decision.model_copy(update={"ratio": ratio})

    def _trial(self, settings: Settings, role: str, *, verify: bool = False, required: bool = False) -> Trial:
        trials = self._journal.trials
        if self._replayed >= len(trials) or trials[self._replayed].settings != settings:
            self._say(f"{role}: {spelled(settings)}")
            trial = self._measure(settings, verify)
            if required and trial.error:
                cause = f"Tuning stopped, because the control ({spelled(settings)}) failed."
                fix = "mend that, then tune again to resume. If the server is at fault, `sparkgap verify` says more."
                raise SparkgapError(cause, detail=trial.error, fix=fix)
            self._journal = self._journal.model_copy(update={"trials": (*trials[: self._replayed], trial)})
            write_record(self._path, JOURNAL, self._journal)
        self._replayed += 1
        return self._journal.trials[self._replayed - 1]

    def _measure(self, settings: Settings, verify: bool) -> Trial:
        started = self._clock()
        try:
            self._rig.launch(settings)
            launch_s = round(self._clock() - started, 1)
            run = self._whole_benchmark()
            verified = self._rig.verify() if verify else None
        except SparkgapError as error:
            reason = " ".join(filter(None, [error.cause, error.detail.partition("\n")[0]]))
            return Trial(settings=settings, seconds=self._clock() - started, error=reason)
        return Trial(
            settings=settings,
            seconds=self._clock() - started,
            launch_s=launch_s,
            speeds=tuple(overall(run.samples.values())),
            measured=tuple(run.samples),
            verified=verified,
        )

    def _whole_benchmark(self) -> BenchRun:
        """A mean over other results would be no comparison: losing the prefill alone would move it severalfold."""
        run, trials = self._rig.bench(), self._journal.trials
        if run.failure:
            raise SparkgapError(run.failure)
        if not run.samples or (trials and tuple(run.samples) != trials[0].measured):
            raise SparkgapError("It could not run the whole workload.", detail=" ".join(run.notes))
        return run

    def _settle(self) -> None:
        self._say(f"leaving the server on {spelled(self.best)}")
        if self.best != self._journal.baseline:
            with suppress(SparkgapError):
                return self._rig.launch(self.best)
            self._say(f"that did not start; going back to {spelled(self._journal.baseline)}")
            self.best, self._decisions = self._journal.baseline, [d for d in self._decisions if d.verdict != "kept"]
        self._rig.launch(self.best)


def _against(candidate: Trial, before: Trial, after: Trial) -> Ratio:
    """The two controls are separate launches, so pooling them puts the noise between launches in the interval."""
    speeds, controls = candidate.speeds or (), [before.speeds or (), after.speeds or ()]
    ratio = speed_ratio([*controls[0], *controls[1]], speeds)
    clears_both = geometric_mean(speeds) > (1 + LEAST_DIFFERENCE) * max(map(geometric_mean, controls))
    return (
        ratio.model_copy(update={"verdict": "no difference"})
        if ratio.verdict == "faster" and not clears_both
        else ratio
    )


def regression(reference: VerifyRun, run: VerifyRun) -> str:
    """What the settings broke; empty if nothing. What failed before is not held against them."""
    was = {check.name: check.result for check in reference.checks}
    for check in run.checks:
        newly_failed = check.result == "fail" and was.get(check.name) != "fail"
        if newly_failed or (was.get(check.name) == "pass" and check.result == "skip" and check.cause != "untested"):
            return f"{check.name}: {check.detail}"
    known = {task.name for task in reference.tasks if task.group == KNOWN_GROUP}
    score = score_change(reference, run)
    if score and (lost := [name for name in score.lost if name in known]):
        return f"no longer answers: {lost[0]}"
    if score and score.verdict == "worse":
        return f"solves {score.after} of {score.tasks} tasks, down from {score.before}"
    return ""

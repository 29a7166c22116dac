"""`tune`."""

import contextlib
import hashlib
import json
import os
import signal
from collections.abc import Iterator
from typing import Annotated

import filelock
import typer

from sparkgap.cli import measure_options, options
from sparkgap.cli.terminal import TerminalUi
from sparkgap.config.settings import config_path, save
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.core.text import suggest
from sparkgap.deploy.rig import DeploymentRig
from sparkgap.measure.bench.workloads import QUICK, TUNING, adjusted
from sparkgap.measure.report.changes import tuning_page
from sparkgap.measure.tune import Search, Tuning, open_journal
from sparkgap.measure.verify.catalog import select
from sparkgap.plan.launch import Plan
from sparkgap.recipes.words import render
from sparkgap.state.deployment import Deployment
from sparkgap.state.status import serving

TRY_HELP = "Tune only this setting, with the recipe's candidates or with these; may be repeated"


def tune(
    wanted: Annotated[list[str] | None, typer.Option("--try", metavar="NAME[=A,B]", help=TRY_HELP)] = None,
    minutes: Annotated[float, typer.Option(min=0, help="Start no candidate that would end later than this")] = 180,
    fresh: Annotated[bool, typer.Option("--fresh", help="Forget an unfinished search")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Use the quick benchmark, and skip the scored tasks")] = False,
    kinds: measure_options.Kinds = None,
    streams: measure_options.Streams = None,
    prefill: measure_options.Prefill = None,
    tokens: measure_options.Tokens = None,
    repeats: measure_options.Repeats = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Search the running recipe's tunable settings, and keep those that are faster and still right."""
    workload = adjusted(QUICK if quick else TUNING, kinds, streams, prefill, tokens, repeats)
    if workload.repeats < 2:
        raise UsageError("One round cannot tell a gain from noise.", fix="give --repeats 2 or more.")
    deployment = Deployment()
    plan, _ = serving(deployment)
    space = _space(plan, wanted or [])
    if not TerminalUi(yes=yes).confirm(
        f"Tuning restarts {plan.name} many times, for up to {minutes:g} minutes. Go on?"
    ):
        raise SparkgapError("Tuning restarts the server many times.", fix="add --yes when nobody needs it.")
    checks = select(quick=True) + ([] if quick else select(only=["tasks"]))
    rig = DeploymentRig(deployment, plan, workload.model_copy(update={"enough_s": None}), checks, TerminalUi(yes=True))
    with _only_one_search(deployment), _ends_tidily():
        tuning = _search(rig, space, 60 * minutes, fresh)
    measure_options.Output(as_json).emit(tuning.model_dump(mode="json"), list(tuning_page(tuning)))


def _space(plan: Plan, wanted: list[str]) -> dict[str, list[str]]:
    """Each setting's candidates, spelled as the recipe's own values are."""
    declared, space = plan.recipe.all_settings, {}
    tunable = [name for name, setting in declared.items() if setting.tune]
    if not tunable:
        raise SparkgapError(f"{plan.name} marks no setting as tunable.", fix="give one `tune = [...]` in the recipe.")
    for name, _, given in (text.partition("=") for text in wanted or tunable):
        if name not in tunable:
            raise UsageError(f"--try: `{name}` is not tunable in {plan.name}.", fix=suggest(name, tunable))
        setting = declared[name]
        try:
            space[name] = [render(setting.parse(value)) for value in (given.split(",") if given else setting.tune)]
        except ValueError as error:
            raise UsageError(f"--try: `{name}` cannot be {given}.", fix=f"{error}.") from None
    return space


def _search(rig: DeploymentRig, space: dict[str, list[str]], budget_s: float, fresh: bool) -> Tuning:
    plan, deployment, path = rig.plan, rig.deployment, rig.deployment.folder / "tune.json"
    if fresh:
        path.unlink(missing_ok=True)
    fixed = {name: value for name, value in plan.settings.items() if name not in space}
    facts = [
        plan.recipe.model_dump(by_alias=True),
        plan.revision,
        fixed,
        space,
        rig.workload.model_dump(),
        len(rig.checks),
    ]
    subject = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    journal = open_journal(path, subject, {name: render(plan.settings[name]) for name in space})
    if journal.trials:
        rig.ui.note(f"Resuming an unfinished search at trial {len(journal.trials) + 1}.")
    search, earlier = Search(rig, journal, path, rig.ui.note), deployment.plans_that_worked()
    try:
        return search.run(space, budget_s)
    finally:
        # `rollback` must lead to a launch from before the search, never to a rejected candidate.
        for newest in deployment.plans_that_worked()[:1]:
            deployment.remember_working(newest, earlier)
        declared = plan.recipe.all_settings
        if won := {
            name: declared[name].parse(text) for name, text in search.best.items() if text != journal.baseline[name]
        }:
            save(won, recipe=plan.name)
            rig.ui.note(f"Saved {', '.join(won)} for {plan.name} in {config_path()}")


@contextlib.contextmanager
def _only_one_search(deployment: Deployment) -> Iterator[None]:
    try:
        held = filelock.FileLock(deployment.folder / "tune.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise SparkgapError("Another `sparkgap tune` is running.", fix="wait for it, or stop it with Ctrl-C.") from None
    with held:
        yield


@contextlib.contextmanager
def _ends_tidily() -> Iterator[None]:
    """A kill or a dropped SSH session acts as Ctrl-C, after which the search still restores a working server."""

    def interrupt(number: int, _: object) -> None:
        for ending in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(ending, lambda *_: None)
        if number == signal.SIGHUP:
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the search goes on
        signal.signal(signal.SIGHUP, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        raise SparkgapError("Tuning was interrupted.", fix="run the same command to go on from here.") from None

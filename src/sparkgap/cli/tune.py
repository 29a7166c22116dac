"""`tune`."""

from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.cli.results import show_report
from sparkgap.cli.terminal import TerminalUi
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.deploy.tuning import DeploymentRig, candidates, search
from sparkgap.measure.bench.workloads import QUICK, TUNING, adjusted
from sparkgap.measure.report.changes import tuning_page
from sparkgap.measure.report.files import ReportFiles
from sparkgap.measure.verify.catalog import select
from sparkgap.state.deployment import Deployment
from sparkgap.state.status import serving

TRY_HELP = "Tune only this setting of the recipe, with its candidates or with these values; may be repeated"


def tune(
    wanted: Annotated[list[str] | None, typer.Option("--try", metavar="NAME[=A,B]", help=TRY_HELP)] = None,
    minutes: Annotated[float, typer.Option(min=0, help="Start no candidate that would end later than this")] = 180,
    fresh: Annotated[bool, typer.Option("--fresh", help="Forget an unfinished search")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Use the quick benchmark, and skip the scored tasks")] = False,
    kinds: options.Kinds = None,
    streams: options.Streams = None,
    prefill: options.Prefill = None,
    prompts: options.Prompts = None,
    tokens: options.Tokens = None,
    repeats: options.Repeats = None,
    name: options.Name = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Search the running recipe's tunable settings, and keep those that are faster and still right."""
    base = QUICK if quick else TUNING
    workload = adjusted(
        base, kinds=kinds, streams=streams, prefill=prefill, prompts=prompts, tokens=tokens, repeats=repeats
    )
    if workload.repeats < 2:
        raise UsageError("One round cannot tell a gain from noise.", fix="give --repeats 2 or more.")
    deployment = Deployment.find(name)
    plan, _ = serving(deployment)
    space = candidates(plan, wanted or [])
    question = f"Tuning restarts {plan.name} many times, for up to {minutes:g} minutes. Go on?"
    if not TerminalUi(yes=yes).confirm(question):
        raise SparkgapError(
            "Tuning restarts the server many times.", fix="add --yes, at a time when nobody needs the server."
        )
    checks = select(quick=True) + ([] if quick else select(only=["tasks"]))
    rig = DeploymentRig(deployment, plan, workload.model_copy(update={"enough_s": None}), checks, TerminalUi(yes=True))
    tuning = search(rig, space, 60 * minutes, fresh)
    show_report(tuning.model_dump(mode="json"), list(tuning_page(tuning)), as_json, ReportFiles())

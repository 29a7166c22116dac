"""What a rehearsal means for the user: `up`'s offer of one, and the offer to save the settings that worked."""

import shlex
from dataclasses import replace

from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.core.ui import Ui
from sparkgap.core.value import gib
from sparkgap.deploy.assess import Assessment, assess
from sparkgap.deploy.rehearsal.outcome import Rehearsal, assignments
from sparkgap.plan.jobs import Download
from sparkgap.state.deployment import Deployment

OFFER_OVER_BYTES = 50 * 10**9
BEGUN_FROM_BYTES = 10**8  # more than another program's look at the configuration and the tokenizer leaves
UNSURE = "The cause may lie in the small model, and not in the launch."
CERTAIN = "The real launch would meet this too. If you know that it would not, `up --no-rehearse` leaves out this test."


def first_download_bytes(found: Assessment) -> int:
    """The size of the launch's download if that is large and has not begun; else 0."""
    jobs = [job for job in found.jobs if isinstance(job, Download) and job.node == 0 and job.size]
    size = sum(job.size for job in jobs)
    whole = sum(file.size for job in jobs for file in found.survey.sources[job.source].files)
    return size if size > OFFER_OVER_BYTES and whole - size < BEGUN_FROM_BYTES else 0


async def before_download(found: Assessment, deployment: Deployment, ui: Ui, *, asked: bool) -> Assessment:
    """Returns the launch to go on with. Raises if a rehearsal shows that it would fail."""
    if not (asked or _is_accepted(found, ui)):
        return found
    from sparkgap.deploy.rehearsal.run import rehearse_assessed  # slow to import

    done, spec = await rehearse_assessed(found, deployment, ui, agreed=True), found.survey.with_settings({})
    ui.note(f"\n{done.as_text()}\n")
    if done.failure and not done.failure.certain:
        ui.note(str(done.failure.error))
    if done.failure and not done.failure.certain and ui.confirm(f"{UNSURE} Go on as it is?", unattended=True):
        cure = f" If the real start fails so too, add --set {assignments(done.settings, ' --set ')}."
        ui.note(f"Warning: the launch goes on unchanged. {UNSURE}{cure if done.is_cured else ''}")
    elif done.failure:
        if not offer_to_save(done, spec, ui):
            raise as_error(done, spec)
        request = spec.request.without([name for name in done.settings if name in spec.request.overrides])
        spec = replace(spec.with_settings(done.settings), request=request, saved=(*spec.saved, *done.settings))
    return await assess(spec, deployment, found.nodes, "launch")


def _is_accepted(found: Assessment, ui: Ui) -> bool:
    if not (size := first_download_bytes(found)):
        return False
    ui.note(f"A rehearsal tries these nodes and the engine in some minutes, before {gib(size)} are downloaded.")
    if not (accepted := ui.confirm("Rehearse first?", on_enter=True)):
        ui.note("Going on without one; `sparkgap check --rehearse` runs it.")
    return accepted


def offer_to_save(done: Rehearsal, spec: LaunchSpec, ui: Ui) -> bool:
    """Returns whether settings have cured the failure, and are saved now."""
    if not (done.is_cured and ui.confirm(f"Save {assignments(done.settings)} for {spec.name}?")):
        return False
    from sparkgap.config.saving import save  # slow to import

    save(done.settings, spec.name)
    undo = _config("unset", " ".join(done.settings), spec)
    ui.note(f"Saved {assignments(done.settings)} for {spec.name}. {undo} undoes that.")
    if hidden := [name for name in done.settings if name in spec.request.overrides]:
        ui.note(f"From now on leave out your own {', '.join(hidden)}, which would go before the saved value.")
    return True


def as_error(done: Rehearsal, spec: LaunchSpec) -> SparkgapError:
    """The failure of the launch as it was asked for."""
    assert done.failure
    error, note = done.failure.error, CERTAIN if done.failure.certain else UNSURE
    verdict, fix = "The rehearsal failed.", error.fix
    if done.is_cured:
        cure = assignments(done.settings)
        verdict = f"The launch fails the rehearsal as it is, but not with {cure}."
        own = ", ".join(name for name in done.settings if name in spec.request.overrides)
        fix = f"run {_config('set', cure, spec)}" + (f", and leave out your own {own}." if own else ".")
    return SparkgapError(f"{verdict} {error.cause}", detail=f"{error.detail}\n{note}".lstrip(), fix=fix)


def _config(verb: str, words: str, spec: LaunchSpec) -> str:
    return f"`sparkgap config {verb} {words} --recipe {shlex.quote(spec.request.recipe)}`"

"""Reads the checkpoint's headers for the other rules, and reports it if they cannot be had."""

from sparkgap.checkpoint.contents import Contents
from sparkgap.checkpoint.reading import read_contents
from sparkgap.checks.report import CheckReport, apply_waivers
from sparkgap.checks.rules.registry import declare
from sparkgap.core.errors import Gated, SparkgapError
from sparkgap.core.finding import Finding
from sparkgap.plan.survey import Survey

MODEL_GATED = declare("model-gated", waiver_helps=False)


async def read(survey: Survey, dry: bool) -> tuple[Contents, CheckReport]:
    if not (checkpoint := survey.model) or not checkpoint.files:
        return Contents(), CheckReport()
    try:
        contents = await read_contents(checkpoint, dry=dry)
    except Gated as error:
        return Contents(), apply_waivers(survey, [Finding.of(MODEL_GATED, error)])
    except SparkgapError as error:
        return Contents(), CheckReport(unchecked=[f"the headers of {checkpoint.model}: {error.cause}"])
    reason = "a file cannot be read." if contents.faults else "the model has no safetensors at the top of its folder."
    return contents, CheckReport(unchecked=[] if contents.complete else [f"the memory plan: {reason}"])

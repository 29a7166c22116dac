"""The mods that run in a rank's own container, before the engine."""

import shlex

from sparkgap.core.errors import SparkgapError
from sparkgap.plan.survey import Survey
from sparkgap.recipes.mod import Mod
from sparkgap.recipes.placeholders import fill
from sparkgap.recipes.setting import Scalar


def staging_folder(mod: Mod) -> str:
    """Returns what stands before `dest` in the image. A mod that runs at the start gets its files only in its turn."""
    return f"/opt/sparkgap-mods/{mod.content[:12]}" if mod.at_start else ""


def before_engine(survey: Survey, rank: int, values: dict[str, Scalar]) -> list[str]:
    """Returns the words to put before the engine's: the container's bash, which runs those mods and then becomes it."""
    if rank and survey.pulls_image(rank) and survey.image_name != survey.recipe.docker_image:
        cause = f"The mods are applied on the head, and {survey.nodes[rank].host} has another kind of processor."
        raise SparkgapError(cause, fix="use nodes of one kind, or launch without the mods: --set waive=mod.")
    role = "worker" if rank else "head" if len(survey.nodes) > 1 else "solo"
    values = values | {
        "ROLE": role,
        "IS_HEAD": int(rank == 0),
        "REVISION": survey.model.revision if survey.model else "",
    }
    lines = [_start_line(mod, values) for mod in survey.mods if mod.at_start]
    script = "\n".join(["mkdir -p /root/.cache/runtime", *lines, 'exec "$@"'])
    return ["bash", "-c", script, "sparkgap"] if lines else []


def _start_line(mod: Mod, values: dict[str, Scalar]) -> str:
    variables = [f"{name}={fill(value, values)}" for name, value in mod.env.items()]
    commands = [["cp", "-R", f"{staging_folder(mod)}/.", "/"]] if mod.source else []
    commands += [["env", *variables, "bash", "-c", fill(mod.command, values)]] if mod.command else []
    failure = shlex.quote(f"sparkgap: a mod failed: {mod.name}")
    return f"{' && '.join(map(shlex.join, commands))} || {{ echo {failure} >&2; exit 1; }}"

"""Has a node make one product."""

from importlib import metadata
from typing import Any

from sparkgap.cluster.node import Node
from sparkgap.core.progress import ProgressTask
from sparkgap.plan.derived import PLUGIN_SOURCE, DerivedFolder, plugin_files
from sparkgap.plan.launch import Plan
from sparkgap.plan.planner import mountable
from sparkgap.plan.survey import Survey
from sparkgap.recipes.placeholders import fill
from sparkgap.recipes.preparation import MODEL, OVERLAID, OVERLAY, Input, Step


async def make(
    survey: Survey, plan: Plan, derived: DerivedFolder, rank: int, node: Node, shown: ProgressTask, image: str
) -> None:
    arguments: dict[str, Any]
    if isinstance(derived.how, Step):
        call, arguments = "run_step", _step(survey, plan, derived, derived.how, rank, node.rank) | {"image": image}
    elif isinstance(derived.how, Input):
        call, arguments = "fetch", {"url": derived.how.url, "name": derived.how.file_name, "sha256": derived.how.sha256}
    elif derived.name == OVERLAID:
        call, arguments = "apply_overlay", _overlay(survey, node.rank)
    else:
        call, arguments = "gather", _plugin()
    folder = survey.folder(derived.name, rank, node.rank)
    await node.call(call, timeout_s=None, on_progress=shown.say, folder=folder, **arguments)


def _step(survey: Survey, plan: Plan, derived: DerivedFolder, step: Step, rank: int, node: int) -> dict[str, Any]:
    values = survey.settings | {"rank": rank, "nodes": len(survey.nodes)} | survey.placeholders(rank, node)
    sources = survey.nodes[node].sources
    filled = {
        # No names stand for all that a product has.
        "start_from": [
            (survey.folder(name, rank, node), [file.name for file in sources[name].files] if name in sources else [])
            for name in derived.links_into
        ],
        "run": [[fill(word, values) for word in command] for command in step.run],
        "env": {name: fill(text, values) for name, text in step.env.items()},
        "makes": [fill(pattern, values) for pattern in step.makes],
        "reads": [survey.folder(name, rank, node) for name in derived.needs],
    }
    container = {
        "runtime": survey.nodes[node].facts.runtime,
        "image": plan.ranks[node].local_image,
        "mounts": mountable(survey.mounts(derived.needs, rank, node)),
    }
    return {"title": derived.title, "step": filled, "container": container}


def _overlay(survey: Survey, node: int) -> dict[str, Any]:
    model, overlay = (survey.nodes[node].sources[name] for name in (MODEL, OVERLAY))
    return {
        "model": model.folder,
        "names": [file.name for file in model.files],
        "overlay": f"{overlay.folder}/{overlay.files[0].name}",
        "whole": node == 0,
    }


def _plugin() -> dict[str, Any]:
    """The package, and the little metadata by which vLLM finds its entry point once the folder is on PYTHONPATH."""
    version = metadata.version("sparkgap")
    about = f"sparkgap_vllm-{version}.dist-info"
    return {
        "source": str(PLUGIN_SOURCE.parent),
        "names": [str(path.relative_to(PLUGIN_SOURCE.parent)) for path in plugin_files()],
        "texts": {
            f"{about}/METADATA": f"Metadata-Version: 2.1\nName: sparkgap_vllm\nVersion: {version}\n",
            f"{about}/entry_points.txt": "[vllm.general_plugins]\nsparkgap = sparkgap_vllm:register\n",
        },
    }

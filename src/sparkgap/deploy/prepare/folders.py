"""Has a node make one product."""

from importlib import metadata
from typing import Any

from sparkgap.cluster.node import Node
from sparkgap.core.progress import Step as Shown
from sparkgap.plan.derived import PLUGIN_SOURCE, Product, plugin_files
from sparkgap.plan.launch import Plan
from sparkgap.plan.planner import mountable
from sparkgap.plan.survey import Survey
from sparkgap.recipes.placeholders import fill
from sparkgap.recipes.preparation import MODEL, OVERLAID, OVERLAY, Input, Step


async def make(survey: Survey, plan: Plan, product: Product, rank: int, node: Node, shown: Shown, image: str) -> None:
    arguments: dict[str, Any]
    if isinstance(product.how, Step):
        call, arguments = "run_step", _step(survey, plan, product, product.how, rank, node.rank) | {"image": image}
    elif isinstance(product.how, Input):
        call, arguments = "fetch", {"url": product.how.url, "name": product.how.file_name, "sha256": product.how.sha256}
    elif product.name == OVERLAID:
        call, arguments = "apply_overlay", _overlay(survey, node.rank)
    else:
        call, arguments = "gather", _plugin()
    folder = survey.folder(product.name, rank, node.rank)
    await node.call(call, timeout_s=None, on_progress=shown.say, folder=folder, **arguments)


def _step(survey: Survey, plan: Plan, product: Product, step: Step, rank: int, node: int) -> dict[str, Any]:
    values = survey.settings | {"rank": rank, "nodes": len(survey.sites)} | survey.placeholders(rank, node)
    holdings = survey.sites[node].holdings
    filled = {
        # No names stand for all that a product has.
        "start_from": [
            (survey.folder(name, rank, node), [file.name for file in holdings[name].files] if name in holdings else [])
            for name in product.links_into
        ],
        "run": [[fill(word, values) for word in command] for command in step.run],
        "env": {name: fill(text, values) for name, text in step.env.items()},
        "makes": [fill(pattern, values) for pattern in step.makes],
        "reads": [survey.folder(name, rank, node) for name in product.needs],
    }
    container = {
        "runtime": survey.sites[node].facts.runtime,
        "image": plan.ranks[node].local_image,
        "mounts": mountable(survey.mounts(product.needs, rank, node)),
    }
    return {"title": product.title, "step": filled, "container": container}


def _overlay(survey: Survey, node: int) -> dict[str, Any]:
    model, overlay = (survey.sites[node].holdings[name] for name in (MODEL, OVERLAY))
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

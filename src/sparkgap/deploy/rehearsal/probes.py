"""The steps that need no model. Each returns what it saw, or raises Skipped or the fault."""

from sparkgap.checks.rules import deep
from sparkgap.cluster.node import Node
from sparkgap.core.errors import Skipped, SparkgapError
from sparkgap.core.finding import Finding
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.core.ui import Ui
from sparkgap.deploy.assess import Assessment
from sparkgap.engines import ENGINES
from sparkgap.node import gauges
from sparkgap.plan.container import gpu_options

ONE_NODE = "The launch has one node."


async def link(found: Assessment) -> str:
    """Sends data both ways over each rail in use, and between the addresses at which the ranks meet."""
    fabric, nodes = found.survey.fabric, found.nodes
    if len(nodes) == 1:
        raise Skipped(ONE_NODE)
    ends = [ports.interface for ports in fabric.ports_by_rank]
    links = [((0, rank), [ends[0], ends[rank]]) for rank in range(1, len(nodes))]
    links += [each for pair, rail in fabric.rails if (each := ((pair[0], pair[1]), list(rail))) not in links]
    seen = []
    for (first, second), pair in links:
        if (figure := await deep.link_speed((nodes[first], nodes[second]), pair)).severity != "info":
            raise figure.as_error()
        seen.append(figure.message)
    return " ".join(seen)


async def gpu(found: Assessment) -> str:
    if not all(node.facts.gpus for node in found.survey.nodes):
        raise Skipped("There is no GPU.")
    if not found.survey.recipe.docker_image:
        raise Skipped("The engine runs in no container.")

    async def listed(node: Node) -> str:
        facts, image = found.survey.nodes[node.rank].facts, found.plan.ranks[node.rank].local_image or ""
        works, text = await node.run(gauges.gpus_in_image, facts.runtime, image, gpu_options(facts))
        if works and text:
            return text.splitlines()[0]
        if "nvidia-smi" in text and "not found" in text:
            raise Skipped("The image does not get nvidia-smi.")
        fix = f"install NVIDIA's Container Toolkit there, and set it up for {facts.runtime}."
        raise SparkgapError(f"{node.name}: a container of the image does not get the GPU.", detail=text[-600:], fix=fix)

    return f"The image sees {' and '.join(dict.fromkeys(await gather_or_cancel(map(listed, found.nodes))))}."


async def collectives(found: Assessment, port: int, ui: Ui) -> str:
    if len(found.nodes) == 1:
        raise Skipped(ONE_NODE)
    answers = await deep.all_reduce(found.survey, found.plan, found.nodes, port)
    if any("python3" in each.why_not and "not found" in each.why_not for each in answers):
        raise Skipped("The image has no Python.")
    outcomes = list(deep.collective_outcomes(found.survey, [node.name for node in found.nodes], answers))
    if not isinstance(first := outcomes[0], Finding):
        raise Skipped("The engine's Python has no PyTorch.")
    if any(each.why_not for each in answers):
        fix = "check the cable, both ends' MTU and the firewall; `sparkgap init` shows the links."
        raise SparkgapError(
            "The ranks could not add up their numbers in an all-reduce.", detail=first.evidence, fix=fix
        )
    for slow in (each for each in outcomes if isinstance(each, Finding) and each.severity == "warning"):
        ui.note(f"Warning: {slow.as_error()}")
    return first.message


def is_stock(found: Assessment) -> bool:
    """Whether the engine uses the NCCL that `collectives` tries, and none that the recipe mounts or preloads."""
    mounts = any(word.startswith(("-v", "--volume", "--mount")) for word in found.survey.recipe.container_options)
    preloads = any(name.startswith("LD_") or name.endswith("_SO_PATH") for name in found.plan.ranks[0].env)
    is_torch = ENGINES[found.survey.recipe.engine].splits_weights
    return is_torch and not (mounts or preloads or any(mod.at_start for mod in found.survey.mods))

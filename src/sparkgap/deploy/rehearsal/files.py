"""Makes the small model's folder on the head, and says what a rehearsal has to remove again.

What it fetches never enters the hub cache, where another program could take it for the model.
"""

import json
import shutil
import struct
from pathlib import Path

from sparkgap.checkpoint import hub
from sparkgap.checkpoint.contents import CONFIG, INDEX
from sparkgap.checkpoint.files import Checkpoint
from sparkgap.checkpoint.shape import Shape
from sparkgap.checks.rules.stack import search_paths
from sparkgap.cluster.node import Node
from sparkgap.core.rpc import Listener
from sparkgap.core.ui import Ui
from sparkgap.deploy.rehearsal.small import FOLDER, SmallModel
from sparkgap.node import derived, files, steps
from sparkgap.node.stack_scan import interpreter
from sparkgap.plan.container import mountable
from sparkgap.plan.survey import Survey
from sparkgap.recipes.preparation import MODEL, PLUGIN

GENERATOR = "sparkgap_vllm.synthetic.fill"
VALUES_PER_SCALE = 32


async def make(small: SmallModel, head: Node, ui: Ui) -> int:
    """Makes the folder, unless an earlier try has. Returns the bytes that it takes of the real model's files."""
    if not derived.made({small.folder: ""}):
        description = Path(small.folder).with_name(".description")
        for subfolder, source in small.files.items():
            await _fetch(source, description / subfolder, small, ui)
        (description / CONFIG).write_text(json.dumps(small.config, indent=2))
        if not small.generated:
            _write_blank_engram(description, Shape(small.config))
        with ui.step("Make the small model") as task:
            await head.follow(task.say, steps.run, _step(small, str(description)), "")
    return sum(file.size for source in small.files.values() for file in source.files)


async def _fetch(source: Checkpoint, target: Path, small: SmallModel, ui: Ui) -> None:
    folder = source.snapshot(small.real.survey.nodes[0].facts.hub_cache) if source.on_hub else source.model
    if is_fetched := source.on_hub and bool(files.missing(folder, source.files)):
        folder = source.snapshot(str(Path(small.folder).with_name(".hub")))
        with ui.step(f"Fetch the configuration and tokenizer of {source.model}") as task:
            listeners: dict[str, Listener] = dict.fromkeys(("bytes", "began", "finished"), lambda _: None)
            await hub.download(source, source.files, folder, listeners | {"waiting": task.say})
    for file in source.files:
        (target / file.name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(folder, file.name), target / file.name)
        if is_fetched:
            files.unmark_verified(Path(folder, file.name))


def _write_blank_engram(folder: Path, shape: Shape) -> None:
    """An engine that keeps Engram's tables on disk reads them from the checkpoint, even with dummy weights."""
    header, end, width = {}, 0, shape.number("engram_head_dim")
    layers, heights = (shape.text.get(key) or [] for key in ("engram_layer_ids", "engram_num_embeddings"))
    for layer, rows in zip(layers, heights, strict=False):
        for part, dtype, columns in (("weight", "F8_E4M3", width), ("scale", "F8_E8M0", width // VALUES_PER_SCALE)):
            start, end = end, end + rows * columns
            header[f"layers.{layer}.engram.embed.{part}"] = {
                "dtype": dtype,
                "shape": [rows, columns],
                "data_offsets": [start, end],
            }
    if header and shape.is_v41:
        text, name = json.dumps(header).encode().ljust(4096 - 8), "model-00001-of-00001.safetensors"
        with (folder / name).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)  # The tables are a hole, which reads as zeros.
        (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(header, name)}))


def _step(small: SmallModel, description: str) -> steps.StepSpec:
    """The generator needs PyTorch, so it runs where the engine does."""
    survey, rank = small.real.survey, small.real.plan.ranks[0]
    paths = search_paths(rank)
    python = "python3" if rank.container else interpreter(shutil.which(rank.argv[0], path=paths.get("PATH")), paths)
    return steps.StepSpec(
        folder=small.folder,
        title="Make the small model",
        start_from=[(description, [])],
        run=[[python, "-m", GENERATOR, "."]] if small.generated else [],
        env=paths,
        makes=[],
        reads=[],
        runtime=survey.nodes[0].facts.runtime,
        image=rank.local_image or "",
        mounts=mountable(survey.mounts([PLUGIN] if small.generated else [], 0, 0)),
    )


def leftovers(real: Survey, small: Survey) -> set[tuple[int, str]]:
    """By node, the folders of the small launch that the real one has no use for."""
    found = set()
    for node, surveyed in enumerate(small.nodes):
        copy = small.sources[MODEL].copy_folder(surveyed.facts.cache_folder)
        found |= {(node, str(Path(copy).parent)), (node, f"{small.kv_folder(node)}-{FOLDER}")}
        for rank in [node] if node else range(len(small.nodes)):
            own = (
                name for name, each in small.derived_folders[rank].items() if each != real.derived_folders[rank][name]
            )
            found |= {(node, small.folder(name, rank, node)) for name in own}
    return found

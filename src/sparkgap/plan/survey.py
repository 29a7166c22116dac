"""The Survey: all that was read for a launch, and the names of its image and folders on each node."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

from sparkgap.checkpoint.files import Checkpoint
from sparkgap.cluster import fabric
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.node.facts import Facts
from sparkgap.node.files import SourceFiles
from sparkgap.node.runs import KV_FOLDER
from sparkgap.plan.derived import DerivedFolder, derived_folders, digest, resolve_overlay
from sparkgap.plan.launch import Plan
from sparkgap.recipes.common import DEFAULT_NAME
from sparkgap.recipes.preparation import MODEL, OVERLAID


@dataclass(frozen=True)
class NodeSurvey:
    """One node as it was found."""

    host: str
    facts: Facts
    sources: Mapping[str, SourceFiles] = field(default_factory=dict)
    made: Set[str] = frozenset()  # the derived folders that are finished here

    @property
    def is_spark(self) -> bool:
        """Several makers sell the machine, so it is known by its GPU."""
        return any("GB10" in name for name in self.facts.gpus)


@dataclass(frozen=True)
class Neighbour:
    """Another deployment of this head, whose ranks run or are about to."""

    name: str
    owner: str
    plan: Plan
    ready: bool  # whether it has taken its memory

    @property
    def rank_bytes(self) -> int:
        """What it will take of each of its nodes: by its memory plan, or else by what it asks to have available."""
        common = self.plan.common
        return self.plan.node_bytes or max(0, int((common.min_avail_gib - common.memguard_gib) * 2**30))


@dataclass(frozen=True)
class Survey(LaunchSpec):
    """A LaunchSpec, with everything that was read for it."""

    owner: str
    sources: dict[str, Checkpoint]  # the model, the overlay and the hub inputs, by name
    nodes: list[NodeSurvey]
    unlisted: dict[str, SparkgapError]  # why a dry run could not list a hub repository's files, by its id
    deployment: str = DEFAULT_NAME
    neighbours: Sequence[Neighbour] = ()

    @property
    def model(self) -> Checkpoint | None:
        return self.sources.get(MODEL)

    @cached_property
    def fabric(self) -> fabric.Fabric:
        return fabric.derive([node.facts for node in self.nodes], self.common.fabric, self.common.max_rails)

    @cached_property
    def derived_folders(self) -> list[dict[str, DerivedFolder]]:
        """Each rank's derived folders, by name."""
        return [derived_folders(self.recipe, self.settings, self.sources, rank) for rank in range(len(self.nodes))]

    def pulls_image(self, node: int) -> bool:
        """Tells whether the node gets the image by itself. The head's is of no use to another kind of processor."""
        return node == 0 or self.nodes[node].facts.machine != self.nodes[0].facts.machine

    def image(self, node: int) -> tuple[str, bool]:
        """Returns the name by which the node runs the recipe's image, and whether it has that image."""
        reference, images = self.image_name, self.nodes[node].facts.images
        if self.pulls_image(node) or ("@" in reference and reference in images):
            return reference, reference in images
        wanted = self.nodes[0].facts.images.get(reference)
        same = [name for name, image in images.items() if wanted and image.fingerprint == wanted.fingerprint]
        name = reference if reference in same else image_alias(reference)
        return name, name in same

    def kv_folder(self, node: int) -> str:
        """Returns where an engine may keep its KV cache on that node."""
        return f"{self.nodes[node].facts.cache_folder}/{KV_FOLDER}"

    def folder(self, name: str, rank: int, node: int) -> str:
        """Returns where a node keeps a source, or that rank's derived folder."""
        if not (derived := self.derived_folders[rank].get(name)):
            return self.nodes[node].sources[name].folder
        some_shards = self.recipe.worker_shards if name == OVERLAID and node else []
        key = digest(derived.key, some_shards) if some_shards else derived.key
        return f"{self.nodes[node].facts.cache_folder}/derived/{name}-{key}"

    def placeholders(self, rank: int, node: int) -> dict[str, str]:
        made = self.derived_folders[rank]
        names = [*self.sources, *made]
        return {MODEL: ""} | {name: self.folder(resolve_overlay(name, made), rank, node) for name in names}

    def with_linked(self, names: Sequence[str], rank: int, node: int) -> list[str]:
        """Returns these names, and those of the folders that their links lead into. A delivered folder has no links."""
        found, pending = [], list(reversed(names))
        while pending:
            if (name := pending.pop()) not in found:
                found.append(name)
                derived = self.derived_folders[rank].get(name)
                pending += reversed(derived.links_into) if derived and (derived.on_each_node or node == 0) else []
        return found

    def mounts(self, names: Sequence[str], rank: int, node: int) -> list[str]:
        """Returns what a container must mount to read them. Folders keep their paths, so that links still work."""
        surveyed, found = self.nodes[node], []
        for name in self.with_linked(names, rank, node):
            folder, source = self.folder(name, rank, node), self.sources.get(name)
            if source and source.on_hub:
                found.append(self.common.share if surveyed.sources[name].shared else surveyed.facts.hub_cache)
                found += surveyed.sources[name].linked_folders
            else:
                found += [folder, *(source.linked_folders if source and folder == source.model else [])]
        return list(dict.fromkeys(found))


def image_alias(reference: str) -> str:
    """Returns the name of a worker's copy: `load` cannot restore a digest, and a tag there may be the user's own."""
    return f"localhost/sparkgap-copy:{digest(reference)}"

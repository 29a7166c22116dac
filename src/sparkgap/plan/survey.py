"""Everything that was read for a launch."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

from sparkgap.checkpoint.files import Checkpoint
from sparkgap.cluster import fabric
from sparkgap.config.spec import LaunchSpec
from sparkgap.node.facts import Facts
from sparkgap.node.files import SourceFiles
from sparkgap.node.partial import ModelFile
from sparkgap.plan.derived import DerivedFolder, derived_folders, digest, resolve_overlay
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

    @property
    def model_folder(self) -> str:
        return self.sources[MODEL].folder if MODEL in self.sources else ""

    @property
    def missing(self) -> Sequence[ModelFile]:
        return self.sources[MODEL].missing if MODEL in self.sources else ()


@dataclass(frozen=True, order=True)
class Unlisted:
    """A hub source whose files a dry run could not list."""

    model: str
    refusal: str = ""  # empty if the hub did not answer

    def __str__(self) -> str:
        return f"the files of {self.model}: {self.refusal or 'the hub cannot be reached.'}"


@dataclass(frozen=True)
class Survey(LaunchSpec):
    """A LaunchSpec, with everything that was read for it."""

    owner: str
    sources: dict[str, Checkpoint]  # the model, the overlay and the hub inputs, by name
    nodes: list[NodeSurvey]
    unlisted: list[Unlisted]

    @property
    def model(self) -> Checkpoint | None:
        return self.sources.get(MODEL)

    @cached_property
    def fabric(self) -> fabric.Fabric:
        return fabric.derive([node.facts for node in self.nodes], self.common.fabric, self.common.max_rails)

    @cached_property
    def derived_folders(self) -> list[dict[str, DerivedFolder]]:
        """For each rank."""
        return [derived_folders(self.recipe, self.settings, self.sources, rank) for rank in range(len(self.nodes))]

    def folder(self, name: str, rank: int, node: int) -> str:
        """Where a node keeps a source, or that rank's derived folder."""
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
        """These sources and derived folders, and those that their links lead into. A delivered folder has no links."""
        found = []
        for name in names:
            derived = self.derived_folders[rank].get(name)
            linked = derived.links_into if derived and (derived.on_each_node or node == 0) else ()
            found += [name, *self.with_linked(linked, rank, node)]
        return list(dict.fromkeys(found))

    def mounts(self, names: Sequence[str], rank: int, node: int) -> list[str]:
        """What a container must see to read them. Folders keep their paths, so that links still lead somewhere."""
        surveyed, found = self.nodes[node], []
        for name in self.with_linked(names, rank, node):
            folder, source = self.folder(name, rank, node), self.sources.get(name)
            if source and source.on_hub:
                found.append(self.common.share if surveyed.sources[name].shared else surveyed.facts.hub_cache)
            else:
                found += [folder, *(source.linked_folders if source and folder == source.model else [])]
        return list(dict.fromkeys(found))

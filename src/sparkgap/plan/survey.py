"""Everything that was read for a launch."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

from sparkgap.checkpoint.files import Checkpoint, ModelFile
from sparkgap.cluster import fabric
from sparkgap.cluster.facts import Facts
from sparkgap.config.request import Request
from sparkgap.plan.derived import Product, digest, meant, products
from sparkgap.recipes.preparation import MODEL, OVERLAID
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Extras, Scalar


@dataclass(frozen=True)
class Holding:
    """Where a node has a source's files or will have them, and how far it has come."""

    folder: str
    files: Sequence[ModelFile] = ()  # all that this node is to have
    missing: Sequence[ModelFile] = ()
    unverified: Sequence[ModelFile] = ()  # of the right size, and not hashed since they last changed
    altered: Sequence[str] = ()  # those of either kind that are there with another size than the hub's
    begun_bytes: int = 0  # of downloads that can go on
    shared: bool = False  # it is the head's copy, seen through a share


@dataclass(frozen=True)
class Site:
    """One node as it was found."""

    host: str
    facts: Facts
    holdings: Mapping[str, Holding] = field(default_factory=dict)
    made: Set[str] = frozenset()  # the folders of the products that are whole here

    @property
    def model_folder(self) -> str:
        return self.holdings[MODEL].folder if MODEL in self.holdings else ""

    @property
    def missing(self) -> Sequence[ModelFile]:
        return self.holdings[MODEL].missing if MODEL in self.holdings else ()


@dataclass(frozen=True, order=True)
class Unlisted:
    """A hub source whose files a dry run could not list."""

    model: str
    refusal: str = ""  # empty if the hub did not answer

    def __str__(self) -> str:
        return f"the files of {self.model}: {self.refusal or 'the hub cannot be reached.'}"


@dataclass(frozen=True)
class Survey:
    owner: str
    request: Request
    loaded: RecipeFile
    settings: dict[str, Scalar]
    checkpoint: Checkpoint | None
    sites: list[Site]
    unlisted: list[Unlisted]
    inputs: Mapping[str, Checkpoint] = field(default_factory=dict)  # the other sources of files

    @cached_property
    def extras(self) -> Extras:
        return self.loaded.recipe.extras(self.settings)

    @cached_property
    def fabric(self) -> fabric.Fabric:
        return fabric.derive([site.facts for site in self.sites], self.extras.fabric, self.extras.max_rails)

    @property
    def sources(self) -> dict[str, Checkpoint]:
        return ({MODEL: self.checkpoint} if self.checkpoint else {}) | dict(self.inputs)

    @cached_property
    def products(self) -> list[dict[str, Product]]:
        """For each rank."""
        return [products(self.loaded.recipe, self.settings, self.sources, rank) for rank in range(len(self.sites))]

    def folder(self, name: str, rank: int, node: int) -> str:
        """Where a node keeps a source, or that rank's product."""
        if not (product := self.products[rank].get(name)):
            return self.sites[node].holdings[name].folder
        some_shards = self.loaded.recipe.worker_shards if name == OVERLAID and node else []
        key = digest(product.key, some_shards) if some_shards else product.key
        return f"{self.sites[node].facts.cache_folder}/derived/{name}-{key}"

    def placeholders(self, rank: int, node: int) -> dict[str, str]:
        made = self.products[rank]
        names = [*self.sources, *made]
        return {MODEL: ""} | {name: self.folder(meant(name, made), rank, node) for name in names}

    def with_linked(self, names: Sequence[str], rank: int, node: int) -> list[str]:
        """These sources and products, and those that their links lead into. A delivered product has no links."""
        found = []
        for name in names:
            product = self.products[rank].get(name)
            linked = product.links_into if product and (product.on_each_node or node == 0) else ()
            found += [name, *self.with_linked(linked, rank, node)]
        return list(dict.fromkeys(found))

    def mounts(self, names: Sequence[str], rank: int, node: int) -> list[str]:
        """What a container must see to read them. Folders keep their paths, so that links still lead somewhere."""
        site, found = self.sites[node], []
        for name in self.with_linked(names, rank, node):
            folder, source = self.folder(name, rank, node), self.sources.get(name)
            if source and source.on_hub:
                found.append(self.extras.share if site.holdings[name].shared else site.facts.hub_cache)
            else:
                found += [folder, *(source.linked_folders if source and folder == source.model else [])]
        return list(dict.fromkeys(found))

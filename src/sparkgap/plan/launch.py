"""The Plan: what runs on each node. It is stored with every launch."""

from functools import cached_property

from sparkgap.config.request import Request
from sparkgap.core.value import Value
from sparkgap.engines import ENGINES
from sparkgap.engines.base import ENGINE_HOST
from sparkgap.engines.options import Options
from sparkgap.node.values import Container
from sparkgap.recipes.common import CommonSettings, common_settings
from sparkgap.recipes.mod import Mod
from sparkgap.recipes.recipe import Recipe, Repair
from sparkgap.recipes.setting import Scalar


class Gid(Value):
    """How to find a rail's GID index again, and where it goes: it can move whenever a node or a link restarts."""

    device: str
    address: str
    variables: list[str]


class Rank(Value):
    rank: int
    host: str
    image: str | None
    environment: str | None  # the virtual environment, first on the rank's PATH
    argv: list[str]  # the engine's
    env: dict[str, str]
    command: list[str]  # what the node executes: `argv`, or the container that runs it
    container: Container | None
    model_folder: str
    local_image: str | None = None  # the image's name on that node
    reads: list[str] = []  # the sources and derived folders that it needs, by name
    gid: Gid | None = None
    local_folders: list[str] = []  # what a network filesystem would make too slow
    private_file: str | None = None  # the engine's socket or key; without one, its port is open to the head's accounts

    @property
    def runtime(self) -> str:
        """Empty for a plain process."""
        return self.container.runtime if self.container else ""

    @property
    def options(self) -> Options:
        return Options(self.argv, self.env)


class Plan(Value):
    name: str
    request: Request
    recipe: Recipe
    settings: dict[str, Scalar]
    saved: tuple[str, ...] = ()  # the settings that config.toml decided
    revision: str
    # Equal for two plans that the user would call the same launch.
    identity: str
    served_name: str  # empty: whatever the engine calls its model
    engine_model: str
    engine_port: int
    rendezvous_port: int
    ranks: list[Rank]
    # By rank, the folders to drop from the page cache before a start: a Spark's GPU cannot reclaim that memory.
    evict: dict[int, list[str]] = {}
    node_bytes: int = 0  # what the memory plan expects the ranks to take of each node; 0 is unknown
    mods: list[Mod] = []

    @property
    def chosen(self) -> set[str]:
        """The settings that the user or the recipe has given a value."""
        return {*self.request.given, *self.request.environment, *self.saved, *self.recipe.settings}

    @cached_property
    def common(self) -> CommonSettings:
        """The common settings, with the engine's number of streams, and with `hold_s` only if someone set it."""
        values = dict(self.recipe.common(self.settings))
        if "hold_s" not in self.chosen and values["hold_s"] == common_settings()["hold_s"].default:
            del values["hold_s"]
        values["max_requests"] = values["max_requests"] or self.ranks[0].options.streams()
        return CommonSettings(**values)

    def with_settings(self, settings: dict[str, Scalar]) -> "Plan":
        fields = {name: getattr(self, name) for name in Plan.model_fields}  # A copy would keep the cached `common`.
        return Plan.model_validate(fields | {"settings": self.settings | settings})

    def is_same_launch(self, other: "Plan") -> bool:
        """The identity leaves out defaults, but a `hold_s` that is set to its default limits streams too."""
        return (self.identity, self.common.stream_hold_s) == (other.identity, other.common.stream_hold_s)

    @property
    def repairs(self) -> list[Repair]:
        return ENGINES[self.recipe.engine].repairs_for(self.recipe)

    @property
    def hosts(self) -> list[str]:
        return [rank.host for rank in self.ranks]

    @property
    def engine_url(self) -> str:
        return f"http://{ENGINE_HOST}:{self.engine_port}"

    @property
    def url(self) -> str:
        """The gateway, as seen from the head."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.common.host, self.common.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.common.port}"

"""What each launch has used on this node. Every head leaves these records, so that none removes what another needs."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from sparkgap.node import fetched
from sparkgap.node.calls import call
from sparkgap.node.disk import hub_cache, own_folder, read_json, write_whole
from sparkgap.node.things import repositories


@dataclass(frozen=True)
class Use:
    id: str
    home: str  # the owner of the default deployment of the state folder that it came from
    where: str  # that folder and its machine, for the user
    recipe: str
    source: str
    hosts: list[str]
    time: float
    keys: list[str]
    served: bool = False  # Only the head's own record learns of it.
    format: int = 1


def own_folders() -> list[Path]:
    """The cache folder may be deleted, and may be shared by homes that have state folders of their own."""
    return [own_folder("cache") / "uses", own_folder("state") / "uses"]


def _folders(names: Iterable[str]) -> list[Path]:
    """Another home on this machine may share only the hub cache, so a repository that sparkgap fills gets a copy."""
    return [*own_folders(), *(hub_cache() / name / fetched.FOLDER for name in names)]


@call()
def record(use: Use, to_fetch: list[str]) -> None:
    """`to_fetch` are the repositories that are about to get files. A full or read-only disk must stop no launch."""
    for name in to_fetch:
        with contextlib.suppress(OSError):
            for part in ("snapshots", fetched.FOLDER):  # The hub's tools call a repository without the first corrupt.
                (hub_cache() / name / part).mkdir(parents=True, exist_ok=True)
    for folder in _folders(repositories(use.keys)):
        with contextlib.suppress(OSError):
            if folder in own_folders() or folder.is_dir():
                write_whole(path := folder / f"use-{use.id}.json", json.dumps(asdict(use)))
                if folder.parent != own_folder("state"):  # Several users may share a cache.
                    path.chmod(0o644)


def read(names: Iterable[str]) -> tuple[list[Use], list[str]]:
    """Returns the records here and in these repositories, and the paths of those that cannot be understood."""
    found, unreadable = {}, []
    for path in (path for folder in _folders(names) for path in sorted(folder.glob("use-*.json"))):
        try:
            if (use := Use(**read_json(path))).format != Use.format or not isinstance(use.keys, list):
                raise TypeError
            found[use.id] = use
        except (OSError, TypeError):
            unreadable.append(str(path))
    return list(found.values()), unreadable


def forget(ids: Iterable[str], folder: Path) -> None:
    for each in ids:
        (folder / f"use-{each}.json").unlink(missing_ok=True)

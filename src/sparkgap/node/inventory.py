"""Lists what sparkgap keeps on this node. It changes nothing."""

import contextlib
import fcntl
import os
import re
import shutil
import socket
import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sparkgap.node import fetched, host, own_images, runs, uses
from sparkgap.node.calls import call
from sparkgap.node.disk import hub_cache, nearest_existing, own_folder, read_json, read_text
from sparkgap.node.partial import PARTIAL, REPLACED
from sparkgap.node.things import ADOPTED, HUB_FILE, MADE_FOLDERS, UNKNOWN, Thing, mentioned
from sparkgap.node.uses import Use

TRASH = ".sparkgap-trash"  # ends the name of a folder that is being deleted
UNFINISHED = re.compile(rf"{MADE_FOLDERS['derived']}\.partial|mods-\w{{8}}|.*{re.escape(TRASH)}")
PARENTS = ("derived", "environments", "models", "rehearsal")
BUSY = "another sparkgap is writing it"
CHANGED = "it has changed since sparkgap fetched it"
ALIASED = "another model links to it"
NEVER = "sparkgap never removes it"


@dataclass(frozen=True)
class Inventory:
    machine: str  # equal for two names of one node
    free_bytes: int
    things: list[Thing]
    uses: list[Use] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)  # the paths of such records
    running: dict[str, list[str]] = field(default_factory=dict)  # by run, the keys that a live rank's command names
    complaints: list[str] = field(default_factory=list)


@call(timeout_s=600)
def read(repositories: list[str], images: list[str]) -> Inventory:
    """Lists what is ours, and whatever else these repositories hold and these images are."""
    scan, cache, hub = _Scan(), own_folder("cache"), hub_cache()
    folders = [folder for folder in _entries(hub) if folder.name.startswith("models--")]
    listed = [folder for folder in folders if folder.name in repositories or _has_ours(folder)]
    for folder in folders:
        scan.repository(folder, is_listed=folder in listed)
    scan.cache(cache)
    scan.state(own_folder("state"))
    found, unreadable = uses.read(folder.name for folder in listed)
    theirs = {key.removeprefix("image:") for use in found for key in use.keys if key.startswith("image:")}
    stored, complaints = own_images.scan(sorted({*images, *theirs}))
    machine = f"{socket.gethostname()} {read_text('/etc/machine-id')} {cache} {hub}"
    free = shutil.disk_usage(nearest_existing(hub)).free
    return Inventory(machine, free, [*scan.finish(), *stored], found, unreadable, _running(), complaints)


def _has_ours(repository: Path) -> bool:
    return os.path.isdir(repository / fetched.FOLDER) or any(map(is_partial, _entries(repository / "blobs")))


def is_partial(path: Path) -> bool:
    return path.parent.name == "blobs" and bool(re.fullmatch(rf"[0-9a-f]+{re.escape(PARTIAL)}", path.name))


def _running() -> dict[str, list[str]]:
    found = {}
    for folder in (own_folder("state") / "runs").glob("*/*"):
        if runs.active(folder.parent.name):
            spec = read_json(folder / "spec.json")
            texts = [*spec.get("command", []), *spec.get("env", {}).values(), spec.get("environment") or ""]
            found[folder.name] = sorted(mentioned(texts)) if spec else ["*"]
    return found


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _walk(top: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yields `top` and all below it that can be read, and follows no link."""
    pending = [str(top)]
    while pending:
        with contextlib.suppress(OSError):
            found = os.lstat(path := pending.pop())
            yield path, found
            pending += [f"{path}/{name}" for name in os.listdir(path)] if stat.S_ISDIR(found.st_mode) else []


def _real(path: str | Path) -> str:
    """The path without links on the way. It may be a link itself."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _hops(link: str) -> list[str]:
    """Each place that a link leads through."""
    found = [_real(link)]
    with contextlib.suppress(OSError):
        while len(found) < 40:
            found.append(_real(os.path.join(os.path.dirname(found[-1]), os.readlink(found[-1]))))
    return found[1:]


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def lock_of(folder: Path) -> Path:
    """The file that is locked while a derived folder or an environment is made."""
    return folder.with_name(f"{folder.name.removesuffix('.partial')}.lock")


def made_kind(key: str) -> str:
    """The kind of a folder in the cache that may be removed, or an empty text for anything else."""
    if UNFINISHED.fullmatch(key):
        return "unfinished"
    return next((kind for kind, pattern in MADE_FOLDERS.items() if re.fullmatch(pattern, key)), "")


def why_not_removable(folder: Path) -> str:
    if folder.is_symlink() or not folder.is_dir():
        return "it is a link or a file that sparkgap did not make"
    real = os.path.realpath(folder)
    others = [*host.mounted(read_text("/proc/self/mounts")), os.path.realpath(hub_cache())]
    if any(f"{each}/".startswith(f"{real}/") for each in others):
        return "another disk or the hub cache lies in it"
    return BUSY if is_locked(lock_of(folder)) else ""


class _Scan:
    def __init__(self) -> None:
        self._things: dict[str, Thing] = {}  # by real path
        self._hops: list[tuple[Thing | None, list[str]]] = []  # of each link, with what it lies in if that is listed
        self._counted: set[tuple[int, int]] = set()

    def finish(self) -> list[Thing]:
        for owner, hops in self._hops:
            reached = [self._things[each] for hop in hops for each in _upwards(hop) if each in self._things]
            if owner:
                # Through a share, a worker's link leads to a file that only the head lists.
                keys = [*(thing.key for thing in reached), *(key for hop in hops for key in HUB_FILE.findall(hop))]
                owner.links = sorted({*owner.links, *keys} - {owner.key})
            else:
                for thing in reached:
                    thing.held = thing.held or ALIASED
        return list(self._things.values())

    def repository(self, folder: Path, *, is_listed: bool) -> None:
        for path in _entries(folder / "blobs") if is_listed else []:
            with contextlib.suppress(FileNotFoundError):
                self._hub_file(folder, path, path.lstat(), "")
        for snapshot in _entries(folder / "snapshots"):
            real = Path(os.path.realpath(snapshot))
            files = {snapshot / Path(p).relative_to(real): it for p, it in _walk(real) if not stat.S_ISDIR(it.st_mode)}
            if is_listed:
                held = ADOPTED if _is_adopted(folder, snapshot) else ""
                for path, found in files.items():
                    self._hub_file(folder, path, found, held)
            else:
                self._hops += [(None, [_real(path), *_hops(str(path))]) for path in files]
        if is_listed:
            self._folder(f"{folder.name}/{REPLACED}", "edits", folder / REPLACED, NEVER)

    def _hub_file(self, repository: Path, path: Path, found: os.stat_result, held: str) -> None:
        key, inode = str(path.relative_to(repository.parent)), (found.st_dev, found.st_ino)
        if same := self._things.get(_real(path)):  # One folder is a link to another, as for a model that was renamed.
            same.aliases.append(key)
            same.held = same.held or ALIASED
            return
        size = 0 if inode in self._counted else found.st_blocks * 512
        self._counted.add(inode)
        thing = Thing(key, "model", str(repository), size, found.st_mtime, found.st_dev, held=held)
        if is_partial(path):
            thing.aliases = [] if os.path.lexists(str(path).removesuffix(PARTIAL)) else [key.removesuffix(PARTIAL)]
            thing.held = BUSY if is_locked(path) else ""
        elif fetched.has_changed(repository, repository / "blobs" / os.path.basename(os.path.realpath(path))):
            thing.held = CHANGED  # Its links stay too, or the edit would have no name.
        elif not fetched.is_ours(repository, path):
            thing.held = UNKNOWN
        elif found.st_nlink > 1:
            thing.held = "it has a hard link elsewhere"
        thing.command = ["rm", "-r", str(repository)] if thing.held in (UNKNOWN, ADOPTED, CHANGED) else []
        if stat.S_ISLNK(found.st_mode):
            self._hops.append((thing, _hops(str(path))))
        self._things[_real(path)] = thing

    def cache(self, cache: Path) -> None:
        for path in (each for top in _entries(cache) for each in (_entries(top) if top.name in PARENTS else [top])):
            key = str(path.relative_to(cache))
            if path.suffix in (".json", ".lock") and made_kind(key.removesuffix(path.suffix)) and path.is_file():
                continue  # It goes with its folder.
            if kind := made_kind(key):
                self._folder(key, kind, path, why_not_removable(path))
            elif path.name == REPLACED:
                self._folder(key, "edits", path, NEVER)
            elif key in ("listings", "headers", "probes", "verified", "private", "uses"):
                self._folder(key, "records", path, NEVER, shown=cache)

    def state(self, state: Path) -> None:
        for path in _entries(state):
            if path.name == "results":
                self._folder("state/results", "results", path, NEVER)
            else:
                self._folder(f"state/{path.name}", "logs", path, NEVER, shown=state)

    def _folder(self, key: str, kind: str, path: Path, held: str, shown: Path | None = None) -> None:
        real = Path(os.path.realpath(path))
        entries = list(_walk(real))
        if not entries or (len(entries) == 1 and real.is_dir() and (held or kind in ("kernels", "kv-cache"))):
            return  # An empty one of these is made at every start.
        names = Counter((it.st_dev, it.st_ino) for _, it in entries)
        inodes = {(it.st_dev, it.st_ino): it for _, it in entries}
        # A file with a hard link elsewhere would give no room back.
        own = [it for inode, it in inodes.items() if stat.S_ISDIR(it.st_mode) or it.st_nlink <= names[inode]]
        size, modified = sum(it.st_blocks * 512 for it in own), max(it.st_mtime for _, it in entries)
        thing = Thing(key, kind, str(shown or path), size, modified, entries[0][1].st_dev, held=held)
        thing.command = ["rm", "-r", str(real)] if kind == "edits" else []
        if held != NEVER:  # A run's folder, for one, has a link that needs nothing.
            self._hops += [(thing, _hops(each)) for each, it in entries if stat.S_ISLNK(it.st_mode)]
        self._hops.append((thing, _hops(str(path))))
        self._things[_real(path)] = thing


def _upwards(path: str) -> Iterator[str]:
    while path != "/":
        yield path
        path = os.path.dirname(path)


def commits_with_refs(repository: Path) -> set[str]:
    return {read_text(path) for path, found in _walk(Path(os.path.realpath(repository / "refs")))}


def _is_adopted(repository: Path, snapshot: Path) -> bool:
    """Whether another tool has asked for this revision. Nothing tells which of our files it was given, so all stay.

    `huggingface_hub` leaves these traces, and sparkgap none of them.
    """
    commit = snapshot.name
    traces = [
        repository / "trees" / f"{commit}.json",  # from a download of several files
        repository / ".no_exist" / commit,  # from a loader's search for optional files
        snapshot / ".gitattributes",  # from a download of all of them
    ]
    return any(map(os.path.lexists, traces)) or commit in commits_with_refs(repository)

"""Removes what the head has chosen from this node's inventory. It can be killed at any point, and run again.

Whatever is not whole has first lost its name, and each link goes before what it leads to.

A call that was sent into a cut link can arrive after its command has ended, when a launch needs those files again. So
each call carries a reading of this node's `clock`, and is refused unless that is fresh.
"""

import contextlib
import os
import shlex
import shutil
import time
from pathlib import Path

from sparkgap.node import derived, fetched, files, inventory, own_images, uses
from sparkgap.node.calls import CallError, call, progress
from sparkgap.node.disk import hub_cache, own_folder
from sparkgap.node.things import Thing

FRESH_S = 5  # SSH takes longer than this to give up on a link.


@call()
def clock() -> float:
    return time.monotonic()


def _refuse_if_late(sent_at: float) -> None:
    if time.monotonic() - sent_at > FRESH_S:
        cause = "the order to remove files was held up on its way, so it was not carried out."
        raise CallError(cause, fix="run this command again.")


@call(timeout_s=None)
def remove(things: list[Thing], sent_at: float) -> dict[str, str]:
    """Returns, by key, why something is still there. What such a thing links to stays as well."""
    _refuse_if_late(sent_at)
    left: dict[str, str] = {}
    linked: set[str] = set()
    for thing in sorted(things, key=_turn):
        progress(thing.path)  # It raises once the head has gone, whose lock keeps a launch from needing this.
        try:
            if thing.key in linked:
                left[thing.key] = "something that could not be removed links to it"
            elif thing.kind == "image":
                own_images.remove(thing.key)
            elif thing.kind == "model":
                _remove_hub_file(thing.key)
            else:
                _remove_folder(thing.key)
        except CallError as error:
            left[thing.key] = error.cause
        except OSError as error:
            left[thing.key] = str(error.strerror)
        linked.update(thing.links if thing.key in left else [])
    return left


def _turn(thing: Thing) -> tuple[bool, bool, int, bool]:
    """Folders, then hub files, then images. With config.json first, no tool takes the rest for a model."""
    return thing.kind == "image", thing.kind == "model", -len(thing.links), not thing.key.endswith("/config.json")


def _remove_hub_file(key: str) -> None:
    repository, path = hub_cache() / key.partition("/")[0], hub_cache() / key
    if not os.path.lexists(path):
        return  # The nodes share this cache.
    if inventory.is_partial(path):
        if inventory.is_locked(path):
            raise CallError(inventory.BUSY)
        with contextlib.suppress(OSError):  # By this the next run knows a repository that is yet to be tidied.
            (repository / fetched.FOLDER).mkdir()
    elif not fetched.is_ours(repository, path):
        raise CallError("it has changed since it was listed")
    elif not path.is_symlink():
        files.unmark_verified(path)
    path.unlink()


def _remove_folder(key: str) -> None:
    folder, kind = own_folder("cache") / key, inventory.made_kind(key)
    if not (kind and os.path.lexists(folder)):
        return
    if reason := inventory.why_not_removable(folder):
        raise CallError(reason)
    if kind == "derived":
        derived.retire(str(folder))
    if kind != "unfinished" or not os.path.exists(str(folder).removesuffix(".partial")):
        inventory.lock_of(folder).unlink(missing_ok=True)
    if not folder.name.endswith(inventory.TRASH):
        folder = folder.rename(folder.with_name(f"{folder.name}.{os.urandom(3).hex()}{inventory.TRASH}"))
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        _allow_deleting(folder)
        shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        command = shlex.join(["sudo", "rm", "-r", str(folder)])
        raise CallError(f"some files are another user's, as when a container writes as root. There, run: {command}")


def _allow_deleting(folder: Path) -> None:
    """A tool may have made a folder of ours read-only."""
    with contextlib.suppress(OSError):
        folder.chmod(0o700)
    with contextlib.suppress(OSError):
        for path in (path for path in folder.iterdir() if not path.is_symlink() and os.path.isdir(path)):
            _allow_deleting(path)


@call(timeout_s=600)
def finish(use_ids: list[str], repositories: list[str], sent_at: float) -> None:
    """Forgets these launches, which used these repositories, and removes the folders that our files have left empty."""
    _refuse_if_late(sent_at)
    hub = hub_cache()
    marked = [folder for folder in hub.glob("models--*") if os.path.isdir(folder / fetched.FOLDER)]
    for repository in marked:
        with contextlib.suppress(PermissionError):  # It is another user's.
            uses.forget(use_ids, repository / fetched.FOLDER)
            _tidy(repository)
    for name in repositories:
        _remove_if_empty(hub / name)  # An earlier run was killed just before this.
    for folder in uses.own_folders():
        uses.forget(use_ids, folder)


def _tidy(repository: Path) -> None:
    # The hub's tools need the folder of a commit that a ref names, and that of a download of their own.
    named, is_busy = inventory.commits_with_refs(repository), any(repository.glob("blobs/*.incomplete"))
    for mark, path in fetched.stale_marks(repository).items():
        parts = path.relative_to(repository).parts
        if parts[0] == "snapshots" and not is_busy:
            for depth in range(len(parts) - 1, 2 if parts[1] in named else 1, -1):
                _remove_if_empty(repository.joinpath(*parts[:depth]))
        mark.unlink()
    ours, present = ("blobs", "snapshots", fetched.FOLDER), list(repository.iterdir())
    is_empty = all(path.name in ours and not path.is_symlink() and not os.listdir(path) for path in present)
    for name in (*ours, "") if is_empty and not repository.is_symlink() else [fetched.FOLDER]:
        _remove_if_empty(repository / name)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()

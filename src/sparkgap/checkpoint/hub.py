"""Lists and downloads hub models. A listing is kept, so a prepared model starts with no network."""

import asyncio
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from sparkgap.checkpoint import hub_client
from sparkgap.checkpoint.files import Checkpoint, list_folder, wanted
from sparkgap.core.errors import Gated, HubUnreachable, SparkgapError
from sparkgap.core.rpc import Connection, Listener, Process, spawn
from sparkgap.core.store import Format
from sparkgap.node.calls import CallError
from sparkgap.node.disk import hub_cache, own_folder
from sparkgap.node.partial import ModelFile

LISTING = Format("a list of a model's files", Checkpoint.model_validate)
BESIDE_WEIGHTS = (".json", ".txt", ".md", ".jinja", ".model", ".py")


async def resolve(
    model: str, revision: str, patterns: Sequence[str], *, remember: bool, limit_s: int = 5, offline: bool = False
) -> Checkpoint:
    """The files of a revision. A branch or tag stays at the commit that it had when it was first remembered.

    A listing that is not to be remembered gives up on the hub after `limit_s`. `offline` never asks the hub.
    """
    path = own_folder("cache") / "listings" / f"{quote(f'{model}@{revision}', safe='@')}.json"
    listing = LISTING.load(path)
    if listing is None and offline:
        raise HubUnreachable(f"The files of {model} have not been listed yet.")
    if listing is None:
        try:
            async with asyncio.timeout(30 if remember else limit_s), Client() as client:
                commit, files = await client.run(hub_client.list_files, model, revision)
            listing = Checkpoint(model=model, revision=commit, files=files)
            if remember:
                LISTING.save(path, listing)
        except (HubUnreachable, TimeoutError) as error:
            if not (listing := _from_cache(model, revision, patterns)):
                fix = f"check the network and HF_HUB_OFFLINE; the first start of {model} needs the hub."
                detail = error.detail if isinstance(error, HubUnreachable) else "It gave no answer in time."
                raise HubUnreachable("The hub cannot be reached.", detail=detail, fix=fix) from error
    if not (files := wanted(listing.files, patterns)):
        raise SparkgapError(f"{model} has no file that matches {', '.join(patterns)}.", fix="correct that name.")
    return listing.model_copy(update={"files": files})


def _from_cache(model: str, revision: str, patterns: Sequence[str]) -> Checkpoint | None:
    """Lists what the hub cache holds of the revision. None if that is clearly an unfinished download."""
    snapshot = Path(Checkpoint(model=model, revision=revision).snapshot(str(hub_cache())))
    if (reference := hub_cache() / f"models--{model.replace('/', '--')}" / "refs" / revision).is_file():
        snapshot = snapshot.with_name(reference.read_text().strip())
    files = [
        ModelFile(name=each.name, size=each.size, blob=_blob(snapshot / each.name)) for each in list_folder(snapshot)
    ]
    names = [file.name for file in files]
    lacks_weights = not patterns and "config.json" in names and all(name.endswith(BESIDE_WEIGHTS) for name in names)
    if (
        lacks_weights
        or not wanted(files, patterns)
        or any("*" not in each and not wanted(files, [each]) for each in patterns)
    ):
        return None
    return Checkpoint(model=model, revision=snapshot.name, files=files)


def _blob(path: Path) -> str:
    """The hash of a file in the hub cache, read from its link's target. Empty if it is not such a link."""
    found = re.fullmatch(r".*/blobs/([0-9a-f]{40}|[0-9a-f]{64})", os.readlink(path) if path.is_symlink() else "")
    return found[1] if found else ""


async def download(
    checkpoint: Checkpoint, files: list[ModelFile], folder: str, listeners: Mapping[str, Listener]
) -> None:
    """Downloads files into `folder`. `listeners` has one for each kind of progress that `hub_client.download` sends."""
    async with Client() as client:
        what = checkpoint.model, checkpoint.revision, folder, files
        await client.follow(lambda update: listeners[update[0]](update[1]), hub_client.download, *what)


class Client(Connection):
    """The process that answers the calls of `hub_client`."""

    async def _start(self) -> Process:
        return await spawn([sys.executable, "-P", "-m", "sparkgap.checkpoint.hub_client"], longest_reply=2**30)

    def _error(self, error: CallError) -> SparkgapError:
        if error.kind in ("ended", "timeout"):
            return SparkgapError("The hub's client ended unexpectedly.", fix="try again; finished files are kept.")
        kind = {"offline": HubUnreachable, "gated": Gated}.get(error.kind, SparkgapError)
        return kind(error.cause, detail=error.detail, fix=error.fix)

"""Lists, sums up and downloads hub models. A listing is kept, so a prepared model starts with no network."""

import asyncio
import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sparkgap.checkpoint.contents import Contents
from sparkgap.checkpoint.files import Checkpoint, ModelFile, list_folder, wanted
from sparkgap.core import store
from sparkgap.core.errors import Gated, HubUnreachable, SparkgapError
from sparkgap.node.disk import hub_cache, own_folder

Listeners = Mapping[str, Callable[[Any], None]]
BESIDE_WEIGHTS = (".json", ".txt", ".md", ".jinja", ".model", ".py")
OFFLINE_FIX = "check the network and HF_HUB_OFFLINE, then try again; what has arrived is kept."


def _kept(model: str, revision: str) -> Path:
    return own_folder("cache") / "listings" / f"{quote(f'{model}@{revision}', safe='@')}.json"


async def resolve(model: str, revision: str, patterns: Sequence[str], *, remember: bool) -> Checkpoint:
    """The files of a revision. A branch or tag stays at the commit that it had when it was first remembered."""
    listing = store.load(_kept(model, revision), Checkpoint)
    if listing is None:
        try:
            async with asyncio.timeout(30 if remember else 5):
                answer = await _client({"list": {"model": model, "revision": revision}}, {})
                listing = Checkpoint.model_validate(answer)
            if remember:
                store.save(_kept(model, revision), listing)
        except (HubUnreachable, TimeoutError) as error:
            if not (listing := _from_cache(model, revision, patterns)):
                fix = f"check the network and HF_HUB_OFFLINE; the first start of {model} needs the hub."
                detail = error.detail if isinstance(error, HubUnreachable) else "It gave no answer in time."
                raise HubUnreachable("The hub cannot be reached.", detail=detail, fix=fix) from error
    if not (files := wanted(listing.files, patterns)):
        raise SparkgapError(f"{model} has no file that matches {', '.join(patterns)}.", fix="correct that name.")
    return listing.model_copy(update={"files": files})


def _from_cache(model: str, revision: str, patterns: Sequence[str]) -> Checkpoint | None:
    """What another tool downloaded, unless it plainly stopped half way."""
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
    """The cache names a file's bytes by their hash."""
    found = re.fullmatch(r"(?:\.\./)+blobs/([0-9a-f]{40}|[0-9a-f]{64})", os.readlink(path) if path.is_symlink() else "")
    return found[1] if found else ""


async def contents(checkpoint: Checkpoint) -> Contents:
    """By range requests for the shards' headers."""
    job = {"model": checkpoint.model, "revision": checkpoint.revision}
    sizes = {file.name: file.size for file in checkpoint.files}
    return Contents.model_validate(await _client({"summarise": job | {"sizes": sizes}}, {}))


async def download(checkpoint: Checkpoint, files: Sequence[ModelFile], folder: str, listeners: Listeners) -> None:
    """The listeners hear of `bytes`, of `waiting`, and of each file that `began` and that is `whole`."""
    job = {"model": checkpoint.model, "revision": checkpoint.revision, "folder": folder}
    await _client({"download": job | {"files": [file.model_dump() for file in files]}}, listeners)


async def _client(job: dict[str, Any], listeners: Listeners) -> Any:
    """The hub's client runs apart, where Ctrl-C can end it at once and its memory goes with it."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-P", "-m", "sparkgap.checkpoint.hub_client"],
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.DEVNULL,
        limit=sys.maxsize,
    )
    assert process.stdin and process.stdout
    try:
        process.stdin.write(json.dumps(job).encode() + b"\n")
        async for line in process.stdout:
            match message := json.loads(line):
                case {"result": result}:
                    return result
                case {"offline": detail}:
                    raise HubUnreachable("The hub cannot be reached.", detail=detail, fix=OFFLINE_FIX)
                case {"gated": error}:
                    raise Gated(**error)
                case {"error": error}:
                    raise SparkgapError(**error)
                case _:
                    ((kind, news),) = message.items()
                    listeners[kind](news)
        raise SparkgapError("The hub's client ended unexpectedly.", fix="try again; finished files are kept.")
    finally:
        process.stdin.close()  # That ends it.
        await process.wait()

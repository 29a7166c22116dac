"""Gets a checkpoint's Contents: from the cache, from the head's disk, or from the hub before any download."""

import asyncio
import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from sparkgap.checkpoint import hub, hub_client
from sparkgap.checkpoint.contents import CONFIG, INDEX, Contents, summarise
from sparkgap.checkpoint.files import Checkpoint
from sparkgap.core.errors import Gated, SparkgapError
from sparkgap.core.store import Format
from sparkgap.core.text import decode
from sparkgap.core.value import Value
from sparkgap.node.disk import hub_cache, own_folder
from sparkgap.node.files import missing
from sparkgap.node.headers import local_start

HUB_LIMIT_S = 60
MOST_TEXT_BYTES = 2**23
T = TypeVar("T")


class CachedContents(Value):
    fingerprint: str
    contents: Contents


CACHED = Format("a model's headers", CachedContents.model_validate)


async def read_contents(checkpoint: Checkpoint, *, dry: bool, keep: bool = True) -> Contents:
    """Returns the Contents, or raises SparkgapError with the reason.

    `dry` asks the hub nothing. What is read is cached, unless `dry` is on or `keep` is off.
    """
    files = [file for file in checkpoint.files if file.name in (CONFIG, INDEX) or file.name.endswith(".safetensors")]
    checkpoint = checkpoint.model_copy(update={"files": files})
    try:
        path = own_folder("cache") / "headers" / f"{_digest([checkpoint.model, checkpoint.revision])}.json"
        fingerprint = _fingerprint(checkpoint)
        with contextlib.suppress(SparkgapError, OSError):
            if (cached := CACHED.load(path)) and cached.fingerprint == fingerprint:
                return cached.contents
        contents = await _read(checkpoint, dry)
    except OSError as error:
        raise SparkgapError(f"{error.filename}: {error.strerror}.") from error
    if keep and not (dry or contents.faults):
        # A full disk, or a configuration too odd to store, costs only the next run's time.
        with contextlib.suppress(OSError, ValueError, RecursionError):
            CACHED.save(path, CachedContents(fingerprint=fingerprint, contents=contents))
    return contents


async def read_texts(checkpoint: Checkpoint, names: Collection[str]) -> dict[str, str]:
    """Returns those of these small files that the checkpoint has, from the head's disk or else from the hub."""
    files = [file for file in checkpoint.files if file.name in names and file.size]
    folder, sizes = _folder(checkpoint), {file.name: min(file.size, MOST_TEXT_BYTES) for file in files}
    if checkpoint.on_hub and missing(folder, files):
        return await _ask_hub(hub_client.read_texts, checkpoint, sizes)
    try:
        return {name: decode(local_start(Path(folder, name), size)) for name, size in sizes.items()}
    except OSError as error:
        raise SparkgapError(f"{error.filename}: {error.strerror}.") from error


def _folder(checkpoint: Checkpoint) -> str:
    return checkpoint.snapshot(str(hub_cache())) if checkpoint.on_hub else checkpoint.model


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _fingerprint(checkpoint: Checkpoint) -> str:
    def changed(name: str) -> int:
        return 0 if checkpoint.on_hub else os.stat(Path(checkpoint.model, name)).st_ctime_ns

    return _digest([(file.name, file.size, changed(file.name)) for file in checkpoint.files])


async def _read(checkpoint: Checkpoint, dry: bool) -> Contents:
    folder, sizes = _folder(checkpoint), {file.name: file.size for file in checkpoint.files}
    if not (checkpoint.on_hub and missing(folder, checkpoint.files)):
        return await asyncio.to_thread(summarise, sizes, lambda name, count: local_start(Path(folder, name), count))
    if dry:
        raise SparkgapError("they are not on this machine yet; `sparkgap check` fetches them.")
    return await _ask_hub(hub_client.summarise, checkpoint, sizes)


async def _ask_hub(call: Callable[[str, str, dict[str, int]], T], checkpoint: Checkpoint, sizes: dict[str, int]) -> T:
    try:
        async with asyncio.timeout(HUB_LIMIT_S), hub.Client() as client:
            return await client.run(call, checkpoint.model, checkpoint.revision, sizes)
    except TimeoutError as error:
        raise SparkgapError("the hub gave no answer in time.") from error
    except Gated:
        raise
    except SparkgapError as error:
        raise SparkgapError(f"the hub did not give them ({(error.detail or error.cause)[:200]}).") from error

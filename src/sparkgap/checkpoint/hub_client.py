"""The calls that talk to the hub. They run in a process of their own, so Ctrl-C ends them at once and frees memory.

The head imports this module to name a call, so the slow import of `hub_api` is left to the call itself.
"""

import functools
import os
import select
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from sparkgap.checkpoint import contents
from sparkgap.core.text import decode
from sparkgap.node.agent import serve
from sparkgap.node.calls import call
from sparkgap.node.partial import ModelFile


@call(timeout_s=None)
def list_files(model: str, revision: str) -> tuple[str, list[ModelFile]]:
    """Returns the revision's commit and its files, without hidden ones."""
    from sparkgap.checkpoint import hub_api

    with hub_api.explained(model, revision):
        return hub_api.list_files(model, revision)


@call(timeout_s=None)
def summarise(model: str, revision: str, sizes: dict[str, int]) -> contents.Contents:
    """Reads the model's configuration and its shards' headers by range requests."""
    from sparkgap.checkpoint import hub_api

    with hub_api.explained(model, revision):
        source = functools.partial(hub_api.first_bytes, model, revision)
        return contents.summarise(sizes, source, ThreadPoolExecutor(8).map)


@call(timeout_s=None)
def read_texts(model: str, revision: str, sizes: dict[str, int]) -> dict[str, str]:
    """Returns that many of the first bytes of each file, as text."""
    from sparkgap.checkpoint import hub_api

    with hub_api.explained(model, revision):
        return {name: decode(hub_api.first_bytes(model, revision, name, size)) for name, size in sizes.items()}


@call(timeout_s=None)
def download(model: str, revision: str, folder: str, files: list[ModelFile]) -> None:
    """Downloads the files. Progress is ('bytes', count), ('waiting', why), ('began', name) or ('finished', name)."""
    from sparkgap.checkpoint import hub_api

    with hub_api.explained(model, revision):
        hub_api.download(model, revision, folder, files)


def _end_with_parent() -> None:
    (poller := select.poll()).register(sys.stdin, select.POLLHUP)
    poller.poll()
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    serve()
    os._exit(0)  # Other files' threads may still be at work.

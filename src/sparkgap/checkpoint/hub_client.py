"""The calls that talk to the hub. They run in a process of their own, so Ctrl-C ends them at once and frees memory.

The head imports this module only to name a call. That is cheap, since `huggingface_hub` loads its parts at first use.
"""

import contextlib
import errno
import functools
import os
import select
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

import huggingface_hub as hf

from sparkgap.checkpoint import contents
from sparkgap.checkpoint.download import fetch_file, first_bytes, http_status
from sparkgap.node.agent import serve
from sparkgap.node.calls import CallError, call
from sparkgap.node.partial import ModelFile

FILES_AT_ONCE = 4


@call(timeout_s=None)
def list_files(model: str, revision: str) -> tuple[str, list[ModelFile]]:
    """Returns the revision's commit and its files, without hidden ones."""
    with _using_hub(model, revision):
        about = hf.model_info(model, revision=revision)
        if about.gated:  # Anyone may list such a model, so the refusal would come only with the download.
            hf.auth_check(model)
        return str(about.sha), [
            ModelFile(entry.path, entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
            for entry in hf.list_repo_tree(model, revision=about.sha, recursive=True)
            if isinstance(entry, hf.hf_api.RepoFile) and not any(part.startswith(".") for part in entry.path.split("/"))
        ]


@call(timeout_s=None)
def summarise(model: str, revision: str, sizes: dict[str, int]) -> contents.Contents:
    """Reads the model's configuration and its shards' headers by range requests."""
    with _using_hub(model, revision):
        return contents.summarise(sizes, functools.partial(first_bytes, model, revision), ThreadPoolExecutor(8).map)


@call(timeout_s=None)
def download(model: str, revision: str, folder: str, files: list[ModelFile]) -> None:
    """Its progress is a pair: `bytes` and a count, `waiting` and why, or `began` or `whole` and a file's name."""
    with _using_hub(model, revision):
        pool = ThreadPoolExecutor(FILES_AT_ONCE)
        # The largest first, so that the last minutes are not spent on one stream.
        largest_first = sorted(files, key=lambda file: -file.size)
        tasks = {pool.submit(fetch_file, model, revision, folder, file): file.name for file in largest_first}
        damaged = [tasks[task] for task in as_completed(tasks) if not task.result()]
    if damaged:
        raise CallError(
            f"{min(damaged)} of {model} came from the hub damaged, twice.",
            detail="It does not have the hash that the hub gives for it. The other files are kept.",
            fix="try again later, or check the proxy or mirror on the way.",
        )


@contextlib.contextmanager
def _using_hub(model: str, revision: str) -> Iterator[None]:
    """Loads the library, with `hf.errors` and `hf.utils`, and turns its errors into messages for the user."""
    import huggingface_hub.hf_api  # noqa: F401

    try:
        yield
    except Exception as error:  # Its HTTP library, and so its errors, differ by version.
        raise _explain(error, model, revision) from error


def _explain(error: Exception, model: str, revision: str) -> CallError:
    detail, status = str(error).strip().partition("\n")[0], http_status(error)
    if isinstance(error, hf.errors.GatedRepoError):
        fix = "accept its terms on its hub page, then run `hf auth login`."
        return CallError(f"{model} is gated.", fix=fix, detail=detail, kind="gated")
    if isinstance(error, hf.errors.RevisionNotFoundError):
        cause, fix = f"{model} has no revision {revision}.", "correct it where the recipe or a setting names it."
    elif status in (401, 403, 404):
        cause = f"The hub has no model {model} at {revision}, or will not show it to you."
        fix = "correct its name and revision, or run `hf auth login` if it is private."
    elif isinstance(error, hf.errors.HFValidationError):
        cause, fix = f"{model} is not a hub id.", "correct it where the recipe or a setting names it."
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause, fix = f"head: the disk is full, storing {model}.", "make room and try again; what has arrived is kept."
    elif isinstance(error, OSError) and (error.filename or error.errno in (errno.EIO, errno.EROFS, errno.EFBIG)):
        cause, fix = f"head: could not store {model}.", "check that folder's permissions and free space."
    else:
        limited = "It limits your requests for up to five minutes; `hf auth login` raises the limit."
        fix = "check the network and HF_HUB_OFFLINE, then try again; what has arrived is kept."
        return CallError(
            "The hub cannot be reached.", fix=fix, detail=limited if status == 429 else detail, kind="offline"
        )
    return CallError(cause, fix=fix, detail=detail)


def _end_with_parent() -> None:
    (poller := select.poll()).register(sys.stdin, select.POLLHUP)
    poller.poll()
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    serve()
    os._exit(0)  # Other files' threads may still be at work.

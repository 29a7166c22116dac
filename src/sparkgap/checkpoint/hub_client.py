"""The process that talks to the hub. Ctrl-C can end it at once, and its memory goes with it."""

import contextlib
import errno
import functools
import os
import select
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import HfApi, RepoFile, errors

from sparkgap.checkpoint.download import first_bytes
from sparkgap.node.agent import serve
from sparkgap.node.calls import CallError
from sparkgap.node.partial import ModelFile


def list_files(model: str, revision: str) -> tuple[str, list[ModelFile]]:
    api = HfApi()
    about = api.model_info(model, revision=revision)
    if about.gated:  # Anyone may list such a model, so the refusal would come only with the download.
        api.auth_check(model)
    return str(about.sha), [
        ModelFile(entry.path, entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
        for entry in api.list_repo_tree(model, revision=about.sha, recursive=True)
        if isinstance(entry, RepoFile) and not any(part.startswith(".") for part in entry.path.split("/"))
    ]


def ranged_reader(model: str, revision: str) -> tuple[Callable[[str, int], bytes], Callable[..., Iterable[object]]]:
    """A function that gives a file's first bytes, and a `map` that asks for several at once."""
    return functools.partial(first_bytes, model, revision), ThreadPoolExecutor(8).map


@contextlib.contextmanager
def explained(model: str, revision: str) -> Iterator[None]:
    try:
        yield
    except CallError:
        raise
    except Exception as error:  # Its HTTP library, and so its errors, differ by version.
        raise _explain(error, model, revision) from error


def _explain(error: Exception, model: str, revision: str) -> CallError:
    detail = str(error).strip().partition("\n")[0]
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        fix = "accept its terms on its hub page, then run `hf auth login`."
        return CallError(f"{model} is gated.", fix=fix, detail=detail, kind="gated")
    if isinstance(error, errors.RevisionNotFoundError):
        cause, fix = f"{model} has no revision {revision}.", "correct it where the recipe or a setting names it."
    elif status in (401, 403, 404):
        cause = f"The hub has no model {model} at {revision}, or will not show it to you."
        fix = "correct its name and revision, or run `hf auth login` if it is private."
    elif isinstance(error, errors.HFValidationError):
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
    (hangup := select.poll()).register(sys.stdin, select.POLLHUP)
    hangup.poll()
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    serve()
    os._exit(0)  # Other files' threads may still be at work.

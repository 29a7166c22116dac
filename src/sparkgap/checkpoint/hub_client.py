"""One job for `huggingface_hub`, read from standard input and answered in JSON lines."""

import errno
import functools
import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from huggingface_hub import HfApi, RepoFile, errors

from sparkgap.checkpoint.download import download, first_bytes
from sparkgap.node import CallError

_output = threading.Lock()


def _send(**message: object) -> None:
    with _output:
        print(json.dumps(message), flush=True)


def _list(model: str, revision: str) -> dict[str, Any]:
    api = HfApi()
    about = api.model_info(model, revision=revision)
    if about.gated:  # Anyone may list such a model, so the refusal would come only with the download.
        api.auth_check(model)
    commit = about.sha
    files = [
        {"name": entry.path, "size": entry.size, "blob": entry.lfs.sha256 if entry.lfs else entry.blob_id}
        for entry in api.list_repo_tree(model, revision=commit, recursive=True)
        if isinstance(entry, RepoFile) and not any(part.startswith(".") for part in entry.path.split("/"))
    ]
    return {"model": model, "revision": commit, "files": files}


def _summarise(model: str, revision: str, sizes: dict[str, int]) -> dict[str, Any]:
    from sparkgap.checkpoint.contents import summarise  # slow to import, and the other jobs have no use for it

    return summarise(sizes, functools.partial(first_bytes, model, revision), ThreadPoolExecutor(8).map).model_dump()


def _report(error: BaseException, model: str, revision: str) -> None:
    if isinstance(error, CallError):
        return _send(error=vars(error))
    detail = str(error).strip().partition("\n")[0]
    if isinstance(error, errors.GatedRepoError):
        fix = "accept its terms on its hub page, then run `hf auth login`."
        return _send(gated={"cause": f"{model} is gated.", "fix": fix, "detail": detail})
    if isinstance(error, errors.RevisionNotFoundError):
        cause, fix = f"{model} has no revision {revision}.", "correct it where the recipe or a setting names it."
    elif isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        cause = f"The hub has no model {model} at {revision}, or will not show it to you."
        fix = "correct its name and revision, or run `hf auth login` if it is private."
    elif isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 429:
        return _send(offline="It limits your requests for up to five minutes; `hf auth login` raises the limit.")
    elif isinstance(error, errors.HFValidationError):
        cause, fix = f"{model} is not a hub id.", "correct it where the recipe or a setting names it."
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause, fix = f"head: the disk is full, storing {model}.", "make room and try again; what has arrived is kept."
    elif isinstance(error, OSError) and (error.filename or error.errno in (errno.EIO, errno.EROFS, errno.EFBIG)):
        cause, fix = f"head: could not store {model}.", "check that folder's permissions and free space."
    else:
        return _send(offline=detail)
    _send(error={"cause": cause, "fix": fix, "detail": detail})


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    ((verb, job),) = json.loads(sys.stdin.readline()).items()
    jobs: dict[str, Callable[..., object]] = {
        "list": _list,
        "summarise": _summarise,
        "download": functools.partial(download, _send),
    }
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _send(result=jobs[verb](**job))
    except Exception as error:  # noqa: BLE001 - its HTTP library, and so its errors, differ by version
        _report(error, job["model"], job["revision"])
    os._exit(0)  # Other files' threads may still be at work.


if __name__ == "__main__":
    main()

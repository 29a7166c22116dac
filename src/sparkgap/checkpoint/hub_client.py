"""One job for `huggingface_hub`, read from standard input and answered in JSON lines."""

import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from huggingface_hub import HfApi, RepoFile, errors, hf_hub_download
from tqdm import tqdm

_output = threading.Lock()


def _send(**message: object) -> None:
    with _output:
        print(json.dumps(message), flush=True)


class _Progress(tqdm):  # type: ignore[type-arg]
    def __init__(self, *_: Any, initial: int = 0, **__: Any) -> None:
        super().__init__(disable=True)
        self.update(initial)

    def update(self, count: float | None = 1) -> None:
        _send(bytes=int(count or 0))


def _list(model: str, revision: str) -> dict[str, Any]:
    api = HfApi()
    commit = api.model_info(model, revision=revision).sha
    files = [
        {"name": entry.path, "size": entry.size, "blob": entry.lfs.sha256 if entry.lfs else entry.blob_id}
        for entry in api.list_repo_tree(model, revision=commit, recursive=True)
        if isinstance(entry, RepoFile) and not any(part.startswith(".") for part in entry.path.split("/"))
    ]
    return {"model": model, "revision": commit, "files": files}


def _download(model: str, revision: str, cache: str, names: list[str]) -> None:
    def fetch(name: str) -> None:
        path = hf_hub_download(model, name, revision=revision, cache_dir=cache, tqdm_class=_Progress)
        with open(path, "rb") as file:  # On a Spark, CUDA cannot take memory back from the page cache.
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    list(ThreadPoolExecutor(4).map(fetch, names))


def _report(error: BaseException, model: str, revision: str) -> None:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    detail = str(error).strip().partition("\n")[0]
    if isinstance(error, errors.GatedRepoError):
        cause, fix = f"{model} is gated.", "accept its terms on its hub page, then run `hf auth login`."
    elif isinstance(error, errors.RevisionNotFoundError):
        cause, fix = f"{model} has no revision {revision}.", "correct `model_revision` in the recipe."
    elif isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        cause = f"The hub has no model {model} at {revision}, or will not show it to you."
        fix = "correct `model` and `model_revision`, or run `hf auth login` if it is private."
    elif isinstance(error, errors.HFValidationError):
        cause, fix = f"{model} is not a hub id.", "correct `model` in the recipe."
    elif isinstance(error, OSError) and error.filename:
        cause, fix = f"head: could not store {model}.", "check that folder's permissions and free space."
    else:
        return _send(offline=detail)
    _send(error={"cause": cause, "fix": fix, "detail": detail})


def main() -> None:
    ((verb, job),) = json.loads(sys.stdin.readline()).items()
    jobs: dict[str, Callable[..., object]] = {"list": _list, "download": _download}
    try:
        _send(result=jobs[verb](**job))
    except Exception as error:  # noqa: BLE001 - its HTTP library, and so its errors, differ by version
        _report(error, job["model"], job["revision"])


if __name__ == "__main__":
    main()

"""Everything that uses `huggingface_hub`. Only the hub client's process imports this.

The library's own download refuses files over 50 GB without Xet, and Xet was seen to take 13 GB of memory. This one
takes a few megabytes whatever the size, hashes as it goes, resumes, and writes in order so that a copy can follow it.
"""

import contextlib
import errno
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers  # type: ignore[attr-defined]

from sparkgap.node.calls import CallError, progress
from sparkgap.node.files import adopt_blob, mark_verified
from sparkgap.node.partial import CHUNK_BYTES, ModelFile, PartialFile, open_partial

FILES_AT_ONCE = 4
RANGE_BYTES = 4 * 2**30
WAITS_S = (0, 1, 3, 10)  # between tries that bring no byte

# Or the library asks the hub for a list of coding agents, and tells it with each request which of them runs sparkgap.
constants.HF_HUB_DISABLE_TELEMETRY = True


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


def download(model: str, revision: str, folder: str, files: list[ModelFile]) -> None:
    pool = ThreadPoolExecutor(FILES_AT_ONCE)
    # The largest first, so that the last minutes are not spent on one stream.
    largest_first = sorted(files, key=lambda file: -file.size)
    tasks = {pool.submit(_fetch, model, revision, folder, file): file.name for file in largest_first}
    damaged = [tasks[task] for task in as_completed(tasks) if not task.result()]
    if damaged:
        raise CallError(
            f"{min(damaged)} of {model} came from the hub damaged, twice.",
            detail="It does not have the hash that the hub gives for it. The other files are kept.",
            fix="try again later, or check the proxy or mirror on the way.",
        )


def _fetch(model: str, revision: str, folder: str, file: ModelFile) -> bool:
    """Downloads a file into a snapshot folder. Returns whether it has the hub's hash."""
    for _ in range(2):  # The first try may resume from damaged bytes.
        with open_partial(folder, file, resume=True) as partial:
            if whole := adopt_blob(folder, file):  # Whoever had the lock before has fetched it.
                partial.discard()
                progress(("bytes", file.size))
            else:
                progress(("began", file.name))
                progress(("bytes", partial.done))
                _complete(hf_hub_url(model, file.name, revision=revision), partial)
                whole = partial.finish(file.blob)
            if whole:
                mark_verified(Path(folder, file.name), file.blob)
                progress(("finished", file.name))
                return True
        progress(("bytes", -file.size))
    return False


def _complete(url: str, partial: PartialFile) -> None:
    waits = list(WAITS_S)
    while before := partial.left:
        try:
            _get_range(url, partial)
        except Exception as error:
            waits = list(WAITS_S) if partial.left < before else waits
            if not waits or not _is_transient(error):
                raise
            wait_s = max(waits.pop(0), _asked_wait_s(error))
            if wait_s > WAITS_S[-1]:
                progress(("waiting", f"the hub asks for a pause of {wait_s} s"))
            time.sleep(wait_s)


def _asked_wait_s(error: Exception) -> int:
    """The pause that a 429 asks for. The hub counts requests in windows of five minutes."""
    if not (isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 429):
        return 0
    if (retry_after := error.response.headers.get("Retry-After", "")).isdecimal():
        return min(int(retry_after) + 1, 330)
    limit = parse_ratelimit_headers(error.response.headers)
    return min(limit.reset_in_seconds + 1, 330) if limit else 100


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _is_transient(error: Exception) -> bool:
    # A network error is not an OSError here. A full disk, HF_HUB_OFFLINE and an HTTP error status are.
    return not isinstance(error, OSError) or _status(error) in (408, 429, 500, 502, 503, 504)


@contextlib.contextmanager
def _ranged(url: str, start: int, count: int, timeout_s: float) -> Iterator[Any]:
    """Yields the reply to a range request. A mirror may ignore the range, and send the whole file with status 200."""
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, timeout=timeout_s) as reply:
        if reply.status_code >= 400:
            reply.read()
            hf_raise_for_status(reply)
        yield reply


def first_bytes(model: str, revision: str, name: str, count: int) -> bytes:
    received = bytearray()
    with _ranged(hf_hub_url(model, name, revision=revision), 0, count, timeout_s=15) as reply:
        for piece in reply.iter_bytes():
            received += piece
            if len(received) > count:
                break
    if len(received) < count:
        raise ConnectionError(f"the hub sent only a part of {name}")
    return bytes(received[:count])


def _get_range(url: str, partial: PartialFile) -> None:
    start, timeout_s = partial.done, max(constants.HF_HUB_DOWNLOAD_TIMEOUT, 30)
    with _ranged(url, start, min(partial.left, RANGE_BYTES), timeout_s) as reply:
        skip = 0 if reply.status_code == 206 else start
        for data in reply.iter_bytes(CHUNK_BYTES):
            new, skip = data[skip : skip + partial.left], max(skip - len(data), 0)
            partial.write(new)
            progress(("bytes", len(new)))
    if partial.done == start:
        raise EOFError(f"{url} ends before the size that the hub gives for it.")


@contextlib.contextmanager
def explained(model: str, revision: str) -> Iterator[None]:
    """Turns the library's errors into messages for the user."""
    try:
        yield
    except CallError:
        raise
    except Exception as error:  # Its HTTP library, and so its errors, differ by version.
        raise _explain(error, model, revision) from error


def _explain(error: Exception, model: str, revision: str) -> CallError:
    detail, status = str(error).strip().partition("\n")[0], _status(error)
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
        cause = f"head: the disk is full, storing {model}."
        fix = "make room, as with `sparkgap disk prune`, and try again; what has arrived is kept."
    elif isinstance(error, OSError) and (error.filename or error.errno in (errno.EIO, errno.EROFS, errno.EFBIG)):
        cause, fix = f"head: could not store {model}.", "check that folder's permissions and free space."
    else:
        limited = "It limits your requests for up to five minutes; `hf auth login` raises the limit."
        fix = "check the network and HF_HUB_OFFLINE, then try again; what has arrived is kept."
        return CallError(
            "The hub cannot be reached.", fix=fix, detail=limited if status == 429 else detail, kind="offline"
        )
    return CallError(cause, fix=fix, detail=detail)

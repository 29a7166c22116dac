"""Fetches hub files by ranges, inside the hub client's process.

The library's own download refuses files over 50 GB without Xet, and Xet was seen to take 13 GB of memory. This one
takes a few megabytes whatever the size, hashes as it goes, resumes, and writes in order so that a copy can follow it.
"""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers  # type: ignore[attr-defined]

from sparkgap.node.calls import CallError, progress
from sparkgap.node.files import mark_verified
from sparkgap.node.partial import CHUNK_BYTES, ModelFile, PartialFile, open_partial

FILES_AT_ONCE = 4
RANGE_BYTES = 4 * 2**30
WAITS_S = (0, 1, 3, 10)  # between tries that bring no byte


def download(model: str, revision: str, folder: str, files: list[ModelFile]) -> None:
    pool = ThreadPoolExecutor(FILES_AT_ONCE)
    # The largest first, so that the last minutes are not spent on one stream.
    largest_first = sorted(files, key=lambda file: -file.size)
    urls = [hf_hub_url(model, file.name, revision=revision) for file in largest_first]
    tasks = [pool.submit(_fetch, url, folder, file) for url, file in zip(urls, largest_first, strict=True)]
    damaged = [name for task in as_completed(tasks) if (name := task.result())]
    if damaged:
        raise CallError(
            f"{min(damaged)} of {model} came from the hub damaged, twice.",
            detail="It does not have the hash that the hub gives for it. The other files are kept.",
            fix="try again later, or check the proxy or mirror on the way.",
        )


def _fetch(url: str, folder: str, file: ModelFile) -> str:
    """Returns the file's name if it stays damaged. The first try may have resumed from bytes that were."""
    for _ in range(2):
        with open_partial(folder, file, resume=True) as partial:
            progress(("began", file.name))
            progress(("bytes", partial.done))
            _complete(url, partial)
            if partial.finish(file.blob):
                mark_verified(Path(folder, file.name), file.blob)
                progress(("whole", file.name))
                return ""
        progress(("bytes", -file.size))
    return file.name


def _complete(url: str, partial: PartialFile) -> None:
    waits = list(WAITS_S)
    while before := partial.left:
        try:
            _get_range(url, partial)
        except Exception as error:
            waits = list(WAITS_S) if partial.left < before else waits
            if not waits or not _may_pass(error):
                raise
            wait_s = max(waits.pop(0), _asked_wait_s(error))
            if wait_s > WAITS_S[-1]:
                progress(("waiting", f"the hub asks for a pause of {wait_s} s"))
            time.sleep(wait_s)


def _asked_wait_s(error: Exception) -> int:
    """The hub counts requests in windows of five minutes, and says when the next begins."""
    if not (isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 429):
        return 0
    if (retry_after := error.response.headers.get("Retry-After", "")).isdecimal():
        return min(int(retry_after) + 1, 330)
    limit = parse_ratelimit_headers(error.response.headers)
    return min(limit.reset_in_seconds + 1, 330) if limit else 100


def _may_pass(error: Exception) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429, 500, 502, 503, 504)
    # The HTTP library's own errors are no OSError; a full disk and HF_HUB_OFFLINE are.
    return not isinstance(error, OSError)


@contextlib.contextmanager
def _ranged(url: str, start: int, count: int, timeout_s: float) -> Iterator[Any]:
    """A mirror may ignore the range, and send the whole file with status 200."""
    wanted = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=build_hf_headers() | wanted, timeout=timeout_s) as reply:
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

"""Fetches hub files by ranges, inside the hub client's process.

The library's own download refuses files over 50 GB without Xet, and Xet was seen to take 13 GB of memory. This one
takes a few megabytes whatever the size, hashes as it goes, resumes, and writes in order so that a copy can follow it.
"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub as hf

from sparkgap.node.calls import progress
from sparkgap.node.files import mark_verified
from sparkgap.node.partial import CHUNK_BYTES, ModelFile, PartialFile, open_partial

RANGE_BYTES = 4 * 2**30
WAITS_S = (0, 1, 3, 10)  # between tries that bring no byte


def fetch_file(model: str, revision: str, folder: str, file: ModelFile) -> bool:
    """Downloads a file into a snapshot folder. Returns whether it has the hub's hash."""
    for _ in range(2):  # The first try may resume from damaged bytes.
        with open_partial(folder, file, resume=True) as partial:
            progress(("began", file.name))
            progress(("bytes", partial.done))
            _complete(hf.hf_hub_url(model, file.name, revision=revision), partial)
            if partial.finish(file.blob):
                mark_verified(Path(folder, file.name), file.blob)
                progress(("whole", file.name))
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
    if not (isinstance(error, hf.errors.HfHubHTTPError) and error.response.status_code == 429):
        return 0
    if (retry_after := error.response.headers.get("Retry-After", "")).isdecimal():
        return min(int(retry_after) + 1, 330)
    limit = hf.utils.parse_ratelimit_headers(error.response.headers)  # type: ignore[attr-defined]
    return min(limit.reset_in_seconds + 1, 330) if limit else 100


def http_status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, hf.errors.HfHubHTTPError) else None


def _is_transient(error: Exception) -> bool:
    # The HTTP library's own errors are no OSError; a full disk, HF_HUB_OFFLINE and an error status are.
    return not isinstance(error, OSError) or http_status(error) in (408, 429, 500, 502, 503, 504)


@contextlib.contextmanager
def _ranged(url: str, start: int, count: int, timeout_s: float) -> Iterator[Any]:
    """Yields the reply to a range request. A mirror may ignore the range, and send the whole file with status 200."""
    headers = hf.utils.build_hf_headers()  # type: ignore[attr-defined]
    headers |= {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
    with hf.get_session().stream("GET", url, headers=headers, timeout=timeout_s) as reply:
        if reply.status_code >= 400:
            reply.read()
            hf.utils.hf_raise_for_status(reply)  # type: ignore[attr-defined]
        yield reply


def first_bytes(model: str, revision: str, name: str, count: int) -> bytes:
    received = bytearray()
    with _ranged(hf.hf_hub_url(model, name, revision=revision), 0, count, timeout_s=15) as reply:
        for piece in reply.iter_bytes():
            received += piece
            if len(received) > count:
                break
    if len(received) < count:
        raise ConnectionError(f"the hub sent only a part of {name}")
    return bytes(received[:count])


def _get_range(url: str, partial: PartialFile) -> None:
    start, timeout_s = partial.done, max(hf.constants.HF_HUB_DOWNLOAD_TIMEOUT, 30)
    with _ranged(url, start, min(partial.left, RANGE_BYTES), timeout_s) as reply:
        skip = 0 if reply.status_code == 206 else start
        for data in reply.iter_bytes(CHUNK_BYTES):
            new, skip = data[skip : skip + partial.left], max(skip - len(data), 0)
            partial.write(new)
            progress(("bytes", len(new)))
    if partial.done == start:
        raise EOFError(f"{url} ends before the size that the hub gives for it.")

"""Fetches one small file from the web into a folder of its own."""

import hashlib
import http.client
import urllib.error
import urllib.request
from collections.abc import Iterator

from sparkgap.node import derived
from sparkgap.node.calls import CallError, call
from sparkgap.node.partial import CHUNK_BYTES

MOST_BYTES = 256 * 2**20


@call(timeout_s=None)
def fetch(folder: str, url: str, name: str, sha256: str) -> None:
    digest = hashlib.sha256()
    with derived.making(folder) as partial, (partial / name).open("wb") as file:
        for data in _body(url):
            digest.update(data)
            file.write(data)
            if file.tell() > MOST_BYTES:
                raise CallError(f"{url} is larger than 256 MiB.", fix="put so large an input on the hub.")
        if sha256 and digest.hexdigest() != sha256:
            raise CallError(
                f"{url} is not the file that the recipe pins.",
                detail=f"Its SHA-256 is {digest.hexdigest()}, not {sha256}.",
                fix="try again; if it has changed for good and you trust it, put its new `sha256` in the recipe.",
            )


def _body(url: str) -> Iterator[bytes]:
    try:
        with urllib.request.urlopen(url, timeout=30) as reply:
            while data := reply.read(CHUNK_BYTES):
                yield data
            if reply.length:
                raise http.client.IncompleteRead(b"", reply.length)
    except UnicodeError as error:  # from the look-up of a name such as `example..org`
        raise CallError(f"{url} has no valid host name.", fix="correct that input's `url`.") from error
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code in (401, 403, 404, 410):
            fix = "correct that input's `url` in a copy of the recipe."
            raise CallError(f"{url} is gone, or not public: HTTP {error.code}.", fix=fix) from error
        raise CallError(f"{url} cannot be reached.", detail=str(error), fix="check the network.") from error

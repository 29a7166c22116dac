"""Tells whether blocks on the disk were computed by the model that is being served."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

SAMPLE_BYTES = 2**16
LARGE_BYTES = 2**20


def fingerprint(folders: Iterable[Path], settings: str) -> bytes:
    """A digest of `settings` and of the weights in the folders: each file's name, size, time of change and a sample.

    Reading them whole would take minutes.
    """
    digest = hashlib.sha256(settings.encode())
    for path in (path for folder in folders for path in sorted(folder.iterdir()) if path.is_file()):
        status = path.stat()
        if path.suffix == ".safetensors" or status.st_size >= LARGE_BYTES:
            digest.update(repr((path.name, status.st_size, status.st_mtime_ns)).encode())
            with path.open("rb") as file:
                digest.update(os.pread(file.fileno(), SAMPLE_BYTES, status.st_size // 2))
    return digest.digest()

"""Small file operations that both the head and the nodes rely on."""

import errno
import json
import os
from pathlib import Path
from typing import Any

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def temporary_name(path: Path) -> Path:
    """A hidden name beside `path`. It is random, since another thread or node may be making the same file."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}")


def write_whole(path: Path, text: str | bytes, *, durable: bool = True, mode: int = 0o600) -> None:
    """Replaces a file atomically. If `durable`, a power cut leaves one whole version."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = temporary_name(path)
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(text.encode() if isinstance(text, str) else text)
            if mode != 0o600:
                partial.chmod(mode)
            if durable:
                file.flush()
                os.fsync(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def overwrite_json(path: Path, text: str) -> None:
    """Writes JSON into the blocks that a file already has, which works on a full disk. Raises if it does not fit."""
    with path.open("r+b", buffering=0) as file:
        found, data = os.fstat(file.fileno()), text.encode()
        if len(data) > found.st_blocks * 512:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        file.write(data.ljust(found.st_size))  # One write, so that no reader sees the old text's end.


def read_text(path: str | Path) -> str:
    """The text of a file in /proc, /sys or /etc, stripped. It is empty if the file cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:  # Text mode is slower, and a poll reads all of /proc.
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file. It is empty if the file is absent or damaged, as a power cut may leave it."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def hub_cache() -> Path:
    """Where Hugging Face's own tools keep models on this machine."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser().absolute()


def own_folder(kind: str) -> Path:
    """sparkgap's `config`, `state` or `cache` folder on this machine."""
    if home := os.environ.get("SPARKGAP_HOME"):
        return Path(home).expanduser().resolve() / kind
    usual = {"config": "~/.config", "state": "~/.local/state", "cache": "~/.cache"}[kind]
    return Path(os.environ.get(f"XDG_{kind.upper()}_HOME") or usual).expanduser().absolute() / "sparkgap"

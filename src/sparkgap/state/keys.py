"""The key that clients show to the gateway."""

import secrets
from pathlib import Path

from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import decode
from sparkgap.node.disk import own_folder, write_whole
from sparkgap.plan.launch import Plan


def key_path() -> Path:
    return own_folder("config") / "api-key"


def client_key(plan: Plan) -> str:
    """Returns the key that this launch's clients must show, or an empty one if it asks for none."""
    return api_key() if plan.common.needs_key else ""


def api_key() -> str:
    """Returns the stored key, and makes one if there is none."""
    path = key_path()
    if not (path.exists() and (key := decode(path.read_bytes()).strip())):
        write_whole(path, (key := f"sk-{secrets.token_urlsafe(32)}") + "\n")
    if path.stat().st_mode & 0o077:
        path.chmod(0o600)
    if not (key.isascii() and key.isprintable()):
        raise SparkgapError(f"{path} does not hold one line of ASCII text.", fix="delete it to get a new key.")
    return key

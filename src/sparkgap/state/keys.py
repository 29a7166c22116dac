"""The keys that clients show to the gateway: the owner's, which is stored as it is, and a named one for each person.

A named key is one file, whose name is the key's hash. So the gateway finds it with one look-up, a damaged file costs
one key, and a key can be removed even when the disk is full.
"""

import contextlib
import hashlib
import re
import secrets
from pathlib import Path

import filelock

from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.core.store import Format
from sparkgap.core.text import decode, suggest
from sparkgap.core.value import Value
from sparkgap.node.disk import own_folder, write_whole
from sparkgap.plan.launch import Plan

# The callers that have no named key: the holder of the owner's key, and whoever uses a server that asks for none.
OWNER, ANONYMOUS = "owner", "anonymous"
NAMED_PREFIX = "sk-sparkgap-"
NAME = re.compile(r"\w[\w.@-]{0,63}")


class NamedKey(Value):
    name: str


NAMED_KEY = Format("a named key", NamedKey.model_validate)


def key_path() -> Path:
    return own_folder("config") / "api-key"


def client_key(plan: Plan) -> str:
    """Returns the key that this launch's clients must show, or an empty one if it asks for none."""
    return api_key() if plan.common.needs_key else ""


def api_key() -> str:
    """Returns the owner's key, and makes one if there is none."""
    path = key_path()
    if not (key := stored_api_key()):
        write_whole(path, (key := f"sk-{secrets.token_urlsafe(32)}") + "\n")
    if path.stat().st_mode & 0o077:
        path.chmod(0o600)
    if not (key.isascii() and key.isprintable()):
        raise SparkgapError(f"{path} does not hold one line of ASCII text.", fix="delete it to get a new key.")
    return key


def stored_api_key() -> str:
    """Returns the owner's key, or an empty one if none has been made."""
    try:
        return decode(key_path().read_bytes()).strip()
    except FileNotFoundError:
        return ""


def named_key_path(key: str) -> Path:
    """Returns the file that exists for as long as this key is valid."""
    # A key is 256 random bits, so its hash needs neither a salt nor to be slow.
    return _folder() / f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()}.json"


def name_in(path: Path) -> str | None:
    """Returns the name in a key's file, or None if the file is absent or damaged."""
    with contextlib.suppress(SparkgapError):
        if stored := NAMED_KEY.load(path):
            return stored.name
    return None


def named_keys() -> dict[str, Path]:
    """Returns each named key's file, in the order of their names."""
    return dict(sorted((name, path) for path in _folder().glob("*.json") if (name := name_in(path))))


def add_key(name: str) -> str:
    """Makes a key for `name` and returns it. Only its hash is stored."""
    if not NAME.fullmatch(name):
        fix = "use up to 64 letters, digits and `._@-`, and begin with a letter or a digit."
        raise UsageError(f"{name[:80]!r} cannot be a key's name.", fix=fix)
    if name.lower() in (OWNER, ANONYMOUS):
        raise UsageError(f"The name `{name}` is reserved.", fix="choose another. `sparkgap key` prints your own key.")
    _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with filelock.FileLock(_folder() / "lock"):
        if taken := next((other for other in named_keys() if other.lower() == name.lower()), None):
            fix = f"to replace it, first run `sparkgap key remove {taken}`."
            raise SparkgapError(f"There is already a key named `{taken}`.", fix=fix)
        key = NAMED_PREFIX + secrets.token_urlsafe(32)
        NAMED_KEY.save(named_key_path(key), NamedKey(name=name))
    return key


def remove_key(name: str) -> None:
    if name == OWNER:
        fix = f"to replace it, delete {key_path()} and run `sparkgap restart`."
        raise UsageError("The owner's key cannot be removed.", fix=fix)
    if name not in (known := named_keys()):
        fix = suggest(name, known) if known else "`sparkgap key add NAME` makes one."
        raise SparkgapError(f"There is no key named `{name}`.", fix=fix)
    known[name].unlink(missing_ok=True)


def _folder() -> Path:
    return own_folder("config") / "keys"

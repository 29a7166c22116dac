"""The file that keeps the head's other accounts away from the engine: its socket, or a key that only it and we know."""

import os
from pathlib import Path

from sparkgap.node import programs
from sparkgap.node.disk import read_text

SOCKET, KEY, KEY_AS_YAML = "socket", "api-key", "api-key.yaml"
LINK = "private"  # to the file's folder, from the rank's working folder
IN_CONTAINER = "/run/sparkgap"
LONGEST_SOCKET_PATH = 107


def as_seen_by_engine(file: str, in_container: bool) -> str:
    if in_container:
        return f"{IN_CONTAINER}/{Path(file).name}"
    return file if len(os.fsencode(file)) <= LONGEST_SOCKET_PATH else f"{LINK}/{Path(file).name}"


def prepare(file: Path, run_folder: Path) -> None:
    """Makes room for the socket, or writes a new key."""
    # The outer folder keeps others out, so the inner one can be open to whichever user a container runs as.
    for folder, mode in ((file.parent.parent, 0o700), (file.parent, 0o777)):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(mode)
    for name in (SOCKET, KEY, KEY_AS_YAML):
        (file.parent / name).unlink(missing_ok=True)
    (run_folder / LINK).symlink_to(file.parent)
    if file.name != SOCKET:
        file.write_text(f"{'api-key: ' * (file.name == KEY_AS_YAML)}sk-{os.urandom(32).hex()}\n")
        file.chmod(0o600 if file.name == KEY else 0o644)


def key_in(folder: Path) -> str:
    """The engine's key, or an empty text if it has none."""
    return (read_text(folder / KEY) or read_text(folder / KEY_AS_YAML)).rpartition(" ")[2].strip()


def is_closed_to_us(run_folder: Path) -> bool:
    """Whether a container's user has made the socket. Under Docker that is root, and only root could connect."""
    try:
        socket = (run_folder / LINK / SOCKET).lstat()
    except OSError:
        return False
    return socket.st_uid != os.getuid() and not socket.st_mode & 0o002


def open_to_us(runtime: str, name: str) -> None:
    programs.run(runtime, "exec", name, "chmod", "666", f"{IN_CONTAINER}/{SOCKET}", timeout_s=3)

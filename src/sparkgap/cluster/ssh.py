"""The system's OpenSSH, with the user's own configuration and host-key checks left on."""

import hashlib
import os
import shlex
import stat
import subprocess
from pathlib import Path

from sparkgap.errors import Unreachable
from sparkgap.node.disk import own_folder

OPTIONS = ["BatchMode=yes", "ConnectTimeout=5", "ServerAliveInterval=3", "ServerAliveCountMax=3"]
# What the user's configuration may hold for interactive logins, and a worker has no need of.
OPTIONS += ["ForwardAgent=no", "ForwardX11=no", "ClearAllForwardings=yes", "RemoteCommand=none"]

# A sign in ssh's output, the cause, and the fix.
FAILURES = [
    (
        "IDENTIFICATION HAS CHANGED",
        "its host key has changed",
        "if you expected that, run `ssh {0}` and do as it says.",
    ),
    ("Host key verification failed", "its host key is not known", "run `ssh {0}` once and accept the key."),
    ("Permission denied (", "it refused your SSH key", "ssh-copy-id {0}"),
    ("Too many authentication", "it refused your SSH key", "ssh-copy-id {0}"),
    ("Could not resolve hostname", "no machine has that name", "correct it with `sparkgap init WORKER...`."),
    ("Connection refused", "it is unreachable: nothing listens for SSH", "there, run `sudo systemctl start ssh`."),
    ("python3: ", "python3 does not run there", "ssh -t {0} sudo apt install python3"),
    ("too old", "its python3 is older than 3.10", "put a newer one first on its PATH."),
]


def _control_options() -> list[str]:
    # A socket's path may have about a hundred bytes, which rules out the state folder.
    folder = Path(f"/tmp/sparkgap-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:
        return ["ControlPath=none"]  # Someone else's folder: do without sharing.
    home = hashlib.sha256(bytes(own_folder("state"))).hexdigest()[:8]
    return ["ControlMaster=auto", "ControlPersist=20", f"ControlPath={folder}/{home}-%C"]


def _ssh(*flags: str) -> list[str]:
    return ["ssh", *flags, *(word for option in OPTIONS + _control_options() for word in ("-o", option))]


def command(target: str, remote: list[str]) -> list[str]:
    return [*_ssh("-T"), "--", target, shlex.join(remote)]


def hang_up(targets: list[str]) -> None:
    """End each shared connection once its last user has left, instead of letting it linger."""
    for target in targets:
        subprocess.run([*_ssh("-O", "stop"), "--", target], stdin=subprocess.DEVNULL, capture_output=True, timeout=5)


def explain(target: str, complaint: str) -> Unreachable:
    unknown = ("it is unreachable over SSH", "check its power and network, then try `ssh {0} true`.")
    cause, fix = next(((cause, fix) for sign, cause, fix in FAILURES if sign in complaint), unknown)
    last_line = complaint.strip().rpartition("\n")[2]
    return Unreachable(f"worker {target}: {cause}.", detail=last_line, fix=fix.format(target))

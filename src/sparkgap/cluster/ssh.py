"""The system's OpenSSH, with the user's own configuration and host-key checks left on."""

import asyncio
import hashlib
import os
import shlex
import stat
from collections.abc import Sequence
from pathlib import Path

from sparkgap.core.errors import Unreachable
from sparkgap.node import programs
from sparkgap.node.disk import own_folder

OPTIONS = ["BatchMode=yes", "ConnectTimeout=5", "ServerAliveInterval=3", "ServerAliveCountMax=3"]
# Turns off what the user's configuration may set for interactive logins.
OPTIONS += ["ForwardAgent=no", "ForwardX11=no", "ClearAllForwardings=yes", "RemoteCommand=none"]
# For bulk data, which would hold up the shared connection. AES has instructions of its own on a Spark's cores.
OWN_CONNECTION = ["-o", "ControlPath=none", "-o", "Compression=no", "-o", "Ciphers=^aes128-gcm@openssh.com"]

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
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return ["ControlPath=none"]  # The disk is full, and `down` must still reach the workers.
    if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:
        return ["ControlPath=none"]  # Someone else's folder: do without sharing.
    home = hashlib.sha256(bytes(own_folder("state"))).hexdigest()[:8]
    return ["ControlMaster=auto", "ControlPersist=20", f"ControlPath={folder}/{home}-%C"]


def _ssh(*flags: str) -> list[str]:
    return ["ssh", *flags, *(word for option in OPTIONS + _control_options() for word in ("-o", option))]


def command(target: str, remote: list[str], route: Sequence[str] = ()) -> list[str]:
    """The command that runs `remote` there. The options of `route` win, since ssh keeps an option's first value."""
    return [*_ssh("-T", *route), "--", target, shlex.join(remote)]


async def route(hops: Sequence[tuple[str, str]]) -> list[str]:
    """Options that reach the last hop's account and host key at another of its addresses, through the hops before it.

    A hop is an SSH target and that address. Returns no options if nothing answers there.
    """
    (target, address), proxy = hops[-1], "none"
    _, listed = await asyncio.to_thread(programs.run, "ssh", "-G", "--", target)
    known = {name: value for name, _, value in (line.partition(" ") for line in listed.splitlines())}
    host, port = known.get("hostname", target), known.get("port", "22")
    alias = known.get("hostkeyalias") or (host if port == "22" else f"[{host}]:{port}")
    if hops[:-1]:
        if not (earlier := await route(hops[:-1])):
            return []
        # ProxyJump cannot give the neighbour options of its own, such as its address on the cable.
        proxy = shlex.join([*_ssh("-W", f"{address}:{port}", *earlier), "--", hops[-2][0]]).replace("%", "%%")
    wanted = [f"HostName={address}", f"HostKeyAlias={alias}", f"ProxyCommand={proxy}", "CheckHostIP=no"]
    options = [*OWN_CONNECTION, *(word for option in wanted for word in ("-o", option))]
    return options if (await asyncio.to_thread(programs.run, *command(target, ["true"], options)))[0] else []


def disconnect(targets: Sequence[str]) -> None:
    """Makes each shared connection close as soon as its last session ends."""
    for target in targets:
        programs.run(*_ssh("-O", "stop"), "--", target, timeout_s=5)


def explain(target: str, stderr: str) -> Unreachable:
    unknown = ("it is unreachable over SSH", "check its power and network, then try `ssh {0} true`.")
    cause, fix = next(((cause, fix) for sign, cause, fix in FAILURES if sign in stderr), unknown)
    last_line = stderr.strip().rpartition("\n")[2]
    return Unreachable(f"worker {target}: {cause}.", detail=last_line, fix=fix.format(target))

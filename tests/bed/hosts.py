"""Hosts in network namespaces, joined by a bridge, each with its own sshd, home, host name and /dev/shm.

A worker sees neither this checkout, nor the head's files, nor the model cache. All hosts share one process table.
"""

import contextlib
import ctypes
import functools
import os
import pwd
import secrets
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

from sparkgap.node.disk import hub_cache
from tests.bed.head import CHECKOUT, STANDIN, Head, eventually

CLONE_NEWNET = 0x40000000
PATH = "/srv/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
# The default exchange is three quarters of what a login costs. Benchmarks keep it, as a user's nodes do.
QUICK_LOGIN = ["KexAlgorithms curve25519-sha256"]


def why_not():
    if os.geteuid():
        return "network namespaces need root"
    return next((f"{tool} is not installed" for tool in ("ip", "/usr/sbin/sshd") if not shutil.which(tool)), "")


def run(*command):
    return subprocess.run([str(word) for word in command], check=True, capture_output=True, text=True).stdout


def make_key(path):
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path)
    return Path(f"{path}.pub").read_text()


class Host:
    def __init__(self, bed, index):
        self.name = f"worker{index}" if index else "head"
        self.namespace, self.address = f"{bed.tag}-{index}", f"10.77.0.{index + 1}"
        self.disk = bed.folder / self.name  # It is /srv inside the host.
        self.home = self.disk / self.name
        self.sshd = None
        (self.home / ".ssh").mkdir(parents=True)
        (self.disk / "bin").mkdir()
        shutil.copy(STANDIN, self.disk / "bin/standin-engine")
        self.host_key = make_key(self.disk / "host_key")

    def boot(self, authorized_key, hidden, more_settings):
        (self.home / ".ssh/authorized_keys").write_text(authorized_key)
        others = "".join(line for line in Path("/etc/passwd").read_text().splitlines(True) if line[:5] != "root:")
        (self.disk / "passwd").write_text(f"root:*:0:0::/srv/{self.name}:/bin/sh\n{others}")
        settings = ["ListenAddress 0.0.0.0", "HostKey /srv/host_key", "PidFile /srv/sshd.pid", "UsePAM no"]
        settings += ["StrictModes no", "PasswordAuthentication no", "KbdInteractiveAuthentication no"]
        (self.disk / "sshd_config").write_text("\n".join([*settings, *more_settings, f"SetEnv PATH={PATH}"]) + "\n")
        script = [f"hostname {self.name}", f"mount --bind {shlex.quote(str(self.disk))} /srv"]
        script += ["mount --bind /srv/passwd /etc/passwd", "mount -t tmpfs tmpfs /dev/shm"]
        script += [f"[ ! -d {folder} ] || mount -t tmpfs tmpfs {folder}" for folder in map(shlex.quote, hidden)]
        script += ["exec /usr/sbin/sshd -D -f /srv/sshd_config -E /srv/sshd.log"]
        isolate = ["nsenter", f"--net=/run/netns/{self.namespace}", "unshare", "--uts", "--ipc", "--mount"]
        self.sshd = subprocess.Popen([*isolate, "sh", "-ec", "\n".join(script)], cwd="/")
        eventually((self.disk / "sshd.pid").exists)

    @property
    def enter(self):
        return ["nsenter", "--target", str(self.sshd.pid), "--net", "--uts", "--ipc", "--mount"]

    def pids(self):
        return [int(pid) for pid in run("ip", "netns", "pids", self.namespace).split()]

    def strays(self):
        """Command lines of everything here but the listening sshd."""
        lines = []
        for pid in set(self.pids()) - {self.sshd.pid, os.getpid()}:
            with contextlib.suppress(OSError):
                lines.append(Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " "))
        return [line for line in lines if line]


class Bed:
    def __init__(self, folder, count, private=(), sshd_settings=()):
        """`private` names more folders that only the head may read."""
        self.folder, self.tag = Path(folder), f"sparkgap-{secrets.token_hex(3)}"
        self.hosts = [Host(self, index) for index in range(count)]
        self._hidden = [str(each) for each in (*private, self.folder, hub_cache(), CHECKOUT)]
        self._namespaces, self._sshd_settings = [], sshd_settings

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._wire()
            ssh = self.hosts[0].home / ".ssh"
            key = make_key(ssh / "id_ed25519")
            (ssh / "known_hosts").write_text("".join(f"{host.address} {host.host_key}" for host in self.hosts))
            (ssh / "config").write_text("".join(f"Host {h.name}\n HostName {h.address}\n" for h in self.hosts))
            Path("/run/sshd").mkdir(exist_ok=True)
            for index, host in enumerate(self.hosts):
                host.boot(key, self._hidden if index else [], self._sshd_settings)
            on_failure.pop_all()
        return self

    def _wire(self):
        for namespace in (self.tag, *(host.namespace for host in self.hosts)):
            run("ip", "netns", "add", namespace)
            self._namespaces.append(namespace)
        run("ip", "-n", self.tag, "link", "add", "switch", "up", "type", "bridge")
        for host in self.hosts:
            pair = ["type", "veth", "peer", "name", "fab0", "netns", host.namespace]
            run("ip", "-n", self.tag, "link", "add", host.name, "master", "switch", "up", *pair)
            run("ip", "-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "fab0")
            for device in ("lo", "fab0"):
                run("ip", "-n", host.namespace, "link", "set", device, "up")

    def __exit__(self, *_):
        for namespace in self._namespaces:
            for pid in set(map(int, run("ip", "netns", "pids", namespace).split())) - {os.getpid()}:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            run("ip", "netns", "delete", namespace)
        for host in self.hosts:
            if host.sshd:
                host.sshd.wait()

    def head(self, folder, warm=None):
        """The `sparkgap` command on the first host, with the others as its workers."""
        home = f"/srv/{self.hosts[0].name}"
        env = {"HOME": home, "HF_HUB_CACHE": f"{folder}/hub", "PATH": PATH, "USER": pwd.getpwuid(0).pw_name}
        env["SPARKGAP_WORKERS"] = ",".join(host.name for host in self.hosts[1:])
        warm = warm and functools.partial(warm, beside=self.hosts[0].sshd.pid)
        return Head(folder, self.hosts[0].enter, env, standin=["standin-engine"], warm=warm)

    @contextlib.contextmanager
    def link_cut(self, host):
        """Frames vanish at the switch; both ends still see a carrier."""
        run("ip", "-n", self.tag, "link", "set", host.name, "nomaster")
        try:
            yield
        finally:
            run("ip", "-n", self.tag, "link", "set", host.name, "master", "switch")

    @contextlib.contextmanager
    def on_head(self):
        """Sockets that this thread opens meanwhile belong to the head."""
        libc = ctypes.CDLL(None, use_errno=True)
        with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{self.hosts[0].namespace}") as head:
            assert libc.setns(head.fileno(), CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert libc.setns(own.fileno(), CLONE_NEWNET) == 0

    def assert_nothing_runs(self):
        with contextlib.suppress(AssertionError):
            eventually(lambda: not any(host.strays() for host in self.hosts), 10)
        assert {host.name: host.strays() for host in self.hosts if host.strays()} == {}

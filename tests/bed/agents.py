"""The real Codex, Claude Code and opencode. Each gets an empty home, and what `sparkgap connect` prints for it."""

import contextlib
import ctypes
import os
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from tests.bed.engines import CACHE
from tests.bed.head import SPARKGAP
from tests.bed.hosts import CLONE_NEWNET, run

PROGRAMS = CACHE / "agents/node_modules/.bin"
# Each reads its task from standard input, and may use its tools without asking.
COMMANDS = {
    "codex": ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "-"],
    "claude-code": ["claude", "--print", "--allowedTools", "Read,Write"],
    "opencode": ["opencode", "run"],
}
CONFIG_FILES = {"codex": ".codex/config.toml", "opencode": ".config/opencode/opencode.jsonc"}


def why_not():
    if os.geteuid():
        return "network namespaces need root"
    return next((f"{tool} is not installed" for tool in ("ip", "npm") if not shutil.which(tool)), "")


def install():
    subprocess.run([Path(__file__).with_name("install-agents.sh"), CACHE / "agents"], check=True)


@contextlib.contextmanager
def only_loopback():
    """This thread, and all that it starts meanwhile, is in a new network namespace."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as own:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            run("ip", "link", "set", "lo", "up")
            assert [name for _, name in socket.if_nameindex()] == ["lo"]
            yield
        finally:
            assert libc.setns(own.fileno(), CLONE_NEWNET) == 0


class Agent:
    """One run of an agent, in the folder `project`. Use it as a context manager."""

    def __init__(self, name, head, folder, *, by_connect=False):
        """With `by_connect`, `connect --run` starts it, and it gets no file or variable from here."""
        self.name, self.project, self._home = name, folder / name / "project", folder / name / "home"
        self.project.mkdir(parents=True)
        self._home.mkdir()
        self._log, self._process = folder / name / "log", None
        self._command = (
            [SPARKGAP, "connect", name, "--run", "--", *COMMANDS[name][1:]] if by_connect else COMMANDS[name]
        )
        printed = (
            f"export SPARKGAP_HOME={head.env['SPARKGAP_HOME']}" if by_connect else head.run("connect", name).stdout
        )
        if name in CONFIG_FILES and not by_connect:
            (path := self._home / CONFIG_FILES[name]).parent.mkdir(parents=True)
            path.write_text(printed)
        exports = [shlex.split(line.partition("export ")[2]) for line in printed.splitlines()]
        self._env = dict(word.split("=", 1) for words in exports for word in words)
        self._env |= {"HOME": str(self._home), "PATH": f"{PROGRAMS}:{Path(shutil.which('node')).parent}:/usr/bin:/bin"}

    def start(self, task):
        (path := self._log.with_name("task")).write_text(task)
        with path.open() as stdin, self._log.open("w") as log, self._log.with_name("answer").open("w") as answer:
            streams = {"stdin": stdin, "stdout": answer, "stderr": log}
            options = {"cwd": self.project, "env": self._env, "start_new_session": True}
            self._process = subprocess.Popen(self._command, **streams, **options)

    def has_ended(self):
        return self._process.poll() is not None

    def answer(self, within_s=240):
        """What it printed. Fails with its log unless it ends well in time."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(within_s)
        answer, status = self._log.with_name("answer").read_text(), self._process.returncode
        assert status == 0, f"{self.name} gave {status}:\n{answer}\n{self._log.read_text()[-3000:]}"
        return answer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


@contextlib.contextmanager
def every_agent(head, folder, **options):
    with contextlib.ExitStack() as running:
        yield [running.enter_context(Agent(name, head, folder, **options)) for name in COMMANDS]

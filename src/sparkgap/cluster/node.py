"""A connection to one machine. The head and the workers run the same node program; only the command differs."""

import asyncio
import contextlib
import fcntl
import functools
import importlib.util
import io
import marshal
import os
import sys
import zipfile
from collections.abc import AsyncIterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path

from sparkgap.cluster import ssh
from sparkgap.core.errors import NodeError, SparkgapError, Unreachable
from sparkgap.core.rpc import Connection, Process, spawn
from sparkgap.node.calls import CallError

HEAD = "localhost"

# Takes the node program from standard input into a file with no name, so that nothing is installed. The file is
# in memory: a node whose disk is full must still be watched and stopped.
BOOTSTRAP = (
    "import os,sys;"
    'sys.version_info<(3,10) and sys.exit("too old");'
    'i=sys.stdin.buffer;f=open(os.memfd_create("sparkgap"),"wb");f.write(i.read(int(i.readline())));f.flush();'
    'sys.path.insert(0,"/proc/self/fd/"+str(f.fileno()));'
    "from sparkgap.node.agent import serve;serve()"
)
PYTHON_FLAGS = ["-I", "-S", "-X", "utf8", "-c", BOOTSTRAP]
# Not the link in sparkgap's virtual environment, which an upgrade may delete under a running supervisor.
HEAD_PYTHON = os.path.realpath(sys.executable)


@functools.cache
def _program() -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("sparkgap/__init__.py", "")
        for path in sorted((Path(__file__).parent.parent / "node").glob("*.py")):
            archive.writestr(f"sparkgap/node/{path.name}", path.read_bytes())
            archive.writestr(f"sparkgap/node/{path.stem}.pyc", _bytecode(path))
    return b"%d\n" % len(packed.getvalue()) + packed.getvalue()


def _bytecode(path: Path) -> bytes:
    """A module's .pyc, which saves each connection from compiling. A node with another Python uses the source."""
    code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
    unchecked = (1).to_bytes(4, "little") + bytes(8)
    return importlib.util.MAGIC_NUMBER + unchecked + marshal.dumps(code)


def describe(rank: int, host: str) -> str:
    return f"worker {host}" if rank else "head"


class Node(Connection):
    """Runs calls on one machine. With SSH options in `route`, it has a connection of its own, not the shared one."""

    def __init__(self, rank: int, host: str, route: Sequence[str] = ()) -> None:
        super().__init__()
        self.rank, self.host, self.route, self.name = rank, host, route, describe(rank, host)

    async def _start(self) -> Process:
        remote = ["python3", *PYTHON_FLAGS]
        argv = ssh.command(self.host, remote, self.route) if self.rank else [HEAD_PYTHON, *PYTHON_FLAGS]
        try:
            process = await spawn(argv, longest_reply=2**24)
        except FileNotFoundError as error:
            raise Unreachable("head: ssh is not installed.", fix="sudo apt install openssh-client") from error
        assert process.stdin
        if self.route:  # With the usual 64 KiB, a copy spends its time on context switches.
            with contextlib.suppress(OSError):
                fcntl.fcntl(process.stdin.get_extra_info("pipe"), fcntl.F_SETPIPE_SZ, 2**20)
        process.stdin.write(_program())
        return process

    def _error(self, error: CallError) -> NodeError:
        if error.kind == "timeout":
            fix = "check that it is on, connected and not out of memory."
            return Unreachable(f"{self.name}: it is unreachable: {error.cause}", fix=fix)
        if error.kind != "ended":
            return NodeError(f"{self.name}: {error.cause}", detail=error.detail, fix=error.fix)
        if self.rank and "Traceback" not in error.detail:
            return ssh.explain(self.host, error.detail)
        return NodeError(f"{self.name}: the node program ended unexpectedly.", detail=error.detail[-1000:])


@contextlib.asynccontextmanager
async def connect(hosts: Sequence[str]) -> AsyncIterator[list[Node]]:
    if hosts and (sys.platform != "linux" or not os.path.exists("/proc/meminfo")):
        raise SparkgapError("sparkgap runs on Linux only.", fix="run it on a Spark, or in WSL or a Linux VM.")
    nodes = [Node(rank, host) for rank, host in enumerate(hosts)]
    try:
        yield nodes
    finally:
        await asyncio.gather(*(node.close() for node in nodes))

"""A connection to one machine. The head and the workers run the same node program; only the command differs."""

import asyncio
import contextlib
import fcntl
import functools
import importlib.util
import io
import json
import marshal
import os
import sys
import zipfile
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from sparkgap.cluster import ssh
from sparkgap.core.errors import NodeError, SparkgapError, Unreachable

HEAD = "localhost"

# Takes the node program from standard input into a file with no name, so that nothing is installed.
BOOTSTRAP = (
    "import sys,tempfile;"
    'sys.version_info<(3,10) and sys.exit("too old");'
    "i=sys.stdin.buffer;f=tempfile.TemporaryFile();f.write(i.read(int(i.readline())));f.flush();"
    'sys.path.insert(0,"/proc/self/fd/"+str(f.fileno()));'
    "from sparkgap.node.agent import serve;serve()"
)
PYTHON_FLAGS = ["-I", "-S", "-X", "utf8", "-c", BOOTSTRAP]


@functools.cache
def _program() -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("sparkgap/__init__.py", "")
        for path in sorted((Path(__file__).parent.parent / "node").glob("*.py")):
            archive.writestr(f"sparkgap/node/{path.name}", path.read_bytes())
            archive.writestr(f"sparkgap/node/{path.stem}.pyc", _bytecode(path))
    return b"%d\n" % len(packed.getvalue()) + packed.getvalue()


def _bytecode(path: Path) -> bytes:
    """Compiling would be most of a connection's cost. A node with another Python passes this over for the source."""
    code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
    unchecked = (1).to_bytes(4, "little") + bytes(8)
    return importlib.util.MAGIC_NUMBER + unchecked + marshal.dumps(code)


def describe(rank: int, host: str) -> str:
    return f"worker {host}" if rank else "head"


class Node:
    """Connects at the first call, and again after any call that did not end cleanly."""

    def __init__(self, rank: int, host: str, route: Sequence[str] = ()) -> None:
        self.rank, self.host, self.route, self.name = rank, host, route, describe(rank, host)
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()

    async def call(
        self,
        call: str,
        *,
        timeout_s: float | None = 30,
        on_progress: Callable[[str], None] | None = None,
        payload: AsyncIterable[bytes] | None = None,
        **arguments: object,
    ) -> Any:
        async with self._turn:
            answered = False
            try:
                process = self._process or await self._connect()
                async with asyncio.timeout(timeout_s):
                    await _send(process, json.dumps({"call": call, "arguments": arguments}).encode() + b"\n", payload)
                    while "progress" in (reply := json.loads(await self._read_line(process))):
                        if on_progress:
                            on_progress(reply["progress"])
                if error := reply.get("error"):
                    raise NodeError(f"{self.name}: {error.pop('cause')}", **error)
                answered = True
                return reply["result"]
            except TimeoutError as error:
                fix = "check that it is on, connected and not out of memory."
                raise Unreachable(f"{self.name}: it is unreachable: no answer in time.", fix=fix) from error
            finally:
                if not answered:
                    await self.close()

    async def _connect(self) -> asyncio.subprocess.Process:
        remote = ["python3", *PYTHON_FLAGS]
        argv = ssh.command(self.host, remote, self.route) if self.rank else [sys.executable, *PYTHON_FLAGS]
        pipe = asyncio.subprocess.PIPE
        try:
            # In a session of its own, it survives Ctrl-C and can still stop the ranks.
            self._process = process = await asyncio.create_subprocess_exec(
                *argv, stdin=pipe, stdout=pipe, stderr=pipe, limit=2**24, start_new_session=True
            )
        except FileNotFoundError as error:
            raise Unreachable("head: ssh is not installed.", fix="sudo apt install openssh-client") from error
        assert process.stdin
        if self.route:  # With the usual 64 KiB, a copy spends its time waking up.
            with contextlib.suppress(OSError):
                fcntl.fcntl(process.stdin.get_extra_info("pipe"), fcntl.F_SETPIPE_SZ, 2**20)
        async with asyncio.timeout(20):
            await _send(process, _program())
            while await self._read_line(process) != b'{"sparkgap": "ready"}\n':
                pass
        return process

    async def _read_line(self, process: asyncio.subprocess.Process) -> bytes:
        assert process.stdout and process.stderr
        if (line := await process.stdout.readline()).endswith(b"\n"):
            return line
        complaint = (await process.stderr.read(2**16)).decode(errors="replace")
        if self.rank and "Traceback" not in complaint:
            raise ssh.explain(self.host, complaint)
        raise NodeError(f"{self.name}: the node program ended unexpectedly.", detail=complaint[-1000:])

    async def close(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            process.stdin.close()  # The node program ends what it is doing, and leaves.
            try:
                await asyncio.wait_for(process.wait(), 1)
            except TimeoutError:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                # Not `wait`: a shared SSH connection may hold the pipes open.
                process._transport.close()  # type: ignore[attr-defined]


async def _send(process: asyncio.subprocess.Process, first: bytes, rest: AsyncIterable[bytes] | None = None) -> None:
    assert process.stdin
    with contextlib.suppress(ConnectionError):  # The reason is waiting to be read.
        process.stdin.write(first)
        await process.stdin.drain()
        if rest:
            async for chunk in rest:
                process.stdin.write(chunk)
                await process.stdin.drain()


@contextlib.asynccontextmanager
async def connect(hosts: Sequence[str]) -> AsyncIterator[list[Node]]:
    if sys.platform != "linux" or not os.path.exists("/proc/meminfo"):
        raise SparkgapError("sparkgap runs on Linux only.", fix="run it on a Spark, or in WSL or a Linux VM.")
    nodes = [Node(rank, host) for rank, host in enumerate(hosts)]
    try:
        yield nodes
    finally:
        await asyncio.gather(*(node.close() for node in nodes))


@contextlib.asynccontextmanager
async def connected(rank: int, host: str) -> AsyncIterator[Node]:
    node = Node(rank, host)
    try:
        yield node
    finally:
        await node.close()

"""The caller's side of `node/calls.py`: typed calls to a process that runs `node.agent.serve`."""

import asyncio
import contextlib
import functools
import json
import pickle
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable
from typing import Any, ParamSpec, Self, TypeVar, get_type_hints

from pydantic import TypeAdapter

from sparkgap.core.errors import SparkgapError
from sparkgap.node.calls import MARK, TIME_LIMITS, CallError

P = ParamSpec("P")
T = TypeVar("T")
Process = asyncio.subprocess.Process
Listener = Callable[[Any], None]
PICKLE_PROTOCOL = 4  # A worker's Python may be older than the head's.


class Connection(ABC):
    """Starts its process at the first call, and again after a call that did not end cleanly. One call at a time."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._turn = asyncio.Lock()

    async def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls the function in the other process, and returns its validated result."""
        return await self._call(function, args, kwargs)

    async def follow(self, listener: Listener, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls like `run`, and passes each progress update of the function to `listener`."""
        return await self._call(function, args, kwargs, listener=listener)

    async def send(
        self, data: AsyncIterable[bytes], function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls like `run`, and streams `data` to the function's standard input."""
        return await self._call(function, args, kwargs, data=data)

    async def close(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            process.stdin.close()  # The program then stops its work and exits.
            try:
                await asyncio.wait_for(process.wait(), 1)
            except TimeoutError:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                # Not `wait`: a shared SSH connection may hold the pipes open.
                process._transport.close()  # type: ignore[attr-defined]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @abstractmethod
    async def _start(self) -> Process:
        """Starts the process, with `spawn`."""

    @abstractmethod
    def _error(self, error: CallError) -> SparkgapError:
        """Returns the error to raise for a failed call. Its `kind` is `timeout` or `ended` if there was no answer."""

    async def _call(
        self,
        function: Callable[..., T],
        args: object,
        kwargs: object,
        listener: Listener = lambda _: None,
        data: AsyncIterable[bytes] | None = None,
    ) -> T:
        async with self._turn, contextlib.AsyncExitStack() as unless_answered:
            unless_answered.push_async_callback(self.close)
            try:
                process = self._process or await self._connect()
                async with asyncio.timeout(TIME_LIMITS[function]):
                    await _write(process, pickle.dumps((function, args, kwargs), PICKLE_PROTOCOL), data)
                    while "progress" in (reply := await _read_message(process)):
                        listener(reply["progress"])
                if "error" in reply:
                    raise CallError(**reply["error"])
                result: T = _result_type(function).validate_python(reply["result"])
            except CallError as error:
                raise self._error(error) from None
            except TimeoutError as error:
                raise self._error(CallError("no answer in time.", kind="timeout")) from error
            except (
                ValueError,
                LookupError,
                TypeError,
            ) as error:  # It is not JSON, or not of the function's return type.
                cause, fix = f"its answer to `{function.__name__}` is not valid.", "try again; if it stays, report it."
                raise self._error(CallError(cause, detail=str(error)[:400], fix=fix)) from error
            unless_answered.pop_all()
            return result

    async def _connect(self) -> Process:
        try:
            self._process = process = await self._start()
        except OSError as error:
            fix = "check the head's free memory, and its limits on processes and open files."
            raise CallError(f"the head could not start a connection: {error}.", fix=fix) from error
        async with asyncio.timeout(20):
            await _read_message(process)  # It says that it is ready.
        return process


async def spawn(argv: list[str], longest_reply: int) -> Process:
    """Starts a process in a session of its own, where it survives Ctrl-C and can still stop the ranks."""
    pipe = asyncio.subprocess.PIPE
    return await asyncio.create_subprocess_exec(
        *argv, stdin=pipe, stdout=pipe, stderr=pipe, limit=longest_reply, start_new_session=True
    )


@functools.cache
def _result_type(function: object) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(function)["return"])


async def _read_message(process: Process) -> Any:
    assert process.stdout and process.stderr
    while (line := await process.stdout.readline()).endswith(b"\n"):
        if message := line.partition(MARK.encode())[2]:
            return json.loads(message)
    stderr = (await process.stderr.read(2**16)).decode(errors="replace")
    raise CallError("the program ended unexpectedly.", detail=stderr, kind="ended")


async def _write(process: Process, first: bytes, rest: AsyncIterable[bytes] | None) -> None:
    assert process.stdin
    with contextlib.suppress(ConnectionError):  # The process has ended, and its answer or stderr says why.
        process.stdin.write(first)
        await process.stdin.drain()
        if rest:
            async for chunk in rest:
                process.stdin.write(chunk)
                await process.stdin.drain()

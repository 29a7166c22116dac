"""The supervisor's own log, and how it lives with errors that nobody expected."""

# ruff: noqa: BLE001 - no exception may end the supervisor

import asyncio
import contextlib
import io
import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from logging.handlers import RotatingFileHandler
from pathlib import Path

from sparkgap.core.errors import SparkgapError
from sparkgap.node.disk import NO_ROOM

FILE_BYTES = 2**20  # It keeps this file and the one before.
RETRY_S = 1

logger = logging.getLogger("sparkgap.supervisor")


def open_private(path: Path) -> io.TextIOWrapper:
    """Opens a log to append to, for its owner's eyes alone."""
    os.fchmod(number := os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), 0o600)
    return open(number, "a", encoding="utf-8", errors="backslashreplace")


class _Handler(RotatingFileHandler):
    def _open(self) -> io.TextIOWrapper:
        file = open_private(Path(self.baseFilename))
        for standard in (1, 2):  # What Python prints by itself follows into the new file.
            os.dup2(file.fileno(), standard)
        return file

    def format(self, record: logging.LogRecord) -> str:
        return super().format(record)[: FILE_BYTES // 64]

    def handleError(self, record: logging.LogRecord) -> None:
        """Drops the record: the disk is full, and there is nowhere else to say so."""


def write_to(path: Path) -> None:
    """Sends all that this process and its libraries log to a file of bounded size."""
    handler = _Handler(path, maxBytes=FILE_BYTES, backupCount=1, delay=True)
    logging.basicConfig(handlers=[handler], format="%(asctime)s %(name)s: %(message)s")
    logging.captureWarnings(True)


def explained(error: Exception) -> SparkgapError:
    """Returns any exception as an error that a user can read. A fault of sparkgap's own is logged with its trace."""
    if isinstance(error, SparkgapError):
        return error
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return SparkgapError("head: its disk is full.", detail=str(error), fix="make room there.")
    if isinstance(error, OSError) and error.errno:
        return SparkgapError(f"head: {error}.", fix="check that file's permissions, and the limit on open files.")
    logger.error("An unexpected error", exc_info=error)
    cause = f"The supervisor met an unexpected error: {error!r:.300}."
    return SparkgapError(cause, fix="please report it, with the file that `sparkgap report` writes.")


@contextlib.contextmanager
def surviving(task: str) -> Iterator[None]:
    """Logs any exception of the block, and goes on after it."""
    try:
        yield
    except Exception as error:
        logger.warning("Could not %s: %s", task, explained(error).cause)


async def persisting(watch: Callable[[], Awaitable[None]]) -> None:
    """Runs a watcher, and again after an unexpected error: its own fault must not cost healthy ranks a restart."""
    while True:
        try:
            return await watch()
        except SparkgapError:
            raise
        except Exception as error:
            logger.warning("A watcher starts again: %s", explained(error).cause)
            await asyncio.sleep(RETRY_S)

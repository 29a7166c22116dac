"""Writes the request log from a thread, so that no request waits for the disk or fails with it."""

import contextlib
import os
import sqlite3
import sys
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from sparkgap.core.errors import SparkgapError
from sparkgap.state import request_log
from sparkgap.state.request_log import KEPT_REQUESTS, KeyUse, RequestLog

Write = Callable[[sqlite3.Connection], None]
MOST_PENDING = 10_000
RETRY_S = 1.0


class LogWriter:
    """Commits each write at once. While the disk is full, the latest writes wait in memory for room."""

    def __init__(self, log: RequestLog, kept_requests: int = KEPT_REQUESTS) -> None:
        self._log, self._kept_requests = log, kept_requests
        self._arrived: deque[Write] = deque(maxlen=MOST_PENDING)
        self._unwritten: deque[Write] = deque(maxlen=MOST_PENDING)
        self._wake, self._closing = threading.Event(), threading.Event()
        self._database: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._trouble = ""
        self._thread = threading.Thread(target=self._run, name="request log", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, write: Write) -> None:
        self._arrived.append(write)
        self._wake.set()

    def close(self, within_s: float = 5) -> None:
        """Writes what is pending, if the disk takes it in time."""
        self._closing.set()
        self._wake.set()
        self._thread.join(within_s)

    def _run(self) -> None:
        while True:
            closing = self._closing.is_set()
            self._wake.clear()
            while self._arrived:
                self._unwritten.append(self._arrived.popleft())
            try:
                self._commit()
            except (sqlite3.Error, OSError, SparkgapError) as error:
                self._report(f"The request log is not being written: {error}")
                self._closing.wait(RETRY_S)
            else:
                self._trouble = ""
                if not self._closing.is_set():
                    self._wake.wait()
            if closing:
                return self._disconnect()

    def _commit(self) -> None:
        try:
            with self._connected() as database:
                for write in self._unwritten:
                    write(database)
                request_log.drop_old(database, self._kept_requests)
            self._unwritten.clear()
        except sqlite3.Error as error:
            if request_log.is_damage(error):
                self._start_anew()
            raise

    def _connected(self) -> sqlite3.Connection:
        path = self._log.path
        if self._database and _inode(path) == self._inode:
            return self._database
        self._disconnect()  # The user has deleted the file.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            for suffix in ("-wal", "-shm"):
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            path.touch(0o600)
        self._database = database = sqlite3.connect(path)
        version = request_log.stored_version(database, path)
        # A commit then survives a killed process at once, and a power cut can cost the last ones but not the file.
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -512")
        database.execute(f"PRAGMA journal_size_limit = {4 * 2**20}")
        request_log.upgrade(database, version)
        if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            self._start_anew()
            return self._connected()
        self._inode = _inode(path)
        return database

    def _start_anew(self) -> None:
        """Sets a damaged file aside, and carries the totals over if they can still be read."""
        totals: list[KeyUse] = []
        with contextlib.suppress(SparkgapError):
            totals = list(self._log.totals().values())
        self._disconnect()
        os.replace(self._log.path, aside := f"{self._log.path}.damaged")
        self._unwritten.append(lambda database: request_log.add_totals(database, totals))
        self._report(f"The request log was damaged. It is now {aside}, and a new one begins.")

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()
        self._database = self._inode = None

    def _report(self, trouble: str) -> None:
        if trouble != self._trouble:
            with contextlib.suppress(OSError):
                print(trouble, file=sys.stderr, flush=True)
        self._trouble = trouble


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None

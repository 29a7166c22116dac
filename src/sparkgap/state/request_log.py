"""The request log: an SQLite file with the latest requests, each key's totals, and the last day's figures.

It holds no text of a prompt or a reply, and no key. The gateway writes it through `log_writer.py`.
"""

import contextlib
import sqlite3
import time
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from sparkgap.core.errors import SparkgapError
from sparkgap.recipes.common import DEFAULT_NAME
from sparkgap.state.keys import ANONYMOUS, OWNER, named_keys

VERSION = 2  # of the schema, kept in SQLite's `user_version`
KEPT_REQUESTS = 50_000
PERIOD_S, DAY_S = 600, 24 * 3600
PLOT_TABLES = """
CREATE TABLE ratios (
    period INTEGER, deployment TEXT, key TEXT, figure TEXT, numerator REAL, denominator REAL,
    PRIMARY KEY (period, deployment, key, figure)
) WITHOUT ROWID;
CREATE TABLE memory (
    period INTEGER, deployment TEXT, rank INTEGER, available_bytes INTEGER, PRIMARY KEY (period, deployment, rank)
) WITHOUT ROWID;
"""
SCHEMA = f"""
CREATE TABLE requests (
    id INTEGER PRIMARY KEY, time REAL, key TEXT, model TEXT, route TEXT, status INTEGER,
    prompt_tokens INTEGER, cached_tokens INTEGER, completion_tokens INTEGER, first_token_s REAL
);
CREATE TABLE totals (name TEXT PRIMARY KEY, requests INTEGER, prompt_tokens INTEGER, completion_tokens INTEGER);
{PLOT_TABLES}
"""
FROM_VERSION_1 = f"""
ALTER TABLE ratios RENAME TO old_ratios;
ALTER TABLE memory RENAME TO old_memory;
{PLOT_TABLES}
INSERT INTO ratios SELECT period, '{DEFAULT_NAME}', key, figure, numerator, denominator FROM old_ratios;
INSERT INTO memory SELECT period, '{DEFAULT_NAME}', rank, available_bytes FROM old_memory;
DROP TABLE old_ratios;
DROP TABLE old_memory;
"""


@dataclass(frozen=True)
class LoggedRequest:
    """None stands for what the engine did not tell."""

    time: float  # when it arrived
    key: str
    model: str
    route: str
    status: int
    prompt_tokens: int | None  # the cached ones included
    cached_tokens: int | None
    completion_tokens: int | None
    first_token_s: float | None


@dataclass(frozen=True)
class KeyUse:
    name: str
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True)
class Day:
    """The last day's plots, as points of (the start of a period, the value). A period with no value has no point."""

    figures: dict[str, list[tuple[int, float]]]
    available_bytes: dict[int, list[tuple[int, int]]]  # by rank; the lowest of each period


@dataclass(frozen=True)
class RequestLog:
    """Reads the log of a state folder. Each method gives an empty result while there is no log."""

    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / "requests.db"

    def requests(self, key: str | None = None, *, after: int = 0, last: int | None = None) -> dict[int, LoggedRequest]:
        """Returns the `last` requests whose number is above `after`, by number, in the order in which they ended."""
        query = "SELECT * FROM requests WHERE id > ? AND key = coalesce(?, key) ORDER BY id DESC LIMIT ?"
        rows = self._select(query, after, key, -1 if last is None else last)
        return {number: LoggedRequest(*fields) for number, *fields in reversed(rows)}

    def totals(self) -> dict[str, KeyUse]:
        """Returns each key's use since the log began, that of requests which it no longer keeps included."""
        return {row[0]: KeyUse(*row) for row in self._select("SELECT * FROM totals")}

    def use_of_keys(self) -> list[KeyUse]:
        """Returns the totals of the owner's key, of each named key, and of requests with no key if there were any."""
        totals = self.totals()
        names = [OWNER, *named_keys(), *([ANONYMOUS] if ANONYMOUS in totals else [])]
        return [totals.get(name, KeyUse(name)) for name in names]

    def day(self, deployment: str, key: str | None = None) -> Day:
        """Returns a deployment's figures, of one key's requests or of all, and its nodes' memory."""
        day, since = Day({}, {}), _period(time.time() - DAY_S)
        query = """SELECT figure, period, sum(numerator) / sum(denominator) FROM ratios
            WHERE period > ? AND deployment = ? AND key = coalesce(?, key) GROUP BY period, figure ORDER BY period"""
        for figure, period, value in self._select(query, since, deployment, key):
            day.figures.setdefault(figure, []).append((period, value))
        query = "SELECT period, rank, available_bytes FROM memory WHERE period > ? AND deployment = ? ORDER BY period"
        for period, rank, available in self._select(query, since, deployment):
            day.available_bytes.setdefault(rank, []).append((period, available))
        return day

    def _select(self, query: str, *values: object) -> list[Any]:
        if not self.path.exists():
            return []
        try:
            with contextlib.closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)) as database:
                return database.execute(query, values).fetchall() if stored_version(database, self.path) else []
        except sqlite3.Error as error:
            fix = "delete it; the keys are not in it." if is_damage(error) else "check the free space beside it."
            raise SparkgapError(f"{self.path} cannot be read: {error}.", fix=fix) from error


def stored_version(database: sqlite3.Connection, path: Path) -> int:
    """Returns 0 for a file with no tables yet. Raises for one of a later release."""
    if (version := int(database.execute("PRAGMA user_version").fetchone()[0])) > VERSION:
        cause = f"{path}: format {version} is not one that this sparkgap reads; it reads format {VERSION}."
        raise SparkgapError(cause, fix="upgrade sparkgap, if a later release wrote the file.")
    return version


def upgrade(database: sqlite3.Connection, version: int) -> None:
    """Gives a new or an earlier file today's tables, all at once or not at all."""
    if version < VERSION:
        script = FROM_VERSION_1 if version else SCHEMA
        database.executescript(f"BEGIN; {script} PRAGMA user_version = {VERSION}; COMMIT;")


def is_damage(error: sqlite3.Error) -> bool:
    """Whether the file itself is at fault, and not a full disk or a lock, which pass."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)  # Stored text that is not UTF-8 has no code.
    return code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def add_request(
    database: sqlite3.Connection, request: LoggedRequest, deployment: str, ratios: dict[str, tuple[float, float]]
) -> None:
    """Adds a request, and its share of the day's figures, each as a numerator and a denominator such as seconds."""
    database.execute("INSERT INTO requests VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", astuple(request))
    add_totals(database, [KeyUse(request.key, 1, request.prompt_tokens or 0, request.completion_tokens or 0)])
    point = _period(request.time), deployment, request.key
    database.executemany(
        """INSERT INTO ratios VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
        SET numerator = numerator + excluded.numerator, denominator = denominator + excluded.denominator""",
        [(*point, figure, *parts) for figure, parts in ratios.items() if parts[1] > 0],
    )


def add_totals(database: sqlite3.Connection, uses: Iterable[KeyUse]) -> None:
    database.executemany(
        """INSERT INTO totals VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET requests = requests + excluded.requests,
        prompt_tokens = prompt_tokens + excluded.prompt_tokens,
        completion_tokens = completion_tokens + excluded.completion_tokens""",
        map(astuple, uses),
    )


def add_memory(database: sqlite3.Connection, moment: float, deployment: str, available_bytes: dict[int, int]) -> None:
    database.executemany(
        """INSERT INTO memory VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE
        SET available_bytes = excluded.available_bytes WHERE excluded.available_bytes < available_bytes""",
        [(_period(moment), deployment, rank, available) for rank, available in available_bytes.items()],
    )


def drop_old(database: sqlite3.Connection, kept_requests: int) -> None:
    """Keeps the file bounded: SQLite uses the freed pages again. The totals stay."""
    database.execute("DELETE FROM requests WHERE id <= (SELECT max(id) FROM requests) - ?", [kept_requests])
    for table in ("ratios", "memory"):
        database.execute(f"DELETE FROM {table} WHERE period < ?", [_period(time.time() - DAY_S)])


def _period(moment: float) -> int:
    return int(moment // PERIOD_S * PERIOD_S)

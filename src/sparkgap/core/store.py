"""Reads and writes the files that later releases must still open. Each kind has its own version and migrations."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from sparkgap.core.errors import Damaged, SparkgapError
from sparkgap.node.disk import write_whole

T = TypeVar("T", bound=BaseModel)
# Changes a file's fields, in place, from one version to the next.
Migration = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Format(Generic[T]):
    """One kind of stored file. Its version is 1, and one more for each migration."""

    what: str  # such as "a sparkgap result"
    validate: Callable[[Any], T]
    migrations: Sequence[Migration] = ()
    most_bytes: int | None = None

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def migrate(self, fields: dict[str, Any], where: object) -> None:
        """Brings a file's fields to today's version. A file that names no version has version 1."""
        found = fields.pop("format", 1)
        if not re.fullmatch(r"[1-9]\d{0,8}(\.0)?", str(found)):  # Some JSON tools write 1 as 1.0.
            raise Damaged(f"{where}: format {found!r:.40} is no version number.", fix=f"make it {self.version}.")
        if (version := int(float(found))) > self.version:
            raise SparkgapError(
                f"{where}: format {found!r} is not one that this sparkgap reads; it reads format {self.version}.",
                fix="upgrade sparkgap, if a later release wrote the file.",
            )
        for migration in self.migrations[version - 1 :]:
            migration(fields)

    def load(self, path: Path, fix: str = "delete it; sparkgap writes it anew.") -> T | None:
        """Returns None if there is no such file. `fix` is the advice for a damaged one."""
        try:
            with path.open("rb") as file:
                data = file.read(self.most_bytes + 1 if self.most_bytes else None)
            if self.most_bytes and len(data) > self.most_bytes:
                raise ValueError(f"it is too large, over {self.most_bytes // 2**20} MiB")
            if not isinstance(fields := json.loads(data), dict) or "format" not in fields:
                raise ValueError("it names no format")
            self.migrate(fields, path)
            return self.validate(fields)
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise Damaged(f"{path} is damaged, or not {self.what}: {_reason(error)}.", fix=fix) from error

    def load_if_whole(self, path: Path) -> T | None:
        """Like `load`, for a file that sparkgap can do without: a damaged one counts as absent."""
        try:
            return self.load(path)
        except Damaged:
            return None

    def text(self, value: T) -> str:
        return json.dumps({"format": self.version, **value.model_dump(mode="json")}, indent=1) + "\n"

    def save(self, path: Path, value: T) -> None:
        write_whole(path, self.text(value))


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
    return f"it is not JSON: {error}" if isinstance(error, json.JSONDecodeError | RecursionError) else str(error)

"""JSON files that later releases must still open. Each carries a format version."""

import json
from pathlib import Path
from typing import TypeVar

from sparkgap.core.errors import SparkgapError
from sparkgap.core.value import Value
from sparkgap.node.disk import write_whole

FORMAT = 1
V = TypeVar("V", bound=Value)


def require_format(found: object, where: object) -> None:
    if str(found) != str(FORMAT):
        raise SparkgapError(
            f"{where}: format {found!r} is not one that this sparkgap reads; it reads format {FORMAT}.",
            fix="upgrade sparkgap, if a later release wrote the file.",
        )


def save(path: Path, value: Value) -> None:
    write_whole(path, json.dumps({"format": FORMAT, **value.model_dump(mode="json")}, indent=1) + "\n")


def load(path: Path, kind: type[V]) -> V | None:
    try:
        fields = dict(json.loads(path.read_bytes()))
        require_format(fields.pop("format", None), path)
        return kind.model_validate(fields)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise SparkgapError(f"{path} is damaged.", fix="delete it; sparkgap writes it anew.") from error

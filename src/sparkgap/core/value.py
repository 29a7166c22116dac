"""The base of the frozen, strict values that pass between sparkgap's layers."""

from pydantic import BaseModel, ConfigDict


class Value(BaseModel):
    # Building a validator takes milliseconds, and most commands need only a few of them.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def size_text(size: int) -> str:
    unit, scale = next((each for each in (("GiB", 2**30), ("MiB", 2**20)) if size >= each[1]), ("KiB", 2**10))
    return f"{size / scale:.1f} {unit}"

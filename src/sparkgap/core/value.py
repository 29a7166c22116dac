"""The base of the frozen, strict values that pass between sparkgap's layers."""

from pydantic import BaseModel, ConfigDict


class Value(BaseModel):
    # Building a validator takes milliseconds, and most commands need only a few of them.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"

"""What a recipe needs beside its model: files to fetch, and folders to make from them."""

from pathlib import PurePosixPath
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from sparkgap.core.value import Value
from sparkgap.recipes.words import HUB_ID, REVISION, Word, matching

# The folders that sparkgap names itself.
MODEL, OVERLAY, OVERLAID, PLUGIN = "model", "overlay", "overlaid", "plugin"
LAST_SHARD = "last"


class Input(Value):
    """Files of a hub repository, or one small file from the web. `{name}` is the folder that holds them."""

    hub: Annotated[str, matching(f"{HUB_ID}|", "a hub id")] = ""
    revision: Annotated[str, matching(f"{REVISION}|", "a commit id, tag or branch")] = ""
    files: list[str] = []
    url: Annotated[str, matching(r"https?://[\w.-]+(:\d+)?/[!-~]*[\w]|", "an http(s) address with no password")] = ""
    sha256: Annotated[str, matching(r"[0-9a-f]{64}|", "64 lower-case hexadecimal digits")] = ""
    local: bool = False

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.hub) == bool(self.url):
            raise ValueError("it must have either `hub` or `url`")
        if self.sha256 if self.hub else self.revision or self.files:
            raise ValueError("`revision` and `files` go with `hub`, and `sha256` with `url`")
        return self

    @property
    def file_name(self) -> str:
        name = PurePosixPath(urlsplit(self.url).path).name
        return name.lstrip(".") or "file"


def _command(words: object) -> object:
    if not (isinstance(words, list) and words):
        raise ValueError('it must be a list of commands, each a list of words: [["python3", "make.py"]]')
    return words


class Step(Value):
    """Commands that fill one folder, `{name}`, in the recipe's image with no network."""

    title: str = ""
    where: Literal["head", "each"] = "head"
    start_from: list[str] = []
    run: list[Annotated[list[Word], BeforeValidator(_command)]] = []
    env: dict[str, Word] = {}
    makes: list[str] = []
    size_gb: Annotated[float, Field(ge=0, le=1e6)] = 0
    repack_engram: str = ""  # In place of commands: the folder whose Engram tables sparkgap repacks for its plugin.

    @model_validator(mode="after")
    def _repacks_alone(self) -> Self:
        if self.repack_engram and (self.start_from or self.run or self.env or self.makes):
            raise ValueError("`repack_engram` does not go with `start_from`, `run`, `env` or `makes`")
        return self

    @property
    def templates(self) -> list[str]:
        if self.repack_engram:
            return [f"{{{name}}}" for name in (self.repack_engram, MODEL, "rank", "nodes")]
        sources = [f"{{{name}}}" for name in self.start_from]
        return [*sources, *(word for command in self.run for word in command), *self.env.values(), *self.makes]

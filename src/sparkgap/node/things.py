"""A file, folder or image that takes room on a node, and the keys by which launches name what they need.

A key is the same on every node: a path below the hub cache or sparkgap's cache folder, or `image:NAME`. A key that
ends in `*` stands for all that begin like it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from sparkgap.node.runs import CONTAINER_CACHE, KV_FOLDER

HASH = "[0-9a-f]{12}"
# By kind, the folders of the cache that can be made again. Whatever else lies there is left alone.
MADE_FOLDERS = {
    "derived": rf"derived/[\w.-]+-{HASH}",
    "environment": f"environments/{HASH}",
    "copy": f"models/{HASH}",
    "rehearsal": rf"rehearsal/[\w.-]+|{KV_FOLDER}-rehearsal",
    "kernels": CONTAINER_CACHE,
    "kv-cache": KV_FOLDER,
}
MADE_FOLDER = re.compile(rf"/({'|'.join(MADE_FOLDERS.values())})(?![\w-])")
HUB_FOLDER = re.compile(r"/(models--[\w.-]+)(/snapshots/\w+)?")
HUB_FILE = re.compile(r"/(models--[\w.-]+/(?:snapshots|blobs)/.+)")
UNKNOWN = "sparkgap has no record of fetching it"
ADOPTED = "another tool has asked for it too"


@dataclass
class Thing:
    key: str
    kind: str
    path: str  # what the user is shown: a folder, or an image's name. The files of a hub repository share theirs.
    size: int
    modified: float
    device: int
    aliases: list[str] = field(default_factory=list)  # more keys by which it may be needed
    links: list[str] = field(default_factory=list)  # the keys of what must stay for as long as this does
    held: str = ""  # why it stays, whether or not a launch needs it
    command: list[str] = field(default_factory=list)  # with which its owner can remove it all the same


def image_key(name: str) -> str:
    return f"image:{name}"


def repository_key(model: str) -> str:
    return f"models--{model.replace('/', '--')}"


def repositories(keys: Iterable[str]) -> set[str]:
    return {key.partition("/")[0] for key in keys if key.startswith("models--")}


def mentioned(texts: Iterable[str]) -> set[str]:
    """Returns the keys of the folders whose paths occur in these texts, such as a rank's command."""
    text = "\n".join(texts)
    return {*MADE_FOLDER.findall(text), *(f"{name}{snapshot}/*" for name, snapshot in HUB_FOLDER.findall(text))}

"""The server under test, and what sparkgap knows about it when it started it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from sparkgap.core.errors import UsageError
from sparkgap.measure.results import Reference, Setup, decode_label, prefill_label
from sparkgap.recipes.recipe import PublishedSpeed

GIVE_KEY = "put the server's key in an environment variable, and name that with --key-env."
OWN_KEY = "On the head, `sparkgap key` prints sparkgap's."


@dataclass(frozen=True)
class NodeMemory:
    host: str
    available_gib: float
    low_water_gib: float
    floor_gib: float


@dataclass(frozen=True)
class ServerInfo:
    """The recipe's claims and a view of the nodes. The defaults describe a server known only by its URL."""

    setup: Setup = field(default_factory=Setup)
    features: frozenset[str] = frozenset()
    known_limits: Mapping[str, str] = field(default_factory=dict)
    reasoning_efforts: tuple[str, ...] = ()
    expect_log: tuple[str, ...] = ()
    published: tuple[Reference, ...] = ()
    read_memory: Callable[[], Sequence[NodeMemory]] = tuple
    read_clocks: Callable[[], dict[str, int]] = dict
    read_log: Callable[[], Iterable[str]] = tuple


@dataclass(frozen=True)
class Target:
    url: str
    key: str = field(default="", repr=False)
    model: str = ""  # empty: the one that the server lists
    context: int | None = None  # lowers what the server says, or stands in where it says nothing
    deployment: ServerInfo = field(default_factory=ServerInfo)


def as_reference(speed: PublishedSpeed) -> Reference:
    """Returns a recipe's published speed under the label of the result that it compares with."""
    # Others publish the length that their prompt came to, such as 4,113 for 4K.
    size = 1024 * round((speed.tokens or 0) / 1024)
    label = prefill_label(size) if speed.kind == "prefill" else decode_label(speed.kind, speed.streams)
    return Reference(label=label, tok_s=speed.tok_s, source=speed.source)


def base_url(text: str) -> str:
    """The URL as a user typed it, in the form that ends in /v1."""
    example = "give it like http://spark-a:8888/v1"
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        host = (parts.hostname or "").encode("idna")  # As a look-up would, it refuses a name such as `10.0..2`.
        usable = bool(host) and parts.scheme in ("http", "https") and parts.port != 0
    except ValueError:
        usable = False
    # The URL is not repeated in these messages, because it may hold a secret.
    if not usable:
        raise UsageError("--url is not an HTTP address.", fix=example)
    if parts.username is not None or parts.query or parts.fragment:
        raise UsageError("--url may not hold a user, password or query.", fix=GIVE_KEY)
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    if not path.endswith("/v1"):
        raise UsageError("--url must end in /v1.", fix=example)
    return f"{parts.scheme}://{parts.netloc}{path}"


def key_from_environment(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    # The name is not repeated, in case it is the key itself.
    if not key:
        fix = "export the key in a variable, and give that variable's name."
        raise UsageError("--key-env does not name a variable that holds a key.", fix=fix)
    if not key.isascii() or not key.isprintable():
        cause = "The key of --key-env has a character that no key has, such as a curly quote or a line break."
        raise UsageError(cause, fix="export it again, with nothing but the key after the `=`.")
    return key

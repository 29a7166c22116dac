"""Takes the names and addresses of machines and users out of a report that is to be published."""

import getpass
import ipaddress
import re
import socket
from collections.abc import Callable, Iterable, Mapping
from typing import Any

# They name nobody, and are also the report's own words.
COMMON = {"head", "worker", "localhost", "root", "user", "sparkgap", "config", "state", "cache", ""}
# What a text shows to be a name, even if no setting has it.
TELLTALES = [
    ("user", re.compile(r"/(?:home|Users|media)/([\w.@-]+)")),
    ("host", re.compile(r"([A-Za-z][\w-]{0,62}):\d+:\d+ \[")),  # NCCL's log
    # ssh's errors have the names that an alias stands for.
    ("host", re.compile(r"ssh: (?:connect to host|Could not resolve hostname) ([\w.-]+)(?: port|: )")),
    ("host", re.compile(r"@([\w.-]{1,253}): Permission denied")),
    ("user", re.compile(r"([\w.-]{1,64})@[\w.:%-]{1,253}: Permission denied")),
]
EDGE, END = r"(?<![^\W_])", r"(?![^\W_])"
SHAPES = {
    "mail": r"(?<![\w.+-])[\w.+-]{1,64}@(?:[\w-]{1,63}\.){1,8}[a-z]{2,20}(?![\w/.-]*[\w/])",
    "hardware": rf"{EDGE}(?:(?:[0-9a-f]{{2}}:){{5}}[0-9a-f]{{2}}(?![\w:])|GPU-[0-9a-f-]{{36}})",
    # A package's version, as in `nvidia-cublas==13.1.0.3`, is no address.
    "address": r"(?<![^\W_])(?<![\d][.])(?<!==)\d{1,3}(?:\.\d{1,3}){3}(?![^\W_]|\.\d)"
    r"|(?<![\w:])(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}(?:(?:\.\d{1,3}){3})?(?![\w]|:[0-9a-f:])",
    "domain": r"(?<![\w.-])(?:[a-z0-9-]{1,63}\.){1,8}"
    r"(?:local|lan|internal|corp|home\.arpa|ts\.net)(?![\w(-]|\.\w)",
}


class Anonymizer:
    """Gives each name a number, so that the report still shows which machine is which."""

    def __init__(self, machines: Iterable[Iterable[str]]) -> None:
        """`machines` has each machine's names: SSH targets and host names."""
        self._labels: dict[str, str] = {}
        self._learn("user", [getpass.getuser()])
        for names in [*machines, [socket.gethostname()]]:
            logins = [name.removeprefix("ssh://").rpartition("@") for name in names]
            self._learn("host", [each for *_, host in logins for each in (host, _first_label(host))])
            for user, *_ in logins:
                self._learn("user", [user])

    def _learn(self, kind: str, names: list[str]) -> str:
        names = [name.lower() for name in names if name.lower() not in COMMON and not _is_shared_address(name)]
        taken = {label for label in self._labels.values() if label.startswith(f"<{kind}-")}
        label = next((self._labels[name] for name in names if name in self._labels), f"<{kind}-{len(taken) + 1}>")
        self._labels = dict.fromkeys(names, label) | self._labels
        return label

    def data(self, data: Any) -> Any:
        """Returns JSON data without the names, in its keys too."""
        _each_text(data, self._notice)
        names = "|".join(map(re.escape, sorted(self._labels, key=len, reverse=True))) or "(?!)"
        shapes = [f"(?P<{kind}>{shape})" for kind, shape in SHAPES.items()]
        # A known name takes its domain with it.
        known = rf"{EDGE}(?P<known>{names})(?:(?:\.[a-z0-9-]+){{2,}})?{END}"
        pattern = re.compile("|".join([*shapes, known]), re.IGNORECASE)
        return _each_text(data, lambda text: pattern.sub(self._replacement, text))

    def _notice(self, text: str) -> str:
        for kind, pattern in TELLTALES:
            for name in set(pattern.findall(text)):
                self._learn(kind, [name])
        return text

    def _replacement(self, found: re.Match[str]) -> str:
        if found["known"]:
            return self._labels.get(found["known"].lower(), "<name>")
        if found["address"] and (_address(found[0]) is None or _is_shared_address(found[0])):
            return found[0]
        return self._learn(found.lastgroup or "name", [found[0]])


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def _is_shared_address(text: str) -> bool:
    return (address := _address(text)) is not None and (address.is_loopback or address.is_unspecified)


def _first_label(host: str) -> str:
    """The name without its domain or port. An address has none."""
    found = None if _address(host) else re.match(r"[A-Za-z][\w-]*", host)
    return found[0] if found else ""


def _each_text(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, Mapping):
        return {change(name): _each_text(value, change) for name, value in data.items()}
    if isinstance(data, list):
        return [_each_text(value, change) for value in data]
    return change(data) if isinstance(data, str) else data

"""Decides what may go, from the nodes' inventories and the launches. It is pure."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from sparkgap.deploy.disk.launches import Launch, Why
from sparkgap.node.things import ADOPTED, Thing

STRONGEST_FIRST: tuple[Why, ...] = get_args(Why)
LINKED = "something that stays depends on it"
Keeps = Callable[[Launch], bool]  # whether a launch's files stay
InScope = Callable[[str, Thing, list[Launch]], bool]  # whether a host's thing, which these have used, is in question


@dataclass
class Item:
    """Things of one node that have the same path and the same fate."""

    host: str
    kind: str
    path: str
    needed_by: tuple[tuple[str, Why], ...]  # each recipe that keeps it, with its strongest reason
    held: str  # why else it stays
    in_scope: bool
    things: list[Thing] = field(default_factory=list)
    users: set[Launch] = field(default_factory=set)  # all that have used it

    @property
    def size(self) -> int:
        return sum(thing.size for thing in self.things)

    @property
    def can_go(self) -> bool:
        return self.in_scope and not (self.needed_by or self.held)

    @property
    def command(self) -> list[str]:
        """With which the owner can remove what sparkgap will not."""
        return next((thing.command for thing in self.things if thing.held and thing.command), [])

    @property
    def last_used(self) -> float:
        return max([launch.time for launch in self.users] + [0]) or max(thing.modified for thing in self.things)


def _reach(keys: Iterable[str], by_key: Mapping[str, list[Thing]]) -> set[str]:
    """Returns the keys of the things that these name, and of all that their links lead to."""
    pending, found = list(keys), set[str]()
    beginnings = tuple(key[:-1] for key in pending if key.endswith("*"))
    pending += [key for key in by_key if key.startswith(beginnings)]
    seen = set(pending)
    while pending:
        for thing in by_key.get(pending.pop(), []):
            found.add(thing.key)
            pending += (new := set(thing.links) - seen)
            seen |= new
    return found


def _index(things: Iterable[Thing]) -> dict[str, list[Thing]]:
    by_key = defaultdict(list)
    for thing in things:
        for key in (thing.key, *thing.aliases):
            by_key[key].append(thing)
    return by_key


def judge(
    things: Mapping[str, Sequence[Thing]],
    launches: Sequence[Launch],
    others: Mapping[str, Sequence[Launch]],
    keeps: Keeps,
    in_scope: InScope,
) -> list[Item]:
    """`things` and `others`, the launches of other homes, are by host.

    What one of our launches keeps, it keeps on every node: two nodes may share a disk, and a launch may move.
    """
    everywhere = _index(thing for each in things.values() for thing in each)
    ours = [(launch, _reach(launch.keys, everywhere)) for launch in launches]
    items: dict[object, Item] = {}
    for host, own in things.items():
        here = _index(own)
        reaches = ours + [(launch, _reach(launch.keys, here)) for launch in others.get(host, [])]
        users = {thing.key: [launch for launch, reached in reaches if thing.key in reached] for thing in own}
        outside = {thing.key for thing in own if not in_scope(host, thing, users[thing.key])}
        linked = _reach((key for it in own if it.held or it.key in outside for key in it.links), here)
        adopted = _reach((key for it in own if it.held == ADOPTED for key in it.links), here)
        held_by_link = dict.fromkeys(linked, LINKED) | dict.fromkeys(adopted, ADOPTED)
        for thing in own:
            needed_by = _needed_by(filter(keeps, users[thing.key]))
            held = thing.held or held_by_link.get(thing.key, "")
            fate = host, thing.kind, thing.path, needed_by, "" if needed_by else held, thing.key not in outside
            item = items.setdefault((fate, frozenset(launch.source for launch in users[thing.key])), Item(*fate))
            item.things.append(thing)
            item.users.update(users[thing.key])
    return list(items.values())


def _needed_by(launches: Iterable[Launch]) -> tuple[tuple[str, Why], ...]:
    found: dict[str, Why] = {}
    for launch in sorted(launches, key=lambda each: (STRONGEST_FIRST.index(each.why), each.recipe)):
        found.setdefault(launch.recipe, launch.why)
    return tuple(found.items())

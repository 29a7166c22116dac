"""`disk`, `disk prune` and `disk remove`."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import filelock

from sparkgap.cluster.node import HEAD, Node
from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import NodeError, SparkgapError
from sparkgap.core.text import suggest
from sparkgap.core.ui import Ui
from sparkgap.core.value import size_text
from sparkgap.deploy.disk.launches import Known, Launch, of_spec, read_known
from sparkgap.deploy.disk.usage import Usage, read_usage
from sparkgap.deploy.disk.verdicts import Item
from sparkgap.deploy.survey import connect_to
from sparkgap.node import removal
from sparkgap.node.things import Thing, repositories
from sparkgap.state.deployment import Deployment
from sparkgap.state.lock import lock

IN_USE = ("running", "boot", "elsewhere")  # Nothing overrides these.


@dataclass(frozen=True)
class Scope:
    """What is to be removed: by default all that no launch keeps."""

    recipes: Sequence[str] = ()  # only the files of these, as the user named them
    everything: bool = False  # also what only a stopped launch keeps


@dataclass
class Choice:
    usage: Usage
    items: list[Item]
    staying: list[Item]  # of those in the scope
    forgotten: list[Launch]  # the launches whose files are no longer kept
    left: list[str] = field(default_factory=list)  # a line for each item that could not be removed
    freed: int = 0

    @property
    def going(self) -> list[Item]:
        return [item for item in self.items if item.can_go]


def _hosts(known: Known) -> list[str]:
    return list(dict.fromkeys([HEAD, *known.workers, *known.former_workers]))


async def look() -> Usage:
    known = await read_known()
    async with connect_to(_hosts(known), Deployment()) as nodes:
        return await read_usage(known, nodes)


async def prune(scope: Scope, ui: Ui, show: Callable[[Choice], None], *, dry: bool) -> Choice:
    """Chooses and shows what is to go. Unless `dry`, it then asks and removes that."""
    async with contextlib.AsyncExitStack() as stack:
        if not dry:
            await stack.enter_async_context(lock(Deployment(), ui))
            _require_no_search()
        known, sources = await _known_with(scope)
        nodes = await stack.enter_async_context(connect_to(_hosts(known), Deployment()))
        show(choice := choose(await read_usage(known, nodes), scope, sources))
        if dry:
            return choice
        if choice.going:
            total = size_text(sum(item.size for item in choice.going))
            if not ui.confirm(f"Remove {total}?"):
                raise SparkgapError("Nothing has been removed.", fix="add --yes to agree.")
            # The question may have stood for hours, and the lock keeps out neither other tools nor other heads.
            agreed = {(item.host, thing.key) for item in choice.going for thing in item.things}
            known, sources = await _known_with(scope)
            choice = replace(choose(await read_usage(known, nodes), scope, sources, agreed), staying=choice.staying)
        # The head comes last, since its records tell the next run what this one was about.
        for node in (node for node in reversed(nodes) if node.host in choice.usage.inventories):
            try:
                await _carry_out(choice, node, ui)
            except NodeError as error:
                choice.left.append(error.cause)
        return choice


def _require_no_search() -> None:
    """Between its launches `tune` holds no lock on the home, and only it knows where `rollback` will lead."""
    for path in (path for each in Deployment().all() if (path := each.folder / "tune.lock").exists()):
        try:
            with filelock.FileLock(path, blocking=False):
                pass
        except filelock.Timeout:
            raise SparkgapError("`sparkgap tune` is running.", fix="try again when it has ended.") from None


async def _known_with(scope: Scope) -> tuple[Known, set[str]]:
    """Returns the launches, and the sources of the recipes that the scope names."""
    known, sources = await read_known(), set[str]()
    for name in scope.recipes:
        exact = {name, loading.model_named(name), os.path.abspath(os.path.expanduser(name))}
        found = {each.source for each in known.launches if each.source in exact}
        found = found or {each.source for each in known.launches if each.recipe == name}
        if len(found) > 1:
            raise SparkgapError(f"Several recipes are named {name}.", fix=f"name one: {', '.join(sorted(found))}.")
        # An earlier release left no record of what it only prepared, so the recipe itself has to tell.
        with contextlib.suppress(SparkgapError):
            today = await of_spec(LaunchSpec.of(Request.of(next(iter(found), name), [])), "past")
            known.launches.append(today)
            found.add(today.source)
        if not found:
            names = {each.recipe for each in known.launches}
            fix = suggest(name, names) if names else "see `sparkgap disk`."
            raise SparkgapError(f"sparkgap keeps nothing for `{name}`.", fix=fix)
        sources |= found
    return known, sources


def choose(usage: Usage, scope: Scope, sources: set[str], agreed: set[tuple[str, str]] | None = None) -> Choice:
    """Raises if what the launches need cannot be told, or if a named recipe is in use."""
    if usage.problems:
        problem, detail = usage.problems[0], "Until then nothing is removed, since a launch may need it."
        raise SparkgapError(problem.cause, detail=detail, fix=problem.fix)
    if in_use := next((each for each in usage.launches if each.source in sources and each.why in IN_USE), None):
        if in_use.why == "running":
            raise SparkgapError(f"{in_use.recipe} is running.", fix="stop it with `sparkgap down`, and try again.")
        raise SparkgapError(f"The systemd unit serves {in_use.recipe}.", fix="run `sparkgap service remove` first.")

    def keeps(launch: Launch) -> bool:
        if launch.why in IN_USE or scope.everything:
            return launch.why in IN_USE
        if sources:  # Another recipe's leftovers stay whole too.
            return launch.source not in sources and (launch.why != "past" or bool(launch.use))
        return launch.why != "past"

    def in_scope(host: str, thing: Thing, users: list[Launch]) -> bool:
        is_named = not sources or any(launch.source in sources for launch in users)
        return is_named and (agreed is None or (host, thing.key) in agreed)

    forgotten = [each for each in usage.launches if not keeps(each) and (not sources or each.source in sources)]
    # The record of a launch that is kept tells other heads so, and when it was last used.
    kept = [each for each in usage.launches if keeps(each) and each.why != "past"]
    forgotten = [it for it in forgotten if not any(each.covers(it) for each in kept)]
    items = usage.items(keeps, in_scope)
    return Choice(usage, items, [item for item in items if item.in_scope and not item.can_go], forgotten)


async def _carry_out(choice: Choice, node: Node, ui: Ui) -> None:
    items, left = [item for item in choice.going if item.host == node.host], {}
    if items:
        with ui.step(f"Remove {size_text(sum(item.size for item in items))} from the {node.name}") as task:
            things = [thing for item in items for thing in item.things]
            left = await node.follow(task.say, removal.remove, things, await node.run(removal.clock))
    for item in items:
        choice.freed += sum(thing.size for thing in item.things if thing.key not in left)
        if reason := next((left[thing.key] for thing in item.things if thing.key in left), ""):
            choice.left.append(f"{node.name}: {item.path}: {reason}")
    records = [each for each in choice.forgotten if each.use]
    names = repositories(key for each in records for key in each.keys)
    await node.run(removal.finish, [each.use for each in records], sorted(names), await node.run(removal.clock))

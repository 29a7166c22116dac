"""`init` and `recipes`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from sparkgap.cli import options
from sparkgap.cli.options import say, table

if TYPE_CHECKING:
    from sparkgap.cluster.facts import Facts
    from sparkgap.recipes.loading import RecipeFile


def init(
    workers: Annotated[list[str] | None, typer.Argument(help="SSH targets, in rank order", show_default=False)] = None,
    assignments: options.Set = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Check this machine and its workers, find the link between them, and save them with any settings."""
    from sparkgap import config
    from sparkgap.cluster import link
    from sparkgap.cluster.node import HEAD
    from sparkgap.recipes import loading
    from sparkgap.value import gib

    given = [*(assignments or []), *([f"workers={','.join(workers)}"] if workers else [])]
    request = config.Request.of(loading.DEFAULT, given)
    chosen = config.choose(loading.load(loading.DEFAULT), request)
    hosts = [HEAD, *filter(None, str(chosen["workers"].value).split(","))]
    facts = options.run(_read_facts(hosts))
    ends = link.choose(facts)
    config.save({name: chosen[name].value for name in [*request.given, "workers"]})
    nodes: list[dict[str, Any]] = [
        {"rank": rank, "host": host, "link": end.model_dump(mode="json")}
        | node.model_dump(include={"hostname", "gpus", "total_bytes", "available_bytes"})
        for rank, (host, node, end) in enumerate(zip(hosts, facts, ends, strict=True))
    ]
    if as_json:
        options.print_json({"config": str(config.config_path()), "nodes": nodes})
        return
    rows = [["RANK", "HOST", "GPU", "MEMORY AVAILABLE", "LINK"]]
    for rank, (node, end) in enumerate(zip(facts, ends, strict=True)):
        memory = f"{gib(node.available_bytes)} of {gib(node.total_bytes)}"
        way = f"{end.name} {end.address} ({'RDMA' if end.rdma else 'TCP'})" if len(hosts) > 1 else "-"
        rows.append([str(rank), hosts[rank] if rank else node.hostname, ", ".join(node.gpus) or "none", memory, way])
    say(f"{table(rows)}\n\nSaved in {config.config_path()}. Next: sparkgap up")


async def _read_facts(hosts: list[str]) -> list["Facts"]:
    from sparkgap.cluster import ssh
    from sparkgap.cluster.node import connect, together
    from sparkgap.deploy.survey import read_facts

    try:
        async with connect(hosts) as nodes:
            return await together(map(read_facts, nodes))
    finally:
        ssh.hang_up(hosts[1:])


def recipes(recipe: options.Recipe = None, assignments: options.Set = None, as_json: options.Json = False) -> None:
    """List the catalog, or show one recipe with its settings."""
    from sparkgap.recipes import loading

    names = [recipe] if recipe else loading.catalog_names()
    entries = [_entry(loading.load(name), assignments or []) for name in names]
    if as_json:
        options.print_json({"recipes": entries})
    elif recipe:
        _show(entries[0])
    else:
        rows = [[each["name"], each["engine"], str(each["nodes"]), each["description"]] for each in entries]
        say(table([["NAME", "ENGINE", "NODES", "DESCRIPTION"], *rows]))


def _entry(loaded: "RecipeFile", assignments: list[str]) -> dict[str, Any]:
    from sparkgap import config

    recipe, chosen = loaded.recipe, config.choose(loaded, config.Request.of(loaded.source, assignments))
    settings = {
        name: {"type": setting.kind, "default": setting.default, "choices": setting.choices, "help": setting.help}
        | chosen[name].model_dump()
        for name, setting in recipe.all_settings().items()
    }
    return {
        "name": loaded.name,
        "title": recipe.name,
        "description": recipe.description or loaded.opening_comment,
        "engine": recipe.engine,
        "nodes": recipe.nodes,
        "model": recipe.model,
        "revision": recipe.model_revision,
        "image": recipe.docker_image,
        "run_on": recipe.run_on,
        "file": str(loaded.file.path),
        "settings": settings,
    }


def _show(entry: dict[str, Any]) -> None:
    from sparkgap.recipes.setting import render

    about = [[key.replace("_", " "), str(value)] for key, value in entry.items() if value and key != "settings"]
    rows = [["SETTING", "VALUE", "FROM", "MEANING"]]
    for name, each in entry["settings"].items():
        choices = f" [{' | '.join(map(render, each['choices']))}]" if each["choices"] else ""
        rows.append([name, render(each["value"]), each["origin"], each["help"] + choices])
    say(f"{table(about)}\n\n{table(rows)}")

"""`init`."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

from sparkgap.checks.rules.fabric import CURED_BY_NETPLAN, check_fabric
from sparkgap.cli import options
from sparkgap.cluster import netplan
from sparkgap.cluster.fabric import Fabric, NodePorts, derive
from sparkgap.cluster.node import HEAD, describe
from sparkgap.config import loading
from sparkgap.config.foreign import env_file as dotenv
from sparkgap.config.request import Request, parse_assignments
from sparkgap.config.saving import save_all
from sparkgap.config.scope import describe_reach, sort_by_scope
from sparkgap.config.settings import config_path, resolve_settings
from sparkgap.core.errors import SparkgapError
from sparkgap.core.value import gib
from sparkgap.deploy.survey import connect_to, read_cluster
from sparkgap.node.facts import Facts
from sparkgap.state import key_floor
from sparkgap.state.deployment import Deployment


def init(
    workers: Annotated[list[str] | None, typer.Argument(help="SSH targets, in rank order", show_default=False)] = None,
    assignments: options.Set = None,
    env_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Import the TensorFold scripts' .env")] = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Check this machine and its workers, find the link between them, and save them with any settings."""
    imported = dotenv.read(env_file.expanduser()) if env_file else dotenv.Imported()
    given = [*imported.assignments, *(assignments or []), *([f"workers={','.join(workers)}"] if workers else [])]
    shared, own = sort_by_scope(given, _launched(Deployment()))
    for name in parse_assignments(shared).keys() & imported.own.keys():  # A recipe's own value would override --set.
        imported.own[name] = resolve_settings(loading.load(dotenv.RECIPE), Request.of(dotenv.RECIPE, shared))[
            name
        ].value
    resolved = resolve_settings(starter := loading.load(loading.DEFAULT), Request.of(loading.DEFAULT, shared))
    common = starter.recipe.common({name: setting.value for name, setting in resolved.items()})
    hosts = [HEAD, *common.worker_list]
    facts = options.run(_read_facts(hosts))
    try:
        fabric = derive(facts, common.fabric, common.max_rails)
    except SparkgapError as error:
        error.detail = f"{error.detail}\n{_netplan_advice(hosts, facts, netplan.files(facts))}".strip()
        raise
    findings = check_fabric(fabric, facts, stock_nccl=False)
    if fault := next((each for each in findings if each.severity == "error" and each.id not in common.waived), None):
        raise fault.as_error()
    for_all = {name: resolved[name].value for name in [*parse_assignments(shared), "workers"]}
    by_recipe = own | {dotenv.RECIPE: imported.own | own.get(dotenv.RECIPE, {})}
    save_all(dict([(None, for_all), *by_recipe.items()]))
    if "api_key" in for_all:
        key_floor.write(Deployment().home, common.api_key)
    unset = fabric.shape == "tcp" and not common.fabric
    files = netplan.files(facts) if unset or any(each.id in CURED_BY_NETPLAN for each in findings) else []
    parts = [_table(hosts, facts, fabric), *(f"Warning: {finding.as_error()}" for finding in findings)]
    parts += [_netplan_advice(hosts, facts, files), imported.summary, describe_reach(for_all, own)]
    parts.append(f"Saved in {config_path()}. Next: sparkgap up")
    options.answer(
        as_json,
        "\n\n".join(filter(None, parts)),
        config=str(config_path()),
        nodes=[_node(rank, host, facts[rank], fabric.ports_by_rank[rank]) for rank, host in enumerate(hosts)],
        fabric=fabric.shape,
        netplan=files,
        imported=imported.shared | imported.own,
        ignored=imported.ignored,
        saved={"settings": for_all, "recipes": own},
        findings=findings,
    )


def _launched(deployment: Deployment) -> list[str]:
    """Returns the recipes that were started here. A damaged state must not keep `init` from saving."""
    with contextlib.suppress(SparkgapError):
        return [plan.request.recipe for plan in (deployment.last_plan(), *deployment.plans_that_worked()) if plan]
    return []


async def _read_facts(hosts: list[str]) -> list[Facts]:
    async with connect_to(hosts, Deployment()) as nodes:
        return await read_cluster(nodes, Deployment())


def _node(rank: int, host: str, facts: Facts, end: NodePorts) -> dict[str, Any]:
    about = {name: getattr(facts, name) for name in ("hostname", "gpus", "total_bytes", "available_bytes")}
    return {"rank": rank, "host": host, "link": end.interface, "rails": end.rails} | about


def _table(hosts: list[str], facts: list[Facts], fabric: Fabric) -> str:
    rows = [["RANK", "HOST", "GPU", "MEMORY AVAILABLE", "LINK"]]
    for rank, (node, end) in enumerate(zip(facts, fabric.ports_by_rank, strict=True)):
        memory = f"{gib(node.available_bytes)} of {gib(node.total_bytes)}"
        kind = f"RDMA on {end.devices}, GID index {end.gid_index}, MTU {end.interface.mtu}" if end.rails else "TCP"
        way = f"{end.interface.name} {end.interface.address} ({kind})" if len(hosts) > 1 else "-"
        if fabric.is_switchless:
            way = f"{end.interface.name} {end.interface.address} to meet; a {fabric.shape} of RDMA on {end.devices}"
        rows.append([str(rank), hosts[rank] if rank else node.hostname, ", ".join(node.gpus) or "none", memory, way])
    return options.table(rows)


def _netplan_advice(hosts: list[str], facts: list[Facts], files: list[str]) -> str:
    if not files:
        return ""
    texts = [f"# {netplan.PATH} on the {describe(rank, hosts[rank])}\n{text}" for rank, text in enumerate(files)]
    save_them = "To set up the link, save these as root with mode 600, in place of any others for the same ports."
    apply_them = "Then run `sudo netplan apply` on each node, and `sparkgap init` again."
    cables = [
        f"  {facts[a.rank].hostname} port {a.port} to {facts[b.rank].hostname} port {b.port}"
        for a, b in netplan.loop_cables(facts)
    ]
    wiring = ["The files are for these cables. If yours run in another order, name the workers in that order.", *cables]
    return "\n".join([save_them, apply_them, *wiring * bool(cables), "", *texts]).strip()

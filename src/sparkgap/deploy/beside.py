"""Fits a launch in beside the deployments that already run: one address, names of its own, and workers with room."""

from collections.abc import Sequence
from dataclasses import replace

from sparkgap.cluster.node import HEAD, Node, connect
from sparkgap.config.settings import resolve_settings
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import NodeError, SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.core.ui import Ui
from sparkgap.node import facts
from sparkgap.node.facts import Facts
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Neighbour
from sparkgap.recipes.setting import Scalar
from sparkgap.state.deployment import Deployment, name_taken


async def fit_in(spec: LaunchSpec, deployment: Deployment) -> LaunchSpec:
    """Returns the spec as it can run here. If it has never had a name or a neighbour, that is the spec itself."""
    spec = with_shared_access(spec, deployment)
    if deployment.is_named and 0 < spec.recipe.nodes - 1 < len(spec.common.worker_list):
        return replace(spec, settings=spec.settings | {"workers": ",".join(await _workers_by_room(spec, deployment))})
    return spec


def with_shared_access(spec: LaunchSpec, deployment: Deployment) -> LaunchSpec:
    return replace(spec, settings=spec.settings | _kept_key(spec, deployment) | _joined_access(spec, deployment))


def _kept_key(spec: LaunchSpec, deployment: Deployment) -> dict[str, Scalar]:
    """A launch that took `api_key=on` from a shared gateway keeps it, though the one that set it has stopped."""
    last = deployment.last_plan()
    if (
        not last
        or last.settings["api_key"] != "on"
        or "api_key" in {*last.chosen, *spec.request.overrides, *spec.saved}
    ):
        return {}
    return {"api_key": "on"} if last.request.recipe == spec.request.recipe else {}


def _joined_access(spec: LaunchSpec, deployment: Deployment) -> dict[str, Scalar]:
    """Returns the open gateway's address and key setting, as far as the user has not chosen others for this launch."""
    others, own = deployment.others_served(), deployment.running_plan()
    if not (access := deployment.gateway_access()) or not (others or deployment.is_named):
        return {}
    resolved = resolve_settings(spec.recipe_file, spec.request)
    asked = [name for name in access if name in spec.request.overrides]
    if not (others and deployment.is_named):
        # This launch may change them: by a saved value too, or by dropping an earlier --set or saved value.
        dropped = {*own.request.overrides, *own.saved} if own else set()
        asked += [name for name in access if name in dropped or resolved[name].origin != "default"]
    elif other := next((name for name in asked if spec.settings[name] != access[name]), None):
        raise SparkgapError(
            f"All models share one gateway, and its `{other}` is {access[other]}.",
            fix=f"leave out `{other}` (with `restart`: --unset {other}). An `up` with no --name changes it for all.",
        )
    return {name: value for name, value in access.items() if name not in asked}


async def _workers_by_room(spec: LaunchSpec, deployment: Deployment) -> list[str]:
    """Returns the workers with those to use first: the ones that it runs on, or else those with most memory."""
    workers, needed = spec.common.worker_list, spec.recipe.nodes - 1
    if (own := deployment.running_plan()) and sorted(own.common.worker_list) == sorted(workers):
        return own.common.worker_list
    beside = neighbours(deployment)

    async def room(node: Node) -> int:
        try:
            found = await node.run(facts.memory)
        except NodeError:
            return 0
        promised = (each.rank_bytes for each in beside if not each.ready and node.host in each.plan.hosts)
        return found.available_bytes - sum(promised)

    async with connect([HEAD, *workers]) as nodes:
        rooms = dict(zip(workers, await gather_or_cancel(map(room, nodes[1:])), strict=True))
    chosen = sorted(workers, key=lambda host: -rooms[host])[:needed]
    return sorted(workers, key=lambda host: host not in chosen)


def neighbours(deployment: Deployment) -> list[Neighbour]:
    """Returns the other deployments whose ranks run, or are about to."""
    found = []
    for other in deployment.others():
        state, plan = other.state(), other.last_plan()
        if plan and (other.running_plan() or state.pids):
            starting = bool(state.supervisor_pid) and state.phase in ("starting", "restarting")
            found.append(Neighbour(other.name, other.owner, plan, ready=not starting))
    return found


def with_neighbours(found: Facts, host: str, beside: Sequence[Neighbour]) -> Facts:
    """Adds what each neighbour holds on this node. What a starting one has yet to take is no longer available."""
    held, to_come = {}, 0
    for each in (each for each in beside if host in each.plan.hosts):
        now = found.rank_bytes.get(each.owner, 0)
        held[each.name] = now if each.ready else max(now, each.rank_bytes)
        to_come += held[each.name] - now
    held = {name: size for name, size in held.items() if size}
    return replace(found, beside=held, available_bytes=max(0, found.available_bytes - to_come))


def _names_of(deployment: Deployment) -> list[str]:
    plan = deployment.last_plan()
    return [deployment.state().model, plan.served_name if plan else ""]


def confirm_sharing(plan: Plan, deployment: Deployment, ui: Ui) -> None:
    """Raises if another deployment has the model's name, or if the user will not change the gateway for the others."""
    for other in (others := deployment.others_served()):
        if plan.served_name and plan.served_name in _names_of(other):
            raise name_taken(plan.served_name, other.name)
    access = deployment.gateway_access() if others else {}
    if changed := ", ".join(name for name, value in access.items() if plan.settings[name] != value):
        cause = f"This changes the gateway's {changed} for {', '.join(each.name for each in others)} too."
        fix = "add --yes to agree."
        if (running := deployment.running_plan()) and running.name != plan.name:
            cause += f" It also replaces {running.name}."
            fix = "add --yes to agree, or --name NAME to run this beside the others."
        if not ui.confirm(f"{cause} Go on?"):
            raise SparkgapError(cause, fix=fix)

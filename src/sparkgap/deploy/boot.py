"""The list of what the systemd unit serves when that is more than the default deployment, and its start at a boot."""

from dataclasses import replace
from pathlib import Path

from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.settings import resolve_settings
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.store import Format
from sparkgap.core.value import Value
from sparkgap.node.disk import own_folder
from sparkgap.recipes.common import ACCESS_SETTINGS, DEFAULT_NAME
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.words import render
from sparkgap.state.deployment import Deployment


class BootList(Value):
    requests: dict[str, Request] = {}  # by deployment, in the order of their starts; the first opens the gateway


BOOT_LIST = Format("the list of what a boot serves", BootList.model_validate)


def _path() -> Path:
    return own_folder("config") / "boot.json"


def load() -> dict[str, Request]:
    return (BOOT_LIST.load(_path(), fix="run `sparkgap service remove`, then install it again.") or BootList()).requests


def save(requests: dict[str, Request]) -> None:
    names = sorted(requests, key=lambda name: name != DEFAULT_NAME)
    ordered = {name: requests[name] for name in names}
    BOOT_LIST.save(_path(), BootList(requests=ordered | {names[0]: with_todays_access(names[0], ordered[names[0]])}))


def delete() -> None:
    _path().unlink(missing_ok=True)


def with_todays_access(name: str, request: Request) -> Request:
    """A deployment that has joined another's gateway must open it at the same address."""
    deployment = Deployment(name=name)
    if not ((plan := deployment.running_plan()) and plan.request == request):
        return request
    own, access = resolve_settings(RecipeFile.remembered(plan.name, plan.recipe), request), deployment.gateway_access()
    joined = {setting: render(value) for setting, value in access.items() if value != own[setting].value}
    return request.model_copy(update={"given": request.given | joined})


async def spec_of(name: str, requests: dict[str, Request]) -> LaunchSpec:
    """Returns a launch of the list. All get the first one's address and key setting, since that one may come late."""
    first = next(iter(requests))
    if name == first:
        return await _decide(requests[name])
    spec = await _decide(requests[name].without([each for each in ACCESS_SETTINGS if each in requests[name].overrides]))
    opened = (await _decide(requests[first])).settings
    return replace(spec, settings=spec.settings | {setting: opened[setting] for setting in ACCESS_SETTINGS})


async def _decide(request: Request) -> LaunchSpec:
    if not loading.model_named(request.recipe):
        return LaunchSpec.of(request)
    from sparkgap.deploy.builder.build import recipe_for  # slow to import

    return LaunchSpec.of(request, await recipe_for(request, None, "launch"))

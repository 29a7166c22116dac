"""The list of what the systemd unit serves when that is more than the default deployment."""

from pathlib import Path

from sparkgap.config.request import Request
from sparkgap.config.settings import resolve_settings
from sparkgap.core.store import Format
from sparkgap.core.value import Value
from sparkgap.node.disk import own_folder
from sparkgap.recipes.common import DEFAULT_NAME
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

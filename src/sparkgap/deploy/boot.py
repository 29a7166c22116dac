"""Turns the boot list's requests into launches."""

from dataclasses import replace

from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.recipes.common import ACCESS_SETTINGS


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

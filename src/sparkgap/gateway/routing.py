"""Chooses the deployment that a request is for."""

from collections.abc import Mapping, Set

from sparkgap.gateway.apis.base import ApiError, Json
from sparkgap.gateway.route import DEFAULT_ROUTE, Route


def main_route(routes: Mapping[str, Route]) -> Route:
    """The default deployment's, or else the oldest."""
    return routes.get(DEFAULT_ROUTE) or next(iter(routes.values()))


def by_name(routes: Mapping[str, Route], name: str | None) -> Route:
    if name is not None and name not in routes:
        raise ApiError(404, "not_found", "No deployment of that name runs. `sparkgap status` lists them.")
    return routes[name] if name else main_route(routes)


def by_model(routes: Mapping[str, Route], stopped: Set[str], model: object) -> Route:
    """A name that nobody has goes to the default or only deployment: some engines answer to any, and clients use that.

    It is never that of a stopped model, in whose place another would then answer.
    """
    if not (isinstance(model, str) and model):
        return main_route(routes)
    # One that is being replaced may still know the name.
    if found := sorted((each for each in routes.values() if model in each.names), key=lambda each: not each.upstream):
        return found[0]
    if model not in stopped and (DEFAULT_ROUTE in routes or len(routes) == 1):
        return main_route(routes)
    raise not_found(listed_models(routes), "That model has been stopped. " * (model in stopped))


def listed_models(routes: Mapping[str, Route]) -> list[Json]:
    """The models that answer, or will after a restart. Clients that take the first get the default deployment's."""
    ordered = dict.fromkeys([main_route(routes), *routes.values()])
    return [model for route in ordered if not route.refuses for model in route.models]


def not_found(models: list[Json], why: str = "") -> ApiError:
    names = ", ".join(str(model.get("id")) for model in models)
    have = f"only the model{'s' * (len(models) > 1)} {names}" if models else "no model ready"
    return ApiError(404, "model_not_found", f"{why}This server has {have}.")

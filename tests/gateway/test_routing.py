"""Which deployment a request's `model` leads to. `tests/deploy/test_several_models.py` sends real requests."""

from types import SimpleNamespace

import pytest

from sparkgap.gateway.apis.base import ApiError
from sparkgap.gateway.route import Route
from sparkgap.gateway.routing import by_model, listed_models


def routes_of(**models):
    routes = {name: Route(name, None, None) for name in models}
    for name, route in routes.items():
        route.release(SimpleNamespace(models=[{"id": each} for each in models[name].split()]))
    return routes


def chosen(routes, model):
    try:
        route = by_model(routes, {"gone", "b"}, model)
    except ApiError as error:
        return error.status
    return next(name for name in routes if routes[name] is route)


@pytest.mark.parametrize(
    ("models", "model", "wanted"),
    [
        *(({"x": "b lora", "default": "a"}, each, "x") for each in ("b", "lora")),
        *(({"x": "b", "default": "a"}, each, "default") for each in ("a", "unknown", "", None, ["b"])),
        ({"x": "b"}, "unknown", "x"),
        ({"x": "b", "y": "c"}, None, "x"),
        ({"x": "b", "y": "c"}, "unknown", 404),
        ({"default": "a"}, "gone", 404),
    ],
)
def test_a_request_goes_by_its_model(models, model, wanted):
    assert chosen(routes_of(**models), model) == wanted


def test_a_model_keeps_its_requests_through_a_restart_and_a_failure():
    routes = routes_of(x="b", default="a")
    routes["x"].hold()
    routes["x"].planned_name = "new"
    assert ([chosen(routes, "b"), chosen(routes, "new")], listed_models(routes)) == (
        ["x", "x"],
        [{"id": "a"}, {"id": "b"}],
    )
    routes["x"].refuse("It has failed.")
    assert (chosen(routes, "b"), listed_models(routes)) == ("x", [{"id": "a"}])

"""Chooses the recipe for a command that names none."""

from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.settings import resolve_settings
from sparkgap.node.facts import gpus

# The most Sparks first.
FOR_SPARKS = {4: "deepseek-v4.1-flash-4x", 2: "deepseek-v4.1-flash"}


def new_request(recipe: str | None, assignments: list[str] | None, sparks: int | None = None) -> Request:
    return Request.of(recipe or default_recipe(assignments or [], sparks), assignments or [])


def default_recipe(assignments: list[str], sparks: int | None = None) -> str:
    """DeepSeek on two or more Sparks, and the starter on anything else."""
    count = sparks or _sparks(assignments)
    return next((name for needed, name in FOR_SPARKS.items() if count >= needed), loading.DEFAULT)


def _sparks(assignments: list[str]) -> int:
    about_workers = [text for text in assignments if text.partition("=")[0].strip() == "workers"]
    request = Request.of(loading.DEFAULT, about_workers)
    workers = str(resolve_settings(loading.load(loading.DEFAULT), request)["workers"].value)
    return 2 + workers.count(",") if workers and any("GB10" in name for name in gpus()) else 1

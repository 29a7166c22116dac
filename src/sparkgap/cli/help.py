"""Typer's commands, with help that shows no Python type: a switch takes no value, and a number is N."""

from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption


def _plain(params: list[Any]) -> list[Any]:
    for option in (param for param in params if isinstance(param, TyperOption) and param.metavar is None):
        option.metavar = "" if option.is_flag else "N"
    return params


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _plain(super().get_params(ctx))


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _plain(super().get_params(ctx))

"""Typer's commands, with help that shows no Python type, and with hints for the words of other tools."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

MEANT = {"stop": "down", "start": "up", "serve": "up", "ps": "status", "rm": "remove", "delete": "remove", "ls": "list"}
MEANT |= {"rehearse": "check --rehearse", "prune": "disk prune", "set": "config set", "unset": "config unset"}
LISTING = ("list", "ls", "show", "get")  # `config` and `disk` do that with no further word.


def _plain(params: list[Any]) -> list[Any]:
    for param in params:
        if param.param_type_name == "argument":
            param.display_type_rich = lambda ctx: None
        elif param.metavar is None:
            param.metavar = "" if param.is_flag else "N"
    return params


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _plain(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {option for param in self.get_params(ctx) for option in param.opts}
        unknown = [
            word.partition("=")[0] for word in args if word.startswith("--") and word.partition("=")[0] not in known
        ]
        if unknown and "--set" in known and not ctx.resilient_parsing:
            from sparkgap.recipes.common import common_settings

            if (name := unknown[0][2:].replace("-", "_")) in (*common_settings(), "context", "parallel"):
                ctx.fail(f"No such option: {unknown[0]}. It is a setting: write --set {name}=VALUE.")
        return super().parse_args(ctx, args)


class Group(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in self.commands and not ctx.resilient_parsing and (meant := self._meant(args[0], ctx)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {meant!r}?")
        return super().resolve_command(ctx, args)

    def _meant(self, word: str, ctx: Any) -> str | None:
        if (meant := MEANT.get(word, "")).partition(" ")[0] in self.commands:
            return meant
        return f"sparkgap {self.name}" if word in LISTING and ctx.parent and self.invoke_without_command else None

    def get_params(self, ctx: Any) -> list[Any]:
        return _plain(super().get_params(ctx))

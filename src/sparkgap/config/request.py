"""What the user asked for: a recipe, and settings from the command line and the environment."""

import os

from sparkgap.core.errors import UsageError
from sparkgap.core.value import Value
from sparkgap.node.values import SECRET

PREFIX = "SPARKGAP_"


class Request(Value):
    """What the user asked for, kept so that `restart` can ask for it again."""

    recipe: str
    given: dict[str, str] = {}
    environment: dict[str, str] = {}

    @classmethod
    def of(cls, recipe: str, assignments: list[str]) -> "Request":
        return cls(recipe=recipe).amended(assignments)

    def amended(self, assignments: list[str]) -> "Request":
        environment = {
            name.removeprefix(PREFIX).lower(): value
            for name, value in os.environ.items()
            if name.startswith(PREFIX) and name != "SPARKGAP_HOME" and value
        }
        given = self.given | parse_assignments(assignments)
        return Request(recipe=self.recipe, given=given, environment=self.environment | environment)

    def without(self, names: list[str]) -> "Request":
        """Returns the request without these settings, which then have their saved or default values."""
        if unknown := [name for name in names if name not in self.overrides]:
            fix = f"leave it out, or choose from {', '.join(self.overrides)}." if self.overrides else "leave it out."
            raise UsageError(f"--unset {unknown[0]}: neither --set nor a variable has given that setting.", fix=fix)
        given, environment = (
            {k: v for k, v in each.items() if k not in names} for each in (self.given, self.environment)
        )
        return Request(recipe=self.recipe, given=given, environment=environment)

    @property
    def overrides(self) -> dict[str, str]:
        """The settings that were given either way, to show. A value that may be a secret is hidden."""
        values = self.environment | self.given
        hidden = [name for name in values if name != "api_key" and is_secret_setting(name)]
        return values | dict.fromkeys(hidden, "(hidden)")


def is_secret_setting(name: str) -> bool:
    return bool(SECRET.search(name.upper()))


def parse_assignments(assignments: list[str]) -> dict[str, str]:
    for text in assignments:
        if "=" not in text:
            raise UsageError(f"--set {text}: there is no value.", fix="write it as --set NAME=VALUE.")
    return {name.strip(): value for name, _, value in (text.partition("=") for text in assignments)}

"""What the user asked for: a recipe, and settings from the command line and the environment."""

import os

from sparkgap.core.errors import UsageError
from sparkgap.core.value import Value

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


def parse_assignments(assignments: list[str]) -> dict[str, str]:
    for text in assignments:
        if "=" not in text:
            raise UsageError(f"--set {text}: there is no value.", fix="write it as --set NAME=VALUE.")
    return {name.strip(): value for name, _, value in (text.partition("=") for text in assignments)}

"""`check`."""

from sparkgap.cli import options


def check(recipe: options.Recipe = None, assignments: options.Set = None, as_json: options.Json = False) -> None:
    """Find what would stop a launch, before anything is downloaded or started."""

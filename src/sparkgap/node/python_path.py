"""Puts the plugin before the PYTHONPATH that an image or a node already has, which a plan cannot know."""

import os
from collections.abc import Mapping

from sparkgap.node import images
from sparkgap.node.calls import call

INHERITED = "{inherited}"  # the last entry of such a path


def with_first(folder: str, env: dict[str, str]) -> dict[str, str]:
    """Returns `env` with that folder first on its path. A path that `env` sets itself replaces the inherited one."""
    return env | {"PYTHONPATH": ":".join(filter(None, [folder, env.get("PYTHONPATH", INHERITED)]))}


def inherits(env: dict[str, str]) -> bool:
    return env.get("PYTHONPATH", "").endswith(f":{INHERITED}")


def inheriting(env: dict[str, str], theirs: Mapping[str, str]) -> dict[str, str]:
    """Returns `env`, with the path of `theirs` in the place of INHERITED."""
    if not inherits(env):
        return env
    ours = env["PYTHONPATH"].removesuffix(f":{INHERITED}")
    return env | {"PYTHONPATH": ":".join(filter(None, [ours, theirs.get("PYTHONPATH")]))}


@call()
def resolved(env: dict[str, str], runtime: str, image: str) -> dict[str, str]:
    """As `inheriting`, from the image's variables, which never leave this node. With no `image`, from this node's."""
    return inheriting(env, images.variables(images.inspect(runtime, image)) if image and inherits(env) else os.environ)

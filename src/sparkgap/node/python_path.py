"""Puts the plugin before the PYTHONPATH that an image or a node already has, which a plan cannot know."""

import json
import os

from sparkgap.node import images, programs
from sparkgap.node.calls import CallError, call

INHERITED = "{inherited}"  # the last entry of such a path


def with_first(folder: str, env: dict[str, str]) -> dict[str, str]:
    """Returns `env` with that folder first on its path. A path that `env` sets itself replaces the inherited one."""
    return env | {"PYTHONPATH": ":".join(filter(None, [folder, env.get("PYTHONPATH", INHERITED)]))}


@call()
def resolved(env: dict[str, str], runtime: str, image: str) -> dict[str, str]:
    """Returns `env`, with the image's own path in the place of INHERITED. With no `image`, it takes this node's."""
    ours, inherits, _ = env.get("PYTHONPATH", "").partition(f":{INHERITED}")
    if not inherits:
        return env
    theirs = _variables_of(runtime, image) if image else os.environ
    return env | {"PYTHONPATH": ":".join(filter(None, [ours, theirs.get("PYTHONPATH")]))}


def _variables_of(runtime: str, image: str) -> dict[str, str]:
    answered, text = programs.run(runtime, "image", "inspect", image)
    if not answered:
        raise CallError(f"could not inspect {image}.", detail=text, fix="`sparkgap prepare` fetches it if it is gone.")
    return images.variables(json.loads(text)[0])

"""Settings that put the user's own image or model in place of the recipe's."""

import hashlib
from pathlib import Path

from sparkgap.core.errors import SparkgapError
from sparkgap.recipes.common import CommonSettings
from sparkgap.recipes.recipe import Recipe

MOST_DOCKERFILE_BYTES = 2**20


def swapped(recipe: Recipe, common: CommonSettings) -> Recipe:
    changes: dict[str, object] = {}
    if common.image and common.dockerfile:
        raise SparkgapError("Both `image` and `dockerfile` are set.", fix="empty one of them, as in --set image=")
    image = _built_name(Path(common.dockerfile)) if common.dockerfile else common.image
    if image and image != recipe.docker_image:
        changes |= {"docker_image": image, "image_labels": {}, "requirements": []}
    if common.pack:
        model, _, revision = (common.pack, "", "") if common.pack.startswith("/") else common.pack.partition("@")
        changes |= {"model": model, "model_revision": revision or (recipe.model_revision * (model == recipe.model))}
    if common.overlay and not (recipe.model or common.pack):
        raise SparkgapError("`overlay` is set, and this recipe has no model.", fix="empty it with --set overlay=")
    return recipe.model_copy(update=changes)


def _built_name(dockerfile: Path) -> str:
    """Another text or place is another image."""
    if not dockerfile.is_file() or dockerfile.stat().st_size > MOST_DOCKERFILE_BYTES:
        flaw = "is larger than 1 MiB" if dockerfile.is_file() else "is no file"
        raise SparkgapError(f"`dockerfile`: {dockerfile} {flaw}.", fix="give the path of the Dockerfile itself.")
    return f"localhost/sparkgap-built:{hashlib.sha256(bytes(dockerfile) + dockerfile.read_bytes()).hexdigest()[:12]}"

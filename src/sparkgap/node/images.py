"""Container images on this machine."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparkgap.node import programs
from sparkgap.node.calls import CallError, call

STORE_FOLDER = {"docker": "{{.DockerRootDir}}\n{{.DriverStatus}}", "podman": "{{.Store.GraphRoot}}"}
BUSY_STORE_S = 120  # for an answer while a preparation fills the disk


@dataclass(frozen=True)
class Image:
    fingerprint: str
    labels: dict[str, str] = field(default_factory=dict)
    size: int = 0


def inspect(runtime: str, image: str, timeout_s: float = 20) -> dict[str, Any]:
    """What the runtime says of an image. Raises if it lacks the image, or does not answer."""
    answered, text = programs.run(runtime, "image", "inspect", image, timeout_s=timeout_s)
    if not answered:
        fix = f"see that `{runtime} images` works, then run `sparkgap prepare`, which fetches the image if it is gone."
        raise CallError(f"could not inspect {image}.", detail=text, fix=fix)
    about: dict[str, Any] = json.loads(text)[0]
    return about


@call()
def find(runtime: str, image: str) -> Image | None:
    """For an image that may be absent."""
    try:
        return summary(inspect(runtime, image))
    except CallError:
        return None


@call(timeout_s=BUSY_STORE_S + 30)
def get(runtime: str, image: str) -> Image:
    """For an image that must be there, so that a runtime's failure never passes for its absence."""
    return summary(inspect(runtime, image, BUSY_STORE_S))


def summary(about: dict[str, Any]) -> Image:
    """Ids differ between stores, so the fingerprint hashes the image's layers and settings."""
    config = about.get("Config") or {}
    traits = [config.get(key) or None for key in ("Env", "Entrypoint", "Cmd", "WorkingDir")]
    fingerprint = hashlib.sha256(json.dumps([about["RootFS"].get("Layers"), traits]).encode()).hexdigest()
    return Image(fingerprint, config.get("Labels") or {}, about.get("Size") or 0)


def variables(about: dict[str, Any]) -> dict[str, str]:
    """`about` is what `inspect` returns."""
    return dict(each.partition("=")[::2] for each in (about.get("Config") or {}).get("Env") or [])


def store_folder(runtime: str) -> str:
    answered, folder = programs.run(runtime, "info", "--format", STORE_FOLDER[runtime])
    folder, _, driver = folder.partition("\n")
    if "containerd.snapshotter" in driver:  # From Docker 29 on, a new installation leaves its images to containerd.
        return "/var/lib/containerd"
    return folder if answered and folder.startswith("/") else ""


def pull(runtime: str, image: str) -> None:
    fix = f"check `docker_image` in the recipe, and `{runtime} login` if the image is private."
    programs.follow([runtime, "pull", image], CallError(f"could not pull {image}.", fix=fix))


@call(timeout_s=None)
def build(runtime: str, image: str, dockerfile: str) -> None:
    command = [runtime, "build", "--tag", image, "--file", dockerfile, str(Path(dockerfile).parent)]
    programs.follow(command, CallError(f"could not build {dockerfile}.", fix="correct it, and try again."))


@call()
def tag(runtime: str, image: str, name: str) -> None:
    done, message = programs.run(runtime, "tag", image, name)
    if not done:
        raise CallError(f"could not name {image} {name}.", detail=message)


@call(timeout_s=None)
def rename_if_whole(runtime: str, image: str, name: str) -> str:
    """Renames an image if a container can be made from it. Otherwise it removes the image, and returns why.

    With containerd's store, `inspect` lists layers that a `save` has left out, and only `create` unpacks them.
    """
    whole, answer = programs.run(runtime, "create", "--pull", "never", "--entrypoint", "true", image, timeout_s=3600)
    if whole:
        programs.run(runtime, "rm", "--volumes", answer)
        tag(runtime, image, name)
    programs.run(runtime, "rmi", image, timeout_s=120)
    return "" if whole else answer

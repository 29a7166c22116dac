"""Records which images sparkgap brought to this machine, lists them, and removes them."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from sparkgap.node import images, programs
from sparkgap.node.calls import CallError, call
from sparkgap.node.disk import nearest_existing, own_folder, read_json, write_whole
from sparkgap.node.things import UNKNOWN, Thing, image_key

OWN_NAME = "localhost/sparkgap-"  # Nobody else gives an image such a name.
UNTRIED = "-untried"


@dataclass(frozen=True)
class Claim:
    """Written before an image gets `name`. It is stored, with the state."""

    runtime: str
    name: str
    earlier: list[str]  # the ids of the images that were here already, and not ours
    # Of a pulled image, once it is whole: after a pull that failed, the user may pull that name by hand.
    id: str = ""
    tags: list[str] = field(default_factory=list)
    format: int = 1


@dataclass(frozen=True)
class Stored:
    id: str
    tags: list[str]
    layers: list[str]
    created: str
    size: int

    def is_built_on(self, other: "Stored") -> bool:
        is_later = (len(self.layers), self.created) > (len(other.layers), other.created)
        return is_later and bool(other.layers) and self.layers[: len(other.layers)] == other.layers


def _claim_path(runtime: str, name: str) -> Path:
    return own_folder("state") / "images" / f"{runtime}-{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"


def _claims(runtime: str) -> list[Claim]:
    """One that is damaged, or a later release's, claims nothing."""
    found = []
    for path in sorted((own_folder("state") / "images").glob(f"{runtime}-*.json")):
        with contextlib.suppress(TypeError):
            found.append(Claim(**read_json(path)))
    return [each for each in found if each.format == Claim.format]


def _ask(runtime: str, *words: str) -> str:
    answered, text = programs.run(runtime, *words, timeout_s=120)
    if not answered:
        raise CallError(f"`{runtime} {words[0]}` failed: {text.strip()[-300:]}")
    return text


def _stored(runtime: str, *options: str) -> dict[str, Stored]:
    ids = sorted(set(_ask(runtime, "images", "--quiet", "--no-trunc", *options).split()))
    found = [
        Stored(
            _bare(it["Id"]), it["RepoTags"] or [], it["RootFS"].get("Layers") or [], it.get("Created", ""), it["Size"]
        )
        for it in (json.loads(_ask(runtime, "image", "inspect", *ids)) if ids else [])
    ]
    return {each.id: each for each in found}


def _bare(image_id: str) -> str:
    return image_id.removeprefix("sha256:")


def _ids(runtime: str, names: Sequence[str]) -> dict[str, str]:
    """By name, the id of each image that exists. Only the runtime knows which names mean the same."""
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda name: programs.run(runtime, "image", "inspect", "--format", "{{.Id}}", name), names)
        return {name: _bare(text) for name, (found, text) in zip(names, answers, strict=True) if found}


def _valid(claims: Sequence[Claim], ids: dict[str, str]) -> list[Claim]:
    return [
        each
        for each in claims
        if (now := ids.get(each.name))
        and now not in each.earlier
        and (each.name.startswith(OWN_NAME) or now == each.id)
    ]


@call(timeout_s=300)
def claim(runtime: str, names: list[str]) -> None:
    """Records that sparkgap is about to make images of these names. If it cannot, they will merely never be removed."""
    with contextlib.suppress(CallError):
        claims = _claims(runtime)
        ids = _ids(runtime, [each.name for each in claims])
        here = set(map(_bare, _ask(runtime, "images", "--all", "--quiet", "--no-trunc").split()))
        earlier = sorted(here - {ids[each.name] for each in _valid(claims, ids)})
        for name in names:
            write_whole(_claim_path(runtime, name), json.dumps(asdict(Claim(runtime, name, earlier))))


@call(timeout_s=None)
def pull(runtime: str, name: str) -> images.Image:
    claim(runtime, [name])
    earlier_tags = programs.run(runtime, "images", "--format", "{{.Repository}}:{{.Tag}}")[1].split()
    images.pull(runtime, name)
    about = images.inspect(runtime, name, images.BUSY_STORE_S)
    for begun in (each for each in _claims(runtime) if each.name == name):
        tags = [tag for tag in about["RepoTags"] or [] if tag not in earlier_tags]
        write_whole(_claim_path(runtime, name), json.dumps(asdict(replace(begun, id=_bare(about["Id"]), tags=tags))))
    return images.summary(about)


def scan(names: Sequence[str]) -> tuple[list[Thing], list[str]]:
    """Returns the images that are ours or have one of these names, and why a runtime with some could not be asked."""
    things, complaints = [], []
    for runtime in filter(shutil.which, images.STORE_FOLDER):
        if (claims := _claims(runtime)) or names:
            try:
                things += _scan(runtime, claims, names)
            except CallError as error:
                complaints += [error.cause] if claims else []
    return things, complaints


def _scan(runtime: str, claims: list[Claim], names: Sequence[str]) -> list[Thing]:
    stored = _stored(runtime)
    ids = _ids(runtime, sorted({*names, *(each.name for each in claims)})) if stored else {}
    valid = _valid(claims, ids)
    ids |= {tag: each.id for each in stored.values() for tag in each.tags if tag.startswith(OWN_NAME)}
    if not (listed := [each for each in stored.values() if each.id in ids.values()]):
        return []
    ours, busy = {ids[each.name] for each in valid}, _in_containers(runtime)
    own_tags = {tag for each in valid for tag in (each.name, *each.tags)}
    device, things = _device(runtime), []
    for image in listed:
        known = sorted((name for name in ids if ids[name] == image.id), key=lambda name: (_is_untried(name), name))
        others = [tag for tag in image.tags if tag not in own_tags and not _is_untried(tag)]
        above = [each for each in stored.values() if each.is_built_on(image) and each not in listed]
        below = [each for each in stored.values() if image.is_built_on(each)]
        reasons = {
            UNKNOWN: image.id not in ours,
            "a container uses it": image.id in busy,
            "it has another tag too": bool(others),
            "another image is built on it": bool(above),
        }
        things.append(
            Thing(
                key=f"{runtime}:{image.id}",
                kind="image",
                path=known[0],
                size=max(0, image.size - max((each.size for each in below), default=0)),
                modified=max((_claimed_at(each) for each in valid if ids[each.name] == image.id), default=0),
                device=device,
                aliases=[image_key(name) for name in known],
                links=[f"{runtime}:{each.id}" for each in below],
                held=next((reason for reason, applies in reasons.items() if applies), ""),
                command=[runtime, "rmi", *(image.tags or known[:1])],
            )
        )
    return things


def _is_untried(name: str) -> bool:
    """The head gives this name to whatever image it sends to a worker, be that ours or not."""
    return name.startswith(OWN_NAME) and name.endswith(UNTRIED)


def _claimed_at(made: Claim) -> float:
    return _claim_path(made.runtime, made.name).stat().st_mtime


def _in_containers(runtime: str) -> set[str]:
    found = _ask(runtime, "ps", "--all", "--quiet").split()
    return set(
        map(_bare, _ask(runtime, "container", "inspect", "--format", "{{.Image}}", *found).split() if found else [])
    )


def _device(runtime: str) -> int:
    return os.stat(nearest_existing(Path(images.store_folder(runtime) or "/"))).st_dev


def remove(key: str) -> None:
    """Takes our names from an image. With no force, so the runtime keeps one that has another name or a container."""
    runtime, _, image_id = key.partition(":")
    claims = _claims(runtime)
    ids = _ids(runtime, [each.name for each in claims])
    if not (ours := [each for each in _valid(claims, ids) if ids[each.name] == image_id]):
        return
    untried = [
        tag for image in _stored(runtime).values() if image.id == image_id for tag in filter(_is_untried, image.tags)
    ]
    # Only a build has parents of its own. The claimed names go last: while one is left, the image is known as ours.
    options = [] if any(each.name.startswith(f"{OWN_NAME}built") for each in ours) else ["--no-prune"]
    for name in [*untried, *(name for each in ours for name in (*each.tags, each.name))]:
        if _ids(runtime, [name]).get(name) == image_id:
            _ask(runtime, "rmi", *options, name)
    for each in ours:
        _claim_path(runtime, each.name).unlink()

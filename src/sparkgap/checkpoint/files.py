"""The list of a model's files, and how it is read from a local folder."""

import hashlib
import os
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from sparkgap.core.errors import SparkgapError
from sparkgap.core.value import Value
from sparkgap.node.partial import ModelFile

MOST_FILES = 10_000
# Beside safetensors, these are the same weights again for other runtimes.
OTHER_FORMATS = ["onnx/*", "original/*", "runs/*", "pytorch_model*", "*.gguf", "*.h5", "*.msgpack", "*.onnx"]


class Checkpoint(Value):
    model: str
    revision: str = ""
    files: list[ModelFile] = []
    # Folders that the user's folder has links into, which a container must see too.
    linked_folders: list[str] = []

    @property
    def on_hub(self) -> bool:
        return bool(self.revision)

    def snapshot(self, hub_cache: str) -> str:
        return f"{hub_cache}/models--{self.model.replace('/', '--')}/snapshots/{self.revision}"

    def copy_folder(self, cache_folder: str) -> str:
        """Where a worker keeps its copy of a folder. The path depends on the file names, so it holds no stale file."""
        names = "\0".join([self.model, *(file.name for file in self.files)])
        return f"{cache_folder}/models/{hashlib.sha256(os.fsencode(names)).hexdigest()[:12]}/{Path(self.model).name}"


def wanted(files: Sequence[ModelFile], patterns: Sequence[str]) -> list[ModelFile]:
    """The files that match a pattern. With no patterns: all but the weights in other formats."""
    if patterns:
        return [file for file in files if any(fnmatch(file.name, pattern) for pattern in patterns)]
    skipped = OTHER_FORMATS if any(file.name.endswith(".safetensors") for file in files) else []
    return [file for file in files if not any(fnmatch(file.name, pattern) for pattern in skipped)]


def list_folder(folder: Path) -> list[ModelFile]:
    """Every file but hidden ones, such as `.git` and a download's `.cache`."""
    files: list[ModelFile] = []
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            try:
                files.append(ModelFile.at(folder, path))
            except OSError as error:
                raise SparkgapError(f"{path}: {error.strerror}.", fix="restore that file, or remove it.") from error
        if len(files) > MOST_FILES:
            raise SparkgapError(f"{folder} holds over {MOST_FILES:,} files.", fix="set `model` to one model's folder.")
    return files


def from_folder(model: str, patterns: Sequence[str]) -> Checkpoint:
    folder = Path(model)
    if not folder.is_dir() or not (files := wanted(list_folder(folder), patterns)):
        raise SparkgapError(
            f"head: the model folder {model} {'has no files to serve' if folder.is_dir() else 'does not exist'}.",
            fix="set `model` to the folder that holds the weights, or to a hub id.",
        )
    linked = {target.parent for file in files for target in _link_targets(folder / file.name)}
    subfolders = {folder / parent for file in files for parent in Path(file.name).parents[:-1]}
    linked |= {target for subfolder in subfolders for target in _link_targets(subfolder)}
    outside = sorted(str(each) for each in linked if not each.is_relative_to(folder))
    return Checkpoint(model=str(folder), files=files, linked_folders=outside)


def from_file(path: Path) -> Checkpoint:
    if not path.is_file():
        raise SparkgapError(f"head: {path} is not a file.", fix="correct the `overlay` setting.")
    return Checkpoint(model=str(path.parent), files=[ModelFile.at(path.parent, path)])


def _link_targets(path: Path) -> list[Path]:
    if not path.is_symlink():
        return []
    target = Path(os.path.normpath(path.parent / path.readlink()))
    return [target, *_link_targets(target)]

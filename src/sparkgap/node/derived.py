"""Folders that are made from other files. One is finished once its record, written last, lies beside it."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from sparkgap.node import files
from sparkgap.node.calls import call
from sparkgap.node.disk import read_json, write_whole
from sparkgap.node.partial import ModelFile, move_aside, sync_to_disk

# Smaller files are copied, so that a step can change or replace them.
LINK_FROM_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Record:
    """What a finished folder holds. It is stored beside the folder, as FOLDER.json."""

    format: int = 1
    image: str = ""  # the fingerprint of the image that made it, if that matters
    files: list[ModelFile] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    programs: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)


def _record_path(folder: str) -> Path:
    return Path(f"{folder}.json")


@call()
def read_record(folder: str) -> Record | None:
    if (stored := read_json(_record_path(folder))).get("format") != Record.format:
        return None
    return replace(Record(**stored), files=[ModelFile(**file) for file in stored["files"]])


@call()
def made(folders: dict[str, str], sources: Sequence[str] = (), mounts: Sequence[str] = ()) -> list[str]:
    """Returns the finished folders. Each maps to the fingerprint of the image that must have made it, or to ''.

    `sources` are the launch's other folders on this node, and `mounts` what a container of the launch may see.
    """
    return [folder for folder, image in folders.items() if _is_made(folder, image, sources, mounts)]


def _is_made(folder: str, image: str, sources: Sequence[str], mounts: Sequence[str]) -> bool:
    record = read_record(folder)
    if not record or image not in ("", record.image) or not os.path.isdir(folder):
        return False
    targets = [path.readlink() for file in record.files if (path := Path(folder, file.name)).is_symlink()]
    return not _changed(folder, record) and all(_link_holds(target, sources, mounts) for target in targets)


def _changed(folder: str, record: Record) -> list[ModelFile]:
    return files.missing(folder, [file for file in record.files if not Path(folder, file.name).is_symlink()])


def _link_holds(target: Path, sources: Sequence[str], mounts: Sequence[str]) -> bool:
    """A source's files are verified, and fetched again, by themselves. A cache that has moved is not mounted."""
    if any(map(target.is_relative_to, sources)):
        return True
    in_a_cache = {"snapshots", "derived"} & set(target.parts)
    return target.is_file() and (not in_a_cache or any(map(target.is_relative_to, mounts)))


def _keep_edits(folder: str) -> None:
    """Moves aside the small files that were changed after the folder was made, before it is made again."""
    for file in _changed(folder, record) if (record := read_record(folder)) else []:
        if (path := Path(folder, file.name)).is_file() and file.size < LINK_FROM_BYTES:
            move_aside(path, Path(folder).parent, f"{Path(folder).name}/{file.name}")


def retire(folder: str) -> None:
    """Makes a folder count as unfinished, before it is deleted. Files that were edited or added are moved aside."""
    if record := read_record(folder):
        _keep_edits(folder)
        known = {file.name for file in record.files}
        for path in sorted(Path(folder).rglob("*")):
            name = str(path.relative_to(folder))
            if name not in known and path.is_file() and not path.is_symlink() and path.parent.name != "__pycache__":
                move_aside(path, Path(folder).parent, f"{Path(folder).name}/{name}")
    _record_path(folder).unlink(missing_ok=True)


@call(timeout_s=None)
def begin_copy(folder: str, record: Record) -> list[ModelFile]:
    """Deletes whatever differs from the head's folder, which `record` describes. Returns the files to be copied."""
    _keep_edits(folder)
    _record_path(folder).unlink(missing_ok=True)
    absent = files.missing(folder, record.files)
    kept = {file.name for file in set(record.files) - set(absent)}
    for path in sorted(Path(folder).rglob("*")):
        if path.is_symlink() or (path.is_file() and str(path.relative_to(folder)) not in kept):
            path.unlink()
    return absent


@call()
def finish_copy(folder: str, record: Record) -> None:
    """Adds the empty folders, executable bits and links to a copy, and writes its record."""
    for name in ("", *record.folders):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
    for name in record.programs:
        Path(folder, name).chmod(0o755)
    for name, target in record.links.items():
        Path(folder, name).symlink_to(target)
    write_whole(_record_path(folder), json.dumps(asdict(record)))


@call(timeout_s=None)
def remove(folder: str) -> None:
    _record_path(folder).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def making(folder: str, image: str = "") -> Iterator[Path]:
    """Yields an empty folder to fill. Unless the block raises, that then replaces `folder` and gets a record."""
    partial = Path(f"{folder}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            yield partial
            record = _describe(partial, folder, image)
            _keep_edits(folder)
            remove(folder)
            partial.rename(folder)
            write_whole(_record_path(folder), json.dumps(asdict(record)))
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _describe(partial: Path, folder: str, image: str) -> Record:
    """Lists a new folder. A link to a file outside it counts as that file, since a worker may not have the target."""
    record = Record(image=image)
    for path in sorted(partial.rglob("*")):
        name = str(path.relative_to(partial))
        if path.is_symlink() and path.readlink().is_relative_to(folder):  # The folder has another path on a worker.
            inside = os.path.relpath(path.readlink(), Path(folder, name).parent)
            path.unlink()
            path.symlink_to(inside)
        if path.is_symlink() and (not path.readlink().is_absolute() or not path.is_file()):
            record.links[name] = os.readlink(path)
        elif path.is_dir():
            record.folders.append(name)
        elif path.is_file():
            with path.open("rb") as file:
                sync_to_disk(file)
            record.files.append(ModelFile.at(partial, path))
            record.programs.extend([name] if path.stat().st_mode & 0o100 else [])
    return record


def link_or_copy(source: str, names: list[str], target: Path) -> None:
    """Links large files of `source` into `target` and copies small ones, replacing any of the same names."""
    for name in names:
        original, path = Path(source, name), target / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if original.stat().st_size >= LINK_FROM_BYTES:
            path.symlink_to(original)
        else:
            shutil.copyfile(original, path)
            path.chmod(0o644 | original.stat().st_mode & 0o111)


@call(timeout_s=None)
def assemble(folder: str, source: str, names: list[str], texts: dict[str, str]) -> None:
    """Makes a folder of these files of `source`, and of new files with these texts."""
    with making(folder) as partial:
        link_or_copy(source, names, partial)
        for name, text in texts.items():
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_text(text)

"""The one writer of config.toml. All that it is not asked to change stays as the user wrote it."""

import json
import re
import stat
import tomllib
from collections.abc import Mapping
from typing import Any

import filelock
import tomlkit
from tomlkit.exceptions import TOMLKitError

from sparkgap.config.settings import CONFIG, Config, config_path
from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import LIMIT_BYTES
from sparkgap.core.tomlfile import TomlFile
from sparkgap.node.disk import write_whole
from sparkgap.recipes.setting import Scalar

# By recipe's name, or None for every recipe: the settings' new values, or None to remove one.
Edits = Mapping[str | None, Mapping[str, Scalar | None]]


def save(values: Mapping[str, Scalar | None], recipe: str | None = None) -> None:
    """Saves checked values for the recipe of that name, or for every recipe."""
    save_all({recipe: values})


def save_all(edits: Edits) -> None:
    """Makes all of the edits or none. Comments, order, line ends, encoding, mode and a symbolic link are kept."""
    config_path().parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(config_path().with_name(".config.lock")):
        path, raw, mode, text = config_path().resolve(), b"", 0o600, f"format = {CONFIG.version}\n"
        if path.exists():
            (file := TomlFile.read(config_path(), CONFIG)).validate(Config)
            raw, mode, text = path.read_bytes(), stat.S_IMODE(path.stat().st_mode), file.text
        edited = text
        for recipe, values in edits.items():
            for name, value in values.items():
                edited = _edited(edited, ["recipes", recipe] if recipe else ["settings"], name, value)
        if edited == text:
            return
        (document := tomlkit.parse(edited)).setdefault("format", CONFIG.version)
        encoding = json.detect_encoding(raw)
        line_end = re.search("\r\n?|\n", raw.decode(encoding) + "\n")
        data = tomlkit.dumps(document).replace("\n", line_end[0] if line_end else "\n").encode(encoding)
        if len(data) > LIMIT_BYTES:
            raise SparkgapError(f"{path} would grow past {LIMIT_BYTES // 1024} KiB.", fix="give a shorter value.")
        write_whole(path, data, mode=mode)


def _edited(text: str, keys: list[str], name: str, value: Scalar | None) -> str:
    """Returns the text with one setting changed. It is read back, since TOML has many ways to write one table."""
    wanted = _values(text)
    if repr(wanted.get((*keys, name))) == repr(value):
        return text
    wanted = {key: each for key, each in (wanted | {(*keys, name): value}).items() if each is not None}
    try:
        edited = _without(text, keys, name) if value is None else _with(text, keys, name, value)
        if _values(edited) == wanted:
            return edited
    except (TOMLKitError, ValueError):
        pass
    fix = f"write that table with a heading of its own, as [{'.'.join(keys)}], and one setting a line."
    raise SparkgapError(f"{config_path()}: `{name}` cannot be changed as the file is laid out.", fix=fix)


def _values(text: str) -> dict[tuple[str, ...], Scalar | None]:
    data = tomllib.loads(text)
    tables = {("settings",): data.get("settings", {})}
    named = {("recipes", recipe): table for recipe, table in data.get("recipes", {}).items()}
    return {(*keys, name): value for keys, table in [*tables.items(), *named.items()] for name, value in table.items()}


def _with(text: str, keys: list[str], name: str, value: Scalar) -> str:
    document = tomlkit.parse(text)
    table: Any = document
    for key in keys:
        if key not in table:
            if not isinstance(table, tomlkit.items.InlineTable):
                heading = ".".join(tomlkit.key(each).as_string() for each in keys)
                return f"{text.removesuffix(chr(10))}\n\n[{heading}]\n{tomlkit.dumps({name: value})}".lstrip("\n")
            table[key] = tomlkit.inline_table()
        table = table[key]
    table[name] = value
    return tomlkit.dumps(document)


def _without(text: str, keys: list[str], name: str) -> str:
    """Removes the setting but not the comment beside it, and the table's heading if nothing at all is left under it."""
    document = tomlkit.parse(text)
    table: Any = document
    for key in keys:
        table = table[key]
    comment = table.item(name).trivia.comment if hasattr(table, "item") else ""
    del table[name]
    lines = tomlkit.dumps(document).split("\n")
    if comment:
        pairs = enumerate(zip(lines, text.split("\n"), strict=False))
        lines.insert(next((index for index, (new, old) in pairs if new != old), len(lines)), comment)
    heading = re.escape(".".join(tomlkit.key(each).as_string() for each in keys))
    return re.sub(rf"(?:\n|\A)\[{heading}\]\n(?=\n\[|\Z)", "", "\n".join(lines))

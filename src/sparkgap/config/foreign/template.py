"""Fills the other launchers' templates, keeping what sparkgap can still decide later as placeholders of its own.

Such a place is held by a mark, a name between two NULs. No recipe's text has a NUL, so none can forge a mark.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from sparkgap.config.foreign.document import Document
from sparkgap.config.foreign.yamlfile import LIMIT_DEPTH, LIMIT_TEXT, YamlFile
from sparkgap.core.text import suggest
from sparkgap.core.tomlfile import KeyPath
from sparkgap.recipes.common import common_settings
from sparkgap.recipes.placeholders import PLACEHOLDER, RESERVED_NAMES
from sparkgap.recipes.setting import Scalar
from sparkgap.recipes.words import render

MARK = re.compile(r"\0(\w*)\0")
NAME = r"(?<!\$)\{([A-Za-z_][\w-]*)\}"
IN_ENV = re.compile(r"\{(\{(?:config|launch)\.\w+\})\}|\{(config|launch)\.(\w+)\}")
# The folder in a container that outlasts it.
CACHE = "/root/.cache"
# They decide how many nodes a launch has, which is settled before any setting is read.
SIZES = ("tensor_parallel", "pipeline_parallel", "data_parallel")
BRACE = "open_brace"
MODEL_FOLDER = "resolved_model_path"


def mark(name: str) -> str:
    return f"\0{name}\0"


class Template:
    """A recipe's `defaults`. Those that are one word wherever they stand become settings."""

    def __init__(self, file: YamlFile, document: Document) -> None:
        self._file, self._document = file, document
        given = {name: value for name, value in document.defaults.items() if value is not None}
        self._values = {"model": document.model, "model_revision": document.model_revision or "main"} | given
        taken = {
            *common_settings(),
            *RESERVED_NAMES,
            "address",
            "rails",
            "decode_rows",
            "kv_folder",
            *SIZES,
            BRACE,
            "home",
        }
        self._settable = {name: value for name, value in given.items() if name not in taken and self._one_word(name)}
        self._texts = {"host": mark("engine_host"), "port": mark("engine_port")}
        self._texts |= {name: mark(name) for name in self._settable}
        self._texts |= {} if MODEL_FOLDER in given else {MODEL_FOLDER: mark("model")}

    def command(self) -> str:
        return self._expand(self._document.command, ["command"], ())

    def hook(self, text: str, keys: KeyPath) -> str:
        """A hook is shell, with braces of its own. So only known names are filled in, and `{{` stays."""

        def filled(found: re.Match[str]) -> str:
            return self.value(found[1], keys) if found[1] in self._values or found[1] in self._texts else found[0]

        return self._substitute(re.compile(NAME), filled, text, keys)

    def value(self, name: str, keys: KeyPath, within: tuple[str, ...] = ()) -> str:
        """One default's text. It may name others, except in eugr's format."""
        if name not in self._texts:
            if name not in self._values:
                raise self._file.error(keys, f"`{{{name}}}` has no value in `defaults`.", suggest(name, self._values))
            if name in within or len(within) > LIMIT_DEPTH:
                raise self._file.error(["defaults", name], f"`{name}` is defined by itself.", "give it a value.")
            text = as_text(self._values[name])
            nested = not self._document.for_eugr
            self._texts[name] = self._expand(text, ["defaults", name], (*within, name)) if nested else text
        return self._texts[name]

    def variable(self, name: str, value: Any) -> str:
        """An `env` value. `$NAME` stays as it is: filling it here would hand this machine's secrets to the recipe."""
        text = str(value) if isinstance(value, bool) else as_text(value)
        launch = {"model_path": mark("model"), "num_nodes": mark("nodes"), "node_rank": mark("rank")}
        launch |= {"node_host": mark("address"), "runtime_cache_dir": f"{CACHE}/runtime", "cluster_id": "sparkgap"}
        launch |= {"model_revision": self._document.model_revision or "main"}

        def filled(found: re.Match[str]) -> str:
            if found[2] == "launch" and found[3] not in launch:
                raise self._file.error(["env", name], f"unknown field `{found[0]}`.", suggest(found[3], launch))
            return found[1] or (launch[found[3]] if found[2] == "launch" else self.value(found[3], ["env", name]))

        return text if self._document.for_eugr else self._substitute(IN_ENV, filled, text, ["env", name])

    def settled(self, text: str) -> str:
        """The text with each setting at its default, for what must be known now."""
        return MARK.sub(lambda found: render(self._settable.get(found[1], f"{{{found[1]}}}" * bool(found[1]))), text)

    def settings(self, texts: Iterable[str]) -> dict[str, dict[str, Scalar]]:
        """Declarations of the settings that finished texts use."""
        used = {name for text in texts for name in PLACEHOLDER.findall(text)}
        # A length may be `auto` or `256k` as well as a number.
        values = {name: str(value) if name == "max_model_len" else value for name, value in self._settable.items()}
        declared = {name: {"default": value, "help": "From the recipe's `defaults`"} for name, value in values.items()}
        declared[BRACE] = {"default": "{", "help": "Keeps the recipe's own {word} from being a placeholder"}
        return {name: setting for name, setting in declared.items() if name in used}

    def _one_word(self, name: str) -> bool:
        value, command = self._document.defaults[name], self._document.command
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or not isinstance(value, bool | int | float | str):
            return False
        # A slash may be part of a model's name, which must be known in order to fetch it.
        if isinstance(value, str) and (not value or PLACEHOLDER.search(value) or re.search(r"['/]|\{\{", value)):
            return False
        always_quoted = 0 < command.count(f"{{{name}}}") == command.count(f"'{{{name}}}'")
        return always_quoted or bool(re.fullmatch(r"(?!-?(inf|nan)$)[\w.:,+=@%-]+", render(value), re.ASCII))

    def _expand(self, text: str, keys: KeyPath, within: tuple[str, ...]) -> str:
        # `}}` closes two JSON objects unless the text doubles its braces.
        pattern = re.compile(rf"{NAME}|\{{\{{|\}}\}}" if "{{" in text else NAME)
        return self._substitute(
            pattern, lambda found: self.value(found[1], keys, within) if found[1] else found[0][0], text, keys
        )

    def _substitute(self, pattern: re.Pattern[str], replace: Any, text: str, keys: KeyPath) -> str:
        if len(text) + sum(len(replace(found)) for found in pattern.finditer(text)) > LIMIT_TEXT:
            raise self._file.error(keys, f"this grows past {LIMIT_TEXT // 1024} KiB.", "shorten it.")
        return pattern.sub(replace, text)


def as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False, skipkeys=True, default=str)
    return render(value)


def finish(text: str) -> str:
    """Text with marks, in sparkgap's own notation. The other launchers' cache folders become its own."""
    text = PLACEHOLDER.sub(lambda found: f"{mark(BRACE)}{found[0][1:]}", text)
    text = re.sub(r"(?<![\w./\0-])/cache/(?=(huggingface|runtime)\b)", f"{CACHE}/", text)
    return MARK.sub(lambda found: found[1] and f"{{{found[1]}}}", text)

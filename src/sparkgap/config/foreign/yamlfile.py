"""Reads a YAML file as eugr's launcher and sparkrun do, and remembers the line of each key."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import read_text
from sparkgap.core.tomlfile import MOST_DIGITS, PASTED, KeyPath, TomlFile

# Aliases let a few lines stand for billions of values, or for themselves.
LIMIT_VALUES = 5000
LIMIT_DEPTH = 20
LIMIT_TEXT = 256 * 1024
Keys = tuple[str | int, ...]


@dataclass(frozen=True)
class YamlFile(TomlFile):
    lines: Mapping[Keys, int]
    repeated: Sequence[Keys]

    @classmethod
    def parse(cls, path: Path) -> "YamlFile":
        text = read_text(path)
        try:
            _refuse_huge_text(path, text)
            root = _only_mapping(path, text)
            places = list(_places(path, root))
            data = yaml.SafeLoader("").construct_document(root)
        except (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError) as error:
            # The last three are what PyYAML raises for a value that does not fit its tag.
            raise _syntax_error(path, text, error) from error
        lines = dict(places)
        repeated = list(dict.fromkeys(keys for keys, line in places if line != lines[keys]))
        return cls(path, text, {str(key): value for key, value in data.items()}, lines, repeated)

    def locate(self, keys: KeyPath) -> str:
        # The engine's arguments, which the shared checks point at, come from one of these.
        asked = ["command" if "command" in self.data else "defaults"] if list(keys[:1]) == ["args"] else keys
        known = (self.lines.get(tuple(asked[:length])) for length in range(len(asked), 0, -1))
        return f"{self.path}:{next(filter(None, known), 1)}"


def _refuse_huge_text(path: Path, text: str) -> None:
    """Stops at the first event past a limit. Composing a large file whole takes many seconds."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if count > 2 * LIMIT_VALUES or depth > LIMIT_DEPTH + 1:
            cause = f"{path}: this is far larger or deeper than a recipe."
            raise SparkgapError(cause, fix="check that it is the right file.")


def _only_mapping(path: Path, text: str) -> yaml.Node:
    documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.value]
    if len(documents) != 1 or documents[0].tag != "tag:yaml.org,2002:map":
        fix = "name a file that holds one eugr or sparkrun recipe, with keys such as `model` and `command`."
        raise SparkgapError(f"{path}: this is not {'one' if documents[1:] else 'a'} recipe.", fix=fix)
    root: yaml.Node = documents[0]
    return root


def _places(path: Path, root: yaml.Node) -> Iterator[tuple[Keys, int]]:
    """The line of every key and list item, in a walk that ends early if there is too much."""
    pending: list[tuple[Keys, yaml.Node]] = [((), root)]
    size = 0
    for keys, node in pending:
        if isinstance(node, yaml.ScalarNode):
            size += len(node.value)
            if re.search("[\0\ud800-\udfff]", node.value):
                raise SparkgapError(f"{path}:{node.start_mark.line + 1}: this is not text.", fix="remove the escape.")
            if node.tag.endswith(":int") and len(node.value) > MOST_DIGITS:
                cause = f"{path}:{node.start_mark.line + 1}: this number is far too long."
                raise SparkgapError(cause, fix="if it is meant as text, put it in quotes.")
        elif isinstance(node, yaml.SequenceNode):
            pending += [((*keys, index), item) for index, item in enumerate(node.value)]
            yield from (((*keys, index), item.start_mark.line + 1) for index, item in enumerate(node.value))
        else:
            for key, value in node.value:
                name = key.value if isinstance(key, yaml.ScalarNode) else ""
                pending += [(keys, key), ((*keys, name), value)]
                yield (*keys, name), key.start_mark.line + 1
        if len(pending) > LIMIT_VALUES or len(keys) > LIMIT_DEPTH or size > LIMIT_TEXT:
            cause = f"{path}: with its aliases written out, this is far larger or deeper than a recipe."
            raise SparkgapError(cause, fix="check that it is the right file.")


def _syntax_error(path: Path, text: str, error: Exception) -> SparkgapError:
    simple_key = "simple key" in (getattr(error, "context", None) or "")
    mark = getattr(error, "context_mark" if simple_key else "problem_mark", None)
    lines = text.removesuffix("\n").split("\n")
    number = min(mark.line + 1 if mark else text.count("\n", 0, getattr(error, "position", 0)) + 1, len(lines))
    signs = PASTED | {r"^ *\t": "indent with spaces; YAML takes no tabs.", "\t": "use a space in place of the tab."}
    # The parser may notice a mistake only on the line after it.
    near = (
        (at, fix) for at in (number, number - 1) for sign, fix in signs.items() if at and re.search(sign, lines[at - 1])
    )
    number, fix = next(near, (number, "correct that line."))
    # Not the whole message, which quotes the line and with it perhaps a token.
    problem = getattr(error, "problem", None) or getattr(error, "reason", "a value cannot be read")
    return SparkgapError(f"{path}:{number}: this is not valid YAML: {problem}.", fix=fix)

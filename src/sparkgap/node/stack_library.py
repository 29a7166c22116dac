"""What a kernel library defines, read from its source. Where that cannot be known, a name counts as defined."""

import ast
import codecs
import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sparkgap.node.stack_source import Packages, parse, read

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
MAKES_NAMES = re.compile(r"^def __getattr__|__getattr__\W.*=|\b(globals|vars|locals)\(\)|\bexec\(", re.M)
GLOBAL = re.compile(r"^\s+global (.+)", re.M)
MAKES_MODULES = re.compile(
    r"sys\.modules\[(__name__|.*\] *=)|sys\.modules\.(setdefault|update)|sys\.meta_path|^__path__", re.M
)


@dataclass
class Module:
    names: set[str] = field(default_factory=set)
    children: set[str] = field(default_factory=set)  # Names that it imports from its own package.
    folders: list[Path] = field(default_factory=list)  # of a package
    lazy: bool = False  # It hands out names that its text does not bind.
    opaque: bool = False  # Compiled, unreadable or self-made: it may have any name.


class Library:
    def __init__(self, packages: Packages, name: str) -> None:
        self.packages, self.name = packages, name
        self._modules: dict[str, Module | None] = {}

    def first_missing(self, path: str, module: str = "") -> str:
        """The shortest start of a dotted path that the library surely lacks. Up to `module`, all must be modules."""
        parts = path.split(".")
        for depth in range(1, len(parts)):
            holder, name = self.module(".".join(parts[:depth])), parts[depth]
            if holder is None or holder.opaque or name.startswith("__"):
                break
            if self.module(reached := ".".join(parts[: depth + 1])) is None:
                held = name in holder.names or (holder.lazy and self._may_make(name))
                return "" if held and depth > module.count(".") else reached
            if name in holder.names - holder.children and depth > module.count("."):
                break  # An object may hide the module of the same name.
        return ""

    def suggestions(self, missing: str) -> list[str]:
        """The same name in another module, or else the most alike in the same one."""
        parent, _, name = missing.rpartition(".")
        definition = re.compile(rf"^(def|class) {re.escape(name)}\b", re.M)
        sources = self.packages.sources(self.name)
        if files := [path for path, text in sources.items() if name in text and definition.search(text)]:
            modules = [self.packages.short(self.name, path)[:-3].removesuffix("/__init__") for path in files[:2]]
            return [f"{module.replace('/', '.')}.{name}" for module in modules]
        holder = self.module(parent) or Module()
        beside = holder.names | {path.name.partition(".")[0] for each in holder.folders for path in each.iterdir()}
        return [f"{parent}.{other}" for other in alike(name, beside)]

    def module(self, path: str) -> Module | None:
        if path not in self._modules:
            self._modules[path] = Module(opaque=True)  # Modules may import each other with `*`.
            self._modules[path] = self._find(path)
        return self._modules[path]

    def _find(self, path: str) -> Module | None:
        parent, _, name = path.rpartition(".")
        if not parent:
            return self._package(path, self.packages.places(path))
        within = (self.module(parent) or Module()).folders
        folders = [folder / name for folder in within if (folder / name).is_dir()]
        if not any((folder / "__init__.py").exists() for folder in folders):
            for folder in within:
                if any(any(folder.glob(f"{name}.{suffix}")) for suffix in ("so", "*.so", "pyc")):
                    return Module(opaque=True)
                if (folder / f"{name}.py").exists():
                    return self._read(folder / f"{name}.py", parent)
        return self._package(path, folders)

    def _package(self, path: str, folders: list[Path]) -> Module | None:
        if not folders:
            return None
        start = folders[0] / "__init__.py"
        self._modules[path] = Module(folders=folders, opaque=True)  # Its own imports look into it meanwhile.
        module = self._read(start, path) if start.exists() else Module(opaque=any(folders[0].glob("__init__.*")))
        module.folders = folders
        return module

    def _read(self, file: Path, package: str) -> Module:
        text = read(file)
        unreadable = not text and (not file.is_file() or file.stat().st_size > len(codecs.BOM_UTF8))
        if unreadable or (tree := parse(text)) is None or MAKES_MODULES.search(text):
            return Module(opaque=True)
        module = Module(lazy=bool(MAKES_NAMES.search(text)))
        module.names = set(re.findall(r"\w+", " ".join(GLOBAL.findall(text))))
        for node in _outside_scopes(tree):
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                self._take_all(module, _absolute(node, package))
            else:
                module.names.update(_bound_by(node))
                if isinstance(node, ast.ImportFrom) and _absolute(node, package) == package:
                    module.children.update(_bound_by(node))
        return module

    def _take_all(self, module: Module, source: str) -> None:
        other = self.module(source) if source.partition(".")[0] == self.name else None
        module.names |= other.names if other else set()
        module.opaque |= other is None or other.opaque
        module.lazy |= other is not None and other.lazy

    def _may_make(self, name: str) -> bool:
        """A lazy module takes its names from somewhere in the library."""
        return self._has_binaries or any(name in text for text in self.packages.sources(self.name).values())

    @cached_property
    def _has_binaries(self) -> bool:
        return any(self.packages.files(self.name, ".so"))


def alike(name: str, others: set[str]) -> list[str]:
    """A rename changes words, and keeps the rest."""

    def likeness(other: str) -> float:
        by_word = difflib.SequenceMatcher(None, name.split("_"), other.split("_")).ratio()
        return max(by_word, difflib.SequenceMatcher(None, name, other).ratio() - 0.2)

    scores = {other: likeness(other) for other in others}
    best = max([0.6, *scores.values()])
    near = sorted(other for other, score in scores.items() if score >= max(0.6, best - 0.05))
    return sorted(near, key=lambda other: -len(os.path.commonprefix([name, other])))[:3]  # noqa: RUF071 - not paths


def _absolute(node: ast.ImportFrom, package: str) -> str:
    parts = package.split(".")
    start = parts[: max(0, len(parts) - node.level + 1)] if node.level else []
    return ".".join([*start, *filter(None, [node.module])])


def _outside_scopes(tree: ast.AST) -> Iterator[ast.AST]:
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, SCOPES):
            waiting += ast.iter_child_nodes(node)


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, SCOPES):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    return [node.id] if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else []

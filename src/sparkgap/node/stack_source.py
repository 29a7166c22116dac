"""Installed Python packages as text and syntax trees. Nothing in them is imported or run."""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

LARGEST_SOURCE = 8 * 2**20
NOT_SERVING = {"__pycache__", "test", "tests", "bench", "benchmark", "benchmarks", "examples"}


class Packages:
    """`folders` is a `sys.path`. `placed` has the packages that an editable install keeps elsewhere."""

    def __init__(self, folders: Iterable[str], placed: dict[str, list[str]] | None = None) -> None:
        self.folders, self._placed = [Path(folder) for folder in folders], placed or {}
        self._sources: dict[str, dict[Path, str]] = {}

    @classmethod
    def in_folder(cls, folder: Path) -> "Packages":
        lines = [line.strip() for path in sorted(folder.glob("*.pth")) for line in read(path).splitlines()]
        more = [folder / line for line in lines if line and not line.startswith(("#", "import "))]
        return cls(str(each) for each in (folder, *more) if os.path.isdir(each))

    def places(self, package: str) -> list[Path]:
        """The folders of a top-level package: one, or several if it is a namespace."""
        if package in self._placed:
            return [Path(place) for place in self._placed[package]]
        found = [folder / package for folder in self.folders if (folder / package).is_dir()]
        return [place for place in found if (place / "__init__.py").exists()][:1] or found

    def files(self, package: str, suffix: str) -> Iterator[Path]:
        for place in self.places(package):
            for parent, folders, names in os.walk(place):
                folders[:] = sorted(name for name in folders if name not in NOT_SERVING)
                yield from (Path(parent, name) for name in sorted(names) if name.endswith(suffix))

    def sources(self, package: str) -> dict[Path, str]:
        if package not in self._sources:
            self._sources[package] = {path: read(path) for path in self.files(package, ".py")}
        return self._sources[package]

    def short(self, package: str, path: Path) -> str:
        place = next(place for place in self.places(package) if path.is_relative_to(place))
        return f"{package}/{path.relative_to(place)}"

    def _records(self, distribution: str) -> list[Path]:
        pattern = re.compile(rf"{distribution}(_python|_kernels|_cpu)?-.*\.dist-info", re.IGNORECASE)
        return [path for each in self.folders for path in sorted(each.glob("*-info")) if pattern.fullmatch(path.name)]

    def version(self, package: str) -> str:
        return next((path.stem.partition("-")[2] for path in self._records(package)), "")

    def pin(self, package: str, library: str) -> str:
        """The one version of `library` that `package` asks for, if it does."""
        metadata = "".join(read(path / "METADATA") for path in self._records(package))
        name = library.replace("_", "[-_]")
        found = re.search(rf"^Requires-Dist: {name}(?:[-_]python|[-_]kernels)?(?:\[.*\])? ?==([\w.+]+)", metadata, re.M)
        return found[1] if found else ""

    def plugins(self, engine: str) -> list[str]:
        """The other packages that have an entry point of the engine's."""
        texts = [read(path) for folder in self.folders for path in folder.glob("*-info/entry_points.txt")]
        groups = [group for text in texts for group in re.findall(rf"^\[{engine}\.[^\[]*", text, re.M)]
        return sorted({name for group in groups for name in re.findall(r"= *(\w+)", group)} - {engine})


def read(path: Path) -> str:
    try:
        if not path.is_file() or path.stat().st_size > LARGEST_SOURCE:
            return ""
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""


def parse(text: str) -> ast.Module | None:
    """None for what this Python cannot read, about which nothing is then claimed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def dotted(node: ast.AST) -> str:
    """`a.b.c` for such an expression, and nothing for any other."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""

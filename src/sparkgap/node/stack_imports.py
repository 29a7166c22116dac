"""Finds the names that an engine takes from its kernel libraries, and that they do not define."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from sparkgap.node.stack_library import Library
from sparkgap.node.stack_source import Packages, dotted, parse

LIBRARIES = ("b12x", "flashinfer", "deep_gemm", "sgl_kernel", "flash_mla", "quack", "humming")
CATCHES = re.compile(r"\b(ImportError|ModuleNotFoundError|AttributeError|Exception|BaseException)\b")
# A condition that asks what the library has, or that never holds in a server.
ASKS_FIRST = re.compile(r"TYPE_CHECKING|__main__|hasattr|getattr|find_spec|version|^False$", re.IGNORECASE)
# Code that runs on no NVIDIA GPU.
OTHER_HARDWARE = re.compile(r"(?<![a-z])(rocm|amd|aiter|hip|xpu|npu|ascend|tpu|hpu|musa|mlx)(?![a-z])")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Place(NamedTuple):
    node: ast.AST
    guarded: bool = False
    function: str = ""
    conditional: bool = False


class Need(NamedTuple):
    name: str
    module: str  # the start of `name` that an import statement looks for as a module
    line: int
    at_import: bool  # Merely importing the file needs it.


def missing_names(packages: Packages, engine: str) -> Iterator[dict[str, Any]]:
    libraries = {name: Library(packages, name) for name in LIBRARIES if packages.places(name)}
    imports_one = re.compile(rf"(from|import) +({'|'.join(libraries)})\b")
    for path, text in packages.sources(engine).items():
        if not any(name in text for name in libraries) or not imports_one.search(text):
            continue
        if OTHER_HARDWARE.search(file := packages.short(engine, path)) or (tree := parse(text)) is None:
            continue
        for need in needed_names(tree):
            library = libraries.get(need.name.partition(".")[0])
            if library and (missing := library.first_missing(need.name, need.module)):
                alike = library.suggestions(need.name) or library.suggestions(missing)
                yield {"name": missing, "file": file, "line": need.line, "at_import": need.at_import, "alike": alike}


def needed_names(tree: ast.Module) -> Iterator[Need]:
    """Each dotted name that a file cannot do without."""
    places = list(_places(tree))
    nodes = [at.node for at in places]
    aliases, optional = _aliases(nodes), _asked_about(nodes)
    calls = [(dotted(at.node.func).rpartition(".")[2], at.guarded) for at in places if isinstance(at.node, ast.Call)]
    only_tried = {name for name, guarded in calls if guarded} - {name for name, guarded in calls if not guarded}
    # Where a file tries an import, it also knows when to use what that gave.
    tried = {name for at in places if at.guarded for name in _imported(at.node)}
    for at in places:
        if at.guarded or at.function in only_tried:
            continue
        names = _imported(at.node)
        first, _, rest = dotted(at.node).partition(".")
        if rest and first in aliases and aliases[first] not in tried:
            names = [f"{aliases[first]}.{rest}"]
        for name in names:
            if optional.isdisjoint(name.split(".")[1:]) and name not in tried:
                module = name if isinstance(at.node, ast.Import) else getattr(at.node, "module", "")
                yield Need(name, module, getattr(at.node, "lineno", 0), not (at.function or at.conditional))


def _places(tree: ast.Module) -> Iterator[Place]:
    waiting = [Place(tree)]
    while waiting:
        yield (at := waiting.pop())
        node = at.node
        if isinstance(node, FUNCTIONS):
            # A `try` around a definition does not cover its calls.
            covered = at.guarded and bool(at.function or at.conditional)
            waiting += (Place(child, covered, node.name) for child in (node.args, *node.body))
        elif not dotted(node):
            conditional = at.conditional or isinstance(node, ast.If | ast.Match | ast.ExceptHandler | ast.Lambda)
            guarded = _guarded_children(node)
            for child in reversed(list(ast.iter_child_nodes(node))):
                if child is not getattr(node, "annotation", None):
                    waiting.append(Place(child, at.guarded or child in guarded, at.function, conditional))


def _guarded_children(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.Try):
        catching = [each for each in node.handlers if not each.type or CATCHES.search(ast.unparse(each.type))]
        # A handler that only raises again, with better words, guards nothing.
        survives = any(not isinstance(each.body[-1], ast.Raise) or "return" in ast.unparse(each) for each in catching)
        return [*node.body, *node.handlers, *node.orelse] if survives else []
    if isinstance(node, ast.With) and any("suppress(" in ast.unparse(item) for item in node.items):
        return list(node.body)
    if isinstance(node, ast.If | ast.IfExp) and ASKS_FIRST.search(ast.unparse(node.test)):
        return list(ast.iter_child_nodes(node))
    return []


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [f"{node.module}.{alias.name}".removesuffix(".*") for alias in node.names]
    return []


def _aliases(nodes: list[ast.AST]) -> dict[str, str]:
    """What each name stands for that only imports bind, and all to the same thing."""
    bindings: set[tuple[str, str]] = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias, whole in zip(node.names, _imported(node) or [""] * len(node.names), strict=True):
                name = alias.asname or alias.name.partition(".")[0]
                bindings.add((name, whole if alias.asname or isinstance(node, ast.ImportFrom) else name))
        elif isinstance(node, ast.arg):
            bindings.add((node.arg, ""))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bindings.add((node.id, ""))
    counts = Counter(name for name, _ in bindings)
    return {name: whole for name, whole in bindings if whole and counts[name] == 1}


def _asked_about(nodes: list[ast.AST]) -> set[str]:
    """Names that the file looks for before it uses them, or supplies itself."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Call) and dotted(node.func).endswith(("hasattr", "getattr", "setattr", "find_spec")):
            names |= {str(word.value).rpartition(".")[2] for word in node.args if isinstance(word, ast.Constant)}
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and dotted(node)[:5] != "self.":
            names.add(node.attr)
    return names

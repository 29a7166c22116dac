"""What an engine's code knows of one checkpoint."""

import ast
import re
from pathlib import Path
from typing import Any

from sparkgap.node.stack_source import Packages, dotted, parse

IMPORT = re.compile(r"^\s*from (\.*)([\w.]*) import", re.M)


def describe(packages: Packages, engine: str, architecture: str, parts: list[str]) -> dict[str, Any]:
    own = packages.sources(engine)
    plugins = {path: text for name in packages.plugins(engine) for path, text in packages.sources(name).items()}
    # A checkpoint with a vision tower may keep its text model's name, and get a wrapper of this name.
    wrapper = architecture.replace("ForCausalLM", "ForConditionalGeneration")
    defining = _defining(own, architecture) + _defining(own, wrapper)
    extending = any(architecture in text or wrapper in text for text in plugins.values())
    files = _with_their_imports(packages, engine, defining)
    code = [own[path] for path in files] + (list(plugins.values()) if extending else [])
    named = any(f'"{architecture}"' in text for text in own.values())  # It may be served by another model's class.
    return {
        "known": bool(defining or extending or named),
        "files": sorted(packages.short(engine, path) for path in files),
        "absent_parts": [part for part in parts if defining and not any(_has_word(text, part) for text in code)],
        "wrapper_lacks_drafting": not extending and _lacks_drafting([own[p] for p in _defining(own, wrapper)], wrapper),
    }


def _has_word(text: str, word: str) -> bool:
    return word in text and bool(re.search(rf"(?<![A-Za-z]){re.escape(word)}(?![a-z])", text))


def _defining(sources: dict[Path, str], name: str) -> list[Path]:
    return [path for path, text in sources.items() if f"class {name}(" in text or f"class {name}:" in text]


def _with_their_imports(packages: Packages, engine: str, files: list[Path]) -> set[Path]:
    """Those files, and the model code that they build on."""
    sources, found, waiting = packages.sources(engine), set(), list(files)
    waiting += [folder / "__init__.py" for path in files for folder in path.parents if folder.parent.name == "models"]
    while waiting:
        if (path := waiting.pop()) in found or path not in sources:
            continue
        found.add(path)
        for dots, module in IMPORT.findall(sources[path]):
            names = module.split(".")
            if dots:
                starts = list(path.parents)[len(dots) - 1 : len(dots)]
            else:
                starts = packages.places(engine) if names.pop(0) == engine and names else []
            for target in (start.joinpath(*names) for start in starts):
                if "/models/" in packages.short(engine, path) and "models" in target.parts[-len(names) - 3 :]:
                    waiting += [target.parent / f"{target.name}.py", target / "__init__.py"]
    return found


def _lacks_drafting(texts: list[str], wrapper: str) -> bool:
    """Whether the class surely has none of the interface through which a drafter reads hidden states."""
    trees = [parse(text) for text in texts]
    classes = [n for tree in trees if tree for n in ast.walk(tree) if isinstance(n, ast.ClassDef) and n.name == wrapper]
    bases = {dotted(base) for each in classes for base in each.bases}
    may_inherit = any(base != "nn.Module" and not re.fullmatch(r"Supports(?!Eagle)\w+", base) for base in bases)
    return bool(classes) and all(trees) and not may_inherit and not any("aux_hidden_state" in text for text in texts)

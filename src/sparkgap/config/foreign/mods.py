"""Reads a recipe's mods, and decides for each whether it runs once for the image or on every node at each start."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace

from sparkgap.config import mod_files
from sparkgap.config.foreign import mod_search
from sparkgap.config.foreign.unsupported import UnsupportedFeatures
from sparkgap.core.errors import SparkgapError
from sparkgap.recipes.mod import Mod
from sparkgap.recipes.placeholders import PLACEHOLDER, fill
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Scalar

# Each node has its own caches, which are no part of the image.
NODE_FOLDERS = re.compile(r"/\.cache\b|/cache/(huggingface|runtime)\b|\bHF_(HOME|HUB_CACHE)\b")
# The programs that a mod starts read these, though it does not name them.
FOR_TOOLS = re.compile(r"PATH|(PIP|UV|PYTHON|LD|GIT)\w*|\w+_(PROXY|proxy)|\w*ARCH\w*|MAX_JOBS|CUDA_HOME")
DOWNLOADS = re.compile(r"(?m)^[^#\n]{0,500}?\b(pip3? install|curl|wget|git (clone|fetch)|apt(-get)? install)\b")
WITHOUT = "To launch without the mods, add --set waive=mod."


def with_found_mods(recipe_file: RecipeFile, settings: Mapping[str, Scalar]) -> RecipeFile:
    """Returns the recipe with its mods found and read. If one is not, or `mod` is waived, it has a finding instead."""
    common, notes = recipe_file.recipe.common(settings), UnsupportedFeatures(recipe_file.file)
    mods: list[Mod] = []
    if "mod" in common.waived:
        names = ", ".join(mod.name for mod in recipe_file.mods)
        notes.add("mod", "info", ["mods"], f"these are left out: {names}.", "take `mod` out of `waive` to apply them.")
    for written in [] if notes.found else recipe_file.mods:
        keys = ["mods" if written.is_script else "pre_exec"]
        try:
            mod, text = _read(written, recipe_file, common.mods_dir)
        except SparkgapError as error:
            notes.add("mod", "error", keys, error.cause, f"{error.fix} {WITHOUT}", error.detail)
            continue
        mods.append(mod := _scheduled(mod, text, recipe_file.recipe.env, settings, mods))
        if mod.at_start and recipe_file.recipe.nodes > 1 and DOWNLOADS.search(text):
            message = f"{mod.name} runs on every node, and seems to download, so workers need the internet."
            notes.add("mod-downloads", "warning", keys, message, "move the download to a `pre_exec` entry at the top.")
    whole = len(mods) == len(recipe_file.mods)
    return replace(recipe_file, mods=mods if whole else (), unsupported=[*recipe_file.unsupported, *notes.found])


def _read(mod: Mod, recipe_file: RecipeFile, mods_dir: str) -> tuple[Mod, str]:
    """Returns the mod with its folder and its hash, and the text of all that it runs."""
    source = str(mod_search.find(mod, recipe_file.file.path, mods_dir)) if mod.source else ""
    files = mod_files.read(source) if source else mod_files.ModFiles()
    if mod.is_script and "run.sh" not in files.names:
        raise SparkgapError(f"{source} has no run.sh at its top.", fix="zip the files of the mod, not its folder.")
    text = "\n".join([mod.dest, mod.command, *files.scripts.values()])
    content = hashlib.sha256(ascii((files.digest, mod.dest, mod.command)).encode()).hexdigest()
    return mod.model_copy(update={"source": source, "files": files.digest, "content": content}), text


def _scheduled(mod: Mod, text: str, env: dict[str, str], settings: Mapping[str, Scalar], before: list[Mod]) -> Mod:
    """A mod that depends on its node cannot go into the image. To keep the order, neither can those after it."""

    def of_node(template: str) -> bool:
        return bool(NODE_FOLDERS.search(template) or set(PLACEHOLDER.findall(template)) - settings.keys())

    words, offered = set(re.findall(r"\w+", text)), env | mod.env
    named = {name: value for name, value in offered.items() if name in words}
    needs_node = NODE_FOLDERS.search(text) or any(map(of_node, [mod.command, *named.values()]))
    if needs_node or any(each.at_start for each in before):
        return mod.model_copy(update={"at_start": True})
    # With other variables left out, a change to one of those does not make the image again.
    named |= {name: value for name, value in env.items() if FOR_TOOLS.fullmatch(name) and not of_node(value)}
    filled = {name: fill(value, settings) for name, value in named.items()}
    return mod.model_copy(update={"command": fill(mod.command, settings), "env": filled})

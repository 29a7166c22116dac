"""Recipes written for eugr's launcher and for sparkrun, read as they are.

Their commands are shell scripts. These are only ever split into words, and the words only ever go to a container.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sparkgap.config.foreign import hooks, overrides, script, server
from sparkgap.config.foreign.conversion import Conversion
from sparkgap.config.foreign.document import Document, read
from sparkgap.config.foreign.template import Template
from sparkgap.config.foreign.unsupported import UnsupportedFeatures
from sparkgap.config.foreign.yamlfile import YamlFile
from sparkgap.recipes.placeholders import PLACEHOLDER
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Scalar


@dataclass(frozen=True)
class OtherRuntime(RecipeFile):
    """A recipe that can be shown but has no plan, whatever is waived. Its first obstacle says why."""

    def arguments(self, values: dict[str, Scalar]) -> list[str]:
        raise self.unsupported[0].as_error()


def load(path: Path) -> RecipeFile:
    file, written = read(path)
    document, undecided = overrides.apply(written)
    template, unsupported = Template(file, document), UnsupportedFeatures(file)
    if not (found := _server(file, document, template, unsupported)):
        _name_runtime(document, unsupported)
        keys = {"engine": "command", "entrypoint": [document.runtime or "sh"], "required_nodes": document.min_nodes}
        return OtherRuntime(path.stem, _recipe(file, document, keys), file, unsupported.found)
    unsupported.of_keys(document, file.repeated)
    for selector in undecided:
        message = f"overrides that depend on `{selector[:80]}` are left out, since sparkgap cannot decide it."
        unsupported.add("override", "warning", ["overrides"], message, "move those that apply to `defaults` or `env`.")
    mods = hooks.written_mods(file, document, template, found.engine)
    recipe = _recipe(file, document, Conversion(file, document, template, unsupported).keys(found, mods))
    if not recipe.model:
        raise file.error(["command"], "the recipe names no model.", "add `model`.")
    recipe_file = RecipeFile(path.stem, recipe, file, unsupported.found, mods=mods)
    defaults = {name: setting.default for name, setting in recipe.settings.items()}
    recipe_file.arguments({name: 0 for word in recipe.args for name in PLACEHOLDER.findall(word)} | defaults)
    return recipe_file


def _server(
    file: YamlFile, document: Document, template: Template, unsupported: UnsupportedFeatures
) -> server.Server | None:
    if document.command.strip():
        try:
            return server.from_script(script.statements(template.command()))
        except ValueError as error:
            raise file.error(["command"], f"in the command, {error}.", "close the quote.") from error
    if not (engine := server.ENGINE_OF_RUNTIME.get(document.runtime)):
        return None
    message = "with no `command`, each key of `defaults` becomes a flag, also one that sparkrun would drop."
    unsupported.add("generated-flags", "info", ["defaults"], message, "read the flags in `sparkgap up --dry-run`.")
    return server.from_defaults(engine, document, template)


def _name_runtime(document: Document, unsupported: UnsupportedFeatures) -> None:
    fix = 'describe the server in a TOML recipe with engine = "command"; see docs/recipes.md.'
    if document.runtime in server.ENGINE_OF_RUNTIME:
        message = "no line of the command starts `vllm serve`, `sglang serve` or `python3 -m sglang.launch_server`."
        unsupported.add("runtime", "error", ["command"], message, fix)
        return
    if document.runtime.startswith("tensorfold"):
        fix = "for DeepSeek-V4.1-Flash on TensorFold, use the catalog: sparkgap up deepseek-v4.1-flash."
    message = f"the runtime `{document.runtime[:80]}` cannot be imported: only vLLM and SGLang recipes can."
    unsupported.add("runtime", "error", ["runtime"], message, fix)


def _recipe(file: YamlFile, document: Document, keys: dict[str, Any]) -> Recipe:
    description = document.description or str(document.metadata.get("description") or "")
    about = {"name": document.name, "description": " ".join(description.split())}
    about["source"] = f"a recipe for {'eugr/spark-vllm-docker' if document.for_eugr else 'sparkrun'}"
    return replace(file, data=about | keys).validate(Recipe)

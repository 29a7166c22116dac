"""Recipes written for eugr's launcher and for sparkrun, read as they are.

Their commands are shell scripts. These are only ever split into words, and the words only ever go to a container.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sparkgap.config.foreign import overrides, script, server
from sparkgap.config.foreign.conversion import Conversion
from sparkgap.config.foreign.document import Document, read
from sparkgap.config.foreign.obstacles import Obstacles
from sparkgap.config.foreign.template import Template
from sparkgap.config.foreign.yamlfile import YamlFile
from sparkgap.recipes.placeholders import PLACEHOLDER
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Scalar


@dataclass(frozen=True)
class OtherRuntime(RecipeFile):
    """A recipe that can be shown but has no plan, whatever is waived. Its first obstacle says why."""

    def arguments(self, values: dict[str, Scalar]) -> list[str]:
        raise self.obstacles[0].as_error()


def load(path: Path) -> RecipeFile:
    file, written = read(path)
    document, undecided = overrides.apply(written)
    template, obstacles = Template(file, document), Obstacles(file)
    if not (found := _server(file, document, template, obstacles)):
        _name_runtime(document, obstacles)
        keys = {"engine": "command", "entrypoint": [document.runtime or "sh"], "required_nodes": document.min_nodes}
        return OtherRuntime(path.stem, _recipe(file, document, keys), file, obstacles.found)
    obstacles.of_keys(document)
    for selector in undecided:
        message = f"overrides that depend on `{selector[:80]}` are left out, since sparkgap cannot decide it."
        obstacles.add("override", "warning", ["overrides"], message, "move those that apply to `defaults` or `env`.")
    recipe = _recipe(file, document, Conversion(file, document, template, obstacles).keys(found))
    if not recipe.model:
        raise file.error(["command"], "the recipe names no model.", "add `model`.")
    loaded = RecipeFile(path.stem, recipe, file, obstacles.found)
    defaults = {name: setting.default for name, setting in recipe.settings.items()}
    loaded.arguments({name: 0 for word in recipe.args for name in PLACEHOLDER.findall(word)} | defaults)
    return loaded


def _server(file: YamlFile, document: Document, template: Template, obstacles: Obstacles) -> server.Server | None:
    if document.command.strip():
        try:
            return server.from_script(script.statements(template.command()))
        except ValueError as error:
            raise file.error(["command"], f"in the command, {error}.", "close the quote.") from error
    if not (engine := server.ENGINE_OF_RUNTIME.get(document.runtime)):
        return None
    message = "with no `command`, each key of `defaults` becomes a flag, also one that sparkrun would drop."
    obstacles.add("generated-flags", "info", ["defaults"], message, "read the flags in `sparkgap up --dry-run`.")
    return server.from_defaults(engine, document, template)


def _name_runtime(document: Document, obstacles: Obstacles) -> None:
    fix = 'describe the server in a TOML recipe with engine = "command"; see docs/recipes.md.'
    if document.runtime in server.ENGINE_OF_RUNTIME:
        message = "no line of the command starts `vllm serve`, `sglang serve` or `python3 -m sglang.launch_server`."
        obstacles.add("runtime", "error", ["command"], message, fix)
        return
    if document.runtime.startswith("tensorfold"):
        fix = "for DeepSeek-V4.1-Flash on TensorFold, use the catalog: sparkgap up deepseek-v4.1-flash."
    message = f"the runtime `{document.runtime[:80]}` cannot be imported: only vLLM and SGLang recipes can."
    obstacles.add("runtime", "error", ["runtime"], message, fix)


def _recipe(file: YamlFile, document: Document, keys: dict[str, Any]) -> Recipe:
    description = document.description or str(document.metadata.get("description") or "")
    about = {"name": document.name, "description": " ".join(description.split())}
    about["source"] = f"a recipe for {'eugr/spark-vllm-docker' if document.for_eugr else 'sparkrun'}"
    return replace(file, data=about | keys).validate(Recipe)

"""A recipe together with the file that it came from."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkgap.core.finding import Finding
from sparkgap.core.tomlfile import KeyPath, TomlFile
from sparkgap.recipes.mod import Mod
from sparkgap.recipes.placeholders import fill, fill_argument
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.setting import Scalar

CATALOG = Path(__file__).parent / "catalog"


@dataclass(frozen=True)
class RecipeFile:
    name: str
    recipe: Recipe
    file: TomlFile
    # What another launcher's recipe asks for that sparkgap does not do, or what a built recipe had to guess.
    unsupported: Sequence[Finding] = ()
    # Why a recipe that was built for a model is as it is. Its name is the model's, and its text is in no file.
    reasons: Sequence[str] = ()
    mods: Sequence[Mod] = ()  # Only an imported recipe has any. A LaunchSpec has them found and read.

    @classmethod
    def remembered(cls, name: str, recipe: Recipe, mods: Sequence[Mod] = ()) -> "RecipeFile":
        """Wraps the recipe of a stored launch, which has no file."""
        return cls(name, recipe, TomlFile(Path(name), "", {}), mods=mods)

    @property
    def source(self) -> str:
        """What to ask for to get it again, from any folder and after an upgrade."""
        return self.name if self.is_ours else str(self.file.path.absolute())

    @property
    def is_ours(self) -> bool:
        """Whether sparkgap chose its image and flags, and not the user or a third party."""
        return self.in_catalog or bool(self.reasons)

    @property
    def in_catalog(self) -> bool:
        return self.file.path.parent == CATALOG

    @property
    def opening_comment(self) -> str:
        """The comment at the top of the file. Other launchers' recipes keep their status there, such as BLOCKED."""
        lines = itertools.takewhile(lambda line: line.startswith("# "), self.file.text.splitlines())
        return " ".join(line[2:].strip() for line in lines)

    def arguments(self, values: dict[str, Scalar]) -> list[str]:
        """Returns the engine's arguments, filled in: the recipe's, then those that its settings switch on or off."""
        templates: list[tuple[KeyPath, str]] = [(["args", index], text) for index, text in enumerate(self.recipe.args)]
        for name, setting in self.recipe.settings.items():
            switched = setting.args if values[name] else setting.args_if_off
            templates += [(["settings", name], text) for text in switched]
        filled = []
        for keys, template in templates:
            try:
                filled.append(fill_argument(template, values))
            except ValueError as error:
                cause = f"this argument is not valid JSON: {template.strip()[:200]}"
                raise self.file.error(keys, cause, f"correct it: {error}.") from error
        return filled

    def variables(self, values: dict[str, Scalar]) -> dict[str, str]:
        templates = dict(self.recipe.env)
        for name, setting in self.recipe.settings.items():
            templates |= setting.env if values[name] else {}
        return {variable: fill(text, values) for variable, text in templates.items()}

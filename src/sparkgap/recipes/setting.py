"""One setting's declaration: its type, default and limits, and what it passes to the engine."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainValidator, model_validator

from sparkgap.core.value import Value
from sparkgap.recipes.words import Word, render


def _scalar(value: object) -> bool | int | float | str:
    if not isinstance(value, bool | int | float | str):
        raise ValueError("it must be text, a number, true or false")
    return value


Scalar = Annotated[bool | int | float | str, PlainValidator(_scalar)]
TYPE_SPELLINGS = {"integer": "int", "number": "float", "boolean": "bool", "string": "str"}
TypeName = Annotated[Literal["int", "float", "bool", "str"], BeforeValidator(lambda t: TYPE_SPELLINGS.get(str(t), t))]
TRUTHS = dict.fromkeys(("true", "on", "yes", "1"), True) | dict.fromkeys(("false", "off", "no", "0"), False)


class Setting(Value):
    type: TypeName | None = None
    default: Scalar
    help: str = ""
    choices: list[Scalar] = []
    min: float | None = None
    max: float | None = None
    tune: list[Scalar] = []
    # What the engine gets while the setting is on, that is neither false, 0 nor empty.
    args: list[Word] = []
    env: dict[str, Word] = {}
    args_if_off: list[Word] = []

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, declared: Any) -> Any:
        return declared if isinstance(declared, dict) else {"default": declared}

    @model_validator(mode="after")
    def _check_own_values(self) -> Self:
        if self.choices and all(isinstance(each, str) != (self.kind == "str") for each in self.choices):
            raise ValueError("its default and its choices must both be numbers, or both be text in quotes")
        for value in (self.default, *self.tune):
            self.parse(value)
        return self

    @property
    def kind(self) -> str:
        return self.type or type(self.default).__name__

    def parse(self, given: Scalar) -> Scalar:
        """Returns the value that `given` spells. A ValueError says what it should have been."""
        value = self._convert(render(given))
        if self.choices and value not in self.choices:
            raise ValueError(f"it must be one of: {', '.join(render(each) or '(empty)' for each in self.choices)}")
        if isinstance(value, int | float) and self.min is not None and value < self.min:
            raise ValueError(f"it must be at least {self.min:.10g}")
        if isinstance(value, int | float) and self.max is not None and value > self.max:
            raise ValueError(f"it must be at most {self.max:.10g}")
        return value

    def _convert(self, text: str) -> Scalar:
        try:
            if self.kind == "bool":
                return TRUTHS[text.strip().lower()]
            if self.kind == "int":
                return int(text)
            if self.kind == "float" and math.isfinite(number := float(text)):
                return number
            if self.kind == "str" and b"\0" not in text.encode():
                return text.strip() if self.choices else text
        except (KeyError, ValueError):
            pass
        wanted = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "UTF-8 text"}
        raise ValueError(f"it must be {wanted[self.kind]}")

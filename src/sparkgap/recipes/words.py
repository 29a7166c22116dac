"""The kinds of text that a recipe's keys hold."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

HUB_ID = r"\w[\w.-]*(?:/\w[\w.-]*)?"
REVISION = r"\w[\w./-]*"
IMAGE = r"\w[\w./:@-]*"
FOLDER = r"/[^\0]*"


def render(value: bool | int | float | str) -> str:
    """Returns the value as JSON and most command lines spell it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def require_form(text: str, pattern: str, wanted: str) -> str:
    """Returns the text, stripped. Raises a ValueError that says what is `wanted` if it does not match."""
    if not re.fullmatch(pattern, text.strip(), re.ASCII):
        raise ValueError(f"it must be {wanted}")
    return text.strip()


def matching(pattern: str, wanted: str) -> AfterValidator:
    return AfterValidator(lambda text: require_form(text, pattern, wanted))


def as_word(value: object) -> str:
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise ValueError("it must be text or a number, with no NUL character")
    return render(value)


Word = Annotated[str, BeforeValidator(as_word)]

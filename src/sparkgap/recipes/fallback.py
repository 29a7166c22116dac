"""Settings that a rehearsal tries after a failure."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from sparkgap.core.value import Value
from sparkgap.recipes.setting import Scalar

StepName = Literal[
    "checks", "engine", "link", "gpu", "collectives", "model", "start", "graphs", "decode", "drafts", "prompt", "image"
]
STEPS: tuple[StepName, ...] = get_args(StepName)  # a rehearsal's, in order
# Of the settings that every recipe has. The others decide who may reach the server, or are none of a recipe's business.
COMMON_FALLBACKS = ("image", "max_rails")


class Fallback(Value):
    settings: Annotated[dict[str, Scalar], Field(min_length=1)]
    when: list[StepName] = list(STEPS[STEPS.index("start") :])  # the steps whose failure it may cure

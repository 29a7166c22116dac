"""The calls with which the checks look at a machine."""

from collections.abc import Callable
from typing import Any

from sparkgap.node import facts

CALLS: dict[str, Callable[..., Any]] = {"clocks": facts.clocks}

"""The calls with which the checks look at a machine."""

from collections.abc import Callable
from typing import Any

from sparkgap.node import facts, host

CALLS: dict[str, Callable[..., Any]] = {"clocks": facts.clocks, "host": host.read}

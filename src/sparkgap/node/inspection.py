"""The calls with which the checks look at a machine."""

from collections.abc import Callable
from typing import Any

from sparkgap.node import facts, gauges, host, stack

CALLS: dict[str, Callable[..., Any]] = {
    "clocks": facts.clocks,
    "host": host.read,
    "driver": host.driver,
    "stack": stack.probe,
    "time_reads": gauges.time_reads,
    "open_link": gauges.open_link,
    "receive_on_link": gauges.receive,
    "send_on_link": gauges.send,
    "collective": gauges.collective,
}

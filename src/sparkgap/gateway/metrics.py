"""The gateway's own figures, in Prometheus's format."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

NODE_GAUGES = {
    "total_bytes": "Memory that the node has",
    "available_bytes": "Memory available on the node",
    "low_water_bytes": "The least memory available since the launch",
    "floor_bytes": "The memory guard's floor",
}


@dataclass
class _Snapshot:
    status: dict[str, Any]
    answers: Counter[int]

    def collect(self) -> Iterator[Metric]:
        status = self.status
        yield GaugeMetricFamily("sparkgap_ready", "1 while every rank serves", status["healthy"])
        yield CounterMetricFamily("sparkgap_restarts", "Restarts by the supervisor", status["restarts"])
        yield GaugeMetricFamily("sparkgap_requests_running", "Requests at the engine", status["requests"]["running"])
        yield GaugeMetricFamily("sparkgap_requests_waiting", "Requests held back", status["requests"]["waiting"])
        answers = CounterMetricFamily("sparkgap_requests", "Answered API requests", labels=["status"])
        for code, count in sorted(self.answers.items()):
            answers.add_metric([str(code)], count)
        yield answers
        for name, meaning in NODE_GAUGES.items():
            gauge = GaugeMetricFamily(f"sparkgap_node_memory_{name}", meaning, labels=["rank", "host"])
            for rank in status["ranks"]:
                if rank["memory"]:
                    gauge.add_metric([str(rank["rank"]), rank["host"]], rank["memory"][name])
            yield gauge


def render(status: dict[str, Any], answers: Counter[int]) -> bytes:
    return generate_latest(_Snapshot(status, answers))

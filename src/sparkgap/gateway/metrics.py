"""The gateway's own figures, in Prometheus's format."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from sparkgap.state.request_log import KeyUse
from sparkgap.state.status import LiveStatus

NODE_GAUGES = {
    "total_bytes": "Memory that the node has",
    "available_bytes": "Memory available on the node",
    "low_water_bytes": "The least memory available since the launch",
    "floor_bytes": "The memory guard's floor",
}


@dataclass
class Metrics:
    status: LiveStatus
    status_counts: Counter[int]
    uses: list[KeyUse]

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("sparkgap_ready", "1 while every rank serves", self.status.healthy)
        yield CounterMetricFamily("sparkgap_restarts", "Restarts by the supervisor", self.status.restarts)
        yield GaugeMetricFamily("sparkgap_requests_running", "Requests at the engine", self.status.requests.running)
        yield GaugeMetricFamily("sparkgap_requests_waiting", "Requests held back", self.status.requests.waiting)
        answers = CounterMetricFamily("sparkgap_requests", "Answered API requests", labels=["status"])
        for code, count in sorted(self.status_counts.items()):
            answers.add_metric([str(code)], count)
        yield answers
        for name in ("requests", "prompt_tokens", "completion_tokens"):
            used = CounterMetricFamily(f"sparkgap_key_{name}", f"The {name.replace('_', ' ')} of a key", labels=["key"])
            for use in self.uses:
                used.add_metric([use.name], getattr(use, name))
            yield used
        for name, meaning in NODE_GAUGES.items():
            gauge = GaugeMetricFamily(f"sparkgap_node_memory_{name}", meaning, labels=["rank", "host"])
            for rank in self.status.ranks:
                if rank.memory:
                    gauge.add_metric([str(rank.rank), rank.host], getattr(rank.memory, name))
            yield gauge

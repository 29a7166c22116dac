"""An extension of vLLM's worker for the benchmarks: how long the GPU works, and how the routers spread a prompt."""

import statistics
from collections import defaultdict
from typing import Any

import torch

ROWS_TOGETHER = 4
NAME_LENGTH = 110


class Probe:
    def watch_gpu(self: Any) -> None:
        self.kernel_trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.kernel_trace.start()

    def kernels_ms(self: Any) -> dict[str, float]:
        """By name. Time in which kernels overlap counts for the first, and waiting for Engram's rows is not work."""
        torch.cuda.synchronize()
        self.kernel_trace.stop()
        events = self.kernel_trace.profiler.kineto_results.events()  # `events()` takes minutes over so many
        kernels = (event for event in events if event.device_type().name == "CUDA")
        busy_ms, reached = defaultdict(float), 0
        for start, length, name in sorted((each.start_ns(), each.duration_ns(), each.name()) for each in kernels):
            busy_ms[name[:NAME_LENGTH]] += max(0, start + length - max(start, reached)) / 1e6
            reached = max(reached, start + length)
        return {name: ms for name, ms in busy_ms.items() if "engram_wait" not in name}

    def watch_routes(self: Any) -> None:
        """Only steps outside CUDA graphs are seen, such as a long prompt's."""
        self.routes = []

        def watched(select: Any) -> Any:
            def select_and_keep(*args: Any, **kwargs: Any) -> Any:
                weights, ids = select(*args, **kwargs)
                self.routes.append(ids.cpu())
                return weights, ids

            return select_and_keep

        for layer in self.get_model().language_model.model.layers:
            layer.ffn.experts.router.select_experts = watched(layer.ffn.experts.router.select_experts)

    def route_spread(self: Any) -> dict[str, float]:
        """Means over the layers: distinct experts in the whole prompt, and among four of its rows."""
        groups = [ids[rows] for ids in self.routes for rows in torch.randperm(len(ids)).split(ROWS_TOGETHER)]
        return {
            "experts_in_prompt": statistics.mean(len(ids.unique()) for ids in self.routes),
            "experts_in_four_rows": statistics.mean(len(ids.unique()) for ids in groups if len(ids) == ROWS_TOGETHER),
        }

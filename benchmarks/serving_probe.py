"""An extension of vLLM's worker for the benchmarks: how long the GPU works, and how the routers spread a prompt."""

import statistics
from typing import Any

import torch

ROWS_TOGETHER = 4


class Probe:
    def watch_gpu(self: Any) -> None:
        self.kernel_trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.kernel_trace.start()

    def gpu_busy_ms(self: Any) -> float:
        """Kernels that overlap count once."""
        torch.cuda.synchronize()
        self.kernel_trace.stop()
        events = self.kernel_trace.profiler.kineto_results.events()  # `events()` takes minutes over so many
        kernels = (event for event in events if event.device_type().name == "CUDA")
        busy_ns = reached = 0
        for start, end in sorted((each.start_ns(), each.start_ns() + each.duration_ns()) for each in kernels):
            busy_ns += max(0, end - max(start, reached))
            reached = max(reached, end)
        return busy_ns / 1e6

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

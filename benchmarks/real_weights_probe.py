"""An extension of vLLM's worker for real_weights.py: the logits at every position, and which kernels ran."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import torch

COUNTED = ("cudaGraphLaunch", "void decode<", "void prefill<")


class Probe:
    def watch_logits(self: Any) -> None:
        """From now on each step keeps its tokens and their logits, by request."""
        self.steps_of_request = defaultdict(list)
        sample = self.model_runner.sample

        def keep_and_sample(hidden_states: torch.Tensor, batch: Any, *more: Any) -> Any:
            tokens = batch.input_ids.clone()
            logits = self.get_model().compute_logits(hidden_states[: batch.num_tokens])
            for request, (start, end) in zip(batch.req_ids, pairwise(batch.query_start_loc_np), strict=False):
                self.steps_of_request[request].append((tokens[start:end], logits[start:end]))
            return sample(hidden_states, batch, *more)

        self.model_runner.sample = keep_and_sample

    def save_logits(self: Any, path: str) -> None:
        """Stops watching, and saves each request's tokens and logits."""
        del self.model_runner.sample
        requests = self.steps_of_request.values()
        torch.save([[torch.cat(column).cpu() for column in zip(*steps, strict=True)] for steps in requests], path)
        del self.steps_of_request

    def watch_launches(self: Any) -> None:
        self.launch_trace = torch.profiler.profile()
        self.launch_trace.start()

    def count_launches(self: Any) -> dict[str, int]:
        """Of CUDA graphs, and of the EXL3 multiplications inside and outside them."""
        torch.cuda.synchronize()
        self.launch_trace.stop()
        names = [event.name for event in self.launch_trace.events()]
        return dict(Counter(kind.strip("<").split()[-1] for name in names for kind in COUNTED if name.startswith(kind)))

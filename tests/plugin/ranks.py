"""Two processes that run vLLM's code, as one worker each or as two ranks of one model."""

import uuid

import pytest

from tests.bed.vllm_source import VllmProcess

DSPARK = ["--speculative-config", '{"method":"dspark","num_speculative_tokens":5}']
TABLES_ON_DEVICE = ["--engram-config", '{"cpu_offload":false}']  # Pinned memory needs a GPU.
TOLERANCE = 0.01  # The twin's weights and both sides' activations are rounded to BF16.
each_worker = pytest.mark.parametrize("worker", ["Hopper", "first GB10", "second GB10"])


def error(found, exact):
    assert found.shape == exact.shape
    return ((found - exact).norm() / exact.norm()).item()


class Ranks:
    def __init__(self, metadata, folder):
        self.processes, self.folder = [VllmProcess(metadata) for _ in range(2)], folder

    def begin(self, process, function, argv, meeting=None, **where):
        meeting = meeting or self.folder / uuid.uuid4().hex
        self.processes[process].begin(f"tests.plugin.inside.{function}", argv, meeting, **where)

    def one(self, function, argv, **where):
        self.begin(0, function, argv, **where)
        return self.processes[0].result()

    def two(self, function, argv, **where):
        meeting = self.folder / uuid.uuid4().hex
        for rank in range(2):
            self.begin(rank, function, argv, meeting, rank=rank, ranks=2, **where)
        return self.both_results()

    def both_results(self):
        try:
            first = self.processes[0].result()
        finally:  # or a later test would get this answer
            second = self.processes[1].result()
        return first, second

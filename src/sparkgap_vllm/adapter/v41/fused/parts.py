"""What the fused sublayers take from vLLM's modules, and how they work beside the current stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sparkgap_vllm.adapter.methods import Exl3LinearMethod
from sparkgap_vllm.exl3.storage import Storage
from sparkgap_vllm.fused.between import Norm

# The model's own, which its drafter lacks. On a new one, cuBLAS would take another 32 MiB.
side_streams: list[torch.cuda.Stream] = []


def storage_of(linear: Any) -> Storage:
    method: Exl3LinearMethod = linear.quant_method
    return method.linear.storage


def norm_of(norm: Any) -> Norm:
    return Norm(norm.weight, norm.variance_epsilon)


class Fork:
    """A point in the current stream, from which work can go on in side streams.

    Queue the current stream's next kernel before theirs: in a CUDA graph, only the first can start early.
    """

    def __init__(self) -> None:
        self._main, self._used = torch.cuda.current_stream(), list[torch.cuda.Stream]()
        self._point = self._main.record_event()

    @contextmanager
    def aside(self, number: int) -> Iterator[None]:
        self._used.append(stream := side_streams[number])
        stream.wait_event(self._point)
        with torch.cuda.stream(stream):
            yield

    def join(self) -> None:
        """The caller must keep the tensors that the side streams read until then."""
        for stream in self._used:
            self._main.wait_stream(stream)

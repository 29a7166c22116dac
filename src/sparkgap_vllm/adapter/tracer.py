"""Tensors with a shape and no data, which show where loading code copies a matrix and refuse all else done to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from sparkgap_vllm.errors import Refusal

QUERIES = {"__get__", "__len__", "__hash__", "dim", "size", "numel", "element_size", "stride", "is_contiguous"}
VIEWS = {"__getitem__", "narrow", "select", "chunk", "split", "unbind", "squeeze", "unsqueeze", "view", "reshape"}
VIEWS |= {"t", "transpose", "permute", "detach", "requires_grad_"}
SAME_VALUES = {"to", "cpu", "cuda", "contiguous", "clone"}


@dataclass
class Copy:
    """Rows of a matrix that belong in a parameter, which they fill from side to side."""

    matrix: str
    rows: slice
    first_column: int
    parameter_row: int

    def __post_init__(self) -> None:
        self.arrived = np.zeros(self.rows.stop - self.rows.start, bool)


class Tracer(torch.Tensor):
    """A matrix of the checkpoint, a parameter that expects `copies` from such matrices, or a view of either."""

    label: str
    whole: torch.Tensor
    copies: Sequence[Copy]

    @classmethod
    def of(cls, label: str, shape: Sequence[int], copies: Sequence[Copy] = ()) -> "Tracer":
        """It is on the device `meta`, so loading code takes the same branches on every machine."""
        whole = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        tracer = whole.as_subclass(cls)
        tracer.label, tracer.whole, tracer.copies = label, whole, copies
        return tracer

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracers: list[Tracer] = []
        tree_map_only(cls, tracers.append, (args, kwargs))
        first, name = tracers[0], func.__name__
        with torch._C.DisableTorchFunctionSubclass():
            if name == "copy_":
                if first is not args[0]:
                    first._refuse("keeps a copy of")
                return first._receive(args[1], tracers[-1])
            if name == "__setitem__" and first is args[0]:
                return first._viewed(first[args[1]])._receive(args[2], tracers[-1])
            if name in ("zero_", "fill_") and first._is_padding():
                return first
            if name in SAME_VALUES:
                return args[0]
            if name == "view" and not first.is_contiguous():  # It could raise, since `contiguous` made no copy.
                first._refuse("reorders")
            if name in QUERIES | VIEWS:
                return tree_map_only(torch.Tensor, first._viewed, func(*args, **(kwargs or {})))
        first._refuse(f"applies `{name}` to")

    def _viewed(self, result: torch.Tensor) -> "Tracer":
        if result.untyped_storage() is not self.whole.untyped_storage() or result.dtype != self.dtype:
            self._refuse("reorders")
        view = result.as_subclass(Tracer)
        view.label, view.whole, view.copies = self.label, self.whole, self.copies
        return view

    def _receive(self, value: object, source: "Tracer") -> "Tracer":
        if value is not source:
            self._refuse("writes other values into")
        (row, column), (source_row, source_column) = self._corner(), source._corner()
        *_, height, width = self.shape
        is_whole_rows = not column and width == self.whole.shape[-1] and source.shape[-2:] == (height, width)
        for copy in self.copies if is_whole_rows else ():
            start = row - copy.parameter_row
            is_inside = 0 <= start <= len(copy.arrived) - height
            expected = copy.matrix, copy.rows.start + start, copy.first_column
            if is_inside and (source.label, source_row, source_column) == expected:
                copy.arrived[start : start + height] = True
                return self
        source._refuse("moves")

    def _corner(self) -> tuple[int, int]:
        """The first row and column of this view, which must be a rectangle of the whole."""
        width = self.whole.shape[-1]
        if self.stride()[-2:] != (width, 1) or self.shape[:-2].numel() != 1:
            self._refuse("reorders")
        return divmod(cast(int, self.storage_offset()), width)

    def _is_padding(self) -> bool:
        """Whether this view lies in rows of a parameter that no matrix fills."""
        if not self.numel():
            return True
        start = self._corner()[0]
        stop = start + self.shape[-2]
        apart = (stop <= copy.parameter_row or copy.parameter_row + len(copy.arrived) <= start for copy in self.copies)
        return bool(self.copies) and all(apart)

    def _refuse(self, deed: str) -> NoReturn:
        raise refusal(deed, self.label)


def refusal(deed: str, matrix: str) -> Refusal:
    return Refusal(
        f"vLLM's loading code for this model {deed} {matrix}. The plugin cannot do that to an EXL3 matrix, and the "
        "model could answer wrongly. Serve it in another format."
    )

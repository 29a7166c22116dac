"""Checks that a model's own loading code would put each EXL3 matrix, unchanged, where the plugin puts it.

Packed matrices cannot pass through that code, so it is offered a tracer in the place of each.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, cast

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from sparkgap_vllm.adapter.family import FUSED
from sparkgap_vllm.adapter.methods import Exl3LinearMethod, Exl3MoEMethod, axes_of
from sparkgap_vllm.adapter.tracer import Copy, Tracer, refusal
from sparkgap_vllm.checkpoint.shares import own_outputs

Offers = Iterator[tuple[str, torch.Tensor]]


class Trace:
    """Inside `with`, the EXL3 layers have parameters. Give `offers()` to the model's `load_weights`, then `check()`.

    ExLlamaV3 splits some matrices and renames others, so loading code may not know the pack's names. The kinds of
    layer in `respelled`, such as `qkv_proj`, are offered under vLLM's names instead.
    """

    def __init__(self, layers: Sequence[Any], respelled: Collection[str]) -> None:
        self._layers, self._respelled = layers, respelled
        self._parameters: list[tuple[Any, str, Tracer]] = []
        self.is_offering = False
        self.respellable: str | None = None  # the kind of the layer on offer, if it has another spelling to try

    def __enter__(self) -> "Trace":
        self._offers = [
            self._experts(layer) if isinstance(layer.quant_method, Exl3MoEMethod) else self._dense(layer)
            for layer in self._layers
        ]
        return self

    def __exit__(self, *error: object) -> None:
        for layer, name, _ in self._parameters:
            delattr(layer, name)

    def offers(self) -> Offers:
        self.is_offering = True
        for kind, offers in self._offers:
            self.respellable = None if kind in self._respelled else kind
            yield from offers
        self.is_offering, self.respellable = False, None

    def check(self) -> None:
        for layer, name, parameter in self._parameters:
            copies = parameter.copies
            if getattr(layer, name) is not parameter:
                raise refusal("replaces", parameter.label)
            # Loading code skips a head that is tied, or that a drafter borrows.
            if isinstance(layer, ParallelLMHead) and not any(copy.arrived.any() for copy in copies):
                continue
            if missing := next((copy for copy in copies if not copy.arrived.all()), None):
                raise refusal("leaves out all or part of", missing.matrix)

    def _dense(self, layer: Any) -> tuple[str | None, Offers]:
        method: Exl3LinearMethod = layer.quant_method
        (inputs, parts), widths = axes_of(layer), dict(zip(method.matrices, method.widths, strict=True))
        path = method.matrices[0].rpartition(".")[0]
        kind = next((leaf for leaf, split in FUSED.items() if method.matrices == [f"{path}.{n}" for n in split]), None)
        if kind in self._respelled:
            widths = {f"{path}.{kind}": sum(method.widths)}
        copies, filled = [], 0
        for (matrix, width), runs in zip(widths.items(), own_outputs(list(widths.values()), parts), strict=True):
            for run in runs:
                rows = slice(min(run.start, width), min(run.stop, width))  # A head's share may reach into padding.
                copies.append(Copy(matrix, rows, inputs.own.start, filled))
                filled += run.stop - run.start
        self._add_parameter(layer, "weight", (filled, inputs.own.stop - inputs.own.start), copies)
        return kind, ((f"{name}.weight", Tracer.of(name, (width, inputs.width))) for name, width in widths.items())

    def _experts(self, layer: Any) -> tuple[str, Offers]:
        """The first and last experts stand for all. vLLM's even cut is expected: any cut gives the ranks' sum."""
        method: Exl3MoEMethod = layer.quant_method
        count, hidden, width = len(method.matrices) // 3, method.hidden_size, method.moe.intermediate_size
        own = width // method.moe.tp_size
        cut = slice(own * method.moe.tp_rank, own * (method.moe.tp_rank + 1))
        names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        gates_and_ups, downs = [], []
        wanted: list[tuple[Copy, tuple[int, int], str]] = []
        for expert in sorted({0, count - 1}):
            gate, up, down = method.matrices[3 * expert : 3 * expert + 3]
            gates_and_ups += [Copy(gate, cut, 0, 2 * expert * own), Copy(up, cut, 0, (2 * expert + 1) * own)]
            downs.append(Copy(down, slice(0, hidden), cut.start, expert * hidden))
            shapes = (width, hidden), (width, hidden), (hidden, width)
            wanted += zip((*gates_and_ups[-2:], downs[-1]), shapes, names, strict=True)
        self._add_parameter(layer, "w13_weight", (count, 2 * own, hidden), gates_and_ups)
        self._add_parameter(layer, "w2_weight", (count, hidden, own), downs)

        def offers() -> Offers:
            for copy, shape, name in wanted:
                spellings = copy.matrix, f"{copy.matrix.rpartition('.')[0]}.{name}"
                # vLLM's experts pass over a name that they do not know, and raise nothing.
                for spelling in spellings[1:] if "experts" in self._respelled else dict.fromkeys(spellings):
                    if not copy.arrived.any():
                        yield f"{spelling}.weight", Tracer.of(copy.matrix, shape)

        return "experts", offers()

    def _add_parameter(self, layer: Any, name: str, shape: tuple[int, ...], copies: list[Copy]) -> None:
        parameter = cast(Tracer, torch.nn.Parameter(Tracer.of(copies[0].matrix, shape, copies), requires_grad=False))
        vars(parameter).update(weight_loader=layer.weight_loader, output_dim=0, input_dim=1)
        layer.register_parameter(name, parameter)
        self._parameters.append((layer, name, parameter))

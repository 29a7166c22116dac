"""Streams a checkpoint into a model that vLLM has built, holding only a little of it at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from vllm.model_executor.layers.linear import LinearBase, StackedColumnParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from sparkgap_vllm.adapter import log
from sparkgap_vllm.adapter.family import Family
from sparkgap_vllm.adapter.methods import Destination, Exl3Method, Exl3MoEMethod, axes_of
from sparkgap_vllm.adapter.tracing import Trace
from sparkgap_vllm.checkpoint import bulk
from sparkgap_vllm.checkpoint.pack import Pack, Piece
from sparkgap_vllm.checkpoint.read_ahead import read_ahead
from sparkgap_vllm.checkpoint.shares import padded
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3 import Matrix, compile_ahead, reference

# A drafter is given the model's own once it is loaded.
BORROWED_BY_DRAFTER = ("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight")
# An expert's gate and up are of about one size, unless ExLlamaV3 has divided the up by 128.
MAX_GATE_TO_UP = 32


class Weights:
    """Call `compile_kernels`, `allocate` and `load`, in that order."""

    def __init__(self, model: Any, family: Family, device: torch.device, is_drafter: bool) -> None:
        self._model, self._family, self._device = model, family, device
        layers = [layer for layer in model.modules() if isinstance(getattr(layer, "quant_method", None), Exl3Method)]
        self._methods: list[Exl3Method] = [layer.quant_method for layer in layers]
        self._checked = [] if family.is_known else layers
        packed = {matrix for method in self._methods for matrix in method.matrices}
        self._shapes = dict(_unpadded_shapes(model, family))
        self._borrowed = BORROWED_BY_DRAFTER if is_drafter else ()
        if is_drafter and "lm_head" not in self._shapes:
            packed.add("lm_head")  # It would be decoded only to be replaced.
        # vLLM builds some layers unquantized, and a checkpoint may hold more than this model: a drafter, say.
        self._unpacked = [family.pack.piece(matrix) for matrix in family.pack.exl3_matrices() if matrix not in packed]
        self._destinations: list[Destination] = []
        self._decoded: list[str] = []

    def compile_kernels(self) -> None:
        """The compiler needs memory, which a Spark has little of once the weights are in."""
        kernels = self._family.kernels(self._model)
        for method in self._methods:
            with _refusing(method):
                kernels |= method.kernels()
        compile_ahead(kernels, self._device)

    def allocate(self) -> None:
        for method in self._methods:
            with _refusing(method):
                self._destinations += method.allocate(self._device)
        self._destinations.sort(key=lambda pair: (pair[0].trellis.file.path, pair[0].trellis.offset))

    def load(self) -> None:
        """The EXL3 matrices come last: they take the time, and nothing about them can be refused by then."""
        for layer in self._checked:
            if isinstance(layer.quant_method, Exl3MoEMethod):
                _check_scales(self._family.pack, layer.quant_method.matrices)
        if (loaded := self._load_parameters()) is not None:
            _check_complete(self._model, set(loaded), self._borrowed)
        for (_, deliver), matrix in zip(self._destinations, self._matrices(), strict=True):
            deliver(matrix)
        if self._destinations:
            log.info("sparkgap: loaded %d EXL3 matrices.", len(self._destinations))
        if self._decoded:
            count, first = len(self._decoded), self._decoded[0]
            log.info("sparkgap: decoded %d matrices to BF16 for vLLM's unquantized layers, such as %s.", count, first)

    def _matrices(self) -> Iterator[Matrix]:
        pieces = (piece for piece, _ in self._destinations)
        if self._family.options.bulk_load:
            return bulk.read_matrices(pieces, self._device)
        return read_ahead((piece.trellis.nbytes, piece.read) for piece in pieces)

    def _load_parameters(self, respelled: Sequence[str] = ()) -> Any:
        """Through the model's own loading code. Gives the names of the parameters that got a value, if it tells."""
        last, trace = "its tensors", Trace(self._checked, respelled)

        def noting() -> Iterator[tuple[str, torch.Tensor]]:
            nonlocal last
            for name, tensor in chain(trace.offers(), self._parameter_values()):
                last = name
                yield name, tensor

        try:
            with trace:
                loaded = self._model.load_weights(noting())
                trace.check()
        except Refusal:
            raise
        except (KeyError, ValueError, AttributeError, AssertionError) as error:
            if trace.respellable:  # The tracers come first, so nothing has been loaded yet.
                return self._load_parameters([*respelled, trace.respellable])
            fix = "Serve this model in another format" if trace.is_offering else "Use the config.json that came with it"
            raise Refusal(f"the model has no place for {last}. {fix}.") from error
        return loaded

    def _parameter_values(self) -> Iterator[tuple[str, torch.Tensor]]:
        for piece in self._unpacked:
            yield f"{piece.name}.weight", Deferred.of(partial(self._decode, piece))
        yield from self._family.supplied_tensors().items()
        others = self._family.pack.other_tensors()
        for name, tensor in zip(others, read_ahead((t.nbytes, t.read) for t in others.values()), strict=True):
            yield name, self._unpadded(name, tensor)

    def _decode(self, piece: Piece) -> torch.Tensor:
        if ".experts." in piece.name:  # In BF16 they would take several times the memory that was planned.
            raise Refusal(
                f"the model has no quantized layer for {piece.name}. "
                "Use the config.json that came with it; if this is the one, serve the model in another format."
            )
        self._decoded.append(piece.name)
        matrix = piece.read()
        moved = {name: getattr(matrix, name).to(self._device) for name in ("trellis", "suh", "svh")}
        return self._unpadded(f"{piece.name}.weight", reference.bf16_weight(replace(matrix, **moved)))

    def _unpadded(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """ExLlamaV3 pads a dense layer's bias too, and its weight even if it leaves that plain."""
        matrix, _, suffix = name.rpartition(".")
        shape = self._shapes.get(matrix, ())[: tensor.dim()]
        if suffix in ("weight", "bias") and tensor.shape == tuple(map(padded, shape)):
            return tensor[tuple(map(slice, shape))]
        return tensor


class Deferred(torch.Tensor):
    """A tensor that is made at its first use, so that one which the model skips by its name costs nothing."""

    make: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        tensor = torch.empty(0, device="cpu").as_subclass(cls)
        tensor.make = cache(make)
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.make(), (args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def _refusing(method: Exl3Method) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Refusal(f"the plugin cannot serve {method.matrices[0]}. {error} Use another pack.") from None


def _unpadded_shapes(model: Any, family: Family) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The outputs and inputs that the model's dense layers expect of each matrix."""
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase | ParallelLMHead):
            matrices, (inputs, parts) = family.matrices_of(layer.prefix or name), axes_of(layer)
            widths = [part.width for part in parts]
            widths = [sum(widths)] if len(matrices) == 1 else widths
            if len(widths) == len(matrices):
                yield from zip(matrices, ((width, inputs.width) for width in widths), strict=True)
        elif isinstance(layer, torch.nn.Linear):
            yield family.matrices_of(name)[0], (layer.out_features, layer.in_features)


def _check_scales(pack: Pack, matrices: Sequence[str]) -> None:
    """`matrices` are the gate, up and down of each of a layer's experts. The first three experts stand for all."""
    experts = zip(matrices[:9:3], matrices[1:9:3], strict=True)
    if all(pack.piece(gate).read_scale() > MAX_GATE_TO_UP * pack.piece(up).read_scale() for gate, up in experts):
        raise Refusal(
            f"{matrices[1]} is far smaller than its gate, as when ExLlamaV3 divides a model's experts by 128. "
            "vLLM would answer wrongly. Serve this model in another format."
        )


def _check_complete(model: Any, loaded: set[str], borrowed: tuple[str, ...]) -> None:
    """vLLM would serve a parameter that nothing was loaded into, with whatever its memory held."""
    # A parameter may have several names, such as a router that its experts' layer holds too.
    filled = {id(value) for name, value in model.named_parameters(remove_duplicate=False) if name in loaded}
    unloaded = (name for name, value in model.named_parameters() if id(value) not in filled)
    missing = [name for name in unloaded if _is_stored(model, name) and not name.endswith(borrowed)]
    for name, layer in model.named_modules():
        if isinstance(layer, StackedColumnParallelLinear):
            missing += [f"{name}.{part}" for part in layer.pop_missing_shards()]
    if missing:
        raise Refusal(
            f"the checkpoint has nothing for {len(missing)} of the model's parameters, such as {missing[0]}. "
            "Use a complete one."
        )


def _is_stored(model: Any, parameter: str) -> bool:
    """A native quantization method may add parameters that it fills itself."""
    method = getattr(model.get_submodule(parameter.rpartition(".")[0]), "quant_method", None)
    is_plain = method is None or any(kind.__name__.startswith("Unquantized") for kind in type(method).__mro__)
    return is_plain or isinstance(method, Exl3Method)

"""What loading leaves in a model, and what it costs."""

import gc
from unittest import mock

import torch
from vllm.model_executor.model_loader import base_loader

from sparkgap_vllm.checkpoint.shards import Stored
from sparkgap_vllm.exl3.storage import Storage
from tests.plugin.inside import engine, layers, memory, standins


def load(argv, meeting, **where):
    with engine.worker(argv, meeting, **where) as worker:
        layer = worker.backbone.layers[1]
        return [type(part).__name__ for part in (layer.attn.wo_a, layer.engram)]


def check_only(argv, ranks):
    """Up to the building of the model, which is as far as one process of several can go."""
    config = engine.configure(argv, ranks)
    with mock.patch.object(base_loader.BaseModelLoader, "create_model", autospec=True):
        engine.get_model(vllm_config=config)


def parameters(argv, meeting):
    """Their bytes as they were loaded: the native formats' repacking needs a GPU."""
    with mock.patch.object(base_loader, "process_weights_after_loading"), engine.worker(argv, meeting) as worker:
        named = [*worker.model.named_parameters(), *worker.drafter.named_parameters("drafter")]
        return {name: hash(value.flatten().view(torch.uint8).numpy().tobytes()) for name, value in named}


def biases_for_images(argv, meeting):
    with engine.worker(argv, meeting) as worker:
        named = [*worker.model.named_parameters(), *worker.drafter.named_parameters()]
        return [value.data for name, value in named if name.endswith("bias_vl")]


def routed_experts(argv, meeting):
    with mock.patch.object(base_loader, "process_weights_after_loading"), engine.worker(argv, meeting) as worker:
        layer = worker.backbone.layers[4]
        ids = torch.arange(2 * layers.ROWS).view(-1, 2) % layer.ffn.n_routed_experts
        return layer.ffn.experts.routed_experts.forward_modular(layers.rows(layer.hidden_size), ids * 0 + 0.5, ids)


def tensors_used(argv, meeting):
    """Loads into a model with no memory, reading nothing. Returns where the tensors that found a place lie."""
    used, storages = set(), set()

    def read(stored, columns=None):
        used.add(stored.offset)
        unread = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        return unread[:, columns] if columns else unread

    def place(storage, expert, part, matrix):
        assert matrix.spec == storage.specs[expert][part]
        del storage.unloaded[expert, part]
        storages.add(storage)

    standins.install()
    unread = {"read": read, "read_columns": read}
    # On the meta device Engram's hash has no constants to give the reader.
    no_reader = mock.patch("sparkgap_vllm.adapter.v41.staging.attach")
    with mock.patch.multiple(Stored, **unread), mock.patch.object(Storage, "load", place), no_reader:
        load(argv, meeting, device="meta")
    assert not any(storage.unloaded for storage in storages)
    return used


def memory_above_idle(argv, meeting):
    """The most that this process held while loading, mapped files included, less what it holds afterwards."""
    standins.install()
    torch.use_deterministic_algorithms(True)  # fills new tensors, so that they count at once, as on a GPU
    memory.forget_peak()
    try:
        with mock.patch.object(Storage, "load", standins.store), engine.worker(argv, meeting):
            gc.collect()
            return memory.peak() - memory.held()
    finally:
        torch.use_deterministic_algorithms(False)

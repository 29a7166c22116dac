"""Faults planted in GraniteMoE's loading code. Each takes the real `load_weights`, the model and the weights."""

import functools
from unittest import mock

import torch
from vllm.model_executor.models.granitemoe import GraniteMoeForCausalLM

from tests.plugin.inside import any_model


def swapped(weights, one, other):
    return ((name.replace(one, other) if one in name else name.replace(other, one), value) for name, value in weights)


def swaps_keys_and_values(load, model, weights):
    return load(model, swapped(weights, "k_proj", "v_proj"))


def swaps_gates_and_ups(load, model, weights):
    return load(model, swapped(weights, "gate_proj", "up_proj"))


def drops_a_matrix(load, model, weights):
    return load(model, ((name, value) for name, value in weights if "o_proj" not in name))


def folds_a_scale_in_afterwards(load, model, weights):
    loaded = load(model, weights)
    model.model.layers[0].self_attn.o_proj.weight.data.mul_(2)
    return loaded


def replaces_a_parameter(load, model, weights):
    loaded, layer = load(model, weights), model.model.layers[0].self_attn.o_proj
    layer.weight = torch.nn.Parameter(layer.weight.t(), requires_grad=False)
    return loaded


def refusal(argv, meeting, planted):
    faulty = functools.partial(globals()[planted], GraniteMoeForCausalLM.load_weights)
    with mock.patch.object(GraniteMoeForCausalLM, "load_weights", lambda *args: faulty(*args)):
        return any_model.refusal(argv, meeting)

"""Random calls as tensors, and the check of a whole training step."""

import torch
from backends import map_arrays
from cases import random_call
from oracle import check_forward, check_gradients
from torch_backends import from_torch, to_torch

from qknorm import Norm, Rope
from qknorm._spec.call import qk_norm_settings

LEAVES = ("q", "k", "q_weight", "k_weight")


def tensors_of(arguments, requires_grad=LEAVES):
    tensors = map_arrays(to_torch, arguments)
    for name in requires_grad:
        tensors[name].requires_grad_()
    return tensors


def check_training_step(function, arguments, upstream):
    tensors = tensors_of(arguments)
    results = function(**tensors)
    check_forward(map_arrays(from_torch, results), arguments)
    torch.autograd.backward(results, map_arrays(to_torch, upstream))
    check_gradients({n: from_torch(tensors[n].grad) for n in LEAVES}, upstream, arguments)


def operator_arguments(dtype, requires_grad=LEAVES):
    tensors = map_arrays(torch.clone, tensors_of(random_call(dtype)[0], ()))
    tensors["k"] = tensors["k"].transpose(1, 2).contiguous().transpose(1, 2)
    leaves = [tensors[name].requires_grad_(name in requires_grad) for name in LEAVES]
    settings = qk_norm_settings(64, Rope(), True, 0.37, Norm())
    return [*leaves, None, None, tensors["positions"], None, None, *settings]

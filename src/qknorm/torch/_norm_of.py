"""The settings of someone else's norm module."""

from dataclasses import replace

import torch
from torch import nn

from .._patch.formula import identify
from .._patch.replica import Unfusable, sandbox
from .._spec.settings import Norm
from .._util.values import type_name


def norm_of(module: nn.Module) -> Norm:
    """The `Norm` under which `qk_norm`, given the module's weight and bias, computes what it does.

    It is found as `qknorm.patch` finds it: by trying a copy of the module with random weights. That
    takes milliseconds, so call it once. For a module that spans all of a token's heads on one axis,
    replace the result's `extent` with `"projection"`.

    Raises:
        ValueError: The module is no RMSNorm or LayerNorm.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, but got {type_name(module)}")
    try:
        with sandbox():
            formula = identify(module)
    except Unfusable as reason:
        raise ValueError(f"module has no Norm: {reason}") from None
    if formula.eps is None and any(p.dtype == torch.float64 for p in module.parameters()):
        return replace(formula.norm, eps=torch.finfo(torch.float64).eps)
    return formula.norm

"""The settings of someone else's norm."""

import copy
from collections.abc import Callable, Iterable
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from .. import reference
from .._frontends.torch.private import members_of
from .._spec.settings import Norm
from .._util.values import type_name

_USUAL_EPS = (1e-6, 1e-5, 1e-8)  # for a module that has its own written into its forward
_ANY_WIDTH = (16,)


def norm_of(module: nn.Module) -> Norm:
    """The `Norm` under which `qk_norm`, given the module's weight and bias, computes what it does.

    It is found by trying a copy of the module with random weights. That takes milliseconds, so call
    it once. For a module that spans all of a token's heads on one axis, replace the result's
    `extent` with `"projection"`.

    Raises:
        ValueError: The module is no RMSNorm or LayerNorm.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, but got {type_name(module)}")
    is_wide = any(p.dtype == torch.float64 for p in module.parameters())
    dtype, generator = torch.float64 if is_wide else torch.float32, torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device="cpu", generator=generator)

    twin = copy.copy(module)
    nn.Module.__init__(twin)  # which leaves it without hooks, and with parameters of its own
    weights = members_of(twin).parameters
    for name, p in members_of(module).parameters.items():
        weights[name] = None if p is None else random(*p.shape)
    given = [x for x in weights.values() if x is not None]
    shape = given[0].shape if given else getattr(module, "normalized_shape", _ANY_WIDTH)
    named = [x for name, x in vars(module).items() if "eps" in name and isinstance(x, int | float)]
    try:
        with torch.autocast("cpu", enabled=False):
            norm = matching_norm(
                lambda x: type(twin).forward(twin, x),
                random(*(2, 3, 4)[: 4 - len(shape)], *shape),
                given,
                [*named, torch.finfo(dtype).eps, *_USUAL_EPS],
                tolerance=1e-5,
            )
    except Exception:  # its code may raise anything on input that it was not written for
        norm = None
    if norm is None:
        raise ValueError(
            f"module has no Norm: {type(module).__name__} is no RMSNorm or LayerNorm that qknorm "
            "computes"
        )
    return norm


def matching_norm(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    weights: list[Tensor],
    epsilons: Iterable[float],
    tolerance: float,
) -> Norm | None:
    """The norm that the function computes with this weight and bias, on inputs like `x`.

    Eps shows only in small inputs, so each is also tried on one of its own size.
    """
    weight, bias = [*[w.numpy() for w in weights], None, None][:2]
    kinds = [("rms", "layer"), ("rms", "layer"), ("layer",)][len(weights)]
    extents = ("head", "projection") if weight is None or weight.ndim == 2 else ("head",)
    known: dict[float, np.ndarray] = {}

    def agrees(norm: Norm, size: float) -> bool:
        scaled = (x + 0.5) * size
        if size not in known:
            known[size] = function(scaled).detach().numpy()
        y, _ = reference.qk_norm(scaled.numpy(), None, weight, norm=norm, q_bias=bias)
        return bool(np.abs(known[size] - y).max() <= tolerance * np.abs(y).max())

    for eps, kind, offset, extent in product(dict.fromkeys(epsilons), kinds, (0.0, 1.0), extents):
        norm = Norm(kind=kind, eps=eps, weight_offset=offset, extent=extent)
        if all(agrees(norm, size) for size in (1, eps**0.5 or 1e-15, 100)):
            return norm
    return None

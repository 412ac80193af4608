"""What a norm module computes, found by trying it."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from .._frontends.torch.private import members_of
from .._frontends.torch.tensors import for_input
from .._op import qk_norm, rms_norm
from .._spec.settings import Norm
from .families import EPS_NAMES
from .replica import Unfusable, agree, output_and_gradients, random, replica, unfusable_on_error

_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Formula:
    """It holds no tensor: FSDP, offloading and `to` swap a module's weights between calls."""

    norm: Norm
    eps_name: str
    has_weight: bool
    has_bias: bool

    def has_eps_of(self, module: nn.Module) -> bool:
        return getattr(module, self.eps_name) == self.norm.eps

    def weight(self, module: Any, x: Tensor) -> Tensor | None:
        return for_input(module.weight, x) if self.has_weight else None

    def bias(self, module: Any, x: Tensor) -> Tensor | None:
        return for_input(module.bias, x) if self.has_bias else None

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        norm, weight = self.norm, self.weight(module, x)
        if norm.kind == "rms" and (weight is None or weight.ndim == 1):
            return rms_norm(x, weight, eps=norm.eps, weight_offset=norm.weight_offset)
        return qk_norm(x[None], None, weight, norm=norm, q_bias=self.bias(module, x))[0][0]


def identify(module: nn.Module) -> Formula:
    """The formula that gives the module's results and gradients."""
    unknown = f"{type(module).__name__} is no RMSNorm or LayerNorm that qknorm computes"
    eps_name = next((name for name in EPS_NAMES if getattr(module, name, None) is not None), None)
    # Anything else that it holds could be neutral today, and count once it is trained or loaded.
    parameters, buffers, children = members_of(module)
    held = {k for k, v in (vars(module) | buffers).items() if torch.is_tensor(v) and v.ndim}
    held |= {*parameters, *children}
    if eps_name is None or not held <= parameters.keys() & {"weight", "bias"}:
        raise Unfusable(unknown)
    with unfusable_on_error(unknown):
        twin, eps = replica(module), getattr(module, eps_name)
        weights = dict(twin.named_parameters())
        shape = twin.weight.shape if weights else getattr(twin, "normalized_shape", (16,))
        sizes = torch.tensor([1, 100, eps**0.5 or 1], dtype=torch.float32)  # eps shows in the last
        x = ((random(2, *shape, 3) + 0.5) * sizes).movedim(-1, 1).contiguous().requires_grad_()
        leaves = [x, *weights.values()]
        expected = output_and_gradients(partial(twin.forward, x), leaves)
        kinds = ("layer",) if "bias" in weights else ("rms", "layer")
        for kind, offset in product(kinds, (0.0, 1.0)):
            norm = Norm(kind=kind, eps=eps, weight_offset=offset)  # type: ignore[arg-type]
            formula = Formula(norm, eps_name, "weight" in weights, "bias" in weights)
            found = output_and_gradients(partial(formula.run, twin, x), leaves)
            if agree(found, expected, _TOLERANCE):
                return formula
    raise Unfusable(unknown)

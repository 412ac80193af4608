"""Small copies of modules to experiment on, and comparing what they compute.

A replica runs its module's code on random float32 weights on the CPU. So it makes no difference
whether the module is huge, quantised, sharded, offloaded or on the meta device, and no hook fires.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._frontends.torch.private import members_of
from .classes import FORWARD_SLOTS, STATE

_NOT_COPIED = (*FORWARD_SLOTS, STATE, "_hf_hook", "_compiled_call_impl")
_RANK = 16


class Unfusable(Exception):
    """Says why a module must be left alone."""


@contextmanager
def sandbox() -> Iterator[None]:
    """Keep the caller's modes from the probes, and the probes' warnings from the caller."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def unfusable_on_error(reason: str) -> Iterator[None]:
    """A model's code may raise anything on input that it was not written for."""
    try:
        yield
    except Unfusable:
        raise
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise Unfusable(f"{reason} ({type(error).__name__}: {first_line})") from error


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def is_linear(module: Any) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features")


class _Projection(nn.Module):
    """Stands for a linear layer, at a low rank."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.down = random(in_features, _RANK) * in_features**-0.5
        self.up = random(_RANK, out_features) * _RANK**-0.5

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.down @ self.up


def replica(module: Any) -> Any:
    if is_linear(module):
        return _Projection(module.in_features, module.out_features)
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    state = vars(twin)
    state |= {k: v for k, v in vars(module).items() if k not in state and k not in _NOT_COPIED}
    twin.training = False
    if hasattr(state.get("config"), "_attn_implementation"):
        twin.config = copy.copy(twin.config)
        twin.config._attn_implementation_internal = "eager"  # the setter would reach sub-configs
    own, copies = members_of(module), members_of(twin)
    for name, x in own.parameters.items():
        copies.parameters[name] = None if x is None else nn.Parameter(random(*x.shape) / 2)
    for name, x in own.buffers.items():
        copies.buffers[name] = None if x is None else _buffer_like(x)
    for name, child in own.children.items():
        copies.children[name] = None if child is None else replica(child)
    return twin


def _buffer_like(buffer: Tensor) -> Tensor:
    dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
    values = random(*buffer.shape).abs() if buffer.is_meta else buffer.detach()
    return values.to("cpu", dtype, copy=True)


def output_and_gradients(run: Callable[[], Any], leaves: Sequence[Tensor]) -> list[Tensor]:
    """The first thing that `run` returns, and its gradients under a fixed upstream one."""
    result = run()
    y = result if isinstance(result, Tensor) else result[0]
    upstream = torch.arange(y.numel(), dtype=y.dtype).square().sin().view(y.shape)
    return [y, *torch.autograd.grad(y, leaves, upstream, materialize_grads=True)]


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Relative to each tensor's largest entry. A NaN agrees with nothing."""
    return all(
        a.shape == b.shape and bool((a - b).abs().max() <= tolerance * b.abs().max())
        for a, b in zip(found, expected, strict=True)
    )

"""Small copies of modules to experiment on, and comparing what they compute.

A replica runs its module's code on random float32 weights on the CPU. So it makes no difference
whether the module is huge, quantised, sharded, offloaded or on the meta device, and no hook fires.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._frontends.torch.private import members_of
from . import hooks
from .classes import STATE

_RANK = 16
_generator: ContextVar[torch.Generator] = ContextVar("generator")


class Unfusable(Exception):
    """Says why the model's own code must run."""


@contextmanager
def sandbox() -> Iterator[None]:
    """Keep the caller's modes from the probes, and the probes' warnings from the caller."""
    _generator.set(torch.Generator("cpu").manual_seed(0))  # other threads may use the global one
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@contextmanager
def unfusable_on_error(reason: str) -> Iterator[None]:
    """A model's code may raise anything on input that it was not written for."""
    try:
        yield
    except Unfusable:
        raise
    except Exception as error:
        raise Unfusable(reason) from error


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, generator=_generator.get())


def integers(below: int, *shape: int) -> Tensor:
    return torch.randint(below, shape, generator=_generator.get())


def is_linear(module: Any) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features")


class _Projection(nn.Module):
    """Stands for a linear layer, at a low rank."""

    bias = None

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.down = random(in_features, _RANK) * in_features**-0.5
        self.up = random(_RANK, out_features) * _RANK**-0.5

    @cached_property
    def weight(self) -> Tensor:
        return (self.down @ self.up).T

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.down @ self.up


def replica(module: Any) -> Any:
    if is_linear(module):
        return _Projection(module.in_features, module.out_features)
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    state = vars(twin)
    skipped = {*state, *hooks.NOT_COPIED, STATE}
    state |= {k: _copied(v) for k, v in dict(vars(module)).items() if k not in skipped}
    twin.training = False
    if hasattr(state.get("config"), "_attn_implementation"):
        twin.config = copy.copy(twin.config)
        twin.config._attn_implementation_internal = "eager"  # the setter would reach sub-configs
    own, copies = members_of(module), members_of(twin)
    for name, x in own.parameters.items():
        copies.parameters[name] = None if x is None else nn.Parameter(random(*x.shape) / 2)
    for name, x in own.buffers.items():
        copies.buffers[name] = _copied(x)
    for name, child in own.children.items():
        copies.children[name] = None if child is None else replica(child)
    return twin


def processor_replica(processor: Any) -> Any:
    """A diffusers processor on PyTorch's own attention, on one device."""
    if isinstance(processor, nn.Module):
        twin = replica(processor)
    else:
        twin = copy.copy(processor)
        vars(twin).update(_copied(vars(processor)))
    vars(twin).update(_attention_backend="native", _parallel_config=None)
    return twin


def _copied(value: Any) -> Any:
    """So that what a probe stores in an attribute does not reach the model."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(x) for key, x in value.items()}
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float32 if value.is_floating_point() else value.dtype
    values = random(*value.shape).abs() if value.is_meta else value.detach()
    return values.to("cpu", dtype, copy=True)


def output_and_gradients(run: Callable[[], Any], leaves: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that `run` returns, as one, and its gradients under a fixed upstream one."""
    y = outputs(run())
    if not y.requires_grad:  # such as the indices of sparse attention
        return [y, *map(torch.zeros_like, leaves)]
    upstream = torch.arange(y.numel(), dtype=y.dtype).square().sin()
    return [y, *torch.autograd.grad(y, leaves, upstream, materialize_grads=True)]


def outputs(result: Any) -> Tensor:
    found = result if isinstance(result, (tuple, list)) else [result]
    return torch.cat([y.flatten().float() for y in found if torch.is_tensor(y)])


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Relative to each tensor's largest entry. A NaN agrees with nothing."""
    return all(
        a.shape == b.shape and bool((a - b).abs().max() <= tolerance * b.abs().max())
        for a, b in zip(found, expected, strict=True)
    )

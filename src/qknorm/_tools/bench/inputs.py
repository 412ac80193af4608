"""A case's tensors, and the results that every contender must give on them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._spec.settings import Array
from .grid import Case, Contender

EPS = 1e-6
# Of the largest value. Wide enough for peers that take float32 angles or round at every step.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


class Inputs:
    def __init__(self, case: Case, device: torch.device | str = "cpu") -> None:
        self.case, self.dtype = case, getattr(torch, case.dtype)
        generator = torch.Generator().manual_seed(0)

        def normal(shape: Sequence[int]) -> Tensor:
            return torch.randn(shape, generator=generator).to(device, self.dtype)

        self.xs = [normal(shape) for shape in case.shapes]
        self.upstream = [normal(shape) for shape in case.shapes]
        self.weights = [0.3 * normal(shape[-1:]) for shape in case.shapes]
        self.outs = [torch.zeros_like(x) for x in self.xs]
        self.rotates = case.op == "qk_norm"
        self.scales = [case.config.query_scale, 1.0] if self.rotates else [1.0]

        start = (1000 if case.tokens == 1 else 0) + 7 * torch.arange(case.batch)
        positions = start[:, None] + torch.arange(case.tokens)
        rope, half = case.config.rope, case.config.head_dim // 2
        assert rope is not None
        frequencies = rope.base ** (-torch.arange(half, dtype=torch.float64) / half) / rope.factor
        theta = positions[..., None] * frequencies
        self.positions = positions.to(device)
        self.cos, self.sin = (t.to(device, torch.float32) for t in (theta.cos(), theta.sin()))
        self._expected: list[Tensor] = []

    def formula(self, *tensors: Tensor) -> list[Tensor]:
        """The op on the inputs and then the weights, in the form that compiles to run fastest."""
        n, results = len(self.xs), []
        for x, weight, scale in zip(tensors[:n], tensors[n:], self.scales, strict=True):
            wide, multiplier = x.float(), (1 + weight.float()) * scale
            y = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + EPS) * multiplier
            if self.rotates:
                (a, b), cos, sin = y.chunk(2, -1), self.cos[:, :, None], self.sin[:, :, None]
                y = torch.cat(
                    [(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)], -1
                )
            results.append(y.to(x.dtype))
        return results

    def contenders(
        self, name: str, function: Callable[..., Sequence[Tensor]]
    ) -> Iterator[Contender]:
        """`function` of the inputs and then the weights, forward and in training."""
        tensors = [*self.xs, *self.weights]
        yield Contender(name, "forward", lambda: function(*tensors), setting=torch.no_grad)
        leaves = [x.detach().requires_grad_() for x in tensors]
        yield Contender(name, "train", self.training(lambda: function(*leaves), leaves))

    def training(
        self,
        forward: Callable[[], Sequence[Tensor]],
        leaves: Sequence[Tensor],
        upstream: Sequence[Tensor] | None = None,
    ) -> Callable[[], Any]:
        def step() -> list[Tensor]:
            ys = forward()
            return [*ys, *torch.autograd.grad(ys, leaves, upstream or self.upstream)]

        return step

    def check(self, contender: Contender) -> None:
        """Raise unless the contender's results are those of the formula in eager float32."""
        if not self._expected:
            leaves = [x.detach().float().requires_grad_() for x in self.xs + self.weights]
            step = self.training(
                lambda: self.formula(*leaves), leaves, [dy.float() for dy in self.upstream]
            )
            self._expected = [y.detach() for y in step()]
        for out in self.outs:
            out.zero_()
        with contender.setting():
            found: Sequence[Array] = contender.results(contender.run())
        outputs, gradients = self._expected[: len(self.xs)], self._expected[len(self.xs) :]
        expected = {"train": outputs + gradients, "backward": gradients}.get(
            contender.mode, outputs
        )
        for got, wanted in zip(found, expected, strict=True):
            difference = torch.as_tensor(got).detach().reshape(wanted.shape) - wanted
            error = float(difference.abs_().max() / max(wanted.max(), -wanted.min()))
            if not error <= _TOLERANCE[self.dtype]:
                raise ArithmeticError(
                    f"{contender.name} ({contender.mode}) is wrong on {self.case}: "
                    f"off by {error:.2g} of the largest value"
                )

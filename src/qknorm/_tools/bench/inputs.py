"""A case's tensors, and the results that every contender must give on them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._spec.settings import Array, Rope, rotated_channels
from .grid import Case, Contender

EPS = 1e-6
# Of the largest value. Wide enough for peers that take float32 angles or round at every step.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_DRAWN = 1_000_003  # values, which then repeat. A prime, so that no two heads are alike
_LAST_TOKENS = 4


class Memory:
    """Inputs, upstream gradients and outputs for cases to share, each as large as the largest."""

    def __init__(self, cases: Sequence[Case], device: torch.device | str = "cpu") -> None:
        generator = torch.Generator().manual_seed(0)
        sizes = zip(*(map(math.prod, case.shapes) for case in cases), strict=True)
        largest = [max(size) for size in sizes]

        def normal(size: int) -> Tensor:
            drawn = torch.randn(min(size, _DRAWN), generator=generator)
            return drawn.to(device, getattr(torch, cases[0].dtype)).repeat(-(-size // _DRAWN))

        self.xs, self.upstream = ([normal(size) for size in largest] for _ in range(2))
        self.outs = [torch.zeros_like(x) for x in self.xs]


class Inputs:
    """`weights` has one for each of `xs`, and then their biases if the form has any."""

    def __init__(
        self, case: Case, device: torch.device | str = "cpu", memory: Memory | None = None
    ) -> None:
        self.case, self.form, self.dtype = case, case.form, getattr(torch, case.dtype)
        form, memory = case.form, memory or Memory([case], device)
        self.xs, self.upstream, self.outs = (
            [x[: math.prod(shape)].view(shape) for x, shape in zip(group, case.shapes, strict=True)]
            for group in (memory.xs, memory.upstream, memory.outs)
        )
        generator = torch.Generator().manual_seed(1)
        shapes = [shape[-2 if form.per_head else -1 :] for shape in case.shapes]
        self.weights = [
            (mean + 0.3 * torch.randn(shape, generator=generator)).to(device, self.dtype)
            for mean in (1 - form.norm.weight_offset, *[0] * form.biases)
            for shape in shapes
        ]
        self.bytes = sum(x.nbytes for x in self.xs)
        self.rotates = form.rope is not None
        self.scales = [form.query_scale, 1.0][: len(self.xs)]

        start = (1000 if case.tokens == 1 else 0) + 7 * torch.arange(case.batch)
        positions = start[:, None] + torch.arange(case.tokens)
        rope, half = form.rope or Rope(), rotated_channels(form.rope, form.head_dim) // 2
        frequencies = rope.frequencies or [rope.base ** (-i / half) for i in range(half)]
        theta = positions[..., None] * torch.tensor(frequencies, dtype=torch.float64) / rope.factor
        self.positions = positions.to(device)
        self.cos, self.sin = (t.to(device, torch.float32) for t in (theta.cos(), theta.sin()))
        # Neighbours turn faster as complex numbers than in any code that Inductor vectorises.
        self._turns = torch.complex(self.cos, self.sin) if rope.interleaved else None
        self._expected: list[Tensor] = []

    def affine(self, *weights: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        """What multiplies each normalised input, and what is then added, in float32."""
        n, offset = len(self.xs), self.form.norm.weight_offset
        return [
            ((offset + weights[i].float()) * s, weights[n + i].float() * s if weights[n:] else None)
            for i, s in enumerate(self.scales)
        ]

    def formula(self, *tensors: Tensor) -> list[Tensor]:
        """The op on the inputs and then the weights, in the form that compiles to run fastest.

        The inputs may be only the last tokens.
        """
        n, norm, results = len(self.xs), self.form.norm, []
        axes = (-2, -1) if norm.extent == "projection" else (-1,)
        for x, (multiplier, bias) in zip(tensors[:n], self.affine(*tensors[n:]), strict=True):
            y = self._rotated(x.float(), torch.float32) if norm.after_rope else x.float()
            if norm.kind == "layer":
                y = y - y.mean(axes, keepdim=True)
            y = y * torch.rsqrt((y * y).mean(axes, keepdim=True) + EPS) * multiplier
            if bias is not None:
                y = y + bias
            if self.rotates and not norm.after_rope:
                y = self._rotated(y, x.dtype)
            results.append(y.to(x.dtype))
        return results

    def _rotated(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        last, half = slice(-x.shape[1], None), self.cos.shape[-1]
        rest = [x[..., 2 * half :]] if 2 * half < x.shape[-1] else []
        if self._turns is not None:
            pairs = torch.view_as_complex(x[..., : 2 * half].unflatten(-1, (half, 2)))
            parts = [torch.view_as_real(pairs * self._turns[:, last, None]).flatten(-2), *rest]
            return torch.cat(parts, -1).to(dtype) if rest else parts[0].to(dtype)
        cos, sin = self.cos[:, last, None], self.sin[:, last, None]
        a, b = x[..., : 2 * half].chunk(2, -1)
        return torch.cat([y.to(dtype) for y in (a * cos - b * sin, b * cos + a * sin, *rest)], -1)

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
        self._compare(contender, found, expected)

    def check_last_tokens(self, contender: Contender) -> None:
        """The same for the last few tokens' outputs alone, where there are too many cases."""
        for out in self.outs:
            out[:, -_LAST_TOKENS:] = 0
        with contender.setting():
            found = contender.results(contender.run())[: len(self.xs)]
        expected = self.formula(*(x[:, -_LAST_TOKENS:].float() for x in self.xs), *self.weights)
        self._compare(contender, [y[:, -_LAST_TOKENS:] for y in found], expected)

    def _compare(
        self, contender: Contender, found: Sequence[Array], expected: Sequence[Tensor]
    ) -> None:
        for got, wanted in zip(found, expected, strict=True):
            difference = torch.as_tensor(got).detach().reshape(wanted.shape) - wanted
            error = float(difference.abs_().max() / max(wanted.max(), -wanted.min()))
            if not error <= _TOLERANCE[self.dtype]:
                raise ArithmeticError(
                    f"{contender.name} ({contender.mode}) is wrong on {self.case}: "
                    f"off by {error:.2g} of the largest value"
                )

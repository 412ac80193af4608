"""A case's tensors, and the results that every contender must give on them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor

from ..._spec.settings import Rope, rotated_channels
from .case import Case, Contender

EPS = 1e-6
# Of the largest value. Wide enough for peers that take float32 angles or round at every step.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_FP8_ROUNDING = 2**-4
_DRAWN = 1_000_003  # values, which then repeat. A prime, so that no two heads are alike
_LAST_TOKENS = 4


@lru_cache(6)  # one case's, so that the next of its `size` gets the same memory
def _memory(seed: int, elements: int, dtype: torch.dtype, device: str) -> Tensor:
    drawn = torch.randn(min(elements, _DRAWN), generator=torch.Generator().manual_seed(seed))
    return drawn.to(device, dtype).repeat(-(-elements // _DRAWN))


class Inputs:
    """`weights` has one for each of `xs`, and then their biases if the form has any."""

    def __init__(self, case: Case) -> None:
        self.case, self.form, self.dtype = case, case.form, getattr(torch, case.dtype)
        form, device, n = case.form, case.device, len(case.shapes)
        tensors = []
        for seed, shape in enumerate(3 * case.shapes, start=1):
            elements = max(math.prod(shape), case.size // self.dtype.itemsize)
            memory = _memory(seed, elements, self.dtype, device)
            tensors.append(memory[: math.prod(shape)].view(shape))
        self.xs, self.upstream, self.outs = tensors[:n], tensors[n:-n], tensors[-n:]
        random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        self.weights = [
            (mean + 0.3 * random(shape[-2 if form.per_head else -1 :])).to(device, self.dtype)
            for mean in (1 - form.norm.weight_offset, *[0] * form.biases)
            for shape in case.shapes
        ]
        self.scales = [form.query_scale, 1.0][:n]

        start = (1000 if case.tokens == 1 else 0) + 7 * torch.arange(case.batch)
        positions = start[:, None] + torch.arange(case.tokens)
        rope, half = form.rope or Rope(), rotated_channels(form.rope, form.head_dim) // 2
        by_pair = positions[..., None]
        if rope.axes:  # the frame, row and column of a video's patches
            positions = torch.stack([positions // 1024, positions // 32 % 32, positions % 32])
            by_pair = positions[list(rope.axes)].movedim(0, -1)
        frequencies = rope.frequencies or [rope.base ** (-i / half) for i in range(half)]
        theta = by_pair * torch.tensor(frequencies, dtype=torch.float64) / rope.factor
        self.positions = positions.to(device)
        self.cos, self.sin = (
            (rope.magnitude * t).to(device, torch.float32) for t in (theta.cos(), theta.sin())
        )
        self.interleaved = rope.interleaved
        # On a CPU, neighbours turn faster as complex numbers than in code that Inductor vectorises.
        is_complex = rope.interleaved and device == "cpu"
        self._complex = torch.complex(self.cos, self.sin) if is_complex else None

    def full_tables(self, dtype: torch.dtype) -> list[Tensor]:
        tables = self.cos.to(dtype), self.sin.to(dtype)
        return [t.repeat_interleave(2, -1) if self.interleaved else t.tile(2) for t in tables]

    @cached_property
    def packed(self) -> Tensor:
        """q, k and v, as one projection gives them."""
        return torch.cat([*self.xs, self.upstream[1]], 2)

    def unpack(self, packed: Tensor) -> Sequence[Tensor]:
        return packed.split([self.form.heads, self.form.kv_heads, self.form.kv_heads], 2)

    def affine(self, *weights: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        """What multiplies each normalised input, and what is then added, in float32."""
        n, offset = len(self.xs), self.form.norm.weight_offset
        return [
            ((offset + weights[i].float()) * s, weights[n + i].float() * s if weights[n:] else None)
            for i, s in enumerate(self.scales)
        ]

    def formula(self, *tensors: Tensor) -> list[Tensor]:
        """The op on the inputs, or their last tokens, and the weights, as it compiles best."""
        n, norm, results = len(self.xs), self.form.norm, []
        axes = (-2, -1) if norm.extent == "projection" else (-1,)
        for x, (multiplier, bias) in zip(tensors[:n], self.affine(*tensors[n:]), strict=True):
            y = self._rotated(x.float(), torch.float32) if norm.after_rope else x.float()
            if norm.kind == "layer":
                y = y - y.mean(axes, keepdim=True)
            y = y * torch.rsqrt((y * y).mean(axes, keepdim=True) + EPS) * multiplier
            if bias is not None:
                y = y + bias
            if self.form.rope and not norm.after_rope:
                y = self._rotated(y, x.dtype)
            results.append(y.to(x.dtype))
        return results

    def _rotated(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        last, half = slice(-x.shape[1], None), self.cos.shape[-1]
        y, rest = x[..., : 2 * half], [x[..., 2 * half :]] if 2 * half < x.shape[-1] else []
        if self._complex is not None:
            pairs = torch.view_as_complex(y.unflatten(-1, (half, 2)))
            parts = [torch.view_as_real(pairs * self._complex[:, last, None]).flatten(-2)]
        else:
            cos, sin = self.cos[:, last, None], self.sin[:, last, None]
            a, b = y.unflatten(-1, (half, 2)).unbind(-1) if self.interleaved else y.chunk(2, -1)
            parts = [z.to(dtype) for z in (a * cos - b * sin, b * cos + a * sin)]
            parts = [torch.stack(parts, -1).flatten(-2)] if self.interleaved else parts
        parts = [z.to(dtype) for z in parts + rest]
        return torch.cat(parts, -1) if parts[1:] else parts[0]

    def passes(
        self,
        name: str,
        function: Callable[..., Sequence[Tensor]],
        weights: Sequence[Tensor] = (),
        view: Callable[[Tensor], Tensor] = lambda x: x,
        *,
        scales_queries: bool = True,
    ) -> Iterator[Contender]:
        """`function` of a `view` of each input, and then of the weights, in each mode."""
        tensors = [*map(view, self.xs), *(weights or self.weights)]
        leaves = [x if x.requires_grad else x.detach().requires_grad_() for x in tensors]
        upstream = [*map(view, self.upstream)]

        def results(found: Sequence[Tensor]) -> list[Tensor]:
            if scales_queries:
                return list(found)
            return [view(y).float() * s for y, s in zip(found, 3 * self.scales, strict=False)]

        def train() -> list[Tensor]:
            return [*(ys := function(*leaves)), *torch.autograd.grad(ys, leaves, upstream)]

        yield Contender(name, "forward", partial(function, *tensors), results)
        yield Contender(name, "train", train, results)

    @cached_property
    def _expected(self) -> list[Tensor]:
        leaves = [x.detach().float().requires_grad_() for x in self.xs + self.weights]
        with torch.enable_grad():
            ys = self.formula(*leaves)
        gradients = torch.autograd.grad(ys, leaves, [dy.float() for dy in self.upstream])
        return [y.detach() for y in (*ys, *gradients)]

    def check(self, contender: Contender, *, whole: bool) -> None:
        """Raise unless it gives what the formula does in float32: whole, or for the last tokens."""
        assert contender.results is not None
        n, last = len(self.xs), slice(None if whole else -_LAST_TOKENS, None)
        for out in self.outs:
            out[:, last] = 0
        found = contender.results(contender.run())
        if whole:
            parts = {"train": slice(None), "backward": slice(n, None)}
            expected = self._expected[parts.get(contender.mode, slice(n))]
        else:
            found = [y.reshape(x.shape)[:, last] for x, y in zip(self.xs, found, strict=False)]
            expected = self.formula(*(x[:, last].float() for x in self.xs), *self.weights)
        for got, wanted in zip(map(torch.as_tensor, found), expected, strict=True):
            difference = got.detach().to(wanted).reshape(wanted.shape) - wanted
            error = float(difference.abs_().max() / max(wanted.max(), -wanted.min()))
            if not error <= _TOLERANCE[self.dtype] + _FP8_ROUNDING * (got.itemsize == 1):
                raise ArithmeticError(
                    f"{contender.name} ({contender.mode}) is wrong on {self.case}: "
                    f"off by {error:.2g} of the largest value"
                )

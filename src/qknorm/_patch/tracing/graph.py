"""What traced code does to the heads.

Their leading axes are free: each gets a small prime as its length, and has to come through every
operation whole. So what a trial shows at those lengths holds at any other.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..heads import Result
from .proxy import Call, Proxy, Unfusable, Value, example_of, mapped, value_of
from .script import Script
from .tensors import CASTS, covers, guard_layout, order_of, stand_in, writes

# None has a branch, a threshold or a gradient of its own, so that two formulas which agree on
# random values are the same.
_VIEWS = (
    "view reshape view_as reshape_as flatten unflatten unsqueeze transpose swapaxes permute "
    "movedim getitem chunk split unbind narrow contiguous view_as_complex view_as_real real imag "
    "rearrange"
)
_ARITHMETIC = (
    "add sub mul div truediv neg pow square sqrt rsqrt reciprocal addcmul sum mean var norm "
    "vector_norm rms_norm layer_norm cat concat stack flip roll complex clone empty_like "
    "zeros_like copy setitem iadd isub imul itruediv"
)
OTHER_SHAPE = "returns the heads in another shape, or as part of a larger tensor"
_AXIS_ARGUMENT = {"split": 2, "roll": 2, "narrow": 1}
_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41)
_LARGEST_TRIAL = 2**25
_VERY_LONG = 2**40


class AxisIsFixed(Unfusable):
    """It may work with the length of one axis held fixed."""

    def __init__(self) -> None:
        super().__init__("cuts or merges the axes of batch, tokens and heads")


class Graph:
    """Of one tensor of heads, which the tracer's script calls `name`.

    Attributes:
        free: The axis that each prime stands for.
        operands: The other tensors that met the heads, as the script has them and as they are here.
    """

    def __init__(self, tracer: Any, x: Tensor, name: str, fixed: int | None) -> None:
        self.tracer, self.name, self.lengths = tracer, name, x.shape
        self.script = Script()
        axes = [i for i in range(x.ndim - 1) if x.shape[i] > 1 and i - x.ndim != fixed]
        others = math.prod(size for i, size in enumerate(x.shape) if i not in axes)
        primes = [p for p in _PRIMES if others % p and p not in x.shape]
        self.free = dict(zip(primes, axes, strict=False))
        self.fixed = fixed if fixed is not None and x.shape[fixed] > 1 else None
        self.sizes = tracer.script.assign(f"{name}.shape")
        for i, size in enumerate(x.shape):
            tracer.script.guard(f"{self.sizes}[{i}] " + ("> 1" if i in axes else f"== {size}"))
        if not x.is_floating_point() or not x.ndim or not x.numel():
            raise Unfusable(f"gets a {x.dtype} tensor of {x.ndim} axes" if x.numel() else "")
        guard_layout(tracer.script, name, x)
        lengths = {axis: prime for prime, axis in self.free.items()}
        self.x = stand_in(x, [lengths.get(i, size) for i, size in enumerate(x.shape)], x.device)
        if self.x.numel() > _LARGEST_TRIAL:
            raise AxisIsFixed
        self.operands: dict[tuple[str, tuple[int, ...]], Proxy] = {}
        self.dtypes: set[torch.dtype] = set()
        self.keeps_input = False
        self.input = self._proxy(self.x, "x")

    def _proxy(self, example: Any, name: str, is_temporary: bool = False) -> Proxy:
        return Proxy(Value(self.tracer, example, name, Tensor, self, is_temporary))

    def length(self, size: int) -> str:
        """What a length here is in the script."""
        return f"{self.sizes}[{self.free[size]}]" if size in self.free else str(size)

    def shape(self, x: Tensor) -> tuple[Any, ...]:
        """As the traced code must see it."""
        wrap, free = self.tracer.wrap, self.free
        return tuple(
            wrap(self.lengths[free[n]], self.length(n), is_known=True) if n in free else n
            for n in x.shape
        )

    def apply(self, call: Call) -> Any:
        name = call.name.removesuffix("_")
        is_reinterpreted = name == "view" and type(call.args[-1]) is torch.dtype
        if name not in (*_VIEWS.split(), *_ARITHMETIC.split(), *CASTS) or is_reinterpreted:
            raise Unfusable(f"applies `{call.name}` to the heads")
        if call.kwargs.get("rounding_mode") is not None or call.kwargs.get("out") is not None:
            raise Unfusable(f"passes `{name}` a rounding mode or `out`")
        heads = [x for x in call.values() if x.graph is not None]
        if any(x.graph is not self for x in heads):
            raise Unfusable("combines queries with keys")
        first = heads[0]
        if writes(call) and not (example_of(call.args[0]) is first.example and first.is_temporary):
            raise Unfusable("writes in place to its input, or to what may be a view of it")
        has_operands = any(isinstance(x.example, Tensor) and not x.graph for x in call.values())
        partner = max((x.example for x in heads), key=Tensor.numel)
        call = self._with_free_lengths(call, first.example) if name in ("view", "reshape") else call
        call = call.converted(lambda x: self._argument(x, partner.shape))
        try:
            result = call.run()
        except (RuntimeError, IndexError):
            if has_operands and not name.endswith("norm"):
                raise
            raise AxisIsFixed from None
        self._check_cuts(call, first.example)
        if result is first.example and name in CASTS:
            return call.args[0]
        is_square = name in ("pow", "square") or (
            name == "mul" and len(heads) == 2 and heads[1] is first
        )
        if is_square and result.dtype == torch.float16:
            raise Unfusable("squares the heads in float16, which overflows from 256 on")
        if first.example is self.x and self.x.itemsize > 2:  # PyTorch may widen a narrower one
            self.keeps_input |= name.endswith(("pow", "square", "norm"))
        is_temporary = first.is_temporary or name in _ARITHMETIC.split()
        is_temporary |= name in CASTS and result.dtype != first.example.dtype
        variable = self._record(call, result)
        if isinstance(result, Tensor):
            return self._proxy(self._checked(result), variable, is_temporary)
        return result and tuple(
            self._proxy(self._checked(y), f"{variable}[{i}]", is_temporary)
            for i, y in enumerate(result)
        )

    def _record(self, call: Call, result: Any) -> str:
        """Without dtypes, so that a trial can run all of it in float64."""
        name, kwargs = call.name, {k: x for k, x in call.kwargs.items() if k != "dtype"}
        if name in CASTS:
            call, kwargs = Call("clone", None, call.args[:1], {}), {}
        elif name == "empty_like":  # what is left unwritten must show
            call, kwargs = Call(name, torch.full_like, (call.args[0], math.nan), {}), {}
        elif name == "rms_norm" and (*call.args, kwargs.get("eps"))[min(3, len(call.args))] is None:
            kwargs["eps"] = torch.finfo(torch.promote_types(result.dtype, torch.float32)).eps
            call = call._replace(args=call.args[:3])
        return self.script.run(self.script.call_text(call._replace(kwargs=kwargs)))

    def _checked(self, y: Tensor) -> Tensor:
        if sorted(size for size in y.shape if size in self.free) != list(self.free):
            raise AxisIsFixed
        if y.device != self.x.device or not (y.is_floating_point() or y.is_complex()):
            raise Unfusable(f"makes the heads {y.dtype}, on {y.device}")
        self.dtypes.add(y.dtype.to_real())
        return y

    def _check_cuts(self, call: Call, x: Tensor) -> None:
        """`x[:, :4096]` cuts nothing at a trial's lengths, and a roll may come full circle."""
        if call.name in _AXIS_ARGUMENT:
            axes = [*call.args[_AXIS_ARGUMENT[call.name] :], *map(call.kwargs.get, ("dim", "dims"))]
            if type(axis := next((n for n in axes if n is not None), None)) is not int or (
                x.shape[axis] in self.free
            ):
                raise AxisIsFixed
        elif call.name in ("getitem", "setitem"):
            for prime in self.free:
                long = x.new_empty(()).expand([_VERY_LONG if n == prime else n for n in x.shape])
                if _VERY_LONG not in long[mapped(example_of, call.args[1])].shape:
                    raise AxisIsFixed

    def _with_free_lengths(self, call: Call, x: Tensor) -> Call:
        """A length that is that of the free axis in its place must always be so."""
        sizes = [*call.args[1:], *call.kwargs.values()]
        sizes = list(sizes[0]) if hasattr(example_of(sizes[0]), "__len__") else sizes
        for i, (size, prime) in enumerate(zip(sizes, x.shape, strict=False)):
            if prime in self.free and example_of(size) == self.lengths[self.free[prime]]:
                script = self.tracer.script
                script.guard(f"{script.text(size)} == {self.length(prime)}")
                sizes[i] = self._proxy(prime, f"n{prime}")
        return call._replace(args=(call.args[0], tuple(sizes)), kwargs={})

    def _argument(self, proxy: Proxy, partner: Sequence[int]) -> Any:
        value = value_of(proxy)
        if value.graph is not None:
            return proxy
        if not isinstance(value.example, Tensor):
            return self.tracer.constant(proxy)
        if value.made_by is not None and self._is_absorbed(value.made_by, value.example):
            call = value.made_by.converted(lambda x: self._argument(x, partner))
            return self._proxy(y := call.run(), self._record(call, y))
        x, script = value.example, self.tracer.script
        if x.device != self.x.device or not (x.is_floating_point() or x.is_complex()):
            raise Unfusable(f"combines the heads with a {x.dtype} tensor on {x.device}")
        shape = list(x.shape)
        for i, prime in zip(range(-1, -x.ndim - 1, -1), partner[::-1], strict=False):
            if prime in self.free and shape[i] != 1:
                if shape[i] != self.lengths[self.free[prime]]:
                    raise ValueError(f"the heads do not go with a tensor of shape {tuple(shape)}")
                shape[i] = prime
        script.guard(f"{value.name}.shape == ({''.join(f'{self.length(n)}, ' for n in shape)})")
        guard_layout(script, value.name, x)
        operand = self._proxy(stand_in(x, shape, x.device), f"t{len(self.operands)}")
        return self.operands.setdefault((value.name, tuple(shape)), operand)

    def _is_absorbed(self, call: Call, y: Tensor) -> bool:
        """`1 + weight.float()` and `-sin` belong to the formula, and so need not be computed."""
        tensors = [x.example for x in call.values() if isinstance(x.example, Tensor)]
        if call.name not in ("neg", "add", *CASTS) or len(tensors) != 1:
            return False
        x = tensors[0]
        is_exact = call.name != "add" or covers(y.dtype, self.x.dtype)
        return (
            is_exact and x.is_floating_point() and x.device == y.device and covers(y.dtype, x.dtype)
        )

    def function(self, result: Any) -> tuple[Callable[..., Tensor], Result]:
        """It takes the heads, the operands and the free lengths."""
        if type(result) is not Proxy or value_of(result).graph is not self:
            raise Unfusable("returns something else than one tensor for each tensor of heads")
        y = example_of(result)
        if y.shape != self.x.shape or not y.permute(order_of(y)).is_contiguous() or y.is_complex():
            raise Unfusable(OTHER_SHAPE)
        for dtype in self.dtypes:
            if not (covers(dtype, self.x.dtype) or covers(dtype, y.dtype)):
                raise Unfusable(f"rounds {self.x.dtype} heads to {dtype} on the way")
        parameters = ["x", *[f"t{i}" for i in range(len(self.operands))]]
        parameters += [f"n{prime}" for prime in self.free]
        order = None if y.is_contiguous() else order_of(y)
        function = self.script.compiled(parameters, value_of(result).name)
        return function, Result(y.dtype, order, self.keeps_input)

    def random_inputs(self) -> list[Tensor]:
        """The heads and the operands of a trial."""
        generator, inputs = torch.Generator().manual_seed(0), []
        for x in (self.x, *map(example_of, self.operands.values())):
            dtype = torch.complex128 if x.is_complex() else torch.float64
            empty = torch.empty_permuted(x.shape, order_of(x), dtype=dtype)
            inputs.append(empty.normal_(generator=generator))
        return inputs

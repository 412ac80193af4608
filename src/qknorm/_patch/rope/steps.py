"""What rewritten attention code calls in place of its norms and its RoPE function.

Whichever of the two comes first returns a `Deferred`, and the second does both in one pass. Before
any code that might write to a tensor, what is deferred is settled: computed as the model would.

Each method takes the `place` in the source that it stands for, and the `live` variables: those
that may hold a `Deferred`, and will be read again.
"""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._frontends.torch.private import has_hooks, pre_hooks_of
from .. import hooks
from ..classes import STATE, runs_our_forward
from ..heads import Heads, Result, Rotation, run
from ..norms.module import norm_call
from ..report import warn_unfused
from ..tracing.cache import Site
from ..tracing.private import PLAIN_TENSORS
from ..tracing.proxy import call_with
from ..tracing.script import CONSTANTS
from ..tracing.tensors import covers
from .deferred import METHODS, MOVE_IT, Deferred, joined
from .rotation import recognise_rope

BY_HAND = "to fuse its RoPE, call qknorm.qk_norm in its code"
_REARRANGED = f"its RoPE takes the heads in an arrangement that its norm cannot share: {BY_HAND}"
_ROUNDED = f"its heads are rounded between the norm and RoPE: {MOVE_IT}"
_TRAINED = (
    "its RoPE tables need a gradient, which the kernels do not compute: freeze what makes them"
)
_REPLACED = "has had the forward of its class replaced: restore it to fuse its RoPE"
_UNUSED = Site()
# No operator or attribute of these runs code of the model's.
_NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
_CONTAINERS = (tuple, list, dict, set, range, torch.Size, nn.ModuleList, ModuleType)
_INERT = frozenset((*PLAIN_TENSORS, *_NUMBERS, *_CONTAINERS, *CONSTANTS))


class Steps:
    """Of one call of a layer. `reasons` says why each norm that had to run alone did."""

    compute = staticmethod(run)
    pre_hooks = staticmethod(hooks.run_pre_hooks)
    rope_waits = False

    def __init__(self, sites: dict[str, Site], warns: bool, writes_in_place: bool) -> None:
        self.sites, self.warns, self.writes_in_place = sites, warns, writes_in_place
        self.reasons: list[str] = []

    def own(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def unfused(self, reason: str) -> None:
        if reason and self.warns:
            warn_unfused("a layer's RoPE", reason)

    def finish(self, *values: Any) -> list[Any]:
        """After the last RoPE call."""
        return [_real(x) for x in values]

    def real(self, place: str, x: Any) -> Any:
        if type(x) is Deferred and x.is_pending():
            self.reasons.append(f"{place} needs the heads between the norm and RoPE: {MOVE_IT}")
        return _real(x)

    def settle(self, place: str, live: Sequence[Any]) -> None:
        for x in live:
            if type(x) is Deferred:
                if x.is_pending():
                    what = "runs between the norm and RoPE, and may change their inputs"
                    self.reasons.append(f"{place} {what}: {MOVE_IT}")
                x.evaluate(copies_input=True)

    def written(self, place: str, live: Sequence[Any], target: Any) -> Any:
        """A write to a deferred result reaches nothing but what was made from the same norm."""
        if type(target) is Deferred and target.is_pending():
            for x in live:
                if type(x) is Deferred and x.root() is target.root():
                    self.real(place, x)
        elif type(target) not in (int, float, bool, str, tuple):
            self.settle(place, live)
        return self.real(place, target)

    def operand(self, place: str, live: Sequence[Any], x: Any, is_tested: bool) -> Any:
        """Of an operator, a test or an unpacking, each of which calls a method of its class."""
        if type(x) not in _INERT and is_tested:
            self._unless_harmless(place, live, bool, (x,), ())
        elif type(x) not in _INERT:
            self.settle(place, live)
        return x

    def owner(self, place: str, live: Sequence[Any], x: Any, attribute: str) -> Any:
        if type(x) not in _INERT and hooks.computes_attribute(type(x), attribute):
            self._unless_harmless(place, live, getattr, (x, attribute), ())
        return x

    def callee(self, place: str, live: Sequence[Any], function: Any, owner: Any = None) -> Any:
        """`owner` is given for a method that, if it is a tensor's, writes to nothing."""
        if type(owner) in PLAIN_TENSORS or not _any_waits(live):
            return function
        if isinstance(function, nn.Module) and hooks.is_known_layer(function):
            return function
        return partial(self._call, place, live, function)

    def _call(self, place: str, live: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._unless_harmless(place, live, function, (*args, *kwargs.values()), tuple(kwargs))
        return self.own(function, *args, **kwargs)

    def _unless_harmless(self, place: str, live: Sequence[Any], *call: Any) -> None:
        if _any_waits(live) and self._site(place).look_up(_no_effect, *call, ()) is not True:
            self.settle(place, live)

    def _site(self, place: str) -> Site:
        if is_dynamo_compiling():
            return _UNUSED
        return self.sites.get(place) or self.sites.setdefault(place, Site())

    def _defer(self, heads: Heads, result: Result) -> Deferred:
        heads = heads.on_copy(result) if self.writes_in_place else heads
        like = heads.x if result.fits(heads.x) else result.empty(heads.x)
        return Deferred(self, like, (heads,), result)

    def _tell(self) -> None:
        if self.reasons:
            self.unfused(self.reasons[0])
            self.reasons.clear()

    def function(
        self, place: str, live: Any, function: Any, x: Any, /, *args: Any, **kw: Any
    ) -> Any:
        """For what is named like `torch.cat`, or like one of the methods of a `Deferred`."""
        if function is torch.cat and kw.keys() <= {"dim"}:
            y = joined(x, *args, **kw)
            if type(y) is not Deferred and any(type(part) is Deferred for part in x):
                self.reasons.append(f"{place} joins the heads to something else: {MOVE_IT}")
            return y
        for name in METHODS if type(x) is Deferred else ():
            if function is getattr(torch, name, None):
                return getattr(x, name)(*args, **kw)
        x = type(x)([self.real(place, y) for y in x]) if type(x) in (list, tuple) else x
        return self._call(place, live, function, self.real(place, x), *args, **kw)

    def norm(self, place: str, live: Sequence[Any], module: Any, x: Any) -> Any:
        site, reason, y = getattr(module, "__dict__", {}).get(STATE), None, None
        if site is not None:
            reason = hooks.why_must_be_called(module) if runs_our_forward(module) else _REPLACED
        if site is not None and reason is None:
            if type(x) is Deferred and x.rotation and x.is_pending() and not has_hooks(module):
                found = norm_call(site, module, x.like)
                if type(found) is not str:
                    heads = found[0].on(x.parts[0].x, found[0].head_axis)
                    if ys := self._fuse([x], [(heads,)], x.rotation, found[1], True):
                        return found[1].conformed(ys[0])
            x = self.real(place, x) if type(x) is Deferred else x
            x = self.pre_hooks(module, x) if pre_hooks_of(module) else x
            found = norm_call(site, module, x) if type(x) in PLAIN_TENSORS else "takes a subclass"
            if type(found) is str:
                reason, module = found, module.forward if has_hooks(module) else module
            else:
                y = self._defer(*found)
        if y is None:
            if reason:
                self.reasons.append(f"the norm in {place} {reason}")
            y = self._call(place, live, module, self.real(place, x))
        if self.rope_waits:
            self._tell()
        return y

    def rope(
        self, place: str, live: Any, count: int, function: Any, /, *args: Any, **kw: Any
    ) -> Any:
        """`count` is how many of its results go to a norm, in a layer with that order."""
        given, keywords = (*args, *kw.values()), tuple(kw)
        inputs, heads, likes, can_fuse = [], [], list(given), True
        for i, x in enumerate(given):
            if type(x) is Deferred:
                likes[i], can_fuse = x.like, can_fuse and not x.rotation and x.is_pending()
                inputs.append(x)
                heads.append(i)
        heads = heads or [i for i, x in enumerate(given) if type(x) in PLAIN_TENSORS][:count]
        if heads and can_fuse:
            call = function, tuple(likes), keywords, tuple(heads)
            found = self._site(place).look_up(recognise_rope, *call)
            if type(found) is str:
                self.reasons.append(found and f"the RoPE function in {place} {found}: {BY_HAND}")
            elif not found[1]:  # it makes tables, and took the heads for their shape alone
                return call_with(partial(self.own, function), likes, keywords)
            elif torch.is_grad_enabled() and any(
                t.requires_grad for x in found[1] for t in x[0][:2]
            ):
                self.reasons.insert(0, _TRAINED)
            elif (
                ys := self._after(inputs, found[1])
                if inputs
                else self._before([given[i] for i in heads], found[1])
            ):
                return ys[0] if found[0] is None else found[0](ys)
        self._tell()
        own = partial(self._call, f"{place} ", live, function)
        return call_with(own, [_real(x) for x in given], keywords)

    def _before(self, heads: Sequence[Tensor], found: Any) -> list[Any]:
        ys, self.rope_waits = [], True
        for x, (rotation, result) in zip(heads, found, strict=True):
            ys.append(self._defer(Heads(x, None, None, None, None), result))
            ys[-1].rotation = rotation
        return ys

    def _after(self, inputs: Sequence[Deferred], found: Any) -> list[Any]:
        (rotation, result), (k_rotation, k_result) = found[0], found[-1]
        parts = inputs[0].parts + inputs[-1].parts
        if (
            len(inputs) == len(parts) == 2
            and rotation.cos is k_rotation.cos
            and rotation.sin is k_rotation.sin
            and (result.dtype, rotation[2:5]) == (k_result.dtype, k_rotation[2:5])
            and parts[0].pairs_with(parts[1], parts[0].head_axis or rotation.head_axis)
        ):
            ys = self._fuse(inputs, [parts], rotation, result)
        else:
            ys = []
            for x, each in zip(inputs, found, strict=True):
                ys += self._fuse([x], [(heads,) for heads in x.parts], *each)
        if len(ys) < len(inputs):
            return []
        for i, x in enumerate(inputs):
            if x.channels is not None and x.base is not None:  # Phi joins the others on afterwards
                x.base.rotated = (x.channels.stop, ys[i]) if covers(ys[i].dtype, x.dtype) else None
                ys[i] = ys[i][..., x.channels]
            ys[i] = found[i][1].conformed(ys[i])
        return ys

    def _fuse(
        self, inputs: Any, calls: Any, rotation: Rotation, result: Result, after_rope: bool = False
    ) -> list[Tensor]:
        """Several calls are for the parts of one input. Empty if the op cannot do it."""
        for x in inputs:
            for dtype in (*x.casts, x.like.dtype):
                is_wide = dtype is result.dtype or covers(dtype, result.dtype)
                if not (is_wide or all(covers(dtype, h.x.dtype) for h in x.parts)):
                    self.reasons.append(_ROUNDED)
                    return []
            has_head_axis = rotation.blocks > 1 and any(h.head_axis for c in calls for h in c)
            if has_head_axis or (x.channels and (x.channels.start or rotation.blocks > 1)):
                self.reasons.append(_REARRANGED)
                return []
        if len(calls) == 1:
            return self.compute(calls[0], result, rotation, after_rope)
        ys, start, axis = [], 0, x.axis - (rotation.blocks > 1)
        for call in calls:
            length = call[0].x.shape[x.axis]
            cos, sin = [
                t.narrow(axis, start, length) if t.shape[axis] > 1 else t for t in rotation[:2]
            ]
            ys += self.compute(call, result, Rotation(cos, sin, *rotation[2:]))
            start += length
        return [torch.cat(ys, x.axis)]


def _real(x: Any) -> Any:
    return x.evaluate() if type(x) is Deferred else x


def _any_waits(live: Sequence[Any]) -> bool:
    for x in live:  # noqa: SIM110 (a generator is slower)
        if type(x) is Deferred and x.value is None:
            return True
    return False


def _no_effect(tracer: object, returned: object) -> str:
    """Whatever can be traced to its end has none."""
    return "True"

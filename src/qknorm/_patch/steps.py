"""What rewritten attention code calls in place of its norms and its RoPE function.

Whichever of the two comes first returns a `Deferred`, and the second does both in one pass.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from .._frontends.torch.private import pre_hooks_of
from . import deferred, hooks
from .classes import STATE
from .deferred import Deferred, defer, real
from .norms import heads_of
from .replica import Unfusable
from .rotation import RopeCall, Rotation


class UnfusedWarning(RuntimeWarning):
    """A call took a path that the probe did not see. Its RoPE is the model's own."""


def warn_unfused(reason: str) -> None:
    message = f"qknorm left a layer's RoPE to the model's own code, since {reason}"
    warnings.warn(message, UnfusedWarning, stacklevel=1)


class Verified(NamedTuple):
    """The probe has seen this callee, with arguments of this signature, do this rotation."""

    callee: Any
    signature: tuple[Any, ...]
    rotation: Rotation


class _Rotated(Deferred):
    """One result of a RoPE call that waits for its norm."""

    def __init__(self, call: RopeCall, index: int, own: Deferred) -> None:
        is_one = len(call.heads) == 1
        super().__init__((), lambda: own.evaluate() if is_one else own.evaluate()[index])
        self.call, self.x = call, call.heads[index]


class Steps:
    def __init__(self, verified: Sequence[Verified]) -> None:
        self.verified = list(verified)
        self.is_retired = False  # a call that `unpatch` overtakes has nothing to warn of
        self.processor_class: Any = None
        self.processor_call: Any = None  # the rewritten `__call__` of that class

    def processor(self, processor: Any) -> Any:
        is_probed = type(processor) is self.processor_class
        return partial(self.processor_call, processor) if is_probed else processor

    def real(self, x: Any) -> Any:
        return real(x)

    def cat(self, /, *args: Any, **kwargs: Any) -> Any:
        return deferred.cat(*args, **kwargs)

    def norm(self, module: Any, x: Any) -> Any:
        plan: Any = getattr(module, "__dict__", {}).get(STATE)
        can_defer = plan is not None and hooks.why_must_be_called(module) is None
        if isinstance(x, Deferred):
            if isinstance(x, _Rotated) and x.is_pending():
                try:
                    is_unseen = can_defer and not pre_hooks_of(module)
                    if not is_unseen or (heads := heads_of(plan, module, x.x)) is None:
                        raise Unfusable(_NOT_DEFERRED)
                    return self._fused(x.call, [defer(heads)], after_rope=True)[0]
                except Unfusable as reason:
                    self.unfused(reason.args[0])
            x = x.evaluate()
        if not can_defer:
            return module(x)
        if pre_hooks_of(module):
            x = hooks.run_pre_hooks(module, x)
        heads = heads_of(plan, module, x)
        return module.forward(x) if heads is None else defer(heads)

    def rope(self, label: str | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = [x for x in args if isinstance(x, Deferred)]
        try:
            if not inputs or not all(len(x.parts) > 0 and x.is_pending() for x in inputs):
                raise Unfusable(_NOT_DEFERRED)
            results = self._fused(RopeCall(label, function, inputs, args, kwargs), inputs)
            return results[0] if len(results) == 1 else tuple(results)
        except Unfusable as reason:
            self.unfused(reason.args[0])
        return function(*[real(x) for x in args], **kwargs)

    def rope_before_norm(
        self, count: int, label: str | None, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        heads = [x for x in args if isinstance(x, Tensor)][:count]
        if len(heads) < count:
            return function(*args, **kwargs)
        call = RopeCall(label, function, heads, args, kwargs)
        own = Deferred((), lambda: function(*args, **kwargs))
        results = [_Rotated(call, index, own) for index in range(count)]
        return results[0] if count == 1 else tuple(results)

    def _fused(
        self, call: RopeCall, inputs: Sequence[Deferred], after_rope: bool = False
    ) -> list[Tensor]:
        rotation = self.rotation_of(call)
        if rotation is None:
            raise Unfusable(
                "its RoPE function, or the form of its tables, is not one that was probed"
            )
        try:
            return rotation.apply(inputs, call.tables, after_rope)
        except (ValueError, TypeError) as error:
            raise Unfusable(f"its heads, weights and tables do not go together: {error}") from error

    def rotation_of(self, call: RopeCall) -> Rotation | None:
        for callee, signature, rotation in self.verified:
            is_same = callee == call.callee if isinstance(callee, str) else callee is call.callee
            if is_same and signature == call.signature and rotation.fits(call.heads, call.tables):
                return rotation
        return None

    def unfused(self, reason: str) -> None:
        if not (is_compiling() or self.is_retired):
            warn_unfused(reason)


_NOT_DEFERRED = (
    "a hook or its own code must see its heads between the norm and RoPE: "
    "to fuse its RoPE, move that before the norm or after RoPE"
)

"""Signs of attention that cannot be measured, so that none is left out in silence."""

import inspect
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from torch import Tensor, nn

from .modules import callers, running_module
from .observer import Observer

_REASON = "it makes no attention call that can be seen: add a call of qknorm.torch.observe"
_ATTENTION_CLASS = re.compile(r"(attention|attn)(\d+d?)?$", re.IGNORECASE)
_KERNELS = re.compile("(flash|varlen)_attn|(flex|dot_product|memory_efficient)_attention")
_PRODUCTS = frozenset({"matmul", "__matmul__", "bmm", "baddbmm", "einsum"})


@lru_cache(1024)
def named_as_attention(cls: type) -> bool:
    """By its own name, or by that of a kernel in its `forward`, since compiled calls are hidden."""
    forward = inspect.unwrap(inspect.getattr_static(cls, "forward"))
    if forward is inspect.unwrap(nn.MultiheadAttention.forward):
        return False  # it is always seen, and a hook would take its layer off the fused path
    code = getattr(forward, "__code__", None)
    used = " ".join(code.co_names + code.co_freevars) if code else ""
    return bool(_ATTENTION_CLASS.search(cls.__name__) or _KERNELS.search(used))


class Unseen:
    """A module has attention if its name says so, or if it runs product, softmax, product."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._named: dict[nn.Module, None] = {}  # in the order that they ran
        self._multiplied: nn.Module | None = None
        self._weighted: nn.Module | None = None

    def before_named(self, module: nn.Module, _: object) -> None:
        if self._observer.is_active():
            self._named[module] = None

    def check_script(self, module: nn.Module) -> None:
        with suppress(AttributeError, RuntimeError):  # a container has no code
            name, code = str(module.original_name), str(module.code)
            if _ATTENTION_CLASS.search(name) or _KERNELS.search(code):
                self._observer.leave_out(module, "it runs as TorchScript")

    def after_operation(self, name: str, args: tuple[Any, ...]) -> None:
        if name == "softmax" and args and isinstance(args[0], Tensor) and args[0].ndim >= 3:
            module = next((m for m in callers(nn.Module) if not isinstance(m, nn.Softmax)), None)
            self._weighted = module if module is self._multiplied else None
        elif name in _PRODUCTS:
            module = running_module()
            if module is self._weighted:
                self._flag(module)
            is_projection = any(isinstance(x, nn.Parameter) for x in args)
            self._multiplied, self._weighted = None if is_projection else module, None
        elif "attention" in name or "attn" in name:  # a kernel's own operator
            self._flag(running_module())

    def _flag(self, module: nn.Module | None) -> None:
        if module is not None and module in self._observer.names:
            self._observer.leave_out(module, _REASON)

    def reasons(self, norms: Iterable[nn.Module]) -> dict[str, str]:
        """By name. A module that is only named as attention is answered for by those inside it."""
        observer = self._observer
        answered = {child for module in observer.seen for child in module.children()}
        for norm in norms:  # attention follows each `QKNorm`
            if norm not in answered:
                self._flag(norm)
        accounted = observer.seen | observer.left_out.keys()
        for module in self._named:
            inside = (m for m in module.modules() if m is not module)
            if not any(m in accounted or m in self._named for m in inside):
                observer.leave_out(module, _REASON)
        left_out = observer.left_out.items()
        return {observer.names[m]: reason for m, reason in left_out if m not in observer.seen}

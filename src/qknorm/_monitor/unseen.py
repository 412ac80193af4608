"""Signs of attention that cannot be measured, so that none is left out in silence."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from torch import Tensor, nn

from .modules import callers, running_module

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

    def __init__(self) -> None:
        self.seen: set[nn.Module] = set()
        self.named: dict[nn.Module, None] = {}  # as attention, in the order that they ran
        self.norms: dict[nn.Module, None] = {}  # attention follows each `QKNorm`
        self._left_out: dict[Any, str] = {}
        self._multiplied: nn.Module | None = None
        self._weighted: nn.Module | None = None

    def leave_out(self, module: nn.Module | None, reason: str = _REASON) -> None:
        """It counts only if the module's attention is not seen in another way."""
        self._left_out.setdefault(module, reason)

    def check_script(self, module: nn.Module) -> None:
        with suppress(AttributeError, RuntimeError):  # a container has no code
            name, code = str(module.original_name), str(module.code)
            if _ATTENTION_CLASS.search(name) or _KERNELS.search(code):
                self.leave_out(module, "it runs as TorchScript")

    def after_operation(self, name: str, args: tuple[Any, ...]) -> None:
        if name == "softmax" and args and isinstance(args[0], Tensor) and args[0].ndim >= 3:
            module = next((m for m in callers(nn.Module) if not isinstance(m, nn.Softmax)), None)
            self._weighted = module if module is self._multiplied else None
        elif name in _PRODUCTS:
            module = running_module()
            if module is self._weighted:
                self.leave_out(module)
            is_projection = any(isinstance(x, nn.Parameter) for x in args)
            self._multiplied, self._weighted = None if is_projection else module, None
        elif "attention" in name or "attn" in name:  # a kernel's own operator
            self.leave_out(running_module())

    def reasons(self) -> Iterator[tuple[nn.Module, str]]:
        """A module that is only named as attention is answered for by those inside it."""
        answered = {child for module in self.seen for child in module.children()}
        for norm in (norm for norm in self.norms if norm not in answered):
            self.leave_out(norm)
        accounted = self.seen | self._left_out.keys() | self.named.keys()
        for module in self.named:
            if accounted.isdisjoint(m for m in module.modules() if m is not module):
                self.leave_out(module)
        return ((module, why) for module, why in self._left_out.items() if module not in self.seen)

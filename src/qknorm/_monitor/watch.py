"""Watching one forward pass. Nothing here is in place during the others."""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, multi_head_attention_forward

from .._frontends.torch.private import disable_current_modes
from ..torch._core import Core
from ..torch._layers import Attention
from ..torch._norms import QKNorm
from ..torch._observe import listeners
from . import transformers_layers
from .call import AttentionCall
from .compiled import FLEX, FLEX_CALL
from .flash_attention import OPERATORS, Flash
from .flex_attention import Flex
from .fused_layers import RUN_TWICE, may_fuse
from .modules import running_module
from .observer import Observer
from .padding import is_cross_attention
from .qknorm_layers import LatestNorms, before_core
from .ranks import is_dtensor, local_part, shard_of_dtensors
from .tally import Tally
from .torch_attention import Projections, Sdpa, multi_head_call
from .unseen import Unseen, named_as_attention

_PYTORCHS = ("scaled_dot_product_attention", "multi_head_attention_forward")
_ATTENTION = {*_PYTORCHS, *OPERATORS, FLEX_CALL, "observe"}
_MULTI_HEAD = inspect.signature(multi_head_attention_forward)
_registering = threading.Lock()  # PyTorch numbers its hooks with a counter that has no lock


@contextmanager
def watching(names: dict[nn.Module, str], called: nn.Module) -> Iterator[Tally]:
    """The tally is complete once the context has ended."""
    watch = _Watch(names)
    with ExitStack() as stack:
        keep = stack.enter_context
        with _registering:
            for module in names:
                if isinstance(module, Attention):
                    keep(module.core.register_forward_pre_hook(partial(before_core, watch, module)))
                elif isinstance(module, QKNorm):
                    keep(module.register_forward_hook(watch.norms.after_norm))
                elif isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    watch.unseen.check_script(module)
                elif named_as_attention(cast(type, type(module))):
                    keep(module.register_forward_pre_hook(watch.unseen.before_named))
                    if module is called:  # too late for the hook
                        watch.unseen.before_named(module, None)
        if any(map(may_fuse, names)):
            keep(RUN_TWICE.used_by(watch))
        keep(transformers_layers.watching(watch))
        keep(FLEX.used_by(watch))
        keep(watch)
        listeners.append(watch.after)
        stack.callback(listeners.remove, watch.after)
        yield watch.tally
    watch.tally.left_out |= watch.unseen.reasons(watch.norms.called)


class _Watch(Observer):
    """Sees each function of PyTorch's that this thread calls, after it has run untouched."""

    def __init__(self, names: dict[nn.Module, str]) -> None:
        super().__init__(names)
        self.norms, self.unseen, self._projections = LatestNorms(self), Unseen(self), Projections()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self.after(getattr(func, "__name__", "").partition(".")[0], kwargs, args, func, result)
        return result

    def after(
        self, name: str, kwargs: Any, args: Any = (), func: Any = None, result: Any = None
    ) -> None:
        if not self.is_active():
            return
        try:
            if func is linear and args:
                self._projections.after_linear(args[0], result)
                self.norms.after_linear()
            elif name not in _ATTENTION:
                if not self.norms.waiting:  # or else a norm accounts for the attention
                    self.unseen.after_operation(name, args)
            elif (module := running_module()) in self.names and not isinstance(module, Core):
                with disable_current_modes():
                    self._after_attention(module, name, func, args, kwargs)
        except Exception as error:
            if (module := running_module()) is not None and module in self.names:
                self.fail(module, error)

    def _after_attention(
        self, module: nn.Module, name: str, func: Any, args: Any, given: Any
    ) -> None:
        if func is multi_head_attention_forward:
            (bound := _MULTI_HEAD.bind(*args, **given)).apply_defaults()
            given = bound.arguments
            call = partial(multi_head_call, given)
            self.measure(module, call, given["query"], given["value"], shard=0)
        elif name == FLEX_CALL:
            self._measure(module, given["query"], [Flex(given)])
        elif name in OPERATORS:
            self._measure(module, (flash := Flash(func, args, given)).query, [flash])
        elif not is_dtensor((sdpa := Sdpa(*args, **given)).query):
            self._measure(module, sdpa.query, sdpa.sequences())
        elif (shard := shard_of_dtensors(sdpa.query, sdpa.key, sdpa.attn_mask)) is None:
            self.seen.update(each.norm for each in self.norms.take(sdpa.query))
            self.leave_out(module, "its ranks hold only parts of a head's logits")
        else:
            self._measure(module, sdpa.query, [Sdpa(*map(local_part, sdpa))], shard)

    def _measure(
        self,
        module: nn.Module,
        query: Tensor,
        parts: Iterable[Sdpa | Flex | Flash],
        shard: int | None = None,
    ) -> None:
        """With what the operations before the call have shown of it."""
        normed = self.norms.take(query)
        is_cross = is_cross_attention(self.names[module], module)
        has_heads = bool(normed) and len(normed[0].shape) == 3
        scales = {each.norm.config.query_scale for each in normed}
        scale_in_q = scales.pop() if len(scales) == 1 else 1.0
        if normed:
            self.seen.update((module, *(each.norm for each in normed)))

        def describe(part: Sdpa | Flex | Flash) -> AttentionCall:
            looks_like_self = normed or self._projections.made(part.query, part.key, part.value)
            is_self = False if is_cross else bool(looks_like_self) or None
            return replace(part.call(is_self, has_heads), scale_in_q=scale_in_q)

        named = normed[0].norm if len(normed) == 1 else module
        for part in parts:
            self.measure(named, partial(describe, part), part.query, part.value, shard)

"""Watching one forward pass. Nothing here is in place during the others."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.nn.functional import linear, multi_head_attention_forward, scaled_dot_product_attention

from ..torch._core import Core
from ..torch._layers import Attention
from ..torch._norms import QKNorm
from . import transformers_layers
from .fused_layers import RUN_TWICE, may_fuse
from .modes import WatchingMode
from .modules import running_module
from .observer import Observer
from .padding import is_cross_attention
from .qknorm_layers import LatestNorms, before_core
from .ranks import is_dtensor, local_part, shard_of_dtensors
from .tally import Tally
from .torch_attention import Projections, Sdpa, multi_head_call
from .unseen import Unseen, named_as_attention

_MULTI_HEAD = inspect.signature(multi_head_attention_forward)
_registering = threading.Lock()  # PyTorch numbers its hooks with a counter that has no lock


@contextmanager
def watching(names: dict[nn.Module, str]) -> Iterator[Tally]:
    """The tally is complete once the context has ended."""
    observer = Observer(names)
    norms, unseen = LatestNorms(observer), Unseen(observer)
    with ExitStack() as stack:
        keep = stack.enter_context
        with _registering:
            for module in names:
                if isinstance(module, Attention):
                    hook = partial(before_core, observer, module)
                    keep(module.core.register_forward_pre_hook(hook))
                elif isinstance(module, QKNorm):
                    keep(module.register_forward_hook(norms.after_norm))
                elif isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    unseen.check_script(module)
                elif named_as_attention(cast(type, type(module))):
                    keep(module.register_forward_pre_hook(unseen.before_named))
        if any(map(may_fuse, names)):
            keep(RUN_TWICE)
        keep(transformers_layers.watching(observer))
        keep(_Operations(observer, norms, unseen))
        yield observer.tally
    norms.measure_by_config()
    observer.tally.left_out = unseen.reasons()


class _Operations(WatchingMode):
    """Sees each function of PyTorch's that this thread calls, after it has run untouched."""

    def __init__(self, observer: Observer, norms: LatestNorms, unseen: Unseen) -> None:
        super().__init__()
        self._observer, self._norms, self._unseen = observer, norms, unseen
        self._projections = Projections()

    def __exit__(self, *error: Any) -> None:
        if self._observer.in_its_thread():
            super().__exit__(*error)
        else:  # the monitor was left during this pass, and no thread reaches another's modes
            self._observer.stop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling() or not self._observer.is_active():
            return result
        if func is linear and args:
            self._projections.after_linear(args[0], result)
        elif func is scaled_dot_product_attention:
            self._after_sdpa(Sdpa(*args, **kwargs))
        elif func is multi_head_attention_forward:
            self._after_multi_head(_MULTI_HEAD.bind(*args, **kwargs))
        elif not self._norms.waiting:  # or else a norm accounts for the attention
            self._unseen.after_operation(getattr(func, "__name__", ""), args)
        return result

    def _after_sdpa(self, sdpa: Sdpa) -> None:
        observer, module = self._observer, running_module()
        if module is None or module not in observer.names or isinstance(module, Core):
            return
        normed, shard = self._norms.take(sdpa.query), None
        if is_dtensor(sdpa.query):
            if (shard := shard_of_dtensors(sdpa.query, sdpa.key, sdpa.attn_mask)) is None:
                observer.leave_out(module, "its ranks hold only parts of a head's logits")
                return
            sdpa = Sdpa(*map(local_part, sdpa))
        is_cross = is_cross_attention(observer.names[module], module)
        has_heads, scale_in_q = False, 1.0
        if normed:
            observer.seen.update((module, *(each.norm for each in normed)))
            has_heads = normed[0].q.ndim == 3
            if len(scales := {each.norm.config.query_scale for each in normed}) == 1:
                (scale_in_q,) = scales
            module = normed[0].norm if len(normed) == 1 else module
        for part in sdpa.sequences():
            looks_like_self = bool(normed) or self._projections.made(part)
            is_self = False if is_cross else looks_like_self or None
            call = partial(part.call, has_heads, is_self, scale_in_q)
            observer.measure(module, call, part.query, part.value, shard)

    def _after_multi_head(self, bound: inspect.BoundArguments) -> None:
        module = running_module()
        if module is not None and module in self._observer.names:
            bound.apply_defaults()
            given = bound.arguments
            call = partial(multi_head_call, given)
            self._observer.measure(module, call, given["query"], given["value"], shard=0)

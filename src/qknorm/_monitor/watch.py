"""Watching one forward pass. Nothing here is in place during the others."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .._frontends.torch.private import FakeTensor, disable_current_modes, is_transformed
from ..torch._core import Core
from ..torch._layers import Attention
from ..torch._norms import QKNorm
from ..torch._observe import this_thread
from . import flash_attention, flex_attention, transformers_layers
from .call import AttentionCall, Given
from .clues import Clues
from .compiled import FLEX
from .fused_layers import RUN_TWICE, may_fuse
from .intercept import unwatched
from .measure import measure
from .modules import running_module
from .padding import is_cross_attention
from .ranks import is_dtensor, local_part, shard_by_weights, shard_of_dtensors
from .tally import Tally
from .torch_attention import ORDER, core_call, multi_head_call, sdpa_call, sequences
from .unseen import Unseen, named_as_attention

# What reads each call. A layer knows all about its own, while a kernel's needs clues.
_LAYERS = {
    "multi_head_attention_forward": multi_head_call,
    "qknorm's layer": core_call,
    "transformers' layer": transformers_layers.call,
}
_READERS: dict[str, Callable[[Given], AttentionCall]] = _LAYERS | {
    **dict.fromkeys(("scaled_dot_product_attention", "observe"), sdpa_call),
    **dict.fromkeys(flash_attention.OPERATORS, flash_attention.call),
    "FlexAttention": flex_attention.call,
}
_registering = threading.Lock()  # PyTorch numbers its hooks with a counter that has no lock


@contextmanager
def watching(names: dict[nn.Module, str], called: nn.Module) -> Iterator[Tally]:
    """The tally is complete once the context has ended."""
    watch = _Watch(names)
    with ExitStack() as stack:
        keep = stack.enter_context
        keep(watch)
        with _registering:
            for module in names:
                if isinstance(module, Attention):
                    keep(module.core.register_forward_pre_hook(partial(watch.before_core, module)))
                elif isinstance(module, QKNorm):
                    keep(module.register_forward_hook(watch.after_norm))
                elif isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    watch.unseen.check_script(module)
                elif named_as_attention(cast(type, type(module))):
                    keep(module.register_forward_pre_hook(watch.before_named))
                    if module is called:  # too late for the hook
                        watch.before_named(module)
        for change in (transformers_layers.LOOK_UP, FLEX, *[RUN_TWICE] * any(map(may_fuse, names))):
            keep(change.used_by(watch))
        yield watch.tally
    watch.tally.left_out |= {names[m]: why for m, why in watch.unseen.reasons() if m in names}


class _Watch(TorchFunctionMode):
    """Hears of each function of PyTorch's that this thread calls, after it has run untouched."""

    def __init__(self, names: dict[nn.Module, str]) -> None:
        super().__init__()
        self.names, self.tally, self.unseen, self._clues = names, Tally(), Unseen(), Clues()
        self._thread, self._listeners = threading.get_ident(), this_thread.listeners
        self._listeners.append(self.hear)

    def __exit__(self, *error: object) -> None:
        self._listeners.remove(self.hear)
        if threading.get_ident() == self._thread:  # another thread cannot pop this mode
            super().__exit__(*error)

    def _is_active(self) -> bool:
        return not torch.compiler.is_compiling() and self.hear in this_thread.listeners

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if self._is_active():
            self.hear(getattr(func, "__name__", "").partition(".")[0], kwargs, args, func, result)
        return result

    def before_named(self, module: nn.Module, *_: object) -> None:
        if self._is_active():
            self.unseen.named[module] = None

    def after_norm(self, norm: nn.Module, _: object, output: Any) -> None:
        if self._is_active():
            self._clues.after_norm(norm, output[0])
            self.unseen.norms[norm] = None

    def before_core(self, layer: Attention, core: nn.Module, args: Any) -> None:
        """With a soft-cap the core calls no kernel, and with a window it cuts q into bands."""
        if self._is_active():
            self.unseen.seen.add(core)
            given = {"layer": layer, "scale_in_q": layer.config.query_scale}
            self.hear("qknorm's layer", given, args)

    def hear(self, name: str, given: Given, args: Any = (), op: Any = None, y: Any = None) -> None:
        module: Any = None if op else given.get("layer")
        try:
            if op is nn.functional.linear and args:
                self._clues.after_linear(args[0], y)
            elif module and "unreadable" in given:  # unless it goes on to a function that is seen
                self.unseen.leave_out(module, given["unreadable"])
            elif name not in _READERS:
                if not self._clues.norms:  # or else a norm accounts for the attention
                    self.unseen.after_operation(name, args)
            elif (module := module or running_module()) in self.names:
                if isinstance(module, Core):  # which was measured whole
                    return
                # Selective checkpointing replays saved products, and must not be handed ours.
                with unwatched(), disable_current_modes(), torch.no_grad():
                    if name in flash_attention.OPERATORS:
                        given = flash_attention.arguments(op, args, given)
                    given = dict(zip(ORDER.get(name, ()), args, strict=False), **given)
                    given["is_cross"] = is_cross_attention(self.names[module], module)
                    if name not in _LAYERS:
                        given |= self._clues.take(given)
                        named = given["norms"][0] if len(given["norms"]) == 1 else module
                        self.unseen.seen |= {module, *given["norms"]} - {named}
                        module = named
                    self._measure(module, _READERS[name], given)
        except Exception as error:
            if (module := module or running_module()) in self.names:
                said = f"{type(error).__name__}: {error}".partition("\n")[0]
                self.tally.left_out[self.names[module]] = f"measuring it raised {said:.200}"
                self.unseen.seen.add(module)

    def _measure(self, module: nn.Module, read: Any, given: Given) -> None:
        q, v, shard = given["query"], given["value"], None
        if q.is_meta or isinstance(q, FakeTensor) or is_transformed():
            self.unseen.leave_out(module, "it runs on meta or fake tensors, or under torch.func")
            return
        if read is sdpa_call and is_dtensor(q):
            if (shard := shard_of_dtensors(q, given["key"], given.get("attn_mask"))) is None:
                self.unseen.leave_out(module, "its ranks hold only parts of a head's logits")
                return
            given = {key: local_part(x) for key, x in given.items()}
        self.unseen.seen.add(module)
        for call in map(read, sequences(given)):
            if shard is None:
                shard = shard_by_weights(call.q.shape[1], q.size(-1), v.size(-1))
            with torch.autocast(q.device.type, enabled=False):
                self.tally.add(self.names[module], shard, measure(call, given.get("scale_in_q", 1)))

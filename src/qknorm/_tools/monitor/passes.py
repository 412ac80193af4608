"""The monitor itself: it counts a model's forward passes, and watches some of them."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from ..._frontends.torch import private
from ..._frontends.torch.private import current_graph_task_id
from ..._util.values import flag, type_name
from ...torch import Attention, QKNorm
from . import qknorm_layers, transformers_layers
from .log import Log
from .records import Record, as_scalars
from .tally import Tally


class _Hook:
    """Does nothing in a copy or a pickle of the model, in compiled code, or in a recomputation."""

    def __init__(self, action: Callable[[nn.Module], None] | None = None) -> None:
        self._action = action

    def __call__(self, module: nn.Module, *_: object) -> None:
        if torch.compiler.is_compiling() or self._action is None:
            return
        if current_graph_task_id() == -1:  # no backward pass is under way
            self._action(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Monitor:
    """Made by `qknorm.monitor`.

    Attributes:
        records: One for each measured step, oldest first. It may be cleared.
        step: The number that the next forward pass gets. Set it when a run resumes.
    """

    def __init__(
        self, model: nn.Module, every: int, threshold: float | None, log: Path | None
    ) -> None:
        self._names = _names_in(model)
        self._has_transformers = any(map(transformers_layers.can_watch, self._names))
        if not self._has_transformers and not any(
            isinstance(m, (Attention, QKNorm)) for m in self._names
        ):
            raise ValueError(
                f"model is a {type_name(model)}, which has no attention that can be watched: "
                "expected qknorm.torch layers, or a transformers model whose layers call "
                "AttentionInterface.get_interface"
            )
        self._model, self._every, self._threshold, self._path = model, every, threshold, log
        self.records: list[Record] = []
        self.step = 0
        self._log: Log | None = None
        self._latest: Record | None = None
        self._outermost: nn.Module | None = None
        self._tally: Tally | None = None
        self._entered = self._called = False
        self._hooks, self._pass_hooks = ExitStack(), ExitStack()
        self._warned_notes: set[str] = set()
        self._warned_layers: set[tuple[str, bool]] = set()

    def scalars(self, *, per_head: bool = False) -> dict[str, float]:
        """The last step as a flat dict, which is empty if that step was not measured."""
        flag("per_head", per_head)
        return {} if self._latest is None else as_scalars(self._latest, per_head)

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError("this monitor is already running")
        if self._path is not None:
            self._log = Log(self._path)
            self._hooks.callback(self._log.close)
        self._entered, keep = True, self._hooks.enter_context
        # A wrapper's `generate` calls the transformers model inside it, and not the wrapper.
        for root in (m for m in self._names if m is self._model or transformers_layers.is_model(m)):
            keep(root.register_forward_pre_hook(_Hook(self._begin)))
            keep(root.register_forward_hook(_Hook(self._finish)))
            keep(root.register_forward_hook(_Hook(self._leave), always_call=True))
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._entered = False
        with self._hooks:
            self._leave(self._outermost)
        if error is None and not self._called:
            _warn(
                "no forward pass was seen: call model(...) and not model.forward(...), and if "
                "the model is compiled, monitor what torch.compile returned"
            )

    def _begin(self, root: nn.Module) -> None:
        self._leave(root)  # Ctrl-C ends a pass without a hook
        if self._outermost is not None:
            return
        self._outermost, self._latest, self._called = root, None, True
        if self.step % self._every:
            return
        self._tally = Tally()
        if any(map(_is_compiled, self._names)):  # compiled code would not call the hooks
            self._pass_hooks.enter_context(torch.compiler.set_stance("force_eager"))
        self._pass_hooks.enter_context(qknorm_layers.watching(self._names, self._tally))
        if self._has_transformers:
            self._pass_hooks.enter_context(transformers_layers.watching(self._names, self._tally))

    def _leave(self, root: nn.Module | None) -> None:
        if root is self._outermost:
            self._outermost = self._tally = None
            self._pass_hooks.close()

    def _finish(self, root: nn.Module) -> None:
        if root is not self._outermost:
            return
        step, tally = self.step, self._tally
        self.step += 1
        self._leave(root)
        if tally is None:
            return
        if tally.layers:
            self._latest = Record(step, {name: t.heads() for name, t in tally.layers.items()})
            self.records.append(self._latest)
            if self._log is not None:
                self._log.append(self._latest)
            self._warn_past_threshold(self._latest)
        elif not tally.notes:
            tally.notes.add("a forward pass had no attention that could be measured")
        for note in sorted(tally.notes - self._warned_notes):
            self._warned_notes.add(note)
            _warn(note)

    def _warn_past_threshold(self, record: Record) -> None:
        """A layer is reported once for passing the threshold, and once for not being finite."""
        if self._threshold is None:
            return
        over = {}
        for name, heads in record.layers.items():
            largest = heads.max_logit.max()
            kind = name, bool(np.isfinite(largest))
            if not largest <= self._threshold and kind not in self._warned_layers:
                self._warned_layers.add(kind)
                over[name] = largest
        if over:
            name = list(over)[np.argmax(list(over.values()))]
            head = record.layers[name].max_logit.argmax()
            _warn(
                f"at step {record.step}, head {head} of {name} has an attention logit of "
                f"{over[name]:,.6g}; the threshold is {self._threshold:,g}"
                + (f" ({len(over)} layers passed it in this step)" if len(over) > 1 else "")
            )


def _warn(message: str) -> None:
    warnings.warn(f"qknorm.monitor: {message}", RuntimeWarning, stacklevel=2)


def _is_compiled(module: nn.Module) -> bool:
    return private.is_compiled_in_place(module) or private.has_compiled_forward(module)


def _names_in(model: object) -> dict[nn.Module, str]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type_name(model)}")
    if isinstance(model, (nn.ModuleList, nn.ModuleDict)) and "forward" not in vars(type(model)):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be the module that each step calls"
        )
    private.check_module_fields()
    if private.is_compiled_in_place(model):
        raise ValueError(
            "model was compiled in place, where its passes cannot be counted: "
            "monitor the result of torch.compile(model) instead"
        )
    return {
        module: name.replace("_orig_mod.", "") or type(module).__name__
        for name, module in model.named_modules()
    }

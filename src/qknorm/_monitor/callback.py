"""The monitor as a callback of transformers' `Trainer`."""

import os
from contextlib import ExitStack
from typing import Any

from torch import distributed, nn
from transformers.trainer_callback import CallbackHandler, TrainerCallback

from .._util.values import count, optional_path
from . import THRESHOLD, checked_threshold
from .modules import callers
from .steps import Monitor


class MonitorCallback(TrainerCallback):  # type: ignore[misc]
    """Adds the figures of `qknorm.monitor` to a `Trainer`'s logs, at its own step numbers.

    They cover a step's micro-batches on all ranks.

    Args:
        every: Measure, and log, the steps whose number is a multiple of this. By default it is the
            trainer's `logging_steps`.
        threshold, log: As in `qknorm.monitor`.
    """

    _monitor: Monitor

    def __init__(
        self,
        *,
        every: int | None = None,
        threshold: float | None = THRESHOLD,
        log: str | os.PathLike[str] | None = None,
    ) -> None:
        self._every = None if every is None else count("every", every)
        self._threshold, self._path = checked_threshold(threshold), optional_path("log", log)
        self._run = ExitStack()
        self._unlogged: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, *_: Any, model: nn.Module, **__: Any) -> None:
        self.on_train_end()  # a run that raised had no end
        group = distributed.group.WORLD if distributed.is_available() else None  # None if alone
        every = self._every or max(1, int(state.logging_steps))
        self._monitor = Monitor(model, every, self._threshold, self._path, group)
        self._run.enter_context(self._monitor)
        # The trainer puts the callbacks that report, as to TensorBoard, before its user's. They
        # would be done with the logs before this one could add to them.
        if (handler := next(callers(CallbackHandler), None)) is not None:
            handler.callbacks = sorted(handler.callbacks, key=lambda each: each is not self)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._monitor.step = state.global_step + 1  # the trainer counts a step once it is done
        if args.torch_compile and self._monitor.is_measured(self._monitor.step):
            self._monitor.run_eagerly()  # callbacks get the model inside the compiled one

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._monitor.end_step()
        self._monitor.records.clear()
        self._unlogged = self._monitor.scalars()
        if self._unlogged:
            control.should_log = True

    def on_log(self, args: Any, state: Any, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if self._unlogged:
            logs.update(self._unlogged)
            state.log_history[-1].update(self._unlogged)  # a copy, which checkpoints keep
            self._unlogged = {}

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._unlogged = {}
        self._run.close()

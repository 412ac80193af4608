"""The monitor itself: what a step is, and what becomes of one that was measured."""

import bisect
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

import torch
from torch import nn
from torch.optim import Optimizer

from .._util.values import flag, type_name
from . import ranks
from .alarms import Alarms, warn
from .log import Log
from .modules import check_model, is_compiled, is_training, names_in
from .passes import Around, following
from .records import Record, as_scalars
from .shared import Shared
from .tally import Tally
from .watch import watching

EAGER = Shared(lambda: torch.compiler.set_stance("force_eager"))  # compiled code cannot be watched
_NO_PASS = (
    "call model(...) and not model.forward(...), and if the model is compiled, monitor what "
    "torch.compile returned"
)


class Monitor(ABC):
    """Made by `qknorm.monitor`.

    Attributes:
        records: One for each measured step, oldest first. It may be cleared.
        step: The number of the next step. Set it when a run resumes.
    """

    def __init__(
        self,
        model: nn.Module,
        every: int,
        threshold: float | None,
        log: Path | None,
        group: "ranks.Group | None",
    ) -> None:
        check_model(model)
        ranks.check_group(group)
        self.records: list[Record] = []
        self.step = 0
        self._model, self._every, self._group = model, every, group
        self._path = log if ranks.is_first(group) else None
        self._log: Log | None = None
        self._latest: Record | None = None
        self._alarms = Alarms(threshold)
        self._entered = self._stepped = False
        self._lock = threading.RLock()
        self._hooks, self._until_backward_ends = ExitStack(), ExitStack()

    def scalars(self, *, per_head: bool = False) -> dict[str, float]:
        """The last step as a flat dict, which is empty if that step was not measured."""
        flag("per_head", per_head)
        latest = self._latest
        return {} if latest is None else as_scalars(latest, per_head)

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError("this monitor is already running")
        if self._path is not None:
            self._log = Log(self._path)
            self._hooks.callback(self._log.close)
        self._entered = True
        self._hooks.callback(self._until_backward_ends.close)
        self._hooks.enter_context(following(self._model, self._around_pass))
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._entered = False
        self._hooks.close()
        if error is None and not self._stepped:
            warn(self._why_no_step())

    @abstractmethod
    def _around_pass(self, root: nn.Module) -> Around: ...

    @abstractmethod
    def _why_no_step(self) -> str: ...

    def is_measured(self, step: int) -> bool:
        return step % self._every == 0

    @contextmanager
    def _measuring(self, root: nn.Module) -> Iterator[Tally]:
        names = names_in(self._model)
        compiled = set(filter(is_compiled, names))
        if compiled - {root} and torch.is_grad_enabled():
            # Checkpointing must repeat a compiled block the way that it ran at first.
            with self._lock:
                self._until_backward_ends.enter_context(EAGER)
        with ExitStack() as stack:
            if compiled:
                stack.enter_context(EAGER)
            yield stack.enter_context(watching(names))

    def _record(self, step: int, tally: Tally, first_place: int) -> None:
        """The records from `first_place` on are of steps that ran alongside this one."""
        tally = ranks.gathered(tally, self._group)
        record = Record(int(step), tally.layers())
        with self._lock:
            if record.layers:
                self._latest = record
                first_place = min(first_place, len(self.records))
                bisect.insort(self.records, record, first_place, key=lambda each: each.step)
                if self._log is not None:
                    self._log.append(record)
            self._alarms.after_step(record, tally)


class CallMonitor(Monitor):
    """Each call of the model is a step."""

    def _around_pass(self, root: nn.Module) -> Around:
        with self._lock:
            step, place = self.step, len(self.records)
            self.step, self._latest, self._stepped = step + 1, None, True
            self._until_backward_ends.close()
        try:
            if not self.is_measured(step):
                yield
                return
            with self._measuring(root) as tally:
                yield
        except GeneratorExit:  # a pass that fails is no step
            with self._lock:
                if self.step == step + 1:
                    self.step = step
            raise
        self._record(step, tally, place)

    def _why_no_step(self) -> str:
        return f"no forward pass was seen: {_NO_PASS}"


class TrainingMonitor(Monitor):
    """A step is made of the passes in training mode up to `end_step`."""

    _tally: Tally | None = None  # of the passes so far

    def _around_pass(self, root: nn.Module) -> Around:
        if not (self.is_measured(self.step) and is_training(root)):
            yield
            return
        with self._measuring(root) as tally:
            yield
        with self._lock:
            self._tally = tally if self._tally is None else self._tally.merge(tally)

    def end_step(self) -> None:
        with self._lock:
            step, tally = self.step, self._tally
            self.step, self._tally, self._latest, self._stepped = step + 1, None, None, True
            self._until_backward_ends.close()
        if not self.is_measured(step):
            return
        if tally is None:
            tally = Tally()
            tally.notes.add(
                f"a step had no forward pass in training mode: after model.train(), {_NO_PASS}"
            )
        self._record(step, tally, len(self.records))

    def _why_no_step(self) -> str:
        return "the optimizer took no step, so nothing was recorded"


class OptimizerMonitor(TrainingMonitor):
    """A step ends with the optimizer's."""

    def __init__(
        self,
        model: nn.Module,
        every: int,
        threshold: float | None,
        log: Path | None,
        group: "ranks.Group | None",
        optimizer: Optimizer,
    ) -> None:
        super().__init__(model, every, threshold, log, group)
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner  # the wrappers of accelerate and Lightning run no hooks themselves
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer or None, but got {type_name(optimizer)}"
            )
        self._optimizer, self._stepping = optimizer, False

    def __enter__(self) -> Self:
        super().__enter__()
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        self._hooks.enter_context(self._optimizer.register_step_pre_hook(before))
        self._hooks.enter_context(self._optimizer.register_step_post_hook(after))
        return self

    def _before_step(self, *_: object) -> None:
        self._stepping = True

    def _after_step(self, *_: object) -> None:
        """The hooks run twice where one optimizer's `step` calls that of its base class."""
        if self._stepping:
            self._stepping = False
            self.end_step()

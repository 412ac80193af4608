"""The monitor itself: what a step is, and what becomes of one that was measured."""

import threading
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from .._frontends.torch.private import disable_current_modes
from .._util.values import flag
from . import log as logs
from .alarms import Alarms, warn
from .compiled import EAGER
from .modules import Around, check_model, following, is_compiled, is_training, names_in
from .ranks import PATIENCE, Ranks
from .records import Record, as_scalars
from .tally import Tally
from .watch import watching

_NO_PASS = (
    "call model(...) and not model.forward(...), and if the model is compiled, monitor what "
    "torch.compile returned"
)
_NO_TRAINING = f"after model.train(), {_NO_PASS}"


class Monitor:
    """Made by `qknorm.monitor`. A step is made of the passes in training mode up to `end_step`.

    Attributes:
        records: One for each measured step, oldest first. It may be cleared.
    """

    _why_no_step = "the optimizer took no step, so nothing was recorded"

    def __init__(
        self, model: nn.Module, every: int, threshold: float | None, log: Path | None, group: object
    ) -> None:
        check_model(model)
        self.records: list[Record] = []
        self._model, self._every, self._ranks, self._step = model, every, Ranks(group), 0
        self._path = log if self._ranks.is_first else None
        self._log: Any = None
        self._latest: Record | None = None
        self._tally: Tally | None = None  # of this step's passes so far
        self._under_way: list[Tally | None] = []  # of passes that are steps by themselves
        self._alarms = Alarms(threshold)
        self._entered = self._stepped = False
        self._lock = threading.RLock()
        self._hooks, self._until_step_ends = ExitStack(), ExitStack()

    @property
    def step(self) -> int:
        """The number of the next step. Set it when a run resumes, or when it skips a batch."""
        return self._step

    @step.setter
    def step(self, number: int) -> None:
        if number != self._step:
            self._latest = None
            if self._tally is not None:
                self.end_step()
        self._step = number

    def scalars(self, *, per_head: bool = False) -> dict[str, float]:
        """The last step as a flat dict, which is empty if that step was not measured."""
        per_head, latest = flag("per_head", per_head), self._latest
        return {} if latest is None else as_scalars(latest, per_head)

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError("this monitor is already running")
        self._log = self._path and self._hooks.enter_context(logs.opened(self._path))
        self._entered = True
        self._hooks.callback(self._until_step_ends.close)
        self._hooks.enter_context(following(self._model, self._around_pass))
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._entered = False
        self._hooks.close()
        if error is None and not self._stepped:
            warn(self._why_no_step)

    def _around_pass(self, root: nn.Module, called: nn.Module) -> Around:
        tally = None
        if self.is_measured(self._step) and is_training(called):
            with self._lock:
                tally = self._tally = self._tally or Tally()
        return self._measuring(root, called, tally)

    def end_step(self) -> None:
        with self._lock:
            step, tally, self._tally = self._step, self._tally, None
            self._next_step()
        if self.is_measured(step):
            tally = tally or Tally(f"a step had no forward pass in training mode: {_NO_TRAINING}")
            self._record(step, tally)

    def is_measured(self, step: int) -> bool:
        return step % self._every == 0

    def run_eagerly(self) -> None:
        """Until this step ends."""
        with self._lock:
            self._until_step_ends.enter_context(EAGER.used_by(self))

    def _next_step(self) -> None:
        self._step, self._latest, self._stepped = self._step + 1, None, True
        self._until_step_ends.close()

    def _measuring(self, root: nn.Module, called: nn.Module, into: Tally | None) -> Around:
        """A pass that fails adds nothing to the tally."""
        if into is None:
            yield
            return
        names = names_in(self._model)
        if called is not root:
            names = dict(zip(called.modules(), map(names.__getitem__, root.modules()), strict=True))
        self._ranks.look_for_join(names)
        compiled = set(filter(is_compiled, names))
        if compiled - {root} and torch.is_grad_enabled():
            self.run_eagerly()  # checkpointing must repeat a block the way that it ran at first
        with EAGER.used_by(self) if compiled else nullcontext(), watching(names, called) as tally:
            yield
        with self._lock:
            into.merge(tally)

    def _record(self, step: int, tally: Tally) -> None:
        with disable_current_modes():  # selective checkpointing may be around the whole model
            tally = self._ranks.gathered(tally.fetch())
        record = Record(int(step), tally.layers())
        with self._lock:
            if record.layers:
                self._latest = record
                self.records.append(record)
                try:
                    if self._log:
                        logs.append(self._log, record)
                except OSError as error:
                    tally.notes.add(f"the log {self._path} is losing lines: {error.strerror}")
            self._alarms.after_step(record, tally)


class CallMonitor(Monitor):
    """Each call of the model is a step."""

    _why_no_step = f"no forward pass was seen: {_NO_PASS}"
    _only_training = False

    def _around_pass(self, root: nn.Module, called: nn.Module) -> Around:
        if called is not root and self._under_way:  # a replica's share of that call
            return self._measuring(root, called, self._under_way[-1])
        if not self._is_step(called):
            return self._measuring(root, called, None)
        return self._whole_step(root, called)

    def _whole_step(self, root: nn.Module, called: nn.Module) -> Around:
        with self._lock:
            step, place = self._step, len(self.records)
            self._next_step()
        under_way = self._under_way if called is root else []
        under_way.append(tally := Tally() if self.is_measured(step) else None)
        try:
            yield from self._measuring(root, called, tally)
        except GeneratorExit:  # a pass that fails is no step
            with self._lock:
                self._step = step if self._step == step + 1 else self._step
            raise
        finally:
            under_way.remove(tally)
        if tally is not None:
            self._record(step, tally)
            with self._lock:  # other threads' steps may have overtaken this one
                self.records[place:] = sorted(self.records[place:], key=lambda each: each.step)

    def _is_step(self, called: nn.Module) -> bool:
        """One rank may validate alone, so a group that has begun to train counts only training."""
        if self._ranks.group is None:
            return True
        if is_training(called) and torch.is_grad_enabled():
            self._only_training = True
            return True
        asks = not self._only_training and (self.is_measured(self._step) or not self._stepped)
        if asks and not self._ranks.all_come():
            self._only_training = True
            warn(
                f"not all ranks of the group called the model within {PATIENCE.seconds} seconds, "
                "as with validation on one rank, so from here on only calls that train are steps"
            )
        return not self._only_training

"""The monitor's warnings. Each is given once."""

import warnings

import numpy as np

from .records import Record
from .tally import Tally

_MOST_NAMES = 12


def warn(message: str) -> None:
    warnings.warn(f"qknorm.monitor: {message}", RuntimeWarning, stacklevel=2)


class Alarms:
    def __init__(self, threshold: float | None) -> None:
        self._threshold = threshold
        self._notes: set[str] = set()
        self._left_out: set[str] = set()
        self._past_threshold: set[tuple[str, bool]] = set()

    def after_step(self, record: Record, tally: Tally) -> None:
        self._check_logits(record)
        self._name_what_is_left_out(tally.left_out)
        notes = tally.notes
        if not (record.layers or tally.left_out or notes):
            notes = {"a step had no attention that could be measured, so it has no record"}
        for note in sorted(notes - self._notes):
            self._notes.add(note)
            warn(note)

    def _name_what_is_left_out(self, reasons: dict[str, str]) -> None:
        by_reason: dict[str, list[str]] = {}
        for name, reason in reasons.items():
            if name not in self._left_out:
                self._left_out.add(name)
                by_reason.setdefault(reason, []).append(name)
        for reason, names in by_reason.items():
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            listed = ", ".join(names[:_MOST_NAMES]) + more
            warn(f"the attention of {listed} is left out, since {reason}")

    def _check_logits(self, record: Record) -> None:
        """A layer is reported once for passing the threshold, and once for not being finite."""
        if self._threshold is None:
            return
        over = {}
        for name, heads in record.layers.items():
            largest = heads.max_logit.max()
            kind = name, bool(np.isfinite(largest))
            if not largest <= self._threshold and kind not in self._past_threshold:
                self._past_threshold.add(kind)
                over[name] = largest
        if over:
            name = list(over)[np.argmax(list(over.values()))]
            head = record.layers[name].max_logit.argmax()
            warn(
                f"at step {record.step}, head {head} of {name} has an attention logit of "
                f"{over[name]:,.6g}; the threshold is {self._threshold:,g}"
                + (f" ({len(over)} layers passed it in this step)" if len(over) > 1 else "")
            )

"""The monitor's warnings. Each is given once."""

import textwrap
import warnings

import numpy as np

from .records import Record
from .tally import Tally


def warn(message: str) -> None:
    warnings.warn(f"qknorm.monitor: {message}", RuntimeWarning, stacklevel=2)


class Alarms:
    def __init__(self, threshold: float | None) -> None:
        self._threshold = threshold
        self._said: set[object] = set()

    def _is_new(self, *event: object) -> bool:
        is_new = event not in self._said
        self._said.add(event)
        return is_new

    def after_step(self, record: Record, tally: Tally) -> None:
        if self._threshold is not None:
            self._check_logits(record, self._threshold)
        by_reason: dict[str, list[str]] = {}
        for name in filter(self._is_new, tally.left_out):
            by_reason.setdefault(tally.left_out[name], []).append(name)
        for reason, names in by_reason.items():
            listed = textwrap.shorten(", ".join(names), 400, placeholder=f" ({len(names)} in all)")
            warn(f"the attention of {listed} is left out, since {reason}")
        if not (record.layers or tally.left_out or tally.notes):
            tally.notes.add("a step had no attention that could be measured, so it has no record")
        for note in filter(self._is_new, sorted(tally.notes)):
            warn(note)

    def _check_logits(self, record: Record, threshold: float) -> None:
        """A layer is reported once for passing the threshold, and once for not being finite."""
        over = {}
        for name, heads in record.layers.items():
            largest = heads.max_logit.max()
            if not largest <= threshold and self._is_new(name, bool(np.isfinite(largest))):
                over[name] = largest
        if over:
            name = list(over)[np.argmax(list(over.values()))]
            head = record.layers[name].max_logit.argmax()
            warn(
                f"at step {record.step}, head {head} of {name} has an attention logit of "
                f"{over[name]:,.6g}; the threshold is {threshold:,g}"
                + (f" ({len(over)} layers passed it in this step)" if len(over) > 1 else "")
            )

"""The result of an inspection, as objects, as a table and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ..._spec.layer_keys import UnknownSettingError
from ..._spec.settings import Array
from . import findings
from .bounds import scale_and_bound
from .checkpoint import Checkpoint, errors_naming
from .compare_settings import setting_differences
from .compare_weights import weight_differences
from .findings import Finding, by_message

FORMAT = {"format": "qknorm-inspect", "version": 1}


@dataclass(frozen=True)
class Layer:
    """The ranges are the least and greatest finite multipliers. What is not known is `None`."""

    index: int
    q_range: tuple[float, float] | None
    k_range: tuple[float, float] | None
    query_scale: float | None
    bound: float | None


@dataclass(frozen=True)
class Inspection:
    """
    Attributes:
        weight_offset: What is added to a stored weight to give its multiplier. If it is `None`,
            it is not known, and the layers' ranges are those of the stored weights.
        notes: What could not be worked out or was left out, and why.
        against: The report on the second checkpoint, if there is one.
        not_compared: The settings, such as `"eps"`, that one of the two does not give.
    """

    source: str
    family: str | None
    weight_offset: float | None
    layers: tuple[Layer, ...]
    warnings: tuple[Finding, ...]
    notes: tuple[Finding, ...]
    against: "Inspection | None" = None
    differences: tuple[Finding, ...] = ()
    not_compared: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON holds it."""
        return FORMAT | json.loads(json.dumps(asdict(self)))

    def __str__(self) -> str:
        return "\n".join(lines(self))


def report_on(checkpoint: Checkpoint, other: Checkpoint | None = None) -> Inspection:
    layers, unknown = [], []
    with errors_naming(checkpoint.source), np.errstate(all="ignore"):
        for index in checkpoint.layers:
            scale = bound = None
            try:
                scale, bound = scale_and_bound(checkpoint, index)
            except UnknownSettingError as reason:
                unknown.append(("no_bound", f"the bound is unknown, since {reason}", index))
            q, k = (_range(checkpoint.multiplier(index, side)) for side in "qk")
            layers.append(Layer(index, q, k, scale, bound))
        warnings = by_message(findings.warnings(checkpoint))
    notes = [*by_message(unknown), *(Finding(*note, ()) for note in checkpoint.notes)]
    if not layers:
        notes += [Finding("no_weights", "no QK-norm weights were found, so no bound is known", ())]
    name, offset = checkpoint.model.name, checkpoint.offset
    report = Inspection(checkpoint.source, name, offset, tuple(layers), warnings, tuple(notes))
    if not other:
        return report
    against = report_on(other)
    with np.errstate(all="ignore"):
        weights = list(weight_differences(checkpoint, other))
        settings, not_compared = setting_differences(checkpoint, other)
    differences = by_message([*weights, *settings])
    return replace(report, against=against, differences=differences, not_compared=not_compared)


def lines(report: Inspection) -> Iterator[str]:
    offset = report.weight_offset
    title = f"{report.source}: {report.family or 'an unknown family'}"
    if report.layers:
        formula = f"{offset:g} + weight" if offset else "the weight"
        yield f"{title}, whose multiplier is {'unknown' if offset is None else formula}"
        yield from _table(report)
    else:
        yield title
    yield from (f"Warning: {warning}" for warning in report.warnings)
    yield from (f"Note: {note}" for note in report.notes)
    if report.against:
        yield from ("", *lines(report.against), "")
        yield from (f"Difference: {difference}" for difference in report.differences)
        if not report.differences:
            yield "The two checkpoints agree, to within rounding."
        if report.not_compared:
            settings = ", ".join(report.not_compared)
            yield f"Not compared, since it cannot be read from one of the files: {settings}"


def _table(report: Inspection) -> Iterator[str]:
    def span(ends: tuple[float, float] | None) -> str:
        return "-" if ends is None else f"{ends[0]:.3f} to {ends[1]:.3f}"

    what = "weight" if report.weight_offset is None else "multiplier"
    rows = [("layer", f"q {what}", f"k {what}", "query scale", "logit bound")]
    for layer in report.layers:
        scale = "unknown" if layer.query_scale is None else f"{layer.query_scale:.4g}"
        # Rounded up, so that the printed figure is a bound too.
        bound = "unknown" if layer.bound is None else f"{np.ceil(layer.bound * 10) / 10:,.1f}"
        rows.append((str(layer.index), span(layer.q_range), span(layer.k_range), scale, bound))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "   ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))


def _range(multiplier: Array | None) -> tuple[float, float] | None:
    finite = () if multiplier is None else multiplier[np.isfinite(multiplier)]
    return (float(np.min(finite)), float(np.max(finite))) if len(finite) else None

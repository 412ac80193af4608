"""What the monitor records, also as JSON and as a flat dict."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FORMAT = {"format": "qknorm-monitor", "version": 1}


class Heads(NamedTuple):
    """One layer in one step. Each array has an entry for every query head."""

    max_logit: NDArray[np.float64]
    entropy: NDArray[np.float64]
    q_rms: NDArray[np.float64]
    k_rms: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Record:
    """One measured step. `layers` maps module names to figures, in the order that they ran."""

    step: int
    layers: dict[str, Heads]


def finite_or_none(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return value if math.isfinite(value) else None


def as_json(record: Record) -> dict[str, Any]:
    def listed(values: NDArray[np.float64]) -> list[float | None]:
        return [finite_or_none(float(f"{value:.7g}")) for value in values]

    layers = {
        name: {figure: listed(values) for figure, values in heads._asdict().items()}
        for name, heads in record.layers.items()
    }
    return FORMAT | {"step": record.step, "layers": layers}


def as_scalars(record: Record, per_head: bool) -> dict[str, float]:
    scalars = {}
    for figure in Heads._fields:
        # Trouble shows as one head with a large logit and a low entropy, which a mean would hide.
        extreme = np.min if figure == "entropy" else np.max
        layers = {name: getattr(heads, figure) for name, heads in record.layers.items()}
        scalars[f"qknorm/{figure}"] = float(extreme(np.concatenate(list(layers.values()))))
        for name, values in layers.items():
            key = f"qknorm/{figure}/{name}"
            scalars[key] = float(extreme(values))
            if per_head:
                scalars |= {f"{key}/{head}": float(value) for head, value in enumerate(values)}
    return scalars

"""Testing someone's port of the query/key stage, and naming what it gets wrong."""

from dataclasses import replace
from typing import Any

from ..._spec.settings import LayerConfig
from .frameworks import Port, call_port
from .probe import NEAR_CONTEXT, Probe, make_probe
from .result import CheckResult
from .search import diagnose

__all__ = ["check"]


def check(
    fn: Port,
    config: LayerConfig,
    *,
    framework: str = "numpy",
    dtype: Any = "float32",
    scaled: bool = True,
) -> CheckResult:
    """Call a port, and say whether it computes the layer's norm, RoPE and query scale.

    Positions reach 131,071, or 32,767 for a layer of the two smallest presets. A port that raises
    is called once more, with positions up to 32,071, or with one axis of them.

    Args:
        fn: `fn(q, k, q_weight, k_weight, positions) -> (q, k)`. `q` and `k` are
            `[B, T, heads, head_dim]`, and `positions` is `[B, T]`, or `[axes, B, T]` for a `Rope`
            with axes. The weights are as a checkpoint holds them, or `None` without a norm.
        config: The layer that the port should compute.
        framework: Whose arrays `fn` takes: `"numpy"`, `"torch"` or `"jax"`.
        dtype: Of `q`, `k` and the weights, as a name or as the framework's dtype.
        scaled: `False` for a port that leaves the query scale to its attention call.

    Returns:
        A result with `ok`, `faults` and `notes`. Print it to read what is wrong and how to mend it.
    """
    return check_on(make_probe(config, dtype, scaled), fn, framework)


def check_on(probe: Probe, fn: Port, framework: str) -> CheckResult:
    """A port for text alone, or whose table of angles ends early, is not wrong: it fails to run."""
    positions, errors = probe.arrays["positions"], []
    tries = {"": positions}
    if positions.ndim == 3:
        tries["only for text, as [B, T]"] = positions[0]
    if positions.max() >= NEAR_CONTEXT:
        for limit, tried in list(tries.items()):
            near = f"{limit}, only up to {NEAR_CONTEXT - 1:,}".lstrip(", ")
            tries[near] = tried.clip(0, NEAR_CONTEXT - 1)
    for limit, tried in tries.items():
        easier = replace(probe, arrays=probe.arrays | {"positions": tried})
        try:
            outputs = call_port(fn, easier, framework)
        except Exception as error:
            errors.append(error)
            continue
        notes = [
            f"Positions were checked {limit}. With positions up to {positions.max():,}"
            f"{f' on {len(positions)} axes' * (positions.ndim == 3)}, the port raised "
            f"{error.__cause__ or error!r:.200}."
            for error in errors[:1]
        ]
        return replace(diagnose(easier, *outputs), notes=tuple(notes))
    raise errors[-1]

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
    is called once more, with positions up to 32,071.

    Args:
        fn: `fn(q, k, q_weight, k_weight, positions) -> (q, k)`. `q` and `k` are
            `[B, T, heads, head_dim]`, and `positions` is `[B, T]`. The weights are as a checkpoint
            holds them, or `None` if the layer has no norm.
        config: The layer that the port should compute.
        framework: The kind of array that `fn` takes: `"numpy"`, `"torch"` or `"jax"`.
        dtype: Of `q`, `k` and the weights, as a name or as the framework's dtype.
        scaled: `False` for a port that leaves the query scale to its attention call.

    Returns:
        A result with `ok`, `faults` and `notes`. Print it to read what is wrong and how to mend it.
    """
    return check_on(make_probe(config, dtype, scaled), fn, framework)


def check_on(probe: Probe, fn: Port, framework: str) -> CheckResult:
    """A port whose table of angles ends early is not wrong: it says so by raising."""
    furthest = int(probe.arrays["positions"].max())
    try:
        outputs = call_port(fn, probe, framework)
    except Exception as error:
        if furthest < NEAR_CONTEXT:
            raise
        note = (
            f"Positions were checked only up to {NEAR_CONTEXT - 1:,}. With positions up to "
            f"{furthest:,}, the port raised {error.__cause__ or error!r:.200}."
        )
    else:
        return diagnose(probe, *outputs)
    near = make_probe(probe.config, probe.dtype, probe.scaled, NEAR_CONTEXT)
    return replace(diagnose(near, *call_port(fn, near, framework)), notes=(note,))

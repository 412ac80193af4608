"""The largest logit that a layer's QK-norm allows."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..._spec.description import Description
from ..._spec.layer_keys import UnknownSettingError
from ..._spec.settings import Array
from .checkpoint import Checkpoint


def scale_and_bound(checkpoint: Checkpoint, index: int) -> tuple[float, float]:
    """Raises `UnknownSettingError` if the checkpoint does not determine them."""
    stage = Description(checkpoint.model, index)
    norm, sides = stage.norm, ((index, "q"), (stage.key_layer, "k"))
    if stage.extra_step and not stage.extra_step.startswith("clip"):
        raise UnknownSettingError(f"{stage.extra_step}, which scales the logits")
    q, k = (checkpoint.multiplier(*side) for side in sides)
    q_bias, k_bias = (checkpoint.multiplier(layer, f"{side} bias") for layer, side in sides)
    given = [x for x in (q, k, q_bias, k_bias) if x is not None]
    if norm is None or q is None or k is None or not all(np.isfinite(x).all() for x in given):
        raise UnknownSettingError("a weight is missing or not finite")
    if norm.extent == "head" and stage.family.weights != "for each head":
        stage.layer = replace(stage.layer, values={**stage.layer.values, "head_dim": len(q)})
    d, scale = stage.layer.head_dim, stage.query_scale
    if len(k) % d or len(q) % len(k):
        raise UnknownSettingError(
            f"weights of {len(q)} and {len(k)} channels do not fit heads of {d}"
        )

    def by_head(x: Array, share: Callable[[Array, Array], Array]) -> Array:
        x = np.abs(x, dtype=float).reshape(len(k) // d, -1, d)  # [kv heads, group, d]
        return x if norm.after_rope else _rotated(stage, x, share)

    # A normalised vector of n channels is at most sqrt(n) long. By Cauchy-Schwarz the logit is
    # largest when the query and the key put all of that length into the same pair of channels.
    mq, mk = (
        by_head(x, np.maximum) * math.sqrt(d if norm.extent == "head" else len(x)) for x in (q, k)
    )
    bq, bk = (
        0 if x is None else by_head(x, lambda a, b: np.hypot(a, b) / math.sqrt(2))
        for x in (q_bias, k_bias)
    )
    biases = np.linalg.norm(mq * bk, axis=-1) + np.linalg.norm(mk * bq, axis=-1)
    biases += np.sum(bq * bk + np.zeros(d), -1)
    return scale, abs(scale) * float(((mq * mk).max(-1) + biases).max())


def _rotated(stage: Description, x: Array, share: Callable[[Array, Array], Array]) -> Array:
    """RoPE can rotate either channel of a pair onto the other, so both get their `share`."""
    if (rope := stage.rope()) is None:
        return x.max(-1, keepdims=True) + 0 * x if stage.layer.get("takes_any_table") else x
    pairs = len(frequencies := stage.frequencies(rope))
    i = np.flatnonzero(frequencies)
    first, second = (2 * i, 2 * i + 1) if rope.interleaved else (i, i + pairs)
    x[..., first] = x[..., second] = share(x[..., first], x[..., second])
    x[..., : 2 * pairs] *= rope.magnitude
    return x

"""The largest logit that a layer's QK-norm allows."""

import math

import numpy as np

from ..._layers.architecture import UnknownSettingError, frequencies_of
from ..._spec.settings import Array, Rope
from .checkpoint import Checkpoint


def scale_and_bound(checkpoint: Checkpoint, layer: int) -> tuple[float, float]:
    """Raises `UnknownSettingError` if the checkpoint does not determine them."""
    architecture = checkpoint.architecture
    family, key_layer = architecture.known_family(), architecture.key_layer(layer)
    if key_layer is None:
        raise UnknownSettingError("the settings do not say which layer's keys are reused")
    q, k = checkpoint.multiplier(layer, "q"), checkpoint.multiplier(key_layer, "k")
    if q is None or k is None or not (np.isfinite(q).all() and np.isfinite(k).all()):
        raise UnknownSettingError("a weight is missing or not finite")
    d = len(q) if family.extent == "head" else architecture.head_dim()
    if len(k) % d or len(q) % len(k):
        raise UnknownSettingError(
            f"weights of {len(q)} and {len(k)} channels do not fit heads of {d}"
        )
    rope = architecture.rope(architecture.layer_type(layer), d)
    scale = architecture.query_scale(d)

    # A normalised vector of n channels is at most sqrt(n) long. By Cauchy-Schwarz the logit is
    # largest when the query and the key put all of that length into the same pair of channels.
    q_gain = _gains(q.reshape(len(k) // d, -1, d), rope)  # [kv heads, group, d]
    k_gain = _gains(k.reshape(-1, 1, d), rope)
    return scale, scale * math.sqrt(len(q) * len(k)) * float((q_gain * k_gain).max())


def _gains(multiplier: Array, rope: Rope | None) -> Array:
    """RoPE can turn either channel of a pair onto the other, so both get the larger gain."""
    gains = np.abs(multiplier.astype(np.float64))
    frequencies = frequencies_of(rope, gains.shape[-1])
    first = np.flatnonzero(frequencies)
    second = first + len(frequencies)
    gains[..., first] = gains[..., second] = np.maximum(gains[..., first], gains[..., second])
    gains[..., : 2 * len(frequencies)] *= rope.magnitude if rope else 1
    return gains

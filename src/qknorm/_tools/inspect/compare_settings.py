"""How the descriptions of two checkpoints' layers differ."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._spec.description import Description, describe
from ..._spec.layer_keys import GLOBAL
from .checkpoint import Checkpoint
from .findings import LayerFinding

_ROUNDING = 1e-4  # GGUF holds settings in float32, and its converter computes in it


def _norm(stage: Description) -> str:
    if (norm := stage.norm) is None:
        return "none"
    return f"{norm.kind} over the {norm.extent} {'after' if norm.after_rope else 'before'} RoPE"


def _of_rope(read: Callable[[Any], object]) -> Callable[[Description], object]:
    return lambda stage: stage.family and (rope := stage.rope()) and read(rope)


# Each setting of a description: how to read it, and how to say two. None is a setting of no RoPE.
_SETTINGS: dict[str, tuple[Callable[[Description], Any], str]] = {
    "heads": (lambda x: x.heads, "there are {} and {} query heads"),
    "kv_heads": (lambda x: x.kv_heads, "there are {} and {} key heads"),
    "head_dim": (lambda x: x.layer.head_dim, "a head has {} and {} channels"),
    "key_layer": (lambda x: x.key_layer, "the keys are those of layers {} and {}"),
    "norm": (_norm, "the norm is {}, and {}"),
    "eps": (lambda x: x.eps, "the norm's eps (rms_norm_eps) is {:.6g} and {:.6g}"),
    "query_scale": (lambda x: x.query_scale, "the query scales are {:.4g} and {:.4g}"),
    "extra_step": (lambda x: x.extra_step or "there is none", "as a further step, {}, and {}"),
    "rotary_dim": (lambda x: x.family and x.rotary_dim, "RoPE turns {} and {} channels"),
    "rope_pairs": (_of_rope(lambda x: x.interleaved), "interleaved is {} and {}"),
    "rope_axes": (
        _of_rope(lambda x: "".join(map(str, x.axes or ())).rstrip("0") + "0..."),
        "the pairs take their positions (mrope_section) from the axes {:.99} and {:.99}",
    ),
    "rope_base": (
        lambda x: x.rope_parameters and x.rope_parameters.base,
        "RoPE's base (rope_theta, or rope.freq_base in GGUF) is {:,.10g} and {:,.10g}",
    ),
    "rope_scaling": (lambda x: x.rope_parameters, "RoPE's scaling is {}, and {}"),
}


def setting_differences(
    first: Checkpoint, second: Checkpoint
) -> tuple[list[LayerFinding], tuple[str, ...]]:
    """And the settings that could not be compared, since a checkpoint does not give them."""
    found, unknown = [], {*first.model.unknown, *second.model.unknown}
    layers = {*first.layers, *first.without_norm} & {*second.layers, *second.without_norm}
    known = first.model.family.norm and second.model.family.norm  # or its rules for layers are not
    for index in sorted(layers) if known else [-1]:
        for name, (read, words) in _SETTINGS.items():
            if name in first.model.unknown + second.model.unknown:
                continue
            try:
                a, b = (
                    describe(x.model, index, None if known else GLOBAL) for x in (first, second)
                )
                ours, theirs = read(a), read(b)
                if ours is not None and theirs is not None and not _same(name, a, b, ours, theirs):
                    where = index if known and name != "eps" else None
                    found.append((name, words.format(ours, theirs), where))
            except (TypeError, ValueError, ArithmeticError):
                unknown.add(name)
    return found, tuple(name for name in _SETTINGS if name in unknown)


def _same(name: str, a: Description, b: Description, ours: Any, theirs: Any) -> bool:
    if name in ("rope_axes", "rope_scaling") and a.rotary_dim != b.rotary_dim:
        return bool(a.family and b.family)  # that difference is named instead
    if name != "rope_scaling":
        return (
            math.isclose(ours, theirs, rel_tol=_ROUNDING) if type(ours) is float else ours == theirs
        )
    # With one base on both sides, what still differs is the scaling. Stored divisors were made for
    # one of the two.
    tables = ([_table(x, base) for x in (a, b)] for base in (ours.base, theirs.base))
    return any(np.allclose(x, y, rtol=_ROUNDING, atol=0) for x, y in tables)


def _table(stage: Description, base: float) -> list[float]:
    rope = stage.rope(base)
    return [*stage.frequencies(rope), rope.magnitude if rope else 1]

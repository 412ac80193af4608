"""How the descriptions of two checkpoints' layers differ."""

from collections.abc import Callable
from itertools import product
from math import isclose
from typing import Any

import numpy as np

from ..._spec.description import Description
from ..._spec.layer_keys import GLOBAL
from .checkpoint import Checkpoint
from .findings import LayerFinding

_ROUNDING = 1e-4  # GGUF holds settings in float32, and its converter computes in it
_OF_ANY_FAMILY = {"heads", "kv_heads", "head_dim", "eps", "rope_base", "rope_scaling"}


def _norm(stage: Description) -> str:
    if (norm := stage.norm) is None:
        return "none"
    return f"{norm.kind} over the {norm.extent} {'after' if norm.after_rope else 'before'} RoPE"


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
    "rotary_dim": (lambda x: x.rotary_dim, "RoPE rotates {} and {} channels"),
    "rope_pairs": (lambda x: (rope := x.rope()) and rope.interleaved, "interleaved is {} and {}"),
    "rope_axes": (
        lambda x: (rope := x.rope()) and "".join(map(str, rope.axes or ())).rstrip("0") + "0...",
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
    models, found = (first.model, second.model), []
    known = all(model.family.norm for model in models)  # or their rules for layers are not
    unknown = {*models[0].unknown, *models[1].unknown}
    unknown |= set() if known else _SETTINGS.keys() - _OF_ANY_FAMILY
    layers = {*first.layers, *first.without_norm} & {*second.layers, *second.without_norm}
    readable = [name for name in _SETTINGS if name not in unknown]
    for index, name in product(sorted(layers) if known else [-1], readable):
        try:
            a, b = (Description(model, index, None if known else GLOBAL) for model in models)
            if message := _difference(name, a, b):
                found.append((name, message, index if known and name != "eps" else None))
        except (TypeError, ValueError, ArithmeticError):
            unknown.add(name)
    return found, tuple(name for name in _SETTINGS if name in unknown)


def _difference(name: str, a: Description, b: Description) -> str | None:
    read, words = _SETTINGS[name]
    if (ours := read(a)) is None or (theirs := read(b)) is None:
        return None
    if name in ("rope_axes", "rope_scaling") and a.rotary_dim != b.rotary_dim:
        same = bool(a.family and b.family)  # that difference is named instead
    elif name == "rope_scaling":
        # With one base on both sides, what still differs is the scaling. Stored divisors were made
        # for one of the two.
        tables = ([_table(x, base) for x in (a, b)] for base in (ours.base, theirs.base))
        same = any(np.allclose(x, y, rtol=_ROUNDING, atol=0) for x, y in tables)
    else:
        same = ours == theirs or (type(ours) is float and isclose(ours, theirs, rel_tol=_ROUNDING))
    return None if same else words.format(ours, theirs)


def _table(stage: Description, base: float) -> list[float]:
    return [*stage.frequencies(rope), rope.magnitude] if (rope := stage.rope(base)) else []

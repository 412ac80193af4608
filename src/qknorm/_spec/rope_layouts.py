"""How a family lays its RoPE over a head. Each gives the fields of a `Rope` that it changes."""

import reprlib

import numpy as np

from .rope_scaling import Fields, Parameters, unscaled


def frequencies(p: Parameters, fields: Fields) -> list[float]:
    return fields.get("frequencies") or unscaled(fields["base"], p.rotary_dim).tolist()


def _sections(p: Parameters, total: int = 0) -> list[int]:
    """How many pairs each of a token's positions has."""
    sizes = p.values.get("mrope_section", p.layer.get("default_mrope_section"))
    valid = isinstance(sizes, (list, tuple)) and len(sizes) >= 3
    if not valid or not all(isinstance(n, int | float) and n >= 0 and n % 1 == 0 for n in sizes):
        raise ValueError(f"mrope_section must be 3 or more counts, but got {reprlib.repr(sizes)}")
    if total and sum(sizes) != total:
        raise ValueError(
            f"mrope_section is {reprlib.repr(sizes)}, but must add up to {total} pairs"
        )
    return [int(n) for n in sizes]


def blocks(p: Parameters, fields: Fields) -> Fields:
    """Time, height and width each have a block of pairs."""
    sizes = _sections(p, len(frequencies(p, fields)))
    return {"axes": np.repeat(np.arange(len(sizes)) % 3, sizes)}


def alternating(p: Parameters, fields: Fields) -> Fields:
    """They alternate until height and width have their share, and time has the rest."""
    sizes, pairs = _sections(p), range(len(frequencies(p, fields)))
    return {"axes": [i % 3 if i < 3 * sizes[i % 3] else 0 for i in pairs]}


def ernie(p: Parameters, fields: Fields) -> Fields:
    height, *rest = _sections(p, p.rotary_dim // 2)
    if rest[:-1] != [height] or not rest[-1] or p.values["rope_type"] != "default":
        raise ValueError("mrope_section must be [n, n, m] for this model_type, with no scaling")
    return {"axes": [1, 2] * height + [0] * rest[-1]}


def hunyuan(p: Parameters, fields: Fields) -> Fields:
    """Its sections are blocks of channels, so only a lone one keeps the pairs together."""
    sizes = _sections(p, p.rotary_dim // 2)
    if np.count_nonzero(sizes) > 1:
        raise ValueError(
            f"mrope_section {reprlib.repr(sizes)} gives the two channels of a pair different "
            "positions, which no Rope does: give the model's own tables to RopeTable.from_full"
        )
    return {"axes": np.repeat(range(len(sizes)), sizes)}


def rows_and_columns(p: Parameters, fields: Fields) -> Fields:
    return {"axes": np.arange(len(frequencies(p, fields))) % 2}


def axial(p: Parameters, fields: Fields) -> Fields:
    """An image's rows have the first half of the pairs, and its columns the second."""
    half = unscaled(p.base, p.rotary_dim // 2).tolist()
    return {"frequencies": half * 2, "axes": np.repeat([0, 1], len(half))}


def backwards(p: Parameters, fields: Fields) -> Fields:
    return {"frequencies": [-x for x in frequencies(p, fields)]}

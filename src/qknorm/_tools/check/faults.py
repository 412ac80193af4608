"""The faults that can be named: what each changes, what to call it, and how to mend it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._spec.settings import Array
from .estimates import eps_candidates, measured_frequencies, rope_candidates
from .probe import Probe
from .result import Fault
from .simulator import FLOAT16_MAX, LIMITS, Choices, Simulator, frequencies_of, right_choices

_AXES = {
    "head": "each head alone",
    "projection": "all heads of a token together",
    "heads": "the axis of heads",
    "tokens": "the axis of tokens",
}
_ROUNDED = {
    ("positions",): ("rounded_positions", "Positions are"),
    ("frequencies",): ("rounded_frequencies", "RoPE's frequencies are"),
    ("positions", "frequencies", "angles"): ("rounded_angles", "Angles and their two factors are"),
}


class Suspect(NamedTuple):
    """A `Fault`, and how it changes the `Choices` of each side."""

    name: str
    problem: str
    fix: str
    q: Mapping[str, Any] = {}
    k: Mapping[str, Any] = {}


def suspects(probe: Probe, simulator: Simulator, k: Array) -> list[Suspect]:
    """`k` is the port's output. Of two suspects with one name, the likelier comes first."""
    config, right = probe.config, right_choices(probe, "k")
    found = list(_scale(probe))
    if config.norm:
        found += _norm(right, simulator, k)
    if right.weight:
        found += _weights(right, simulator)
    if right.axes:
        found += _axes(right.axes)
    if config.rope:
        found += [*_layout(right, config.head_dim), *_angles(right, simulator, k)]
        found += _positions(int(probe.arrays["positions"].max()))
    return [*found, _order(right)] if config.norm and config.rope else found


def last_resorts(probe: Probe, simulator: Simulator, k: Array) -> Iterator[Suspect]:
    """Steps that the layer lacks, and frequencies that follow no rule, as they are measured."""
    right, d = right_choices(probe, "k"), probe.config.head_dim
    for axis in () if right.axis else ("head", "projection"):
        problem, fix = "Queries and keys are normalised.", "This layer has no norm. Others may."
        for eps in (right.eps, *eps_candidates(simulator, right._replace(axis=axis), k)):
            yield _both("unwanted_norm", problem, fix, axis=axis, eps=eps)
    for dim in [right.rotary_dim] if right.direction else [n for n in (d, d // 2, d // 4) if n > 1]:
        found, interleaved = measured_frequencies(simulator, right._replace(rotary_dim=dim), k)
        # At position 0, the first head shows the magnitude alone.
        unrotated = simulator.output("k", right._replace(direction=0), (0, 0))[0, :dim]
        gain = float(np.linalg.norm(k[0, 0, 0, :dim]) / np.linalg.norm(unrotated))
        if not np.isfinite(found).all():
            continue
        longer = f"RoPE's cosines and sines are multiplied by {gain:.4g}."
        changes = {"frequencies": tuple(found), "rotary_dim": dim, "factor": 1.0, "direction": 1}
        if right.direction:
            name, fix = "wrong_scaling", "Use this layer's own scaling, if any. Others may differ."
            problem = "RoPE's frequencies are scaled unevenly, as by YaRN or Llama 3's rule."
            yield _both("wrong_magnitude", longer, fix, magnitude=gain)
        else:
            name, fix = "unwanted_rope", "This layer has no RoPE. Others may."
            problem, changes["interleaved"] = f"{dim} channels are rotated.", interleaved
        yield _both(name, problem, fix, measured=True, **changes)
        yield _both(name, f"{problem} {longer}", fix, measured=True, magnitude=gain, **changes)


def wrong_scale(probe: Probe, found: float) -> Fault:
    return Fault("wrong_scale", f"Queries are multiplied by {found:.4g}.", _scale_fix(probe))


def _both(name: str, problem: str, fix: str, **changes: Any) -> Suspect:
    return Suspect(name, problem, fix, changes, changes)


def _order(right: Choices) -> Suspect:
    wrong, order = ("before", "after") if right.after_rope else ("after", "before")
    problem = f"The norm comes {wrong} RoPE. The orders agree only while all multipliers are equal."
    fix = f"Normalise, weight included, {order} the rotation."
    return _both(f"norm_{wrong}_rope", problem, fix, after_rope=not right.after_rope)


def _norm(right: Choices, simulator: Simulator, k: Array) -> Iterator[Suspect]:
    over = _AXES[str(right.axis)]
    fix = f"Normalise queries and keys, over {over}, and multiply by their weights."
    absent = {"axis": None, "weight": None}
    yield _both("no_norm", "Queries and keys are not normalised.", fix, **absent)
    yield Suspect("no_norm", "Queries are not normalised.", fix, q=absent)
    yield Suspect("no_norm", "Keys are not normalised.", fix, k=absent)
    yield _both("no_norm", "The weights are applied, but nothing is normalised.", fix, axis=None)
    for axis, wrong in _AXES.items():
        if axis != right.axis:
            problem = f"The norm's mean is taken over {wrong}."
            yield _both("wrong_axis", problem, f"Take it over {over}.", axis=axis)
    heads = simulator.arrays["q"].shape[-2]
    for ranks in (n for n in range(2, heads) if heads % n == 0):
        problem = f"The norm's mean is taken over each 1/{ranks} of the heads, as on {ranks} ranks."
        fix = f"Take it over {over}. Under tensor parallelism, a projection's needs an all-reduce."
        yield _both("norm_over_shards", problem, fix, axis="projection", ranks=ranks)
    if right.kind == "rms":
        problem, fix = "The mean is subtracted, as in LayerNorm.", "Only divide by the RMS."
    else:
        problem, fix = "The mean is not subtracted.", "Use LayerNorm, not RMSNorm."
    yield _both("wrong_norm_kind", problem, fix, kind="layer" if right.kind == "rms" else "rms")
    fix = f"Divide by sqrt(mean(x * x) + {right.eps:g})."
    for eps in dict.fromkeys(eps_candidates(simulator, right, k)):
        problem = f"eps is {eps:.3g}." if eps else "eps is 0, or near it."
        yield _both("wrong_eps", problem, fix, eps=eps)
    yield _both("wrong_eps", "eps is added outside the root.", fix, eps=right.eps, eps_outside=True)
    if max(np.abs(simulator.arrays[side]).max() for side in "qk") ** 2 > FLOAT16_MAX:
        fix = "Convert to float32 before squaring, and take the mean in float32."
        for what, how in (("squares", "taken"), ("sum", "taken and summed")):
            problem = f"Squares are {how} in float16, where they overflow: large heads become 0."
            yield _both("float16_squares", problem, fix, overflow=what)


def _weights(right: Choices, simulator: Simulator) -> Iterator[Suspect]:
    def formula(offset: float) -> str:
        return f"{offset:g} + weight" if offset else "the weight alone"

    fix = f"Multiply by {formula(right.offset)}."
    yield _both("no_weight", "The weights are ignored.", fix, weight=None)
    if right.offset:
        problem = "The multiplier is the weight alone, so a fresh model's heads are all zero."
        yield _both("offset_missing", problem, fix, offset=0.0)
    problem = f"1 is added once too often: the multiplier is {formula(right.offset + 1)}."
    fix += " Weights from a GGUF file already include any 1."
    yield _both("offset_twice", problem, fix, offset=right.offset + 1)
    if simulator.arrays["q_weight"].shape == simulator.arrays["k_weight"].shape:
        fix = "Use q_weight for the queries and k_weight for the keys."
        on_q, on_k = {"weight": "k_weight"}, {"weight": "q_weight"}
        yield Suspect("shared_weight", "Keys use q_weight too.", fix, k=on_k)
        yield Suspect("shared_weight", "Queries use k_weight too.", fix, q=on_q)
        yield Suspect("swapped_weights", "The two weights are swapped.", fix, q=on_q, k=on_k)


def _layout(right: Choices, head_dim: int) -> Iterator[Suspect]:
    """Which channels rotate, with which others."""
    minus, plus = ("-", "+")[:: right.direction]
    fix = f"Rotate each pair (a, b) to (a cos {minus} b sin, b cos {plus} a sin)."
    yield _both("no_rope", "Nothing is rotated.", fix, direction=0)
    yield _both("reversed_rope", "Pairs rotate the wrong way.", fix, direction=-right.direction)
    pairings = [f"i with i + {right.rotary_dim // 2}", "2i with 2i + 1"]
    tables = ["all angles and then all again", "each angle twice in a row"]
    mine, other = right.interleaved, not right.interleaved
    name = "half_split_pairs" if mine else "interleaved_pairs"
    problem, fix = f"RoPE pairs channel {pairings[other]}.", f"Pair channel {pairings[mine]}."
    yield _both(name, problem, fix, interleaved=other, other_table=False)
    if right.rotary_dim > 2:
        problem += f" Its table, with {tables[mine]}, is right."
        yield _both(name, problem, fix, interleaved=other, other_table=True)
        problem = f"The table has {tables[other]}, but RoPE pairs channel {pairings[mine]}."
        fix = f"Lay the table out with {tables[mine]}."
        yield _both("wrong_table_layout", problem, fix, interleaved=mine, other_table=True)
    fix = f"Rotate the first {right.rotary_dim} channels, with the exponents over that number."
    for dim in () if right.frequencies else (head_dim, head_dim // 2, head_dim // 4):
        if dim and dim % 2 == 0 and dim != right.rotary_dim:
            problem = f"RoPE rotates {dim} of the head's {head_dim} channels."
            yield _both("wrong_rotary_dim", problem, fix, rotary_dim=dim)
    # Partial RoPE pairs its channels, and takes its exponents, over them; proportional over all.
    all_pairs, moving = head_dim // 2, right.frequencies or ()
    rotating = sum(map(bool, moving)) if moving else right.rotary_dim // 2
    if not 0 < rotating < all_pairs:
        return
    is_partial, powers = right.rotary_dim < head_dim, np.array(frequencies_of(right)[:rotating])
    other = powers ** (rotating / all_pairs if is_partial else all_pairs / rotating)
    names = ["proportional", "partial"][:: 1 if is_partial else -1]
    fix = f"Pair channel {pairings[mine]}, and take the exponents over {right.rotary_dim} channels."
    wrong_dim = head_dim if is_partial else 2 * rotating
    for what, dim, found in (
        ("pairs and exponents", wrong_dim, other),
        ("pairs", wrong_dim, powers),
        *([] if is_partial else [("exponents", head_dim, other)]),  # else it is a wrong base
    ):
        problem = f"RoPE's {what} are those of {names[0]} RoPE, but the layer's is {names[1]}."
        still = (0.0,) * (dim // 2 - rotating)
        yield _both(f"{names[0]}_rope", problem, fix, rotary_dim=dim, frequencies=(*found, *still))


def _axes(right: tuple[int, ...]) -> Iterator[Suspect]:
    sizes, pairs = np.bincount(right, minlength=3), np.arange(len(right))
    fix = f"Give the pairs, in order, the positions of the axes {''.join(map(str, right))}."
    last = max(right)
    for problem, axes in (
        ("One position rotates every pair, as for text.", 0 * pairs),
        ("Each axis has a block of pairs.", np.sort(right)),
        ("The axes alternate.", np.where(pairs < 3 * sizes[pairs % 3], pairs % 3, 0)),
        ("The last two axes are swapped.", np.take([*range(last - 1), last, last - 1], right)),
    ):
        yield _both("wrong_axes", problem, fix, axes=tuple(np.clip(axes, 0, last)))


def _angles(right: Choices, simulator: Simulator, k: Array) -> Iterator[Suspect]:
    bases, factors = rope_candidates(simulator, right, k)
    hint = "Local and global layers may differ."
    for base in bases:
        if right.frequencies:
            problem = f"The frequencies are the plain powers of a base of {base:,.10g}."
            fix = f"Use the layer's own frequencies, with their scaling. {hint}"
            yield _both("unscaled_frequencies", problem, fix, base=base, frequencies=None)
        else:
            fix = f"Use {right.base:,.10g}. {hint}"
            yield _both("wrong_base", f"RoPE's base is {base:,.10g}.", fix, base=base)
    for factor in factors:
        fix = f"Use {right.factor:g}. {hint}"
        problem = f"RoPE's factor, which divides the positions, is {factor:g}."
        yield _both("wrong_factor", problem, fix, factor=factor)
    if right.magnitude != 1:
        fix = f"Multiply the cosines and sines, once, by {right.magnitude:.7g}."
        for power, what in ((0, "is left out"), (2, "is applied twice")):
            problem = f"RoPE's magnitude, or attention factor, {what}."
            yield _both("wrong_magnitude", problem, fix, magnitude=right.magnitude**power)


def _positions(furthest: int) -> Iterator[Suspect]:
    fix = "Use each token's position as it is given. A sequence starts at 0."
    for shift, word in ((1, "high"), (-1, "low")):
        problem = f"Positions are one too {word}."
        yield _both("position_off_by_one", problem, fix, position_shift=shift)
    for source, problem in (
        ("index", "Tokens are counted from 0, whatever their positions."),
        ("first", "The first row's positions are used for every row."),
    ):
        yield _both("positions_ignored", problem, fix, position_source=source)
    fix = "Hold positions in 32 bits, and make any table of angles as long as the model's context."
    for end in (end for end in (2**15, 2**16) if end <= furthest):
        for what in LIMITS:
            problem = f"Positions {what} at {end:,}."
            yield _both("limited_positions", problem, fix, position_limit=(what, end))
    fix = "Compute angles in float32 or wider, outside autocast, and never cast the frequencies."
    for held, (name, subject) in _ROUNDED.items():
        for dtype in ("bfloat16", "float16"):
            yield _both(name, f"{subject} rounded to {dtype}.", fix, rounding=(dtype, held))


def _scale_fix(probe: Probe) -> str:
    if probe.scaled:
        return f"Multiply the queries alone, once, by {probe.config.query_scale:.7g}."
    return "Leave the scale to the attention call."


def _scale(probe: Probe) -> Iterator[Suspect]:
    fix, (never, once, twice) = _scale_fix(probe), ({"times_scaled": n} for n in range(3))
    if probe.scaled:
        problem = "Queries are not scaled. The norm does not do it."
        hint = " If your attention call applies it, check with scaled=False (--unscaled)."
        yield Suspect("scale_missing", problem, fix + hint, never)
        yield Suspect("scale_twice", "The query scale is applied twice.", fix, twice)
        yield Suspect("scale_on_keys", "Keys are scaled in place of the queries.", fix, never, once)
    else:
        problem = "Queries are scaled, and attention will do so again."
        yield Suspect("scale_twice", problem, fix, once)
    if (norm := probe.config.norm) and norm.eps:  # else it is the same as no scale
        problem = "Queries are scaled before the norm, which undoes the scale."
        move = "Move the scale after the norm." if probe.scaled else fix
        changes = {"scaled_first": True, "times_scaled": 0, "axis": norm.extent}
        yield Suspect("scale_before_norm", problem, move, changes)
    yield Suspect("scale_on_keys", "Keys are multiplied by the query scale.", fix, k=once)
    scale = probe.config.head_dim**-0.5
    problem = f"The query scale is head_dim ** -0.5 = {scale:.7g}, which is not this layer's."
    yield _both("scale_from_head_dim", problem, fix, scale=scale)

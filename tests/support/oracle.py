"""Expected gradients from the maths, in float64, and the tolerances of docs/api.md."""

from dataclasses import replace

import numpy as np
from cases import without_cache
from ml_dtypes import finfo

import qknorm
from qknorm import reference

LIMITS = {"float32": 2e-6, "bfloat16": 2**-7, "float16": 2**-10, "float64": 1e-14}


def f64(x):
    return np.asarray(x).astype(np.float64)


def as_qk_norm(arguments):
    """The `qk_norm` call that equals a `rms_norm` call."""
    if "x" not in arguments:
        return arguments
    norm = qknorm.Norm(**{n: arguments[n] for n in ("eps", "weight_offset") if n in arguments})
    x = arguments["x"]
    q = x.reshape(-1, 1, x.shape[-1])
    return {"q": q, "k": None, "q_weight": arguments.get("weight"), "norm": norm}


class Side:
    """The maths of the queries or of the keys of one call."""

    def __init__(self, arguments, side):
        self.rope, self.positions = arguments.get("rope"), arguments.get("positions")
        self.norm = norm = arguments.get("norm", qknorm.Norm())
        self.scale = arguments.get("query_scale", 1.0) if side == "q" else 1.0
        self.dtype, x = arguments[side].dtype, f64(arguments[side])
        self.axes = (-2, -1) if norm and norm.extent == "projection" else (-1,)
        self.layer = bool(norm and norm.kind == "layer")
        self.after = bool(norm and norm.after_rope)
        weight = arguments.get(f"{side}_weight")
        self.multiplier = np.ones(1)
        if weight is not None:
            self.multiplier = norm.weight_offset + f64(weight).reshape(-1, x.shape[-1])

        u = self.rotate(x) if self.after else x
        unit = np.maximum(self.peak(u), 1e-300)
        centred = (u - self.mean(u) if self.layer else u) / unit
        spread = np.sqrt(self.mean(centred**2)) * unit
        self.r = 1 / np.hypot(spread, np.sqrt(norm.eps)) if norm else 1.0
        self.n = centred * (unit * self.r)
        # A LayerNorm's input is known only to a share of its largest value.
        self.conditioning = np.maximum(1, unit / np.maximum(spread, 1e-300)) if self.layer else 1

    def mean(self, x):
        return x.mean(self.axes, keepdims=True)

    def peak(self, x):
        return np.abs(x).max(self.axes, keepdims=True, initial=0)

    def rotate(self, x, transposed=False):
        rope, positions = self.rope, self.positions
        if transposed and isinstance(rope, qknorm.RopeTable):
            sin = f64(rope.sin)
            if sin.shape[-1] == rope.rotary_dim:  # each channel's entry goes to its partner
                channel = np.arange(rope.rotary_dim)
                sin = sin[..., channel ^ 1 if rope.interleaved else channel - len(channel) // 2]
            rope = replace(rope, sin=-sin)
        elif transposed and rope is not None:
            positions = -positions.astype(np.int64)
        return reference.qk_norm(x, None, rope=rope, positions=positions, norm=None)[0]

    def pair_lengths(self, x):
        lengths = np.abs(x)
        if self.rope is not None:
            half = (self.rope.rotary_dim or x.shape[-1]) // 2
            i = np.arange(half)
            a, b = (2 * i, 2 * i + 1) if self.rope.interleaved else (i, i + half)
            lengths[..., a] = lengths[..., b] = np.hypot(x[..., a], x[..., b])
        return lengths

    def limit(self, dtype, float32=2e-6):
        if self.dtype == np.float64 and dtype == np.float64:
            far = 0 if self.positions is None else np.abs(f64(self.positions)).max(initial=0)
            return 1e-14 + 1e-15 * far
        return float32 if dtype == np.float32 else LIMITS[dtype.name]

    def backward(self, dy):
        """dx, and for each token and head the terms of the weight's and the bias's gradients."""
        g = (dy if self.after else self.rotate(dy, transposed=True)) * self.scale
        du = g * self.multiplier
        if self.norm:
            du = du - self.n * self.mean(du * self.n) - (self.mean(du) if self.layer else 0)
        du = du * self.r
        return (self.rotate(du, transposed=True) if self.after else du), g * self.n, g


def total(terms, like):
    """Sum per-element terms into the shape of a weight."""
    heads, d = terms.shape[-2:]
    per_head = terms.sum(tuple(range(terms.ndim - 2)))
    return (per_head if like.size == heads * d else per_head.sum(0)).reshape(like.shape)


def assert_within(name, got, expected, allowed, like):
    assert got.dtype == like.dtype and got.shape == like.shape, name
    error = np.abs(f64(got).reshape(expected.shape) - expected)
    allowed = allowed + (2.0**-24 if got.dtype == np.float16 else 0)
    if not np.all(error <= allowed):
        with np.errstate(all="ignore"):
            worst = np.max(np.where(error <= allowed, 0, error / allowed))
        raise AssertionError(f"{name} is off by {worst:.3g} times its tolerance")


def check_forward(results, arguments):
    call = as_qk_norm(arguments)
    for name, got, expected in zip("qk", results, reference.qk_norm(**call), strict=True):
        if expected is None:
            assert got is None
            continue
        side = Side(call, name)
        allowed = side.limit(side.dtype) * side.peak(expected) * side.conditioning
        assert_within(name, got, expected, allowed, arguments.get("x", call[name]))


def check_gradients(found, upstream, arguments):
    call = as_qk_norm(arguments)
    if "x" in arguments:
        found = {{"x": "q", "weight": "q_weight"}[name]: x for name, x in found.items()}
    for name, dy in zip("qk", upstream, strict=True):
        if dy is None:
            continue
        side, dy = Side(call, name), f64(dy).reshape(call[name].shape)
        dx, weight_terms, bias_terms = side.backward(dy)
        size = side.r * side.peak(dy) * np.abs(side.multiplier).max(initial=0) * abs(side.scale)
        limit = side.limit(side.dtype) * (2 if side.rope or side.layer else 1)
        assert_within(f"d{name}", found[name], dx, limit * size, arguments.get("x", call[name]))

        g, n = np.abs(dy), np.abs(side.n)
        g, n = (g, side.pair_lengths(side.n)) if side.after else (side.pair_lengths(dy), n)
        if side.layer:  # n is itself a difference, whose terms are x and the mean
            n = n + side.conditioning
        for part, terms, sizes in (("weight", weight_terms, g * n), ("bias", bias_terms, g)):
            if (like := call.get(f"{name}_{part}")) is not None:
                allowed = side.limit(like.dtype, 1e-5) * total(sizes, like) * abs(side.scale)
                got = found[f"{name}_{part}"]
                assert_within(f"d{name}_{part}", got, total(terms, like), allowed, like)


def conforms(backend, arguments, upstream):
    check_forward(backend.forward(**arguments), arguments)
    check_gradients(backend.gradients(upstream, **arguments), upstream, arguments)


def is_rounded(got, call, side, scale=None):
    """Where `got` is what some value within float32's tolerance of the exact one rounds to."""
    exact, maths = reference.qk_norm(**call)["qk".index(side)], Side(call, side)
    allowed = maths.limit(np.dtype("f4")) * maths.peak(exact) * maths.conditioning
    largest, scale = float(finfo(got.dtype).max), f64(1 if scale is None else scale).reshape(-1, 1)
    low, high = (
        f64(np.clip((exact + error) / scale, -largest, largest).astype(got.dtype))
        for error in (-allowed, allowed)
    )
    return (low <= f64(got)) & (f64(got) <= high)


def check_cache_call(q, arguments):
    """The queries, and caches that held sevens, in any dtype and with any norm of the values."""
    call, slots = without_cache(arguments), arguments["slots"]
    assert is_rounded(q, call, "q").all()
    values = {"q": arguments["v"], "k": None, "norm": arguments.get("v_norm")}
    for name, source, side in (("k", call, "k"), ("v", values, "q")):
        cache = arguments[f"{name}_cache"]
        cache = cache.reshape(-1, *cache.shape[-2:])
        right = is_rounded(cache[slots], source, side, arguments.get(f"{name}_scale"))
        assert right[slots >= 0].all(), f"{name}_cache"
        assert (np.delete(cache, slots[slots >= 0], 0) == 7).all()

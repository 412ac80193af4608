"""Random calls of the op."""

from dataclasses import replace

import numpy as np

import qknorm
from qknorm import Norm, Rope

ROPE = qknorm.Rope()


def random_call(
    dtype=np.float32,
    *,
    tokens=(2, 5),
    heads=(4, 2),
    d=64,
    rope=ROPE,
    norm=qknorm.Norm(),  # noqa: B008
    per_head=False,
    table=False,
    full=False,
    weight_dtype=None,
    seed=0,
):
    """The arguments of a `qk_norm` call, with random weights, and upstream gradients.

    `table` is True for a row for each token, "heads" for one for each head, and "positions" for a
    table that is looked up. A `full` one has an entry for each channel, and a pair's two are equal
    in some of its rows.
    """
    rng = np.random.default_rng(seed)
    weight_dtype = weight_dtype or dtype

    def normal(shape, scale=1.0, dtype=dtype):
        return (scale * rng.standard_normal(shape)).astype(dtype)

    arguments = {"k": None, "rope": rope, "norm": norm, "query_scale": 0.37}
    upstream = [None, None]
    for i, (side, count) in enumerate(zip("qk", heads, strict=False)):
        arguments[side] = normal((*tokens, count, d), (3.0, 0.2)[i])
        upstream[i] = normal((*tokens, count, d))
        if norm is not None:
            shape = (count, d) if per_head else (count * d if norm.extent == "projection" else d,)
            arguments[f"{side}_weight"] = normal(shape, 0.5, weight_dtype)
            if norm.kind == "layer":
                arguments[f"{side}_bias"] = normal(shape, 0.5, weight_dtype)
    if rope is not None and table:
        rows = {True: tokens, "heads": (*tokens, heads[0]), "positions": (50,)}[table]
        theta = rng.uniform(0, 7, (*rows, (rope.rotary_dim or d) // 2))
        if full:
            other = np.where(rng.random((*rows, 1)) < 0.5, theta, rng.uniform(0, 7, theta.shape))
            theta = np.stack([theta, other], -1 if rope.interleaved else -2)
            theta = theta.reshape(*rows, 2 * other.shape[-1])
        # Not of unit length, as in YaRN, so that the rotation does not keep a head's norm.
        cos, sin = ((1.1 * f(theta)).astype(weight_dtype) for f in (np.cos, np.sin))
        pairing = {"rotary_dim": rope.rotary_dim, "interleaved": rope.interleaved}
        arguments["rope"] = qknorm.RopeTable(cos=cos, sin=sin, **pairing)
        if full:
            arguments["rope"] = qknorm.RopeTable.from_full(cos, sin, rope.interleaved)
        if table == "positions":
            arguments["positions"] = rng.integers(0, 50, tokens).astype(np.int32)
    elif rope is not None:
        shape = (max(rope.axes) + 1, *tokens) if rope.axes else tokens
        arguments["positions"] = rng.integers(-3000, 131_072, shape).astype(np.int32)
    return arguments, tuple(upstream)


def listed(pairs, **fields):
    """Frequencies that follow no rule, with some that are negative or zero."""
    frequencies = np.random.default_rng(pairs).uniform(-0.2, 1, pairs) ** 5
    return Rope(frequencies=np.where(np.arange(pairs) % 7 == 6, 0, frequencies), **fields)


def with_axes(rope, pairs, count=3):
    """Pairs take their positions from `count` axes, in no order."""
    return replace(rope, axes=np.random.default_rng(pairs).permutation(pairs) % count)


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()


def cache_call(dtype=np.float32, *, shape=(4, 4), slots=None, v_dim=None, stored=None, **options):
    """The arguments of a `qk_norm_into_cache` call, with caches of `stored` that hold sevens."""
    arguments, (_, v) = random_call(dtype, **options)
    v = v if v_dim is None else np.resize(v, (*v.shape[:-1], v_dim))
    if slots is None:  # padding, a run across the end of a block, and stragglers
        slots = np.array([[-1, 2, 3, 4, 5], [15, 9, -5, 0, 8]])
    for name, x in (("k_cache", arguments["k"]), ("v_cache", v)):
        arguments[name] = np.full((*shape, *x.shape[-2:]), 7, stored or dtype)
    return arguments | {"v": v, "slots": slots}


def without_cache(arguments):
    own = "v", "slots", "k_cache", "v_cache", "k_scale", "v_scale", "v_norm"
    return {name: x for name, x in arguments.items() if name not in own}


def check_caches(arguments, keys):
    """Each live token's key and value is in its slot, and all else is still seven."""
    for cache, x in ((arguments["k_cache"], keys), (arguments["v_cache"], arguments["v"])):
        expected = np.full((np.prod(cache.shape[:-2]), *cache.shape[-2:]), 7, cache.dtype)
        live = (arguments["slots"] >= 0) & (arguments["slots"] < len(expected))
        expected[arguments["slots"][live]] = x[live]
        assert same_bits(cache, expected.reshape(cache.shape))


VARIANTS = {
    "gemma": {"d": 256},
    "table-with-heads-d64": {"heads": (3, 3), "table": "heads"},
    "d72": {"d": 72},
    "frequencies-d80": {"d": 80, "rope": listed(40, factor=2, magnitude=1.1)},
    "looked-up-d96": {"d": 96, "table": "positions"},
    "d128": {"d": 128, "rope": Rope(base=1e6, factor=8)},
    "odd-without-rope": {"d": 37, "rope": None},
    "queries-alone": {"heads": (3,)},
    "rope-alone": {"norm": None},
    "scale-alone": {"norm": None, "rope": None},
    "plain-weight": {"norm": Norm(weight_offset=0, eps=1e-5)},
    "float32-weights": {"weight_dtype": np.float32},
    "partial": {"d": 163, "rope": Rope(rotary_dim=70)},
    "interleaved": {"d": 200, "rope": Rope(interleaved=True, rotary_dim=132)},
    "table": {"d": 136, "table": True},
    "float32-table": {"table": True, "weight_dtype": np.float32, "rope": Rope(interleaved=True)},
    "full-table": {"d": 128, "table": True, "full": True},
    "full-interleaved": {
        "d": 96,
        "table": True,
        "full": True,
        "weight_dtype": np.float32,
        "rope": Rope(interleaved=True, rotary_dim=72),
    },
    "axes": {"d": 160, "rope": with_axes(Rope(rotary_dim=140), 70)},
    "layer": {"d": 80, "norm": Norm(kind="layer")},
    "per-head": {"norm": Norm(kind="layer"), "per_head": True, "rope": Rope(interleaved=True)},
    "projection": {"d": 72, "norm": Norm(extent="projection")},
    "after-rope": {"d": 72, "norm": Norm(after_rope=True), "table": True},
    "cohere": {"d": 128, "norm": Norm(kind="layer"), "rope": Rope(interleaved=True)},
    "llama4": {"d": 128, "norm": Norm(after_rope=True), "rope": Rope(interleaved=True)},
    "everything": {
        "d": 90,
        "norm": Norm(kind="layer", extent="projection", after_rope=True),
        "rope": Rope(interleaved=True, rotary_dim=34, magnitude=0.9),
    },
}


def scattered(x, rng):
    """The same values, with the axes in any order in memory, gaps between them, some reversed."""
    order, steps = rng.permutation(x.ndim), rng.choice([1, 1, 1, 2, 3, -1], x.ndim)
    memory = np.full([x.shape[i] * abs(steps[i]) + 1 for i in order], 99, x.dtype)
    view = memory.transpose(np.argsort(order))[tuple(slice(1, None) for _ in order)]
    view = view[tuple(slice(None, None, step) for step in steps)]
    view[...] = x
    return view


def edges_of(stored):
    """Each finite value, each tie between two, their neighbours in float32, and all beyond."""
    finite = np.unique(np.arange(256, dtype=np.uint8).view(stored).astype(np.float64))
    finite = finite[np.isfinite(finite)]
    x = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2]).astype(np.float32)
    far = finite.max() * np.array([1.001, 1.04, 1.08, 1.2, 2, 1e20, np.inf])
    rest = [*far, *-far, np.nan, -np.nan, -0.0, 1e-30, -1e-30]
    return np.concatenate([x, np.nextafter(x, x + 1e9), np.nextafter(x, x - 1e9), rest], dtype="f4")

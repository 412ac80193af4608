"""Generated calls, valid and not. Each matches the reference, or is refused and changes nothing.

`FUZZ_CALLS` sets how many there are. `make fuzz` runs 100,000.
"""

import contextlib
import os
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from backends import DTYPES, FLOAT8, NUMPY_KERNELS, map_arrays
from cases import check_caches, listed, random_call, same_bits, scattered, with_axes
from oracle import Side, check_cache_call, check_forward, check_gradients, f64
from torch_backends import TORCH_KERNELS, to_torch

from qknorm import Norm, Rope, RopeTable

CALLS, PARTS = int(os.environ.get("FUZZ_CALLS", 800)), 4
FAR = [2**31 - 1, 1 - 2**31, 2**31, -(2**31), 2**32, 2**63 - 1, -(2**63)]
JUNK = [None, "1", True, -1.0, float("nan"), float("inf"), 10**400, 1j, [1.0], (), {}, Norm, 3]


def valid_call(pick, seed):
    d = pick.choice([pick.randint(1, 9), pick.randint(10, 140), 64, 128, 256])
    rope = norm = None
    if d > 1 and pick.random() < 0.8:
        rope = Rope(
            base=pick.choice([100, 1e4, 1e6]),
            factor=pick.choice([1, 8]),
            rotary_dim=2 * pick.choice([d // 2, pick.randint(1, d // 2)]),
            interleaved=pick.random() < 0.3,
        )
        if pick.random() < 0.2:
            rope = listed(rope.rotary_dim // 2, interleaved=rope.interleaved, magnitude=1.1)
        if pick.random() < 0.2:
            rope = with_axes(rope, rope.rotary_dim // 2, pick.choice([2, 3, 7]))
    if pick.random() < 0.9:
        norm = Norm(
            kind=pick.choice(["rms", "rms", "layer"]),
            extent=pick.choice(["head", "head", "projection"]),
            after_rope=pick.random() < 0.3,
        )
    sizes = [0, *range(1, 5), *range(1, 5), *range(1, 5)]
    tokens = *pick.choices(sizes, k=pick.randint(0, 2)), pick.choice([*sizes, 19])
    heads = pick.choices([*sizes[1:], 19], k=pick.randint(1, 2))
    table = pick.random() < 0.4 and pick.choice([True, "heads", "positions"])
    return random_call(
        pick.choice(DTYPES),
        tokens=tokens,
        heads=heads[:1] * len(heads) if table == "heads" else heads,
        d=d,
        rope=rope,
        norm=norm,
        per_head=pick.random() < 0.3,
        table=table,
        full=pick.random() < 0.4,
        weight_dtype=pick.choice([None, np.float32]),
        seed=seed,
    )


def laid_out(pick, x):
    """With negative, zero or gapped strides."""
    if x.size and pick.random() < 0.15:
        return np.broadcast_to(x.take([0], pick.randrange(x.ndim)), x.shape)
    return scattered(x, np.random.default_rng(pick.getrandbits(32))) if pick.random() < 0.5 else x


def spoilt(pick, x):
    axis = pick.randrange(x.ndim)
    return pick.choice(
        [
            lambda: x.astype(x.dtype.newbyteorder()),
            lambda: x.astype(pick.choice([*DTYPES, bool, np.int32, np.uint64, np.complex64])),
            lambda: x[(slice(None),) * axis + (slice(1, None),)],
            lambda: np.concatenate([x, x], axis),
            lambda: np.expand_dims(x, axis),
            lambda: x.swapaxes(axis, -1),
            lambda: x.ravel(),
            lambda: np.zeros((), x.dtype),
            lambda: x.tolist(),
            lambda: pick.choice(JUNK),
        ]
    )()


def spoil_an_argument(pick, arguments):
    name = pick.choice([*arguments, "q_bias", "positions"])
    value = arguments.get(name, arguments["q"])
    if isinstance(value, RopeTable):
        part = pick.choice(["cos", "sin"])
        arguments[name] = replace(value, **{part: spoilt(pick, getattr(value, part))})
    else:
        arguments[name] = (
            spoilt(pick, value) if isinstance(value, np.ndarray) else pick.choice(JUNK)
        )


def move_a_position_far(pick, arguments):
    if "positions" in arguments and arguments["positions"].size:
        arguments["positions"] = arguments["positions"].astype(np.int64)
        arguments["positions"].flat[-1] = pick.choice(FAR)


def write_anywhere(pick, arguments):
    """Inputs and outputs become views of one small buffer, so they may overlap in any way."""
    q, k = arguments["q"], arguments["k"]
    memory = np.resize(q, 8 * (q.size + np.size(k)) + 8) if q.size else np.ones(8, q.dtype)

    def view(like):
        if like is None:
            return None
        step = pick.choice([1, 1, 2, -1])
        start = pick.randrange(len(memory) - 2 * like.size)
        x = memory[start : start + like.size * abs(step)][::step].reshape(like.shape)
        axis = pick.randrange(x.ndim)
        strides = [
            n // 2 // x.itemsize * x.itemsize if i == axis else n for i, n in enumerate(x.strides)
        ]
        squeezed = step > 0 and pick.random() < 0.1
        return np.lib.stride_tricks.as_strided(x, strides=strides) if squeezed else x

    arguments["q"], arguments["k"] = view(q), view(k)
    arguments["out"] = tuple(pick.choice([arguments[n], view(arguments[n])]) for n in "qk")


def poison_stays_in_its_token(pick, backend, arguments, clean):
    q = arguments["q"].copy()
    where = tuple(pick.randrange(n) for n in q.shape)
    q[where] = pick.choice([np.nan, np.inf, -np.inf])
    found = backend.forward(**arguments | {"q": q})[0]
    assert not np.isfinite(f64(found[where[:-1]])).all()
    found[where[:-2]] = clean[where[:-2]]
    assert same_bits(found, clean)


def fills_a_cache(pick, backend, arguments, results):
    """With padding, in caches of any strides, one slot past whose end is refused."""
    rng, k = np.random.default_rng(pick.getrandbits(32)), arguments["k"]
    blocks, v = pick.randint(1, 4), laid_out(pick, rng.standard_normal(k.shape).astype(k.dtype))
    size = blocks * (np.prod(k.shape[:-2]) // blocks + 1)
    slots = pick.choice([rng.permutation, np.arange])(size)[: np.prod(k.shape[:-2])] - 1
    shape = (*pick.choice([(size,), (blocks, size // blocks)]), *k.shape[-2:])
    caches = {n: np.full(shape, 7, k.dtype) for n in ("k_cache", "v_cache")}
    if backend in NUMPY_KERNELS:  # PyTorch would get a copy of an array with negative strides
        caches = map_arrays(lambda x: scattered(x, rng) if pick.random() < 0.5 else x, caches)
    slots, arguments = slots.reshape(k.shape[:-2]), arguments | caches | {"v": v}
    if slots.size:
        with pytest.raises(ValueError, match="slots holds"):
            backend.forward(**arguments, slots=np.where(slots == slots.max(), size, slots))
        assert all((x == 7).all() for x in caches.values())
    assert same_bits(backend.forward(**arguments, slots=slots)[0], results[0])
    check_caches(arguments | {"slots": slots}, results[1])

    arguments["v"] = np.resize(v, (*v.shape[:-1], pick.choice([v.shape[-1], pick.randint(1, 150)])))
    kind, extent = pick.choice(["rms", "layer"]), pick.choice(["head", "projection"])
    arguments["v_norm"] = pick.choice([None, Norm(kind=kind, extent=extent)])
    for side in "kv":
        stored, x = pick.choice([k.dtype, *FLOAT8]), arguments[side]
        cache = np.full((*shape[:-1], x.shape[-1]), 7, stored)
        arguments[f"{side}_cache"] = scattered(cache, rng) if backend in NUMPY_KERNELS else cache
        if stored in FLOAT8:
            scales = laid_out(pick, rng.uniform(1e-3, 2, x.shape[-2]).astype(np.float32))
            arguments[f"{side}_scale"] = pick.choice([None, 0.01, scales, scales[:1]])
    out = pick.choice([None, np.zeros(arguments["q"].shape, pick.choice(FLOAT8))])
    check_cache_call(
        backend.forward(**arguments, slots=slots, out=out)[0], arguments | {"slots": slots}
    )


def rotation_swamps_the_spread(arguments):
    """The one case in which docs/api.md does not promise the gradients' tolerance."""
    sides = [Side(arguments, name) for name in "qk" if arguments[name] is not None]
    return any(s.after and s.rope and np.any(np.greater(s.conditioning, 100)) for s in sides)


def as_tensor_if_possible(x):
    with contextlib.suppress(TypeError, ValueError):
        return to_torch(x)
    return x


def one_call(seed):
    pick = random.Random(seed)
    arguments, upstream = map_arrays(lambda x: laid_out(pick, x), valid_call(pick, seed))
    change = pick.choice([None, None, spoil_an_argument, move_a_position_far, write_anywhere])
    backend = pick.choice(NUMPY_KERNELS + TORCH_KERNELS)
    if change is None:
        results = backend.forward(**arguments)
        check_forward(results, arguments)
        if not rotation_swamps_the_spread(arguments):
            check_gradients(backend.gradients(upstream, **arguments), upstream, arguments)
        if arguments["q"].size:
            poison_stays_in_its_token(pick, backend, arguments, results[0])
        if arguments["k"] is not None:
            fills_a_cache(pick, backend, arguments, results)
        return "valid"

    change(pick, arguments)
    arrays = [x for x in (*arguments.values(), *arguments.get("out", ())) if hasattr(x, "shape")]
    copies = [x.copy() for x in arrays]
    inputs = {n: x.copy() if hasattr(x, "shape") else x for n, x in arguments.items() if n != "out"}
    if backend in TORCH_KERNELS:
        backend = type(backend)(backend.name, backend.isa)
        backend.wrap = as_tensor_if_possible
    try:
        results = backend.forward(**arguments)
    except (ValueError, TypeError):
        assert all(map(same_bits, arrays, copies))
        return f"{change.__name__} refused"
    check_forward(results, inputs)
    return f"{change.__name__} accepted"


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    "part", [0, *(pytest.param(part, marks=pytest.mark.exhaustive) for part in range(1, PARTS))]
)
def test_each_call_matches_the_reference_or_is_refused(part):
    verdicts = Counter()
    for seed in range(part, CALLS, PARTS):
        try:
            verdicts[one_call(seed)] += 1
        except Exception as error:
            error.add_note(f"one_call({seed})")
            raise
    assert len(verdicts) >= 6, verdicts  # a spoilt argument is seldom still valid

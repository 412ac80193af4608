"""Strides, `out=` and size."""

import numpy as np
import psutil
import pytest
from backends import BF16, NUMPY_KERNELS, map_arrays
from cases import VARIANTS, random_call, same_bits, scattered
from oracle import check_forward, check_gradients

import qknorm
from qknorm import Norm, Rope


def all_same_bits(found, expected):
    return all(same_bits(a, b) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("per_kv_head", [False, True], ids=["q|k|v", "qqkv|qqkv"])
def test_packed_qkv_in_place_leaves_v_alone(writer, dtype, per_kv_head):
    arguments, _ = random_call(dtype, heads=(2, 2))
    expected = writer.forward(**arguments)
    packed = np.full((2, 5, 6, 64), 7, dtype)
    q, k, v = [packed[:, :, i::3] for i in range(3)] if per_kv_head else np.split(packed, 3, 2)
    q[...], k[...] = arguments["q"], arguments["k"]
    writer.forward(**arguments | {"q": q, "k": k}, out=(q, k))
    assert all_same_bits((q, k), expected) and (v == 7).all()


def test_strided_inputs_and_a_broadcast_gradient_equal_copies(cpu_kernel, dtype):
    arguments, upstream = random_call(dtype)
    arguments["q"] = np.repeat(arguments["q"], 2, -1)[..., ::2]
    arguments["k"] = np.ascontiguousarray(arguments["k"].swapaxes(1, 2)).swapaxes(1, 2)
    upstream = [np.lib.stride_tricks.as_strided(dy, strides=(0,) * 4) for dy in upstream]
    copies, copied_upstream = map_arrays(np.ascontiguousarray, (arguments, upstream))
    assert all_same_bits(cpu_kernel.forward(**arguments), cpu_kernel.forward(**copies))
    assert all_same_bits(
        cpu_kernel.gradients(upstream, **arguments).values(),
        cpu_kernel.gradients(copied_upstream, **copies).values(),
    )


@pytest.mark.parametrize("step", [1, 2])
def test_out_takes_any_strides_and_nothing_around_it_is_written(writer, dtype, step):
    arguments, _ = random_call(dtype, d=70)
    memory = np.full((2, 6, 5, 150), 7, dtype)
    both = memory.swapaxes(1, 2)[..., 3 : 3 + 70 * step : step]
    out = both[:, :, :4], both[:, :, 4:]
    writer.forward(**arguments, out=out)
    assert all_same_bits(out, writer.forward(**arguments))
    both[...] = 7
    assert (memory == 7).all()


@pytest.mark.parametrize(
    "variant",
    [{}, {"rope": Rope(interleaved=True)}, {"norm": Norm(extent="projection", after_rope=True)}],
    ids=["gemma", "interleaved", "projection"],
)
def test_in_place_on_several_threads_equals_out_of_place(cpu_kernel, dtype, set_threads, variant):
    set_threads(3)
    arguments, _ = random_call(dtype, tokens=(3, 50), d=136, **variant)
    arguments["q"][1, 7, 2] *= dtype.type(1e25 if dtype != np.float16 else 1)
    expected = cpu_kernel.forward(**arguments)
    out = arguments["q"], arguments["k"]
    cpu_kernel.forward(**arguments, out=out)
    assert all_same_bits(out, expected)


@pytest.mark.parametrize(
    "form",
    [
        {"d": 128},
        {"d": 160, "rope": Rope(rotary_dim=64)},
        {"d": 96, "rope": Rope(interleaved=True)},
        {"d": 96},
        {"d": 74},
    ],
    ids=["whole", "partial", "interleaved", "d96", "d74"],
)
def test_outputs_large_enough_to_bypass_the_cache(dtype, set_threads, form):
    set_threads(2)
    tokens = 9 * 2**20 // (12 * form["d"] * dtype.itemsize) + 1
    arguments, upstream = random_call(dtype, tokens=(37,), heads=(8, 4), **form)
    large, large_upstream = map_arrays(
        lambda x: np.resize(x, (tokens, *x.shape[1:])) if len(x) == 37 else x, (arguments, upstream)
    )
    for backend in NUMPY_KERNELS:
        small = backend.forward(**arguments), backend.gradients(upstream, **arguments)
        check_forward(small[0], arguments)
        check_gradients(small[1], upstream, arguments)
        results = backend.forward(**large)
        for y in results:  # aligned, and with pages behind it
            y[...] = 0
        backend.forward(**large, out=results)
        gradients = backend.gradients(large_upstream, **large)
        for found, expected in zip(
            (*results, gradients["q"], gradients["k"]),
            (*small[0], small[1]["q"], small[1]["k"]),
            strict=True,
        ):
            assert same_bits(found, np.resize(expected, found.shape))


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize(("heads", "d"), [(1, 6), (3, 72), (70, 128)])
def test_large_outputs_off_the_cache_lines_leave_their_neighbours_alone(heads, d, heads_first):
    tokens = 9 * 2**20 // (2 * heads * d * 4) + 1
    arguments, _ = random_call(tokens=(37,), heads=(heads, heads), d=d)
    large = map_arrays(
        lambda x: np.resize(x, (tokens, *x.shape[1:])) if len(x) == 37 else x, arguments
    )
    shape, order = ((heads, tokens), (1, 0, 2)) if heads_first else ((tokens, heads), (0, 1, 2))
    for name in "qk":
        large[name] = np.ascontiguousarray(large[name].transpose(order)).transpose(order)
    for backend in NUMPY_KERNELS:
        check_forward(small := backend.forward(**arguments), arguments)
        memory = np.full((2, shape[0], shape[1] * d + 6), np.nan, "f4")
        out = tuple(x[:, 3:-3].reshape(*shape, d).transpose(order) for x in memory)
        backend.forward(**large, out=out)
        assert all_same_bits(out, [np.resize(y, out[0].shape) for y in small])
        assert np.isnan(memory[..., [0, 1, 2, -3, -2, -1]]).all()


@pytest.mark.parametrize(
    "variant",
    [
        {"d": 128},
        {"d": 72, "table": True, "rope": Rope(interleaved=True, rotary_dim=20)},
        {"norm": Norm(kind="layer", after_rope=True), "per_head": True},
        {"norm": Norm(extent="projection"), "heads": (3, 1)},
    ],
    ids=["gemma", "table", "per-head", "projection"],
)
def test_long_transposed_views_equal_copies(cpu_kernel, dtype, variant):
    """The kernel takes these in runs of tokens, which end at a row's end and at a thread's."""
    arguments, upstream = random_call(dtype, tokens=(3, 49), **variant)
    arguments["q"][1, 20, 2] *= dtype.type(1e25 if dtype != np.float16 else 1)
    views = {n: arguments[n].swapaxes(1, 2).copy().swapaxes(1, 2) for n in "qk"}
    check_gradients(cpu_kernel.gradients(upstream, **arguments | views), upstream, arguments)
    results = cpu_kernel.forward(**arguments | views, out=(views["q"], views["k"]))
    check_forward(results, arguments)
    assert all_same_bits(results, cpu_kernel.forward(**arguments))


def test_inputs_and_upstream_gradients_are_left_as_they_were(backend, dtype):
    arguments, upstream = random_call(dtype, norm=Norm(kind="layer"))
    arrays = [x for x in (*arguments.values(), *upstream) if isinstance(x, np.ndarray)]
    before = [x.copy() for x in arrays]
    backend.forward(**arguments)
    backend.gradients(upstream, **arguments)
    assert all_same_bits(arrays, before)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_token_has_the_same_bits_in_any_batch_layout_and_thread_count(
    cpu_kernel, dtype, set_threads, variant
):
    arguments, _ = random_call(dtype, tokens=(2, 150), **VARIANTS[variant])
    rng = np.random.default_rng(0)
    set_threads(1)
    expected = cpu_kernel.forward(**arguments)

    def check(tokens, lay_out=lambda x: x):
        def cut(x):
            if x.shape == (3, 2, 150):  # positions on several axes
                return np.stack([row[tokens] for row in x])
            return x[tokens] if x.shape[:2] == (2, 150) else x

        part = map_arrays(cut, arguments)
        found = cpu_kernel.forward(**part | map_arrays(lay_out, {n: part[n] for n in "qk"}))
        assert all(
            y is None or same_bits(x, y[tokens]) for x, y in zip(found, expected, strict=True)
        )

    set_threads(3)
    for tokens in (np.s_[:], np.s_[1:, -1:], np.s_[:, 7:8], np.s_[:1, 3:40], np.s_[::-1, ::-3]):
        check(tokens)
    check(np.s_[:], lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2))
    check(np.s_[:, :20], lambda x: scattered(x, rng))


@pytest.mark.parametrize("d", [128, 80])
@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_a_head_has_the_same_bits_in_every_place_and_beside_any_other(cpu_kernel, d, kind):
    arguments, upstream = random_call(tokens=(1,), heads=(1,), d=d, norm=Norm(kind=kind))
    head, dy = arguments["q"][0, 0], upstream[0][0, 0]

    def run(heads):
        call, gradient = arguments | {"q": heads[None]}, np.tile(dy, (1, len(heads), 1))
        y, dx = cpu_kernel.forward(**call)[0], cpu_kernel.gradients((gradient, None), **call)["q"]
        return np.stack([y[0], dx[0]], 1)

    kinds = np.stack([head, head * np.float32(1e30), head + 1000])  # the last two need care
    order = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [45, 3, 3]))
    alone = np.concatenate([run(one[None]) for one in kinds])
    assert same_bits(run(kinds[order]), alone[order])


def test_out_is_what_comes_back(dtype):
    x = np.ones((2, 1, 4), dtype)
    out = [np.empty_like(x), np.empty_like(x)]
    q, k = qknorm.qk_norm(x, x, out=out)
    assert q is out[0] and k is out[1] and qknorm.rms_norm(x, out=x) is x


def test_memory_maps_and_odd_addresses(tmp_path):
    arguments, _ = random_call()
    q = np.memmap(tmp_path / "q", np.float32, "w+", offset=1, shape=arguments["q"].shape)
    q[...] = arguments["q"]
    results = qknorm.qk_norm(**arguments | {"q": q}, out=(q, np.empty_like(arguments["k"])))
    check_forward(results, arguments)


@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_31_elements(cpu_kernel):
    if psutil.virtual_memory().available < 6 << 30:
        pytest.skip("needs 6 GB of free memory")
    q = np.zeros((2**21 + 1, 4, 256), BF16)
    small, _ = random_call(BF16, tokens=(1,), heads=(4,), d=256, rope=None)
    q[-1:] = small["q"]
    cpu_kernel.forward(**small | {"q": q}, out=(q, None))
    check_forward((q[-1:], None), small)
    assert not q[0].any()

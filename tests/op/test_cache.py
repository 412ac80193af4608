"""`qk_norm_into_cache`."""

import numpy as np
import pytest
import torch
from backends import BF16, FLOAT8, NUMPY_KERNELS, NumPy, aligned_nans, map_arrays
from cases import VARIANTS, cache_call, check_caches, listed, same_bits, without_cache
from oracle import check_forward
from torch_backends import Torch, from_torch, to_torch
from triton_backends import HAS_TRITON, interpreter

import qknorm
from qknorm import Norm
from qknorm._frontends.torch import fallback


@pytest.fixture(params=[NumPy("numpy"), Torch("torch")], ids=repr)
def framework(request):
    return request.param


def check_step(backend, arguments, **more):
    """The keys are held to the reference, and the caches to those very bits."""
    plain = map_arrays(np.copy, without_cache(arguments))
    k = backend.forward(**plain)[1]
    q = backend.forward(**arguments, **more)[0]
    check_forward((q, k), plain)
    check_caches(arguments, k)
    return q


@pytest.mark.parametrize(
    "variant", ["gemma", "frequencies-d80", "looked-up-d96", "full-table", "axes", "everything"]
)
def test_keys_and_values_reach_their_slots(writer, dtype, variant):
    check_step(writer, cache_call(dtype, **VARIANTS[variant]))


@pytest.mark.parametrize("layout", ["flat", "heads-first", "one-array"])
def test_packed_qkv_in_place_into_caches_of_any_layout(writer, layout):
    arguments = cache_call(BF16)
    packed = np.concatenate([arguments[name] for name in "qkv"], -2)
    arguments |= dict(zip("qkv", np.split(packed, [4, 6], -2), strict=True))
    caches = {
        "flat": np.full((2, 16, 2, 64), 7, BF16),
        "heads-first": np.full((2, 4, 2, 4, 64), 7, BF16).swapaxes(2, 3),
        "one-array": np.full((4, 2, 4, 2, 64), 7, BF16).swapaxes(0, 1),
    }[layout]
    rest = packed[..., 4:, :].copy()
    arguments |= {"k_cache": caches[0], "v_cache": caches[1]}
    assert same_bits(check_step(writer, arguments, out=arguments["q"]), packed[..., :4, :])
    assert same_bits(packed[..., 4:, :], rest)


def test_values_keep_every_bit(writer):
    arguments = cache_call(BF16)
    bits = np.random.default_rng(0).choice([0x7FFF, 0xFF81, 0x8000, 1], arguments["v"].shape)
    check_step(writer, arguments | {"v": bits.astype(np.uint16).view(BF16)})


def test_all_padding_and_no_tokens_write_nothing(writer):
    check_step(writer, cache_call(slots=np.full((2, 5), -1, np.int8)))
    check_step(writer, cache_call(tokens=(0,), slots=np.zeros(0, int)))
    check_step(writer, cache_call(shape=(0, 4), slots=np.full((2, 5), -1)))


@pytest.mark.parametrize("backend", NUMPY_KERNELS, ids=repr)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_prefill_large_enough_to_bypass_the_cpus_cache(backend, transposed):
    slots = (np.random.default_rng(0).permutation(200)[:, None] * 16 + np.arange(16)).ravel()
    arguments = cache_call(
        BF16, tokens=(3001,), heads=(4, 4), d=128, shape=(200, 16), slots=slots[:3001]
    )
    for name in ("k_cache", "v_cache"):
        arguments[name] = aligned_nans(arguments[name])
        arguments[name][...] = 7
    if transposed:
        arguments |= {name: arguments[name].swapaxes(0, 1).copy().swapaxes(0, 1) for name in "qkv"}
    backend.forward(**arguments)
    check_caches(arguments, backend.forward(**without_cache(arguments))[1])


def test_two_tokens_with_one_slot_touch_no_other(writer):
    arguments = cache_call(slots=np.full((2, 5), 6))
    writer.forward(**arguments)
    k = writer.forward(**without_cache(arguments))[1]
    for cache, x in ((arguments["k_cache"], k), (arguments["v_cache"], arguments["v"])):
        assert (cache[1, 2] == x).any((0, 1)).all()
        cache[1, 2] = 7
        assert (cache == 7).all()


def test_heads_first(framework):
    arguments = cache_call()
    views = {name: arguments[name].swapaxes(1, 2) for name in "qkv"}
    q = framework.forward(**arguments | views, heads_first=True)[0]
    k = framework.forward(**without_cache(arguments))[1]
    check_forward((q.swapaxes(1, 2), k), without_cache(arguments))
    check_caches(arguments, k)


def test_a_slot_past_the_end_is_refused_each_time_before_anything_is_written(writer):
    arguments = cache_call(slots=np.full((2, 5), -1))
    writer.forward(**arguments)  # which stores the call
    arguments["slots"][...] = np.arange(7, 17).reshape(2, 5)
    if "triton" in writer.name and "rehearsal" not in writer.name:  # a GPU would have to wait
        q, k = writer.forward(**without_cache(arguments))
        q[1, 4] = np.nan
        np.testing.assert_array_equal(writer.forward(**arguments)[0], q)
        check_caches(arguments, k)
        return
    out = np.zeros_like(arguments["q"])
    for _ in range(2):
        with pytest.raises(ValueError, match="slots holds 16, but the cache has only 16"):
            writer.forward(**arguments, out=out)
    assert not out.any() and (arguments["k_cache"] == 7).all() and (arguments["v_cache"] == 7).all()


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


SMALL = {"v_cache": ones(4, 4, 2, 64, dtype=FLOAT8[0])}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": None, "k_weight": None}, TypeError, "k must be .*but got None"),
        ({"v": None}, TypeError, "v must be .*but got None"),
        ({"v": ones(2, 5, 1, 64)}, ValueError, r"v has shape \(2, 5, 1, 64\)"),
        ({"v": ones(2, 5, 2, 32)}, ValueError, r"v_cache has .* must be \[slots, 2, 32\]"),
        ({"v": ones(2, 5, 2, 64, dtype=FLOAT8[0])}, TypeError, "v has dtype float8_e4m3fn"),
        ({"k_scale": 1.0}, ValueError, "k_scale would have no effect"),
        ({"v_scale": ones(1)}, ValueError, "v_scale would have no effect"),
        ({"k_scale": 0}, ValueError, "k_scale must be positive"),
        ({"k_scale": 1e-50}, ValueError, "k_scale must lie in the normal range of float32"),
        ({"v_scale": [1.0]}, TypeError, "v_scale must be a number"),
        (SMALL | {"v_scale": ones(3)}, ValueError, r"v_scale has shape \(3,\)"),
        (SMALL | {"v_scale": ones(2, dtype=BF16)}, TypeError, "v_scale has dtype bfloat16"),
        (
            {"v_cache": ones(4, 4, 2, 64, dtype="float8_e4m3fnuz")},
            TypeError,
            "v_cache has dtype|convert",
        ),
        ({"v_norm": "rms"}, TypeError, "v_norm must be a Norm"),
        ({"v_norm": Norm(after_rope=True)}, ValueError, "after_rope=True, which would have no"),
        ({"k": ones(2, 6, 2, 64), "rope": None, "positions": None}, ValueError, "k has 6 tokens"),
        ({"k_cache": ones(4, 2, 4, 64)}, ValueError, r"must be \[slots, 2, 64\]"),
        ({"k_cache": ones(4, 4, 2, 64, dtype=BF16)}, TypeError, "k_cache has dtype bfloat16"),
        ({"v_cache": ones(3, 4, 2, 64)}, ValueError, "v_cache has shape"),
        ({"slots": ones(2, 5)}, TypeError, "slots has dtype float32"),
        ({"slots": ones(5, dtype=int)}, ValueError, r"must be \(2, 5\): one for each token"),
        ({"slots": np.full((2, 5), 2**63, np.uint64)}, ValueError, "holds 9223372036854775808"),
        ({"out": ones(2, 5, 2, 64)}, ValueError, "out has shape"),
    ],
)
def test_a_bad_call_is_refused(framework, change, error, message):
    arguments = cache_call()
    with pytest.raises(error, match=message):
        framework.forward(**arguments | change)
    assert (arguments["k_cache"] == 7).all()


@pytest.mark.parametrize("name", ["k", "v", "k_cache", "out"])
def test_overlap_with_a_cache_is_refused_even_after_a_call_with_the_same_shapes(framework, name):
    arguments = cache_call(heads=(2, 2), shape=(2, 5), slots=np.arange(10).reshape(2, 5))
    arguments["out"] = np.empty_like(arguments["q"])
    framework.forward(**arguments)
    with pytest.raises(ValueError, match=f"v_cache overlaps {name}, but must share no memory"):
        framework.forward(**arguments | {"v_cache": arguments[name]})


def test_autograd_and_jax_are_refused():
    tensors = map_arrays(to_torch, cache_call())
    tensors["q_weight"].requires_grad_()
    with torch.no_grad():
        qknorm.qk_norm_into_cache(**tensors)
    assert tensors["k_cache"]._version > 0 and tensors["v_cache"]._version > 0
    with pytest.raises(ValueError, match=r"torch\.no_grad"):
        qknorm.qk_norm_into_cache(**tensors)
    jnp = pytest.importorskip("jax.numpy")
    with pytest.raises(ValueError, match="nor does qk_norm_into_cache"):
        qknorm.qk_norm_into_cache(**map_arrays(jnp.asarray, cache_call()))


def test_compile_writes_the_callers_caches_in_one_graph_for_any_length():
    rope = listed(32, magnitude=1.1)

    @torch.compile(fullgraph=True, dynamic=True)
    def step(packed, **rest):
        return qknorm.qk_norm_into_cache(*packed.split([4, 2, 2], -2), **rest, rope=rope)

    for tokens in (3, 7):
        arguments = cache_call(tokens=(tokens,), rope=rope, slots=np.arange(tokens) * 2 - 1)
        tensors = map_arrays(to_torch, {n: x for n, x in arguments.items() if n != "rope"})
        packed = torch.cat([tensors.pop(name) for name in "qkv"], -2)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 7 else "default"):
            q = from_torch(step(packed, **tensors))
        k = qknorm.qk_norm(**without_cache(arguments))[1]
        check_forward((q, k), without_cache(arguments))
        check_caches(arguments, k)


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize(
    "rope", [{"rope": listed(8)}, {"table": "positions"}], ids=["frequencies", "looked-up"]
)
def test_a_gpu_passes_its_self_test_and_names_a_cache_that_it_cannot_write(rope):
    arguments = cache_call(d=16, **rope)
    k = qknorm.qk_norm(**without_cache(arguments))[1]
    with interpreter(), fallback.forbidden():
        qknorm.qk_norm_into_cache(**map_arrays(to_torch, arguments))
        np.testing.assert_allclose(arguments["k_cache"][0, 2], k[0, 1], atol=1e-5)
        arguments["v_cache"] = arguments["v_cache"].swapaxes(1, 3).copy().swapaxes(1, 3)
        with pytest.raises(Exception, match="channels are not adjacent"):
            qknorm.qk_norm_into_cache(**map_arrays(to_torch, arguments))

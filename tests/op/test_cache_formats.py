"""What a paged cache can hold: float8, normalised values, and values of another width."""

import numpy as np
import pytest
import torch
from backends import BF16, FLOAT8, NUMPY_KERNELS, aligned_nans, map_arrays
from cases import VARIANTS, cache_call, edges_of, same_bits
from ml_dtypes import finfo
from oracle import check_cache_call
from torch_backends import from_torch, to_torch

import qknorm
from qknorm import Norm, reference

E4M3, E5M2 = FLOAT8
SCALES = np.array([0.03, 0.004], np.float32)
STEPS = {
    "e4m3": ({"stored": E4M3, "d": 128}, {}),
    "e5m2-numbers": ({"stored": E5M2, "d": 72}, {"k_scale": 0.3, "v_scale": np.float32(1e-5)}),
    "scale-for-each-head": ({"stored": E4M3}, {"k_scale": SCALES, "v_scale": SCALES[:1]}),
    "float8-everything": ({"stored": E4M3, **VARIANTS["everything"]}, {"v_norm": Norm()}),
    "v-norm": ({"d": 128}, {"v_norm": Norm(eps=0.1)}),
    "narrow-values": ({"d": 96, "v_dim": 37}, {}),
    "wide-values": ({"v_dim": 200}, {"v_norm": Norm(kind="layer")}),
    "values-together": ({"v_dim": 40}, {"v_norm": Norm(kind="layer", extent="projection")}),
}


@pytest.mark.parametrize("step", STEPS)
def test_each_cache_holds_its_values_rounded_once(writer, dtype, step):
    options, more = STEPS[step]
    arguments = cache_call(dtype, **options) | more
    check_cache_call(writer.forward(**arguments)[0], arguments)


@pytest.mark.parametrize("step", STEPS)
def test_the_reference_fills_a_cache_too(step):
    arguments = cache_call(BF16, **STEPS[step][0]) | STEPS[step][1]
    check_cache_call(reference.qk_norm_into_cache(**arguments).astype(np.float32), arguments)


def test_values_too_long_for_registers(writer):
    arguments = cache_call(BF16, tokens=(2,), slots=np.array([3, 0]), v_dim=8300, stored=E4M3)
    arguments |= {"v_norm": Norm(), "v_scale": SCALES}
    check_cache_call(writer.forward(**arguments)[0], arguments)


@pytest.mark.parametrize("stored", FLOAT8, ids=str)
def test_queries_may_be_float8_beside_any_cache(writer, stored):
    arguments = cache_call(BF16)
    out = np.zeros(arguments["q"].shape, stored)
    writer.forward(**arguments, out=out)
    check_cache_call(out, arguments)


@pytest.mark.parametrize("scale", [None, 0.25, 0.3, 7.0])
@pytest.mark.parametrize("stored", FLOAT8, ids=str)
def test_ties_subnormals_overflow_and_nan_give_the_bytes_of_other_casts(writer, stored, scale):
    divisor, largest = np.float32(scale or 1), float(finfo(stored).max)
    x = np.resize(edges_of(stored) * divisor, (13, 1, 128))
    caches = {name: np.zeros(x.shape, stored) for name in ("k_cache", "v_cache")}
    scales = {"k_scale": scale, "v_scale": scale and np.array([scale], np.float32)}
    writer.forward(q=x, k=x, v=x, slots=np.arange(13), norm=None, **caches, **scales)
    held, is_nan = np.clip(x / divisor, -largest, largest), np.isnan(x)
    by_torch = from_torch(to_torch(held).to(getattr(torch, stored.name)))
    for cache in caches.values():
        assert (np.isnan(cache) == is_nan).all()
        assert same_bits(cache[~is_nan], held.astype(stored)[~is_nan])
        assert same_bits(cache[~is_nan], by_torch[~is_nan])


def test_a_key_is_not_rounded_to_bfloat16_on_its_way(writer):
    ones, cache = np.ones((1, 1, 8), BF16), np.zeros((2, 1, 1, 8), E4M3)
    weight = np.full(8, 2**-4 + 2**-12, np.float32)  # just past a tie, which bfloat16 would make it
    settings = {"k_weight": weight, "norm": Norm(eps=0), "slots": np.array([0])}
    writer.forward(q=ones, k=ones, v=ones, k_cache=cache[0], v_cache=cache[1], **settings)
    assert (cache[0] == 1.125).all()


def test_a_scale_is_read_anew_at_each_call(writer):
    arguments = cache_call(stored=E4M3) | {"k_scale": SCALES.copy()}
    for arguments["v_scale"] in (0.5, 0.01):
        arguments["k_scale"] *= 3
        check_cache_call(writer.forward(**arguments)[0], arguments)


@pytest.mark.parametrize("backend", NUMPY_KERNELS, ids=repr)
@pytest.mark.parametrize("stored", [BF16, E4M3], ids=str)
def test_a_prefill_large_enough_to_bypass_the_cpus_cache(backend, stored):
    slots = np.random.default_rng(0).permutation(1100)[:1001]
    options = {"tokens": (1001,), "heads": (16, 16), "d": 96, "v_dim": 72, "stored": stored}
    arguments = cache_call(BF16, shape=(1100,), slots=slots, **options) | {"v_norm": Norm()}
    for name in ("k_cache", "v_cache"):
        arguments[name] = aligned_nans(arguments[name])
        arguments[name][...] = 7
    check_cache_call(backend.forward(**arguments)[0], arguments)


def test_compiled_code_takes_every_setting():
    arguments = cache_call(BF16, stored=E4M3, v_dim=32, **VARIANTS["axes"])
    arguments |= {"k_scale": SCALES, "v_scale": 0.02, "v_norm": Norm()}
    out = torch.zeros(arguments["q"].shape, dtype=torch.float8_e5m2)
    compiled = torch.compile(qknorm.qk_norm_into_cache, fullgraph=True, backend="aot_eager")
    compiled(**map_arrays(to_torch, arguments), out=out)
    check_cache_call(from_torch(out), arguments)

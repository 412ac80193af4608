"""Bad input gets an error that names the argument, and changes nothing."""

import numpy as np
import pytest
import torch
from backends import BF16, NumPy, map_arrays
from cases import random_call
from torch_backends import Torch, to_torch

import qknorm
from qknorm import Norm, Rope, RopeTable


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def table(*shape, **fields):
    return {"rope": RopeTable(cos=ones(*shape), sin=ones(*shape), **fields), "positions": None}


# Changes to a valid call with q [2, 5, 4, 64] and k [2, 5, 2, 64].
BAD_CALLS = [
    ({"q": 1.0}, TypeError, "q must be a NumPy, PyTorch or JAX array, but got float"),
    ({"k": 1.0}, TypeError, "k must be .*, as q is, but got float"),
    ({"q": ones(5, 64)}, ValueError, r"q has shape \(5, 64\)"),
    ({"q": ones(2, 5, 4, 0)}, ValueError, "d at least 1"),
    ({"k": ones(2, 5, 2, 32)}, ValueError, "k has head_dim 32, but q has head_dim 64"),
    ({"k": ones(2, 6, 2, 64)}, ValueError, r"k has shape \(2, 6, 2, 64\)"),
    ({"q": ones(2, 4, 5, 64), "k": ones(2, 2, 5, 64)}, ValueError, "transposed view"),
    ({"q": ones(2, 4, 5, 64), "k": ones(2, 4, 5, 64)}, ValueError, "transposed view"),
    ({"q": ones(2, 5, 4, 64, dtype=np.int32)}, TypeError, "q has dtype int32"),
    ({"q": ones(2, 5, 4, 64, dtype=np.complex64)}, TypeError, "q has dtype complex64"),
    ({"k": ones(2, 5, 2, 64, dtype=BF16)}, TypeError, "k has dtype bfloat16.*q's dtype, float32"),
    ({"q_weight": ones(64, dtype=np.float16)}, TypeError, "q_weight has dtype float16"),
    ({"k_weight": ones(128)}, ValueError, r"k_weight has shape \(128,\), but k has head_dim 64"),
    ({"k_weight": ones(4, 64)}, ValueError, "k_weight has shape"),
    ({"q_weight": ones()}, ValueError, r"q_weight has shape \(\)"),
    ({"norm": Norm(extent="projection")}, ValueError, r"must be \(256,\) or \(4, 64\)"),
    ({"k": None}, ValueError, "k_weight would have no effect, since k is None"),
    ({"norm": None}, ValueError, "q_weight would have no effect, since norm is None"),
    ({"q_bias": ones(64)}, ValueError, "q_bias needs Norm"),
    ({"norm": "rms"}, TypeError, "norm must be a Norm or None, but got str"),
    ({"rope": {}}, TypeError, "rope must be a Rope"),
    ({"rope": None}, ValueError, "positions would have no effect"),
    ({"rope": Rope(rotary_dim=66)}, ValueError, "rotary_dim is 66, but head_dim is only 64"),
    ({"q": ones(2, 5, 4, 7)}, ValueError, "head_dim is 7"),
    ({"positions": None}, ValueError, "needs positions"),
    ({"positions": ones(5)}, TypeError, "positions has dtype float32"),
    ({"positions": ones(5, dtype=bool)}, TypeError, "positions has dtype bool"),
    ({"positions": range(5)}, TypeError, "positions must be .*but got range"),
    ({"positions": ones(1, dtype=int)}, ValueError, r"positions has shape \(1,\)"),
    ({"positions": ones(2, 1, dtype=int)}, ValueError, "positions has shape"),
    ({"positions": ones(3, 5, dtype=int)}, ValueError, "positions has shape"),
    ({"positions": ones(dtype=int)}, ValueError, "positions has shape"),
    ({"query_scale": float("nan")}, ValueError, "query_scale must be finite"),
    ({"query_scale": 10**400}, ValueError, "query_scale must be finite"),
    ({"query_scale": True}, TypeError, "query_scale must be a number"),
    ({"query_scale": ones(1)}, TypeError, "query_scale must be a number"),
    (table(5, 64), ValueError, "pass one half"),
    (table(5, 16), ValueError, r"rope.cos has shape \(5, 16\), but must be \[..., T, 32\]"),
    (table(4, 32), ValueError, "rope.cos has shape"),
    (table(2, 5, 32) | {"positions": ones(5, dtype=int)}, ValueError, "already looked up"),
    (table(0, 32) | {"positions": ones(5, dtype=int)}, ValueError, r"must be \[P, 32\]"),
    (table(5, 32) | {"positions": np.arange(1, 6)}, ValueError, "holds 5, .* below 5"),
    (table(5, 32) | {"positions": np.arange(-1, 4)}, ValueError, "holds -1, .* at least 0"),
    (table(2, 5, 3, 32), ValueError, "head axis of 3, but .* the 4 heads that q has"),
    (table(2, 5, 4, 32), ValueError, "head axis of 4, but .* the 2 heads that k has"),
    ({"rope": Rope(frequencies=[1] * 33)}, ValueError, "rotary_dim is 66"),
    ({"rope": (ones(5, 32), ones(5, 32))}, TypeError, r"RopeTable\(cos=cos, sin=sin\)"),
    ({"q_weight": torch.nn.RMSNorm(64)}, TypeError, r"module\.weight.*norm_of\(module\)"),
    ({"heads_first": 1}, TypeError, "heads_first must be True or False"),
    ({"heads_first": True}, ValueError, r"k has shape \(2, 2, 5, 64\).*T before heads"),
    (table(5, 32) | {"rope": RopeTable(cos=ones(5, 32), sin=None)}, TypeError, "rope.sin must"),
    (table(5, 32) | {"rope": RopeTable(cos=None, sin=None)}, TypeError, "rope.cos must"),
]
BAD_OUTS = [
    ({"out": ones(2, 5, 4, 64)}, TypeError, "out must be a pair"),
    ({"out": (ones(2, 5, 4, 64),)}, ValueError, "out must be a pair"),
    ({"out": (ones(2, 5, 4, 64), None)}, TypeError, r"out\[1\] must be .*but got None"),
    ({"out": (ones(2, 5, 4, 64), ones(2, 5, 4, 64))}, ValueError, r"out\[1\] has shape"),
    ({"out": (ones(2, 5, 4, 64, dtype=BF16), None)}, TypeError, r"out\[0\] has dtype bfloat16"),
    ({"k": None, "k_weight": None}, ValueError, r"out\[1\] would have no effect"),
    ({"positions": np.array([0, 1, 2, 3, 2**31])}, ValueError, "positions holds 2147483648"),
    ({"positions": np.array([0, 1, 2, 3, -(2**31)], np.int32)}, ValueError, "holds -2147483648"),
    ({"positions": np.full(5, 2**64 - 1, np.uint64)}, ValueError, "holds 18446744073709551615"),
]


@pytest.fixture(params=[NumPy("numpy"), Torch("torch")], ids=repr)
def framework(request):
    return request.param


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS + BAD_OUTS)
def test_a_bad_call_is_refused_before_anything_is_written(framework, change, error, message):
    arguments, out = random_call()
    framework.forward(**arguments, out=out)  # a verdict on a similar call is remembered
    for y in out:
        y[...] = 7
    with pytest.raises(error, match=message):
        framework.forward(**arguments | {"out": out} | change)
    assert all((y == 7).all() for y in out)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": ones()}, ValueError, r"x has shape \(\)"),
        ({"x": ones(3, 0)}, ValueError, r"x has shape \(3, 0\)"),
        ({"x": ones(4, dtype=int)}, TypeError, "x has dtype int64"),
        ({"weight": ones(5)}, ValueError, r"weight has shape \(5,\), but x has a last axis of 4"),
        ({"eps": -1e-6}, ValueError, "eps must be non-negative"),
        ({"eps": None}, TypeError, r"eps must be a number, .*eps=2\*\*-23"),
        ({"weight_offset": float("inf")}, ValueError, "weight_offset must be finite"),
        ({"out": ones(4)}, ValueError, r"out has shape \(4,\), but x has \(3, 4\)"),
    ],
)
def test_a_bad_rms_norm_call_is_refused(framework, arguments, error, message):
    with pytest.raises(error, match=message):
        framework.forward(**{"x": ones(3, 4)} | arguments)


def test_overlap_is_judged_anew_when_only_the_addresses_change(framework):
    memory = np.arange(64, dtype=np.float32)
    x = memory[:16].reshape(4, 4)
    framework.forward(x=x, out=x)
    framework.forward(x=x, out=memory[16:32].reshape(4, 4))
    before = memory.copy()
    for shift in (1, 4, 15):
        with pytest.raises(ValueError, match="out overlaps x"):
            framework.forward(x=x, out=memory[shift : shift + 16].reshape(4, 4))
    with pytest.raises(ValueError, match="out overlaps x"):
        framework.forward(x=x, out=x.T)
    with pytest.raises(ValueError, match="out overlaps weight"):
        framework.forward(x=x, weight=x[1], out=x)
    assert (memory == before).all()


def test_the_outputs_overlap_neither_each_other_nor_the_other_input(framework):
    q, k, spare = ones(3, 3, 2, 4)
    for out, message in [
        ((k, q), r"out\[0\] overlaps k"),
        ((spare, q), r"out\[1\] overlaps q"),
        ((spare, spare), r"out\[1\] overlaps out\[0\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            framework.forward(q=q, k=k, out=out)


@pytest.mark.parametrize(("strides", "message"), [((0, 4), "is broadcast"), ((8, 4), "itself")])
def test_each_output_element_needs_its_own_memory(framework, strides, message):
    out = np.lib.stride_tricks.as_strided(ones(12), (3, 4), strides)
    with pytest.raises(ValueError, match=message):
        framework.forward(x=ones(3, 4), out=out)


def test_a_read_only_array_may_be_read_but_not_written():
    x = ones(3, 4)
    qknorm.rms_norm(x, out=x)
    x.flags.writeable = False
    np.testing.assert_allclose(qknorm.rms_norm(x), 1, rtol=1e-5)
    with pytest.raises(ValueError, match="out is read-only"):
        qknorm.rms_norm(x, out=x)


@pytest.mark.parametrize("name", ["k", "q_weight", "positions"])
def test_frameworks_and_devices_do_not_mix(name):
    arrays, _ = random_call()
    tensors = map_arrays(to_torch, arrays)
    with pytest.raises(TypeError, match=f"{name} must be a NumPy array.*torch.Tensor"):
        qknorm.qk_norm(**arrays | {name: tensors[name]})
    with pytest.raises(TypeError, match=f"{name} must be a dense PyTorch tensor.*numpy.ndarray"):
        qknorm.qk_norm(**tensors | {name: arrays[name]})
    with pytest.raises(ValueError, match=f"{name} is on device meta, but q is on cpu"):
        qknorm.qk_norm(**tensors | {name: tensors[name].to("meta")})


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (ones(4).astype(np.dtype("f4").newbyteorder()), "byte order"),
        (np.ma.masked_array(ones(4)), "MaskedArray"),
        (np.zeros(4, "V2"), "x has dtype"),
        (np.array([1.0], object), "x has dtype object"),
        (torch.ones(4).to_sparse(), "dense"),
        (torch.ones(4).to(torch.float8_e4m3fn), "x has dtype float8"),
    ],
    ids=["byte-order", "masked", "void", "object", "sparse", "float8"],
)
def test_arrays_that_the_kernel_would_misread_are_refused(x, message):
    with pytest.raises(TypeError, match=message):
        qknorm.rms_norm(x)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_advice_on_a_full_width_table_gives_the_right_result(interleaved):
    q, theta = np.array([[[1.0, 2, 3, 4]]]), np.array([[0.3, 1.1]])
    full = np.repeat(theta, 2, -1) if interleaved else np.tile(theta, 2)
    turned = np.array([-2, 1, -4, 3] if interleaved else [-3, -4, 1, 2])

    def rotate(angles):
        table = qknorm.RopeTable(cos=np.cos(angles), sin=np.sin(angles), interleaved=interleaved)
        return qknorm.qk_norm(q, None, rope=table, norm=None)[0]

    with pytest.raises(ValueError, match="pass one half") as error:
        rotate(full)
    layout = "[a, a, b, b, ...]" if interleaved else "[a, b, ..., a, b, ...]"
    advice = str(error.value).partition(f"] of {layout}")[0].rpartition("[")[2]
    half = full[{"..., ::2": np.s_[..., ::2], "..., :2": np.s_[..., :2]}[advice]]
    np.testing.assert_allclose(rotate(half), q * np.cos(full) + turned * np.sin(full))

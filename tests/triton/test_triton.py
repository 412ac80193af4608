"""What the Triton kernels need beyond the conformance suite: their own paths, and their memory."""

import contextlib
import dataclasses
import functools
from unittest import mock

import mpmath
import numpy as np
import pytest
import torch
from backends import BF16, DTYPES, FLOAT8, call_op, differentiable, map_arrays
from cases import cache_call, edges_of, random_call, same_bits, with_axes
from marks import only
from ml_dtypes import finfo
from oracle import check_cache_call, check_forward, check_gradients, conforms
from torch_backends import from_torch, to_torch
from triton_backends import (
    IS_REHEARSAL,
    TRITON_BACKENDS,
    TritonInterpreter,
    interpreter,
    kernels_alone,
)

from qknorm import Norm, Rope
from qknorm._frontends.torch import gpu
from qknorm._spec.call import Call, Operands, Results, rms_norm_settings
from qknorm._tools.demo import SAMPLE

pytest.importorskip("triton")
from triton.runtime.interpreter import interpreter_builder

from qknorm._kernels.triton import launch

LONG = {
    "head": {"d": 8200, "heads": (2, 1)},
    "layer": {"d": 8203, "heads": (2,), "rope": Rope(rotary_dim=5000), "norm": Norm(kind="layer")},
    "rope-alone": {"d": 8200, "heads": (2,), "norm": None, "rope": Rope(interleaved=True)},
    "queries-but-not-keys": {"d": 200, "heads": (35, 3), "norm": Norm(extent="projection")},
    "everything": {
        "d": 4200,
        "heads": (3, 1),
        "norm": Norm(kind="layer", extent="projection", after_rope=True),
        "table": True,
    },
}


@pytest.fixture(params=TRITON_BACKENDS, ids=repr)
def triton(request):
    return request.param


@pytest.mark.parametrize("variant", only(["everything"], LONG))
def test_groups_too_long_for_registers(triton, variant):
    dtype = DTYPES[variant in ("head", "rope-alone")]  # float32 or bfloat16
    arguments, upstream = random_call(dtype, tokens=(2,), **LONG[variant])
    arguments["q"][1] *= dtype.type(1e30)
    conforms(triton, arguments, upstream)


@pytest.mark.exhaustive
def test_a_long_group_in_float64_and_in_place(triton):
    arguments, upstream = random_call(np.float64, tokens=(2,), **LONG["queries-but-not-keys"])
    check_gradients(triton.gradients(upstream, **arguments), upstream, arguments)
    q, k = arguments["q"].copy(), arguments["k"].copy()
    triton.forward(**arguments | {"q": q, "k": k}, out=(q, k))
    check_forward((q, k), arguments)


WALKS = {
    "heads": {"heads": (5, 2), "d": 200, "norm": Norm(eps=0)},
    "heads-with-biases": {"heads": (4, 2), "d": 40, "norm": Norm(kind="layer", eps=0)},
    "tokens": {"heads": (5, 1), "d": 200, "norm": Norm(kind="layer", eps=0), "per_head": True},
    "projection": {"heads": (3, 2), "d": 72, "norm": Norm(extent="projection"), "table": True},
}


@contextlib.contextmanager
def walking(steps):
    """Each program takes so many tiles, as it does among thousands of tokens."""
    with mock.patch.object(launch, "Launch", functools.partial(launch.Launch, steps=steps)):
        gpu.kernel.clear_cache()
        yield
    gpu.kernel.clear_cache()


@pytest.mark.parametrize("variant", only(["heads", "projection"], WALKS))
def test_a_token_has_the_same_bits_however_far_a_program_walks(triton, variant):
    arguments, upstream = random_call(tokens=(7,), **WALKS[variant])
    arguments["q"][2, 1] *= np.float32(1e25)  # which only some tiles must rescale
    found = []
    for steps in (1, 3):
        with walking(steps):
            results = triton.forward(**arguments)
            gradients = triton.gradients(upstream, **arguments)
        check_forward(results, arguments)
        check_gradients(gradients, upstream, arguments)
        found.append([*results, gradients["q"], gradients["k"]])
    assert all(map(same_bits, *found))


@pytest.mark.parametrize("v_norm", [None, Norm(extent="projection")], ids=["heads", "tokens"])
def test_a_program_may_walk_from_the_queries_into_both_caches(triton, v_norm):
    arguments = cache_call(BF16, heads=(6, 2), stored=FLOAT8[0], v_dim=40)
    arguments |= {"v_norm": v_norm, "k_scale": np.float32([0.1, 0.02])}
    with walking(4):
        check_cache_call(triton.forward(**arguments)[0], arguments)


@pytest.mark.parametrize("stored", FLOAT8, ids=str)
def test_a_gpu_without_float8_instructions_gives_the_same_bytes(stored):
    backend, largest = TritonInterpreter("ampere", "cpu", 0), float(finfo(stored).max)
    backend.target = "sm_80"
    x = np.resize(edges_of(stored), (13, 1, 128))
    caches = {name: np.zeros(x.shape, stored) for name in ("k_cache", "v_cache")}
    backend.forward(q=x, k=x, v=x, slots=np.arange(13), norm=None, **caches)
    expected, is_nan = np.clip(x, -largest, largest).astype(stored), np.isnan(x)
    assert (np.isnan(caches["v_cache"]) == is_nan).all()
    assert same_bits(caches["v_cache"][~is_nan], expected[~is_nan])


def planned(call):
    with interpreter(), kernels_alone():
        return gpu.plan(call)


@pytest.mark.parametrize("tokens", [1, 4096, 2**31 + 1, 2**36])
def test_the_grid_stays_within_the_limits_of_cuda_and_rocm(tokens):
    x = torch.empty(tokens, 8192, dtype=torch.bfloat16, device="meta")
    plan = planned(Call(rms_norm_settings(1e-6, 1.0), Operands(x), Results(x)))
    (programs,) = plan.programs
    assert programs * 512 < 2**32 and programs * plan.grid.span >= tokens  # with the most threads


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("model", ["Gemma 3 4B", "Qwen3 8B", "Flux"])
def test_few_tokens_are_spread_over_the_gpu(model, backward):
    from instructions import MODELS, call_of

    one, many = (planned(call_of(MODELS[model], backward, n)).programs[0] for n in (1, 2048))
    assert one >= sum(MODELS[model].heads) / 2  # a program for each head or two
    assert many >= 8 * 132  # an H100's multiprocessors


def test_real_activations(triton):
    with np.load(SAMPLE) as sample:
        q, k, base = sample["q"], sample["k"], float(sample["rope_base"])
    tokens = len(q) if triton.device == "cuda" else 12
    arguments, upstream = random_call(BF16, tokens=(tokens,), heads=(q.shape[1], k.shape[1]))
    real = {"q": q[:tokens].astype(BF16), "k": k[:tokens].astype(BF16), "rope": Rope(base=base)}
    conforms(triton, arguments | real | {"positions": np.arange(tokens)}, upstream)


def in_layout(x, layout):
    if layout == "transposed":
        return x.swapaxes(-3, -2).copy().swapaxes(-3, -2)
    if layout == "axes reversed":
        return x.transpose(3, 2, 1, 0, 4, 5).copy().transpose(3, 2, 1, 0, 4, 5)
    wide = np.zeros((*x.shape[:-1], 2 * x.shape[-1]), x.dtype)
    view = wide[..., ::2] if layout == "every other channel" else wide[..., 1 : 1 + x.shape[-1]]
    view[...] = x
    return view


@pytest.mark.parametrize(
    "layout", ["transposed", "axes reversed", "every other channel", "unaligned"]
)
def test_every_layout_gives_the_same_bits_in_place_and_out(triton, layout):
    arguments, upstream = random_call(BF16, tokens=(2, 2, 2, 3), heads=(2, 1), d=32)
    expected = triton.forward(**arguments)
    views = {name: in_layout(arguments[name], layout) for name in "qk"}
    dys = tuple(in_layout(dy, layout) for dy in upstream)
    check_gradients(triton.gradients(dys, **arguments | views), upstream, arguments)
    assert all(map(same_bits, triton.forward(**arguments | views), expected))
    triton.forward(**arguments | views, out=(views["q"], views["k"]))
    assert all(map(same_bits, views.values(), expected))
    check_forward(expected, arguments)


def test_a_tables_halves_may_differ_in_dtype_and_alignment(triton):
    arguments, upstream = random_call(BF16, table=True)
    rows = np.zeros((2, 5, 36), np.float32)  # aligned for float32, but not for bfloat16
    rows[..., :32] = arguments["rope"].sin
    table = dataclasses.replace(arguments["rope"], sin=rows[..., :32])
    conforms(triton, arguments | {"rope": table}, upstream)


def test_a_table_with_each_angle_twice_is_read_where_it_lies(triton):
    arguments, upstream = random_call(table=True, rope=Rope(interleaved=True))
    table = map_arrays(lambda x: np.repeat(x, 2, -1)[..., ::2], arguments["rope"])
    with mock.patch.object(launch.Launch, "_with_copies", side_effect=AssertionError):
        conforms(triton, arguments | {"rope": table}, upstream)


@pytest.mark.parametrize(
    "rope",
    [Rope(base=1), Rope(base=0.01), Rope(factor=0.001), Rope(base=1e300), Rope(rotary_dim=2)],
    ids=["constant", "rising", "turns-a-position", "vanishing", "one-pair"],
)
def test_unusual_frequencies(triton, rope):
    conforms(triton, *random_call(rope=rope))


@pytest.mark.skipif(IS_REHEARSAL, reason="the C++ kernel gives a rehearsal's results")
@pytest.mark.parametrize(("dtype", "allowed"), [(np.float32, 2e-7), (np.float64, 1e-8)])
def test_far_angles_are_nearer_the_truth_than_float64_angles(triton, dtype, allowed):
    positions, q = np.array([2**31 - 1, 1 - 2**31, 1_234_567_891]), np.zeros((3, 1, 192), dtype)
    q[..., :96] = 1
    y, _ = triton.forward(q=q, k=None, norm=None, rope=Rope(factor=0.7), positions=positions)
    with mpmath.workdps(40):
        wavelengths = [0.7 * mpmath.mpf(10_000) ** (mpmath.mpf(i) / 96) for i in range(96)]
        exact = np.array(
            [[complex(mpmath.expj(int(p) / w)) for w in wavelengths] for p in positions]
        )
    assert np.abs(y[:, 0] - np.concatenate([exact.real, exact.imag], -1)).max() < allowed


@pytest.mark.parametrize("axis", range(4))
def test_offsets_beyond_2_to_the_31_elements(triton, axis):
    """Each stride fits 32 bits, and its product with an index does not."""
    arguments, _ = random_call(BF16, tokens=(4, 4), heads=(4,), d=4)
    tensors = map_arrays(lambda x: to_torch(x).to(triton.device), arguments)
    strides = [2**30 - 64 if i == axis else step for i, step in enumerate(tensors["q"].stride())]
    q = torch.empty_strided((4,) * 4, strides, dtype=torch.bfloat16, device=triton.device)
    q.copy_(tensors["q"])  # on the CPU, the pages between the elements are never touched
    with triton.context():
        call_op(tensors | {"q": q, "out": (q, None)})
    check_forward((from_torch(q), None), arguments)


@pytest.mark.parametrize("leaves", [("k",), ("q_weight",), ("k_bias", "q")], ids=str)
def test_each_gradient_is_the_same_when_others_are_not_wanted(triton, leaves):
    arguments, upstream = random_call(norm=Norm(kind="layer"))
    found = triton.gradients(upstream, **arguments)
    with triton.context():
        tensors, dys = map_arrays(triton.wrap, (arguments, upstream))
        wanted = [tensors[name].requires_grad_() for name in leaves]
        loss = sum((y * dy).sum() for y, dy in zip(call_op(tensors), dys, strict=True))
        some = map_arrays(from_torch, torch.autograd.grad(loss, wanted))
    check_gradients(found | dict(zip(leaves, some, strict=True)), upstream, arguments)


def test_runs_repeat_bit_for_bit(triton):
    arguments, upstream = random_call(tokens=(3000 if triton.device == "cuda" else 40,))
    first, second = (triton.gradients(upstream, **arguments).values() for _ in range(2))
    assert all(map(same_bits, first, second))


@contextlib.contextmanager
def recording():
    """The interpreter's memory traffic, as (launch, program, what, addresses)."""
    events, builder = [], interpreter_builder
    launches = mock.Mock(wraps=builder.set_grid_dim)

    def noting(what, method, mask_index):
        def note(*args):
            addresses = args[0].data[args[mask_index].data != 0].tolist() if args else []
            events.append((launches.call_count, builder.grid_idx, what, addresses))
            return method(*args)

        return note

    with (
        interpreter(),
        kernels_alone(),
        mock.patch.multiple(
            builder,
            set_grid_dim=launches,
            create_masked_load=noting("load", builder.create_masked_load, 1),
            create_masked_store=noting("store", builder.create_masked_store, 2),
            create_barrier=noting("barrier", builder.create_barrier, None),
        ),
    ):
        yield events


def addresses_of(*tensors):
    found = []
    for x in tensors:
        offsets = np.tensordot(x.stride(), np.indices(x.shape), 1)
        found += (x.data_ptr() + x.element_size() * offsets).ravel().tolist()
    return found


RAGGED = {
    "gemma": {"d": 256},
    "partial": {"d": 75, "rope": Rope(rotary_dim=22), "table": True},
    "interleaved": {"d": 75, "rope": Rope(rotary_dim=22, interleaved=True), "per_head": True},
    "projection": {"d": 72, "norm": Norm(kind="layer", extent="projection")},
    "axes": {"d": 40, "rope": with_axes(Rope(rotary_dim=28), 14)},
    "full-table": {"d": 40, "rope": Rope(rotary_dim=28), "table": True, "full": True},
    "long": LONG["queries-but-not-keys"],
}


@pytest.mark.parametrize("variant", only(["partial", "projection"], RAGGED))
def test_in_place_has_no_race_in_any_order_of_programs_and_threads(variant):
    tensors = map_arrays(
        to_torch, random_call(tokens=(7,), **{"heads": (5, 3)} | RAGGED[variant])[0]
    )
    out = tensors["q"], tensors["k"]
    with recording() as events, walking(3):
        call_op(tensors | {"out": out})
    last = events[-1][0]
    assert last == (2 if variant == "long" else 1)  # q and k share a launch
    readers, unsettled, written = {}, set(), []
    for _, program, what, addresses in (event for event in events if event[0] == last):
        if what == "load":
            unsettled.update(addresses)
            for address in addresses:
                readers.setdefault(address, []).append(program)
        elif what == "barrier":
            unsettled.clear()
        else:
            assert unsettled.isdisjoint(addresses)
            assert all(readers[address] == [program] for address in addresses)
            written += addresses
    assert all(len(readers[address]) == 1 for address in written)
    assert sorted(written) == sorted(addresses_of(*out))


@pytest.mark.parametrize("variant", only(["partial", "projection"], RAGGED))
def test_backward_stays_inside_its_arrays_and_writes_each_element_once(variant):
    call = random_call(tokens=(7,), **{"heads": (5, 3)} | RAGGED[variant])
    (tensors, upstream), given, scratch = map_arrays(to_torch, call), [], []
    map_arrays(given.append, (tensors, upstream))
    leaves = [tensors[name].requires_grad_() for name in differentiable(tensors)]
    with recording():
        results = call_op(tensors)

    def keep(*arguments, empty=torch.empty, **options):
        scratch.append(empty(*arguments, **options))
        return scratch[-1]

    with recording() as events, walking(3), mock.patch.object(torch, "empty", keep):
        gradients = torch.autograd.grad(results, leaves, upstream)
    loaded, stored = (
        [address for _, _, what, addresses in events if what == kind for address in addresses]
        for kind in ("load", "store")
    )
    # The parts of the scratch memory are padded, so only what is read of it must be written.
    used = set(loaded) & set(addresses_of(*scratch))
    assert set(loaded) <= set(addresses_of(*given, *scratch))
    assert sorted(stored) == sorted([*addresses_of(*gradients), *used])

"""The other ways to say a call: `heads_first`, keys of another length, other libraries' tables."""

from unittest import mock

import numpy as np
import pytest
from backends import map_arrays
from cases import random_call, same_bits, with_axes
from oracle import check_forward, conforms

import qknorm
from qknorm import Norm, Rope, RopeTable, reference


def swap(x):
    return x.swapaxes(1, 2).copy() if x.ndim == 4 else x


@pytest.mark.parametrize("table", [False, "heads"])
def test_heads_first_even_where_the_shapes_cannot_tell(backend, table):
    arguments, _ = random_call(tokens=(2, 3), heads=(3, 3), d=8, table=table, per_head=True)
    swapped = map_arrays(swap, arguments) | {"heads_first": True}
    results = backend.forward(**swapped)
    check_forward(map_arrays(swap, results), arguments)
    np.testing.assert_allclose(reference.qk_norm(**swapped), results, atol=1e-5)


def test_heads_first_in_place_returns_the_callers_arrays():
    arguments, _ = random_call()
    swapped = map_arrays(swap, arguments)
    q, k = qknorm.qk_norm(**swapped, heads_first=True, out=(swapped["q"], swapped["k"]))
    assert q is swapped["q"] and k is swapped["k"]
    check_forward((swap(q), swap(k)), arguments)


def test_keys_of_another_length_without_rope(backend):
    options = {"rope": None, "d": 8, "norm": Norm(kind="layer", extent="projection")}
    arguments, (dq, _) = random_call(**options)
    longer, (_, dk) = random_call(tokens=(2, 9), **options)
    arguments["k"] = longer["k"]
    if backend.name.startswith("numpy"):  # whose backward pass here is one call of the kernel
        check_forward(backend.forward(**arguments), arguments)
    else:
        conforms(backend, arguments, (dq, dk))


def test_a_position_outside_the_table_never_gives_a_number(backend):
    arguments, _ = random_call(tokens=(3,), d=8, table="positions")
    for position in (-1, 50):
        try:
            q = backend.forward(**arguments | {"positions": np.array([0, position, 49], np.int32)})[
                0
            ]
        except ValueError as error:
            assert f"positions holds {position}" in str(error)
        else:
            assert np.isnan(q[1]).all() and np.isfinite(q[::2]).all()


def test_frequencies_and_magnitude_by_hand(backend):
    rope = Rope(frequencies=[0.5, 0], magnitude=2, factor=4)
    q = np.array([[[1, 2, 3, 4, 5]]], np.float32)
    found = backend.forward(q=q, k=None, norm=None, rope=rope, positions=np.array([8], np.int32))
    c, s = 2 * np.cos(1), 2 * np.sin(1)
    np.testing.assert_allclose(found[0][0, 0], [c - 3 * s, 4, 3 * c + s, 8, 5], rtol=1e-6)


def test_each_set_of_frequencies_gets_its_own_angles(cpu_kernel):
    for last in (0.25, 0.5, 0.25):
        arguments, _ = random_call(d=4, rope=Rope(frequencies=[1, last]))
        check_forward(cpu_kernel.forward(**arguments), arguments)


def test_frequencies_are_kept_as_a_tuple():
    rope = Rope(frequencies=np.array([1, 0.5], np.float32))
    assert {rope: 1}[Rope(frequencies=[1, 0.5], rotary_dim=4)] and rope.frequencies == (1.0, 0.5)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"frequencies": []}, ValueError, "frequencies must hold at least one"),
        ({"frequencies": 1.0}, TypeError, "frequencies must be a sequence"),
        ({"frequencies": np.ones((2, 2))}, TypeError, r"frequencies\[0\] must be a number"),
        ({"frequencies": [1, np.nan]}, ValueError, r"frequencies\[1\] must be finite"),
        ({"frequencies": [1], "base": 100}, ValueError, "base is 100.0, but would have no effect"),
        ({"frequencies": [1], "rotary_dim": 4}, ValueError, "has 1 values, but rotary_dim is 4"),
        ({"magnitude": 0}, ValueError, "magnitude must be positive"),
    ],
)
def test_a_bad_rope_is_refused(fields, error, message):
    with pytest.raises(error, match=message):
        Rope(**fields)


@pytest.mark.parametrize("interleaved", [False, True])
def test_from_full_is_x_cos_plus_rotated_x_sin_whatever_its_entries(backend, interleaved):
    q = random_call(d=12)[0]["q"]
    cos, sin = np.random.default_rng(0).uniform(-1, 1, (2, 5, 8)).astype(np.float32)
    x = q[..., :8]
    if interleaved:
        turned = np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    else:
        turned = np.concatenate([-x[..., 4:], x[..., :4]], -1)
    call = {"q": q, "k": None, "rope": RopeTable.from_full(cos, sin, interleaved), "norm": None}
    for y, _ in (backend.forward(**call), qknorm.reference.qk_norm(**call)):
        np.testing.assert_allclose(y[..., :8], x * cos[:, None] + turned * sin[:, None], atol=1e-5)
        assert (y[..., 8:] == q[..., 8:]).all()


def test_from_full_reads_no_value():
    table = mock.NonCallableMock(["shape", "dtype", "ndim"], shape=(5, 8), ndim=2)
    assert RopeTable.from_full(table, table).cos is table


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_full_table_can_be_made_in_a_trace_or_passed_into_one(name):
    framework = pytest.importorskip(name)
    arguments, _ = random_call(heads=(2,), table=True, full=True, norm=None)
    given = arguments["q"], arguments["rope"]

    def stage(q, table):
        tables = table, RopeTable.from_full(table.cos, table.sin)
        return [qknorm.qk_norm(q, None, rope=t, norm=None, query_scale=0.37) for t in tables]

    if name == "jax":
        found = framework.jit(stage)(*given)
    else:
        compiled = framework.compile(stage, fullgraph=True, backend="aot_eager")
        found = compiled(*map_arrays(framework.from_numpy, given))
    for results in map_arrays(np.asarray, found):
        check_forward(results, arguments)


def test_a_tokens_bits_do_not_depend_on_whether_its_neighbours_pairs_are_equal(cpu_kernel, dtype):
    arguments, _ = random_call(dtype, tokens=(40,), heads=(3,), d=128, table=True, full=True)
    together, _ = cpu_kernel.forward(**arguments)
    for token in range(40):
        alone = map_arrays(lambda x, t=token: x[t : t + 1] if x.ndim > 1 else x, arguments)
        assert same_bits(cpu_kernel.forward(**alone)[0][0], together[token])


def test_each_pair_turns_by_the_position_on_its_axis(backend):
    rope, q = Rope(frequencies=(1, 1, 1), axes=(2, 0, 1)), np.zeros((1, 1, 6), np.float32)
    q[..., :3] = 1
    call = {"q": q, "k": None, "rope": rope, "norm": None, "positions": np.array([[3], [5], [7]])}
    for y, _ in (backend.forward(**call), qknorm.reference.qk_norm(**call)):
        np.testing.assert_allclose(y[0, 0], [*np.cos([7, 3, 5]), *np.sin([7, 3, 5])], atol=1e-6)


def test_text_has_the_same_bits_with_one_position_or_with_three(backend):
    arguments, _ = random_call(tokens=(3, 5))
    expected, rope = backend.forward(**arguments), with_axes(Rope(), 32)
    for positions in (arguments["positions"], np.stack([arguments["positions"]] * 3)):
        found = backend.forward(**arguments | {"rope": rope, "positions": positions})
        assert all(map(same_bits, found, expected))


@pytest.mark.parametrize(
    ("axes", "shape", "error", "message"),
    [
        ((24, 20, 20), (3, 2, 5), ValueError, "axes has 3 values, but 64 channels rotate"),
        ((0, -1) * 16, (2, 2, 5), ValueError, r"axes\[1\] must be at least 0"),
        ((0, 1.0) * 16, (2, 2, 5), TypeError, r"axes\[1\] must be an integer"),
        (3, (3, 2, 5), TypeError, "axes must be a sequence"),
        ((0, 2) * 16, (4, 2, 5), ValueError, r"\(4, 2, 5\), but must be \(3, 2, 5\) for the 3"),
        ((0, 2) * 16, (2, 5, 3), ValueError, r"\(2, 5, 3\), but must be \(3, 2, 5\)"),
        ((0, 2) * 16, (3, 1, 2, 5), ValueError, r"\(3, 1, 2, 5\), but must be \(3, 2, 5\)"),
        ((0, 2) * 16, (3, 5), ValueError, r"\(3, 5\), but must be \(5,\) or \(2, 5\)"),
    ],
)
def test_axes_that_do_not_fit_are_refused(axes, shape, error, message):
    with pytest.raises(error, match=message):
        qknorm.qk_norm(
            np.ones((2, 5, 1, 64)), None, rope=Rope(axes=axes), positions=np.ones(shape, int)
        )


def test_from_complex_multiplies_neighbours():
    q, freqs = random_call(d=8)[0]["q"], np.exp(1j * np.arange(20).reshape(5, 4)).astype("c8")
    y = qknorm.qk_norm(q, None, rope=RopeTable.from_complex(freqs), norm=None)[0]
    np.testing.assert_allclose(y.view("c8"), q.view("c8") * freqs[:, None], atol=1e-5)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: RopeTable.from_full([1], [1]), TypeError, "cos must be an array"),
        (lambda: RopeTable.from_full(np.ones((2, 4)), np.ones(4)), ValueError, "sin has shape"),
        (lambda: RopeTable.from_full(*np.ones((2, 2, 3))), ValueError, "cos has 3 entries"),
        (lambda: RopeTable.from_complex(np.ones((2, 2))), TypeError, "freqs has dtype float64"),
    ],
)
def test_a_bad_table_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()

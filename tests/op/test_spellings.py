"""The other ways to say a call: `heads_first`, keys of another length, other libraries' tables."""

import numpy as np
import pytest
from backends import map_arrays
from cases import random_call, same_bits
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


def full_table(interleaved):
    theta = np.random.default_rng(0).uniform(0, 7, (5, 4)).astype(np.float32)
    full = np.repeat(theta, 2, -1) if interleaved else np.tile(theta, 2)
    return np.cos(full), np.sin(full)


@pytest.mark.parametrize("interleaved", [False, True])
def test_from_full_is_x_cos_plus_rotated_x_sin_and_the_other_pairing_is_refused(interleaved):
    q, (cos, sin) = random_call(d=12)[0]["q"], full_table(interleaved)
    x = q[..., :8]
    if interleaved:
        turned = np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    else:
        turned = np.concatenate([-x[..., 4:], x[..., :4]], -1)
    y = qknorm.qk_norm(q, None, rope=RopeTable.from_full(cos, sin, interleaved), norm=None)[0]
    np.testing.assert_allclose(y[..., :8], x * cos[:, None] + turned * sin[:, None], atol=1e-5)
    assert same_bits(y[..., 8:], q[..., 8:])
    with pytest.raises(ValueError, match=f"cos must hold the same.*pass interleaved={interleaved}"):
        RopeTable.from_full(cos, sin, not interleaved)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_in_a_trace_a_pair_whose_entries_differ_gives_nan(name):
    framework = pytest.importorskip(name)
    cos, sin = full_table(False)
    sin[3, 5] += 1

    def kept(cos, sin):
        return RopeTable.from_full(cos, sin).sin

    if name == "jax":
        found = framework.jit(kept)(cos, sin)
    else:
        found = framework.compile(kept, fullgraph=True, backend="eager")(
            *map(framework.from_numpy, (cos, sin))
        )
    sin[3, 1] = np.nan
    np.testing.assert_array_equal(found, sin[:, :4])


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

"""The op under JAX's transformations."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import map_arrays
from cases import random_call, with_axes
from jax.test_util import check_grads
from oracle import check_forward, check_gradients
from processes import output_of

import qknorm
from qknorm import Norm, Rope, reference

LEARNED = ("q", "k", "q_weight", "k_weight")


def jax_call(**options):
    arguments, upstream = random_call(**options)
    return arguments, upstream, *map_arrays(jnp.asarray, (arguments, upstream))


def as_function(arguments, names):
    """The op as a function of the named arguments, and their values."""

    def function(*values):
        values = jax.tree.map(jnp.asarray, values)  # check_grads hands over NumPy arrays
        return qknorm.qk_norm(**arguments | dict(zip(names, values, strict=True)))

    return function, [arguments[name] for name in names]


def kernel_calls(function, *values):
    text = jax.jit(function).lower(*values).compile().as_text()
    assert "callback" not in text
    return len(re.findall('custom_call_target="qknorm"', text))


def total(results):
    return sum(jnp.sin(y).sum() for y in results)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_forward_and_backward_each_call_the_kernel_once(wrap):
    arguments, upstream, arrays, dy = jax_call()
    function, values = as_function(arrays, (*LEARNED, "positions"))

    def step(positions, *learned):
        y, pullback = jax.vjp(lambda *x: wrap(function)(*x, positions), *learned)
        return y, pullback(dy)

    assert kernel_calls(function, *values) == 1
    assert kernel_calls(step, values[4], *values[:4]) == 2
    y, found = map_arrays(np.asarray, jax.jit(step)(values[4], *values[:4]))
    check_forward(y, arguments)
    check_gradients(dict(zip(LEARNED, found, strict=True)), upstream, arguments)


def test_large_calls_are_shared_between_threads_and_repeat_exactly():
    arguments, upstream, arrays, dy = jax_call(tokens=(3, 333), d=128)
    function, values = as_function(arrays, LEARNED)
    step = jax.jit(lambda *x: (function(*x), jax.vjp(function, *x)[1](dy)))
    first, *others = (map_arrays(np.asarray, x) for x in [step(*values) for _ in range(20)])
    check_forward(first[0], arguments)
    check_gradients(dict(zip(LEARNED, first[1], strict=True)), upstream, arguments)
    for other in others:
        np.testing.assert_equal(other, first)


@pytest.mark.parametrize("name", LEARNED)
def test_the_gradient_of_one_argument_from_one_output(name):
    _, _, arrays, _ = jax_call(tokens=(3,), d=8)
    function, (x,) = as_function(arrays, [name])
    own = "qk".index(name[0])
    check_grads(lambda x: function(x)[own], (x,), 1, ["fwd", "rev"], eps=1e-3, atol=0.02, rtol=0.02)
    assert not jax.grad(lambda x: function(x)[1 - own].sum())(x).any()


@pytest.mark.parametrize(
    "norm", [Norm(), Norm(kind="layer", after_rope=True)], ids=["rms", "layer"]
)
def test_second_derivatives_in_both_modes_match_finite_differences(norm):
    with jax.enable_x64():
        _, _, arrays, _ = jax_call(dtype=np.float64, tokens=(2,), heads=(2, 1), d=4, norm=norm)
        check_grads(*as_function(arrays, LEARNED), order=2, eps=1e-6)


def test_the_hessian_of_a_sum():
    x, d = np.array([1.0, 2, 3, 4]), 4
    r = (np.mean(x**2) + 1e-6) ** -0.5
    expected = 3 * r**5 / d**2 * x.sum() * np.outer(x, x)
    expected -= r**3 / d * (x[:, None] + x + x.sum() * np.eye(d))
    found = jax.hessian(lambda x: qknorm.rms_norm(x).sum())(jnp.asarray(x))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_table_is_a_pytree_with_gradients():
    arguments, _, arrays, _ = jax_call(table=True, rope=Rope(rotary_dim=8, interleaved=True))
    function, values = as_function(arrays, ["rope"])
    check_forward(map_arrays(np.asarray, jax.jit(function)(*values)), arguments)
    found = jax.grad(lambda table: function(table)[1].sum())(*values)
    unit = replace(arguments["rope"], cos=np.ones((5, 4)), sin=np.zeros((5, 4)))
    y = reference.qk_norm(**arguments | {"rope": unit})[1][..., :8]
    assert (found.rotary_dim, found.interleaved) == (8, True)
    np.testing.assert_allclose(found.cos, (y[..., ::2] + y[..., 1::2]).sum(-2), atol=1e-5)


def test_a_table_is_a_pytree_before_the_op_has_run():
    code = """
        import qknorm, jax, jax.numpy as jnp
        print(len(jax.tree.leaves(qknorm.RopeTable(cos=jnp.ones((1, 2)), sin=jnp.ones((1, 2))))))
    """
    assert output_of(code) == "2"


@pytest.mark.parametrize("shape", [(5,), (1, 5), (2, 5)], ids=str)
@pytest.mark.parametrize(
    ("mapped", "table", "uses_kernel"),
    [
        (("q", "k"), False, True),
        (("q", "k"), True, True),
        (("q", "k", "positions"), False, True),
        (("q", "k", "rope"), True, True),
        (("positions",), False, False),
        (("q",), False, False),
        ((*LEARNED, "positions"), False, False),
    ],
    ids=str,
)
def test_vmap_equals_a_loop(mapped, table, uses_kernel, shape):
    calls = []
    for seed in range(3):
        angles = random_call(tokens=shape, table=table, d=8, seed=seed)[0]
        call = random_call(d=8, seed=seed)[0] | {n: angles.get(n) for n in ("rope", "positions")}
        calls.append((calls or [call])[0] | {name: call[name] for name in mapped})
    function, _ = as_function(map_arrays(jnp.asarray, calls[0]), mapped)
    stacks = [jax.tree.map(lambda *x: jnp.stack(x, 1), *(c[n] for c in calls)) for n in mapped]
    found = jax.vmap(function, in_axes=1)(*stacks)
    for i, call in enumerate(calls):
        check_forward([np.asarray(y[i]) for y in found], call)
    assert kernel_calls(jax.vmap(function, in_axes=1), *stacks) == uses_kernel


def test_vmap_leaves_an_unmapped_side_unmapped():
    arguments, _, arrays, _ = jax_call()
    function, (q,) = as_function(arrays, ["q"])
    q, k = jax.vmap(function, out_axes=(0, None))(q[None])
    check_forward((np.asarray(q[0]), np.asarray(k)), arguments)


def test_vmap_of_grad_gives_each_example_its_own_weight_gradient():
    arguments, upstream, arrays, dy = jax_call()
    names = (*LEARNED, "positions")
    function, values = as_function(arrays, names)

    def gradients(dy, *x):
        return jax.vjp(lambda *learned: function(*learned, x[4]), *x[:4])[1](dy)

    found = jax.vmap(gradients, (0, 0, 0, None, None, 0))(dy, *values)
    for i in range(2):
        row = arguments | {name: arguments[name][i] for name in ("q", "k", "positions")}
        mine = {name: np.asarray(g[i]) for name, g in zip(LEARNED, found, strict=True)}
        check_gradients(mine, [x[i] for x in upstream], row)


def test_scan_with_traced_positions_and_its_gradient():
    arguments, upstream, arrays, dy = jax_call()

    def scanned(q, k, q_weight, k_weight):
        def step(_, row):
            return None, as_function(arrays, (*LEARNED, "positions"))[0](
                *row[:2], q_weight, k_weight, row[2]
            )

        return jax.lax.scan(jax.checkpoint(step), None, (q, k, arrays["positions"]))[1]

    y, pullback = jax.vjp(scanned, *(arrays[name] for name in LEARNED))
    check_forward(map_arrays(np.asarray, y), arguments)
    found = dict(zip(LEARNED, map(np.asarray, pullback(dy)), strict=True))
    check_gradients(found, upstream, arguments)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_an_export_holds_plain_code_without_float64(platform):
    _, _, arrays, _ = jax_call()
    function, values = as_function(arrays, (*LEARNED, "positions"))
    step = jax.jit(jax.value_and_grad(lambda *x: total(function(*x)), (0, 1, 2, 3)))
    text = jax.export.export(step, platforms=[platform])(*values).mlir_module()
    assert "custom_call" not in text and "f64" not in text and "cosine" in text


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.disable_jit(),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.numpy_dtype_promotion("strict"),
    ],
)
def test_debugging_modes_change_nothing(setting):
    arguments, _, arrays, _ = jax_call()
    function, (q,) = as_function(arrays, ["q"])
    with setting():
        y, tangents = jax.jvp(function, (q,), (q,))
    check_forward(map_arrays(np.asarray, y), arguments)
    np.testing.assert_allclose(tangents[0], 0, atol=1e-4)  # the norm undoes a stretch of q


def test_a_refused_handler_gives_one_warning_and_the_plain_code():
    code = """
        import ctypes, warnings, jax, jax.numpy as jnp, qknorm
        from qknorm._kernels.cpu import kernel
        # A handler that states no version of the interface.
        mute = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda frame: None)
        kernel.xla_handler = lambda: jax.ffi.pycapsule(mute)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [qknorm.rms_norm(jnp.full(n, 3.0))[0] for n in (4, 8)]
        print(*(f"{y:.4f}" for y in results), *(w.message for w in caught), sep="\\n")
    """
    first, second, warning = output_of(code).splitlines()
    assert first == second == "1.0000" and "this jaxlib refused it" in warning


def test_out_and_other_frameworks_are_refused():
    arguments, _, arrays, _ = jax_call()
    with pytest.raises(ValueError, match="out= does not work with JAX"):
        qknorm.qk_norm(**arrays, out=(arrays["q"], arrays["k"]))
    with pytest.raises(TypeError, match=r"positions must be a JAX array.*list"):
        qknorm.qk_norm(**arrays | {"positions": arguments["positions"].tolist()})


@pytest.mark.parametrize("position", [np.int32(-(2**31)), np.uint32(2**31)])
def test_a_position_out_of_range_never_gives_a_number(position):
    _, _, arrays, _ = jax_call()
    function, _ = as_function(arrays, ["positions"])
    positions = jnp.full(5, position)
    with pytest.raises(ValueError, match=f"positions holds {position}"):
        function(positions)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="positions holds"):
        jax.block_until_ready(jax.jit(function)(positions))
    assert jnp.isnan(jax.vmap(function)(positions[None])[0]).all()  # the plain code


def test_numpy_arrays_and_nnx_params_beside_a_jax_q():
    nnx = pytest.importorskip("flax.nnx")
    arguments, _ = random_call(table="positions")
    mixed = {
        "q": jnp.asarray(arguments["q"]),
        "q_weight": nnx.Param(jnp.asarray(arguments["q_weight"])),
        "k_weight": arguments["k_weight"].astype(np.float64),
        "positions": arguments["positions"].astype(np.int64),
    }
    check_forward(map_arrays(np.asarray, qknorm.qk_norm(**arguments | mixed)), arguments)
    with pytest.raises(ValueError, match="positions holds 4294967296"):  # which JAX would make 0
        qknorm.qk_norm(**arguments | mixed | {"positions": np.full(5, 2**32)})


@pytest.mark.parametrize("table", ["heads", "positions"])
@pytest.mark.parametrize("axis", [0, None], ids=["mapped-table", "one-table"])
def test_vmap_with_a_table_that_has_heads_or_is_looked_up(table, axis):
    calls = [random_call(tokens=(3,), heads=(3,), d=8, table=table, seed=i)[0] for i in range(3)]
    ropes = [call["rope"] for call in calls] if axis == 0 else [calls[0]["rope"]] * 3
    rope = jax.tree.map(lambda *x: jnp.stack(x), *ropes) if axis == 0 else ropes[0]
    positions = calls[0].get("positions")
    q = jnp.stack([call["q"] for call in calls])
    found = jax.vmap(
        lambda q, rope: qknorm.qk_norm(q, None, rope=rope, positions=positions)[0], (0, axis)
    )(q, rope)
    for y, x, one in zip(found, q, ropes, strict=True):
        np.testing.assert_allclose(
            y, reference.qk_norm(x, None, rope=one, positions=positions)[0], atol=1e-5
        )


@pytest.mark.parametrize("axis", [0, 1, None])
def test_vmap_keeps_a_tokens_several_positions_together(axis):
    rope = with_axes(qknorm.Rope(), 4)
    arguments, _ = random_call(tokens=(3, 3), heads=(2,), d=8, rope=rope)
    q, positions = arguments["q"], arguments["positions"]
    given = positions[:, 0] if axis is None else np.moveaxis(positions, 1, axis)
    function = jax.vmap(lambda q, p: qknorm.qk_norm(q, None, rope=rope, positions=p)[0], (0, axis))
    whole = positions[:, :1] if axis is None else positions
    expected = reference.qk_norm(q, None, rope=rope, positions=whole)[0]
    np.testing.assert_allclose(function(q, given), expected, atol=1e-5)
    assert kernel_calls(function, q, given) == 1

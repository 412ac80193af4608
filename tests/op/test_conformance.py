"""Every back end, instruction set and dtype against the float64 reference."""

import json
from pathlib import Path

import numpy as np
import pytest
from backends import DTYPES, map_arrays
from cases import VARIANTS, listed, random_call, scattered, with_axes
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import check_forward, conforms

import qknorm
from qknorm import Norm, Rope

GOLDEN = Path(__file__).parents[1] / "golden"
PRESETS = json.loads((GOLDEN / "cases.json").read_text())["presets"]

# The forms that the C++ kernel has code of its own for. Their sizes give each a full chunk and a
# ragged one, of rotated channels and of others, and their head counts more than one batch.
SPECIALISED = {
    f"{name}-{pairing}": {
        "d": 190,
        "heads": (21, 2),
        "rope": Rope(rotary_dim=104, interleaved=pairing == "interleaved"),
        **variant,
    }
    for name, variant in {
        "rms": {},
        "layer": {"norm": Norm(kind="layer"), "per_head": True},
        "after-rope": {"norm": Norm(after_rope=True), "table": True},
        "projection": {"norm": Norm(extent="projection")},
    }.items()
    for pairing in ("halves", "interleaved")
} | {"many-heads": {"d": 8, "heads": (65, 64), "norm": Norm(kind="layer", extent="projection")}}


@pytest.mark.parametrize("variant", VARIANTS)
def test_qk_norm_matches_the_reference(backend, dtype, variant):
    conforms(backend, *random_call(dtype, **VARIANTS[variant]))


@pytest.mark.parametrize("variant", SPECIALISED)
def test_each_specialised_form_matches_the_reference(compiled, dtype, variant):
    conforms(compiled, *random_call(dtype, **SPECIALISED[variant]))


@pytest.mark.parametrize("interleaved", [False, True])
def test_every_head_size_with_every_other_entry_of_a_table(cpu_kernel, dtype, interleaved):
    for d in (*range(2, 140, 6), 1040):
        rope = Rope(interleaved=interleaved)
        arguments, _ = random_call(dtype, tokens=(2,), heads=(2,), d=d, rope=rope, table=True)
        table = map_arrays(lambda x: np.repeat(x, 2, -1)[..., :-1][..., ::2], arguments["rope"])
        check_forward(cpu_kernel.forward(**arguments | {"rope": table}), arguments)


@pytest.mark.parametrize("shape", [(1,), (7,), (3, 640), (2, 3, 1, 1153), (2, 5376)], ids=str)
def test_rms_norm_matches_the_reference(backend, dtype, shape):
    rng = np.random.default_rng(0)
    x, dy, weight = (rng.standard_normal(s).astype(dtype) for s in (shape, shape, shape[-1:]))
    conforms(backend, {"x": x, "weight": weight, "eps": 1e-5}, (dy, None))


def test_no_weight_means_a_multiplier_of_one_whatever_the_offset(backend, dtype):
    arguments, upstream = random_call(dtype, norm=Norm(weight_offset=0))
    del arguments["q_weight"], arguments["k_weight"]
    conforms(backend, arguments, upstream)


def test_error_does_not_grow_with_the_length_of_a_row(backend):
    x = np.full((2, 100_000), 1.1, np.float32)
    check_forward(backend.forward(x=x), {"x": x})


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("extent", ["head", "projection"])
@pytest.mark.parametrize(
    ("dtype", "size", "eps"),
    [
        (DTYPES[0], 1e12, 1e-6),
        (DTYPES[0], 1e30, 1e-6),
        (DTYPES[0], 1e-25, 0),
        (DTYPES[1], 1e30, 1e-6),
        (DTYPES[1], 1e-25, 0),
        (DTYPES[3], 1e200, 1e-6),
        (DTYPES[3], 1e-200, 0),
    ],
    ids=str,
)
def test_heads_whose_squares_leave_the_range(backend, dtype, size, eps, kind, extent):
    for d in (64, 72) if backend.isa else (72,):  # the C++ kernel has code of its own for 64
        arguments, upstream = random_call(dtype, d=d, norm=Norm(kind=kind, eps=eps, extent=extent))
        arguments["q"][0, 1:3, ::2] *= dtype.type(size)
        arguments["k"] *= dtype.type(size)
        conforms(backend, arguments, upstream)


def test_the_largest_float32_is_normalised(backend):
    arguments, _ = random_call()
    arguments["q"] = np.sign(arguments["q"]) * np.finfo(np.float32).max
    check_forward(backend.forward(**arguments), arguments)


def test_layer_norm_of_a_large_mean_keeps_its_spread(backend, dtype):
    arguments, _ = random_call(dtype, d=80, norm=Norm(kind="layer"))
    arguments["q"] += dtype.type(300)
    check_forward(backend.forward(**arguments), arguments)


def test_layer_norm_of_a_large_mean_keeps_its_gradient(compiled):
    arguments, upstream = random_call(d=3, rope=None, norm=Norm(kind="layer"))
    arguments["q"] += np.float32(3000)
    conforms(compiled, arguments, upstream)


@pytest.mark.parametrize("value", [0, 0.1, 1e30])
def test_layer_norm_of_a_constant_head_is_zero(backend, value):
    q = np.full((1, 2, 72), value, np.float32)
    assert not backend.forward(q=q, k=None, norm=Norm(kind="layer"))[0].any()


@pytest.mark.parametrize("kind", ["int8", "int16", "int32", "int64"])
@pytest.mark.parametrize("sign", ["", "u"])
def test_positions_of_any_integer_dtype_to_the_ends_of_their_range(backend, dtype, sign, kind):
    arguments, upstream = random_call(dtype, tokens=(4,))
    limits = np.iinfo(sign + kind)
    ends = [max(limits.min, 1 - 2**31), 0, min(limits.max, 10_000_000), min(limits.max, 2**31 - 1)]
    conforms(backend, arguments | {"positions": np.array(ends, sign + kind)}, upstream)


@pytest.mark.parametrize("shape", [(5,), (1, 1, 5), (2, 1, 5), (3, 5)], ids=str)
@pytest.mark.parametrize("table", [False, True])
def test_positions_and_tables_broadcast_over_batch_axes(backend, shape, table):
    arguments, upstream = random_call(tokens=(2, 3, 5), table=table)
    smaller, _ = random_call(tokens=shape, table=table)
    conforms(backend, arguments | {n: smaller.get(n) for n in ("rope", "positions")}, upstream)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize(("kind", "layer"), [("local", 0), ("global", 5)])
def test_outputs_and_gradients_match_the_official_implementation(backend, name, kind, layer):
    with np.load(GOLDEN / "qk.npz") as file:
        case = {key.split("/")[2]: file[key] for key in file if key.startswith(f"{name}/{kind}/")}
    config = qknorm.preset(name)[layer]
    arguments = {key: case[key] for key in ("q", "k", "q_weight", "k_weight", "positions")}
    arguments |= {"rope": config.rope, "query_scale": config.query_scale, "norm": config.norm}
    found = dict(zip(("q_out", "k_out"), backend.forward(**arguments), strict=True))
    gradients = backend.gradients((case["dq_out"], case["dk_out"]), **arguments)
    found |= {f"d{key}": value for key, value in gradients.items()}
    assert len(found) == 6
    for key, value in found.items():
        assert np.abs(value - case[key]).max() <= 5e-5 * np.abs(case[key]).max(), key


@st.composite
def calls(draw):
    d = draw(st.integers(4, 200) | st.sampled_from([64, 128, 256]))
    rotary_dim = draw(st.sampled_from([d // 2 * 2, 2 * draw(st.integers(1, d // 2))]))
    ropes = st.builds(
        Rope,
        base=st.sampled_from([100, 1e4, 1e6]),
        factor=st.sampled_from([1, 2.5, 8]),
        rotary_dim=st.just(rotary_dim),
        interleaved=st.booleans(),
    ) | st.builds(
        listed, st.just(rotary_dim // 2), interleaved=st.booleans(), magnitude=st.just(1.1)
    )
    ropes |= st.builds(with_axes, ropes, st.just(rotary_dim // 2), st.sampled_from([2, 3, 6]))
    norms = st.builds(
        Norm,
        kind=st.sampled_from(["rms", "layer"]),
        eps=st.sampled_from([1e-6, 0, 0.1]),
        weight_offset=st.sampled_from([1, 0]),
        extent=st.sampled_from(["head", "projection"]),
        after_rope=st.booleans(),
    )
    seed = draw(st.integers(0, 1000))
    heads = draw(st.lists(st.integers(1, 5), min_size=1, max_size=2))
    table = draw(st.sampled_from([False, False, True, "heads", "positions"]))
    call = random_call(
        draw(st.sampled_from(DTYPES)),
        tokens=tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))),
        heads=heads[:1] * len(heads) if table == "heads" else heads,
        d=d,
        rope=draw(ropes | st.none()),
        norm=draw(st.just(Norm()) | norms | st.none()),
        per_head=draw(st.booleans()),
        table=table,
        full=draw(st.booleans()),
        weight_dtype=draw(st.sampled_from([None, np.float32])),
        seed=seed,
    )
    rng = np.random.default_rng(seed)
    return map_arrays(lambda x: scattered(x, rng), call)


def test_any_shape_strides_and_settings(backend):
    @settings(max_examples=backend.examples)
    @given(calls())
    def check(call):
        conforms(backend, *call)

    check()

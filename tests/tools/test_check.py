"""qknorm.check, on ports that are written here from the formulas, each with faults built in."""

import json
from dataclasses import replace
from itertools import combinations

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from transformers import Gemma3TextConfig
from transformers.models.gemma3 import modeling_gemma3 as gemma3

import qknorm
from qknorm import Norm, Rope

# A global layer of the 27B model, whose scale is not head_dim's, with fewer and shorter heads.
LAYER = replace(
    qknorm.preset("gemma3-27b")[5], num_heads=4, num_kv_heads=2, head_dim=16, query_scale=21**-0.5
)
BF16 = ml_dtypes.bfloat16


def port(config=LAYER, **bugs):
    @np.errstate(all="ignore")
    def fn(q, k, q_weight, k_weight, positions):
        d, get = config.head_dim, bugs.get
        weights = {"q": q_weight, "k": k_weight}
        positions = get("positions", lambda p: p)(positions + get("shift", 0))
        d = get("rotary_dim", config.rope.rotary_dim or d)
        frequency = get("base", config.rope.base) ** (-np.arange(0, d, 2) / d)
        if config.rope.frequencies and "base" not in bugs:
            frequency = np.array(config.rope.frequencies)
        frequency = frequency / get("factor", config.rope.factor)
        held = [positions[..., None, None], frequency]
        held = [x.astype(get(n, float)).astype(float) for n, x in zip("pf", held, strict=True)]
        theta = (held[0] * held[1]).astype(get("angle", float)).astype(float)

        def rope(x):
            order = np.r_[0:d:2, 1:d:2] if get("interleaved") else np.arange(d)
            a, b = np.split(x[..., order], 2, -1)
            z = (a + 1j * b) * np.exp(1j * theta * get("turn", 1))
            z *= get("magnitude", config.rope.magnitude)
            turned = np.concatenate([z.real, z.imag], -1)[..., np.argsort(order)]
            return np.concatenate([turned, x[..., d:]], -1)

        def norm(x, side, owner):
            if side in get("no_norm", ""):
                return x
            x = x - x.mean(-1, keepdims=True) * get("centre", 0)
            square = np.mean(x * x, get("axis", -1), keepdims=True)
            x = x / (np.sqrt(square + get("eps", config.norm.eps)) + get("outside", 0))
            return x * (get("offset", 1) + get("weighted", 1) * weights[owner].astype(float))

        outputs = []
        for x, side, owner in zip((q, k), "qk", get("weights", "qk"), strict=True):
            y = x.astype(float) * (config.query_scale if side == get("scaled_first") else 1)
            y = norm(rope(y), side, owner) if get("after") else rope(norm(y, side, owner))
            times = get(f"{side}_times", int(side == "q"))
            outputs.append((y * get("scale", config.query_scale) ** times).astype(x.dtype))
        return outputs

    return fn


def names(result):
    return sorted(fault.name for fault in result.faults)


FAULTS = {
    "norm_after_rope": {"after": True},
    "shared_weight": {"weights": "qq"},
    "offset_missing": {"offset": 0},
    "scale_missing": {"q_times": 0},
    "swapped_weights": {"weights": "kq"},
    "offset_twice": {"offset": 2},
    "no_norm": {"no_norm": "qk"},
    "wrong_axis": {"axis": -2},
    "wrong_eps": {"eps": 1e-5},
    "interleaved_pairs": {"interleaved": True},
    "wrong_base": {"base": 1e4},
    "wrong_factor": {"factor": 1},
    "position_off_by_one": {"shift": 1},
    "rounded_positions": {"p": BF16},
    "scale_twice": {"q_times": 2},
    "scale_on_keys": {"k_times": 1},
    "scale_from_head_dim": {"scale": 16**-0.5},
}
VARIANTS = [
    ("shared_weight", {"weights": "kk"}, "Queries use k_weight"),
    ("no_norm", {"no_norm": "k"}, "Keys are not"),
    ("no_norm", {"no_norm": "q"}, "Queries are not"),
    ("no_weight", {"weighted": 0}, "ignored"),
    ("wrong_axis", {"axis": (-2, -1)}, "all heads of a token"),
    ("wrong_axis", {"axis": 1}, "axis of tokens"),
    ("wrong_norm_kind", {"centre": 1}, "LayerNorm"),
    ("wrong_eps", {"eps": 0}, "eps is 0"),
    ("wrong_eps", {"eps": 1e-8}, "1e-08"),
    ("wrong_eps", {"eps": 2.5e-4}, "0.00025"),
    ("wrong_eps", {"eps": 2**-23}, "e-07"),
    ("wrong_eps", {"eps": 0, "outside": 1e-6}, "outside"),
    ("wrong_base", {"base": 5e5}, "500,000"),
    ("wrong_base", {"base": 1.25e7}, "12,500,000"),
    ("wrong_factor", {"factor": 2.5}, "2.5"),
    ("wrong_factor", {"factor": 1 / 8}, "0.125"),
    ("no_rope", {"turn": 0}, "Nothing"),
    ("reversed_rope", {"turn": -1}, "wrong way"),
    ("position_off_by_one", {"shift": -1}, "too low"),
    ("positions_ignored", {"positions": lambda p: p[:1]}, "first row"),
    ("positions_ignored", {"positions": lambda p: np.arange(p.shape[1])}, "counted from 0"),
    ("rounded_positions", {"p": np.float16}, "to float16"),
    ("rounded_frequencies", {"f": BF16}, "to bfloat16"),
    ("rounded_angles", {"p": BF16, "f": BF16, "angle": BF16}, "to bfloat16"),
    ("scale_on_keys", {"q_times": 0, "k_times": 1}, "in place of"),
    ("wrong_scale", {"scale": 2 * 21**-0.5}, "0.43"),
    ("scale_before_norm", {"scaled_first": "q", "q_times": 0}, "before the norm"),
    ("wrong_rotary_dim", {"rotary_dim": 8}, "8 of the head's 16"),
    ("limited_positions", {"positions": lambda p: p % 32_768}, "wrap to 0 at 32,768"),
    ("limited_positions", {"positions": lambda p: p.astype(np.uint16)}, "wrap to 0 at 65,536"),
    ("limited_positions", {"positions": lambda p: p.astype(np.int16)}, "negative at 32,768"),
    ("limited_positions", {"positions": lambda p: p.clip(0, 32_767)}, "stop rising at 32,768"),
]
DTYPES = ["float32", "bfloat16", "float16"]
MORE_DTYPES = ["float32", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in DTYPES[1:])]


@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
def test_a_right_port_passes(dtype):
    result = qknorm.check(port(), LAYER, dtype=dtype)
    assert result and result.ok and result.faults == () and "is right" in str(result)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named_alone(name, dtype):
    result = qknorm.check(port(**FAULTS[name]), LAYER, dtype=dtype)
    assert names(result) == [name] and not result and not result.ok
    assert result.faults[0].fix in str(result)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("norm_after_rope", "before the rotation"),
        ("offset_missing", "Multiply by 1 + weight."),
        ("wrong_axis", "over each head alone"),
        ("wrong_eps", "+ 1e-06)"),
        ("interleaved_pairs", "Pair channel i with i + 8."),
        ("wrong_base", "Use 1,000,000."),
        ("wrong_factor", "Use 8."),
        ("scale_twice", "once, by 0.2182179."),
    ],
)
def test_the_fix_gives_the_layers_own_setting(name, advice):
    assert advice in qknorm.check(port(**FAULTS[name]), LAYER).faults[0].fix


def test_the_worst_element_has_the_right_value_and_its_error_in_tolerances():
    right = {}

    def fn(*arrays):
        q, k = port()(*arrays)
        right["value"] = float(k[0, 0, 1, 9])  # at position 0, where no angle widens the tolerance
        k[0, 0, 1, 9] += 500 * 1e-5 * np.abs(k[0, 0, 1]).max()
        return q, k

    worst = qknorm.check(fn, LAYER).worst
    assert (worst.array, worst.index, worst.position) == ("k", (0, 0, 1, 9), 0)
    assert (worst.expected, worst.error) == pytest.approx((right["value"], 500), rel=1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "bugs", "words"), VARIANTS, ids=[v[2] for v in VARIANTS])
def test_the_message_says_which_variant_of_a_fault_it_is(name, bugs, words, dtype):
    result = qknorm.check(port(**bugs), LAYER, dtype=dtype)
    assert names(result) == [name] and words in result.faults[0].problem


# Where the two make one port with a single fault, that one is named.
NORM_FAULTS = "norm_after_rope shared_weight offset_missing swapped_weights offset_twice"
MERGED = {
    **{
        frozenset({"no_norm", name}): "no_norm"
        for name in [*NORM_FAULTS.split(), "wrong_axis", "wrong_eps"]
    },
    frozenset({"scale_missing", "scale_from_head_dim"}): "scale_missing",
    frozenset({"scale_missing", "scale_on_keys"}): "scale_on_keys",
}
PAIRS = [(a, b) for a, b in combinations(FAULTS, 2) if not FAULTS[a].keys() & FAULTS[b].keys()]


@pytest.mark.parametrize("dtype", MORE_DTYPES[:2])
@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_two_faults_are_named_together(a, b, dtype):
    merged = MERGED.get(frozenset({a, b}))
    result = qknorm.check(port(**FAULTS[a], **FAULTS[b]), LAYER, dtype=dtype)
    assert names(result) == ([merged] if merged else sorted([a, b]))


@pytest.mark.parametrize(("size", "index"), [("270m", 0), ("4b", 5), ("27b", 0)])
def test_faults_are_named_on_the_real_sizes(size, index):
    layer = qknorm.preset(f"gemma3-{size}")[index]
    result = qknorm.check(port(layer, after=True, shift=1), layer, dtype="bfloat16")
    assert names(result) == ["norm_after_rope", "position_off_by_one"]


def test_an_odd_scale_is_measured_beside_another_fault():
    result = qknorm.check(port(scale=0.3, interleaved=True), LAYER)
    assert names(result) == ["interleaved_pairs", "wrong_scale"] and "by 0.3." in str(result)


@pytest.mark.parametrize("value", [7.0, np.nan, np.inf])
def test_a_strange_difference_gets_its_worst_element_and_no_guess(value):
    def fn(*arrays):
        q, k = port()(*arrays)
        k[1, 4, 1, 9] = value
        return q, k

    result = qknorm.check(fn, LAYER)
    assert names(result) == ["unknown"]
    assert "differs, cause unknown" in str(result) and "k[1, 4, 1, 9]" in str(result)
    np.testing.assert_equal(result.worst.found, value)
    json.dumps(result.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    "fn",
    [
        port(after=True, interleaved=True, offset=0),
        lambda q, k, *_: (0 * q, 0 * k),
        lambda q, k, *_: (np.nan * q, np.nan * k),
        lambda *arrays: (0 * arrays[0], port()(*arrays)[1]),
        lambda *arrays: [y.astype(BF16) for y in port()(*arrays)],
    ],
    ids=["three faults", "zeros", "NaN", "no queries", "too coarse"],
)
def test_what_no_two_faults_explain_is_unknown(fn):
    assert names(qknorm.check(fn, LAYER)) == ["unknown"]


def test_a_port_may_leave_the_scale_to_attention():
    assert qknorm.check(port(q_times=0), LAYER, scaled=False).ok
    assert names(qknorm.check(port(), LAYER, scaled=False)) == ["scale_twice"]
    assert "scaled=False" in str(qknorm.check(port(q_times=0), LAYER))


@pytest.mark.parametrize("held", [BF16, np.float16])
@pytest.mark.parametrize("offset", [0, 1], ids=["as γ", "as 1 + γ"])
def test_a_right_port_may_hold_its_weights_in_16_bits(held, offset):
    def fn(q, k, q_weight, k_weight, positions):
        weights = ((w + offset).astype(held).astype(float) - offset for w in (q_weight, k_weight))
        return port()(q, k, *weights, positions)

    assert qknorm.check(fn, LAYER).ok


def torch_port(layer, square=torch.square, mean=torch.mean, twice=False, neighbours=False):
    """As ports are written: `x * cos + rotate(x) * sin`, from a table with each angle twice."""
    d = layer.head_dim

    def stage(x, weight, positions):
        ms = mean(square(x), -1, keepdim=True)
        y = x * torch.rsqrt(ms + 1e-6) * (1 + weight)
        angles = positions[..., None, None] / 8 / 1e6 ** (torch.arange(0, d, 2) / d)
        angles = angles.repeat_interleave(2, -1) if twice else torch.cat([angles, angles], -1)
        rotated = gemma3.rotate_half(y)
        if neighbours:
            rotated = torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2)
        return (y * angles.cos() + rotated * angles.sin()).to(x.dtype)

    return lambda q, k, qw, kw, p: (stage(q, qw, p) * layer.query_scale, stage(k, kw, p))


def in_half(x):
    return x.half().square()


def sum_over_size(x, axis, keepdim):
    return x.sum(axis, keepdim) / x.shape[axis]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("bugs", "expected"),
    [
        ({"square": lambda x: x.float().square()}, []),
        ({"square": in_half}, ["float16_squares"]),
        ({"square": in_half, "mean": sum_over_size}, ["float16_squares"]),
        ({"square": lambda x: x.float().square(), "twice": True}, ["wrong_table_layout"]),
        ({"square": lambda x: x.float().square(), "neighbours": True}, ["interleaved_pairs"]),
    ],
    ids=["right", "squares", "sum", "table", "pairs"],
)
def test_float16_squares_and_a_table_for_the_other_pairing_are_named(bugs, expected, dtype):
    result = qknorm.check(torch_port(LAYER, **bugs), LAYER, framework="torch", dtype=dtype)
    assert names(result) == expected


def test_rotating_the_whole_head_is_named():
    layer = replace(LAYER, head_dim=128, rope=Rope(rotary_dim=64))
    assert qknorm.check(port(layer), layer).ok
    result = qknorm.check(port(layer, rotary_dim=128), layer)
    assert names(result) == ["wrong_rotary_dim"] and "the first 64 channels" in str(result)


@pytest.mark.parametrize(("size", "last"), [("270m", 32_767), ("1b", 32_767), ("4b", 131_071)])
def test_positions_reach_the_end_of_the_models_context(size, last):
    layer, seen = qknorm.preset(f"gemma3-{size}")[5], []

    def fn(*arrays):
        seen.append(arrays[-1].max())
        return port(layer)(*arrays)

    result = qknorm.check(fn, layer)
    assert result.ok and result.notes == () and seen == [last]


@pytest.mark.parametrize(("bugs", "expected"), [({}, []), ({"offset": 0}, ["offset_missing"])])
def test_a_port_whose_table_ends_early_gets_a_note(bugs, expected):
    result = qknorm.check(port(positions=lambda p: np.arange(32_072)[p], **bugs), LAYER)
    assert names(result) == expected and result.to_dict()["notes"] == list(result.notes)
    assert "only up to 32,071. With positions up to 131,071, the port raised Index" in str(result)


# As YaRN's: the slow pairs are slowed four times. The last does not turn, as in Gemma 4.
SCALED = 1e6 ** -(np.arange(8) / 8) / [1, 1, 1, 2, 3, 4, 4, np.inf]


@pytest.mark.parametrize(
    ("bugs", "expected"),
    [
        ({}, []),
        ({"magnitude": 1}, ["wrong_magnitude"]),
        ({"magnitude": 1.14**2}, ["wrong_magnitude"]),
        ({"base": 1e6, "magnitude": 1}, ["unscaled_frequencies", "wrong_magnitude"]),
        ({"base": 1e4}, ["unscaled_frequencies"]),
        ({"interleaved": True, "offset": 0}, ["interleaved_pairs", "offset_missing"]),
    ],
)
def test_a_rope_may_have_its_own_frequencies_and_magnitude(bugs, expected):
    layer = replace(LAYER, rope=Rope(frequencies=SCALED, magnitude=1.14))
    assert names(qknorm.check(port(layer, **bugs), layer)) == expected


def transformers_port(layer, scaled):
    rope = {"rope_type": "linear", "rope_theta": layer.rope.base, "factor": layer.rope.factor}
    config = Gemma3TextConfig(
        head_dim=layer.head_dim,
        num_hidden_layers=1,
        layer_types=["full_attention"],
        rope_parameters={"full_attention": rope},
    )

    def fn(q, k, q_weight, k_weight, positions):
        heads = []
        for x, weight in ((q, q_weight), (k, k_weight)):
            norm = gemma3.Gemma3RMSNorm(layer.head_dim, config.rms_norm_eps)
            norm.weight.data = weight
            heads.append(norm(x.transpose(1, 2)))
        table = gemma3.Gemma3RotaryEmbedding(config)(q, positions, "full_attention")
        q, k = gemma3.apply_rotary_pos_emb(*heads, *table)
        return q.transpose(1, 2) * (layer.query_scale if scaled else 1), k.transpose(1, 2)

    return fn


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("index", [0, 5])
@pytest.mark.parametrize("size", ["1b", "4b", "27b"])
def test_transformers_own_code_passes(size, index, scaled, dtype):
    layer = qknorm.preset(f"gemma3-{size}")[index]
    fn = transformers_port(layer, scaled)
    assert qknorm.check(fn, layer, framework="torch", dtype=dtype, scaled=scaled).ok


def test_a_fault_is_named_through_transformers_own_rounding():
    local, layer = qknorm.preset("gemma3-4b")[4:6]
    result = qknorm.check(
        transformers_port(local, True), layer, framework="torch", dtype="bfloat16"
    )
    assert names(result) == ["wrong_base", "wrong_factor"] and "is 10,000." in str(result)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("size", "index"), [("4b", 0), ("27b", 5)])
def test_angles_in_float32_as_the_official_code_takes_them_pass(size, index, dtype):
    layer = qknorm.preset(f"gemma3-{size}")[index]
    half = layer.head_dim // 2

    def stage(x, weight, positions):
        y = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * (1 + weight)
        wavelength = layer.rope.base ** (jnp.arange(half) / half)
        theta = positions[..., None, None] / wavelength / layer.rope.factor
        assert theta.dtype == jnp.float32
        a, b, cos, sin = y[..., :half], y[..., half:], jnp.cos(theta), jnp.sin(theta)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    @jax.jit
    def fn(q, k, q_weight, k_weight, positions):
        return stage(q, q_weight, positions) * layer.query_scale, stage(k, k_weight, positions)

    assert qknorm.check(fn, layer, framework="jax", dtype=dtype).ok


def ours(layer):
    def fn(q, k, q_weight, k_weight, positions):
        settings = {"rope": layer.rope, "norm": layer.norm, "query_scale": layer.query_scale}
        positions = positions if layer.rope else None
        return qknorm.qk_norm(q, k, q_weight, k_weight, positions=positions, out=(q, k), **settings)

    return fn


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"norm": Norm(after_rope=True)}, "norm_before_rope"),
        ({"norm": Norm(weight_offset=0)}, "offset_twice"),
        ({"norm": Norm(kind="layer")}, "wrong_norm_kind"),
        ({"norm": Norm(eps=0)}, "wrong_eps"),
        ({"rope": replace(LAYER.rope, interleaved=True)}, "half_split_pairs"),
        ({"rope": replace(LAYER.rope, rotary_dim=8)}, "wrong_rotary_dim"),
        ({"rope": None}, "unwanted_rope"),
        ({"query_scale": 1.0}, "wrong_scale"),
    ],
)
def test_the_config_decides_what_is_right(changes, fault):
    layer = replace(LAYER, **changes)
    assert qknorm.check(ours(layer), layer).ok
    assert names(qknorm.check(port(), layer)) == [fault]


@pytest.mark.parametrize("norm", [None, Norm(extent="projection", weight_offset=0)])
@pytest.mark.parametrize("heads", [1, 15])
def test_other_types_of_layer_are_checked_too(norm, heads):
    layer = replace(LAYER, norm=norm, num_heads=2 * heads, num_kv_heads=heads)
    assert qknorm.check(ours(layer), layer).ok
    other = replace(layer, rope=Rope(base=2e5, factor=8))
    assert names(qknorm.check(ours(other), layer)) == ["wrong_base"]


def rope_of(base=1e6, d=64, **parameters):
    parameters = {"rope_type": "default", "rope_theta": base} | parameters
    config = {"head_dim": d, "max_position_embeddings": 4096, "rope_parameters": parameters}
    return Rope.from_config(config)


YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}
PARTIAL = rope_of(partial_rotary_factor=0.25)
PROPORTIONAL = rope_of(rope_type="proportional", partial_rotary_factor=0.25)
BACKWARDS = Rope(frequencies=[-(1e4 ** (-i / 32)) for i in range(32)])
AXES = [0, 1, 2] * 10 + [0, 0]
MROPE = Rope(axes=AXES)


@pytest.mark.parametrize("dtype", MORE_DTYPES)
@pytest.mark.parametrize(
    ("right", "wrong", "expected", "words"),
    [
        (PROPORTIONAL, PARTIAL, "partial_rope", "pairs and exponents"),
        (PROPORTIONAL, Rope(frequencies=PROPORTIONAL.frequencies[:8]), "partial_rope", "pairs are"),
        (PARTIAL, PROPORTIONAL, "proportional_rope", "pairs and exponents"),
        (PARTIAL, Rope(frequencies=PROPORTIONAL.frequencies[:8]), "wrong_base", "is 31.6"),
        (PROPORTIONAL, rope_of(), "unscaled_frequencies", ""),
        (rope_of(), rope_of(**YARN), "wrong_scaling", "multiplied by 1.1"),
        (rope_of(1e4), rope_of(5e5, **YARN | {"factor": 32.0}), "wrong_scaling", "by 1.3"),
        (rope_of(), rope_of(**YARN, attention_factor=1), "wrong_scaling", "YaRN"),
        (rope_of(), rope_of(**LLAMA3), "wrong_scaling", "Llama 3"),
        (rope_of(**YARN), rope_of(**YARN, beta_fast=4), "wrong_scaling", ""),
        (rope_of(), replace(rope_of(), magnitude=1.2), "wrong_magnitude", "by 1.2"),
        (None, rope_of(), "unwanted_rope", "64 channels"),
        (None, Rope(base=5e5, interleaved=True), "unwanted_rope", ""),
        (None, rope_of(**YARN, partial_rotary_factor=0.5), "unwanted_rope", "32 channels"),
        (None, PROPORTIONAL, "unwanted_rope", ""),
        (BACKWARDS, Rope(), "reversed_rope", "a cos + b sin"),
        (MROPE, Rope(axes=sorted(AXES)), "wrong_axes", "block of pairs"),
        (Rope(axes=sorted(AXES)), MROPE, "wrong_axes", "alternate"),
        (MROPE, Rope(axes=[-x % 3 for x in AXES]), "wrong_axes", "swapped"),
        (MROPE, replace(MROPE, base=5e5), "wrong_base", "500,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_layers_rope_is_named(right, wrong, expected, words, dtype):
    layer = replace(LAYER, head_dim=64, rope=right)
    assert qknorm.check(ours(layer), layer, dtype=dtype).ok
    result = qknorm.check(ours(replace(layer, rope=wrong)), layer, dtype=dtype)
    assert names(result) == [expected] and words in str(result)


def test_a_measured_rope_is_named_beside_another_fault():
    layer = replace(LAYER, rope=None)
    assert names(qknorm.check(port(weights="kq"), layer)) == ["swapped_weights", "unwanted_rope"]


@pytest.mark.parametrize("extent", ["head", "projection"])
def test_a_norm_on_a_layer_without_one_is_named(extent):
    layer = replace(LAYER, norm=None)
    fn = ours(replace(layer, norm=Norm(eps=1e-5, extent=extent)))
    assert names(qknorm.check(fn, layer)) == ["unwanted_norm"]


@pytest.mark.parametrize("dtype", MORE_DTYPES)
@pytest.mark.parametrize(
    ("heads", "ranks"), [((4, 2), 2), ((48, 12), 2), ((32, 8), 8), ((8, 2), 4)]
)
def test_a_projections_norm_on_each_rank_alone_is_named(heads, ranks, dtype):
    norm = Norm(extent="projection", weight_offset=0)
    layer = replace(LAYER, num_heads=heads[0], num_kv_heads=heads[1], head_dim=64, norm=norm)

    def stage(x, weight, positions, scale):
        n, settings = min(ranks, x.shape[2]), {"rope": layer.rope, "positions": positions}
        shards = zip(np.split(x, n, 2), np.split(weight, n), strict=True)
        parts = [
            qknorm.qk_norm(y, None, w, norm=norm, query_scale=scale, **settings) for y, w in shards
        ]
        return np.concatenate([part[0] for part in parts], 2)

    def fn(q, k, q_weight, k_weight, positions):
        return stage(q, q_weight, positions, layer.query_scale), stage(k, k_weight, positions, 1)

    result = qknorm.check(fn, layer, dtype=dtype)
    assert names(result) == ["norm_over_shards"] and f"as on {ranks} ranks" in str(result)


def test_a_port_for_text_alone_is_checked_on_text_and_gets_a_note():
    layer = replace(LAYER, rope=replace(LAYER.rope, axes=[0, 1, 2, 0] * 2))
    result = qknorm.check(port(), layer)
    assert result.ok and "only for text" in result.notes[0]
    assert names(qknorm.check(port(positions=lambda p: p[0]), layer)) == ["wrong_axes"]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"fn": "port"}, TypeError, "fn must be a function, but got str"),
        ({"config": qknorm.preset("gemma3-1b")}, TypeError, "one LayerConfig"),
        ({"framework": "keras"}, ValueError, "framework must be one of"),
        ({"dtype": np.int8}, ValueError, "dtype must be one of .* 'int8'"),
        ({"scaled": "no"}, TypeError, "scaled must be True or False"),
        ({"framework": "jax", "dtype": "float64"}, ValueError, "JAX_ENABLE_X64"),
        ({"fn": lambda q, *_: q}, TypeError, r"pair \(q, k\), but returned numpy.ndarray"),
        ({"fn": lambda q, *_: (q, None)}, TypeError, "k as an array of floats, but returned None"),
        ({"fn": lambda q, k, *_: (q.swapaxes(1, 2), k)}, ValueError, r"\[B, T, heads, head_dim\]"),
        ({"fn": lambda *_: [][0]}, IndexError, r"called with numpy arrays .* q \(2, 15, 4, 16\)"),
    ],
)
def test_misuse_gets_an_error_that_names_it(arguments, error, words):
    with jax.enable_x64(False), pytest.raises(error, match=words):
        qknorm.check(**{"fn": port(), "config": LAYER} | arguments)

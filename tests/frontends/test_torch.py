"""The op inside PyTorch's machinery."""

import contextlib
import dataclasses
import io
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from backends import map_arrays
from cases import cache_call, listed, random_call, with_axes
from oracle import check_forward
from processes import output_of
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_backends import Watching, from_torch, to_torch
from torch_calls import LEAVES, check_training_step, operator_arguments, tensors_of

import qknorm
import qknorm.torch
from qknorm import Norm, Rope, RopeTable, reference
from qknorm._frontends.torch import plain

CONFIG = dataclasses.replace(
    qknorm.preset("gemma3-4b")[5], num_heads=4, num_kv_heads=2, head_dim=64, query_scale=0.37
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def as_function(variant, names):
    """A small float64 call as a function of the named tensors, and their values."""
    arguments, _ = random_call(np.float64, tokens=(3,), heads=(2, 1), d=6, **variant)
    tensors = tensors_of(arguments, names)

    def function(*values):
        return torch.cat(qknorm.qk_norm(**tensors | dict(zip(names, values, strict=True))), dim=-2)

    return function, tuple(tensors[name] for name in names)


@pytest.mark.parametrize(
    ("variant", "names"),
    [
        ({}, LEAVES),
        ({}, ("k_weight",)),
        ({"norm": None}, ("q", "k")),
        ({"norm": Norm(kind="layer", extent="projection")}, (*LEAVES, "q_bias", "k_bias")),
    ],
)
def test_first_and_second_derivatives_in_both_modes(variant, names):
    function, values = as_function(variant, names)
    assert torch.autograd.gradcheck(
        function, values, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, values, check_fwd_over_rev=True)


def test_second_derivatives_when_q_and_k_are_one_tensor():
    x = torch.randn(2, 1, 4, dtype=torch.float64, requires_grad=True)
    first = [
        torch.autograd.grad(sum(y[..., 0].sum() for y in qknorm.qk_norm(x, x)), x, create_graph=c)
        for c in (False, True)
    ]
    assert_close(*first)
    assert torch.autograd.gradgradcheck(lambda x: qknorm.qk_norm(x, x), x)


def test_a_table_gets_gradients():
    q, cos, sin = (torch.randn(s, dtype=torch.float64) for s in ((3, 2, 4), (3, 2), (3, 2)))

    def function(cos, sin):
        return qknorm.qk_norm(q, q, rope=RopeTable(cos=cos, sin=sin))

    assert torch.autograd.gradcheck(function, (cos.requires_grad_(), sin.requires_grad_()))


def test_what_is_frozen_or_unused_gets_no_gradient():
    tensors = tensors_of(random_call()[0], ("q", "k", "k_weight"))
    qknorm.qk_norm(**tensors)[0].sum().backward()
    assert [tensors[name].grad is None for name in LEAVES] == [False, True, True, True]
    q, k = qknorm.qk_norm(**tensors_of(random_call()[0], ("q",)))
    assert q.requires_grad and not k.requires_grad


def test_backward_leaves_a_shared_upstream_gradient_alone():
    x = torch.tensor([1.0, 2, 3, 4], requires_grad=True)
    (qknorm.rms_norm(x) + x).backward(torch.ones(4))
    assert_close(x.grad, torch.tensor([1.243432, 1.121716, 1, 0.878284]))


def test_only_the_inputs_are_saved_for_backward():
    tensors, saved = tensors_of(random_call()[0]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        qknorm.qk_norm(**tensors)
    assert [x.data_ptr() for x in saved] == [tensors[n].data_ptr() for n in (*LEAVES, "positions")]


def test_results_may_be_changed_in_place():
    x = torch.tensor([1.0, 2, 3, 4], requires_grad=True)
    qknorm.rms_norm(x).mul_(2).sum().backward()
    assert_close(x.grad, 2 * torch.tensor([0.243432, 0.121716, 0, -0.121716]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    def function(q, k, q_weight, k_weight, **rest):
        def inner(*leaves):
            return qknorm.qk_norm(*leaves, **rest)

        return checkpoint(inner, q, k, q_weight, k_weight, use_reentrant=reentrant)

    check_training_step(function, *random_call())


def test_autocast_changes_nothing(dtype):
    arguments, upstream = random_call(dtype, tokens=(2,), weight_dtype=np.float32)
    with torch.autocast("cpu", torch.bfloat16):
        check_training_step(
            qknorm.qk_norm, arguments | {"positions": np.array([8190, 8191])}, upstream
        )


def test_inference_mode():
    arguments, _ = random_call()
    with torch.inference_mode():
        tensors = map_arrays(lambda x: to_torch(x).clone(), arguments)
        results = qknorm.qk_norm(**tensors, out=(tensors["q"], tensors["k"]))
    check_forward(map_arrays(from_torch, results), arguments)


def test_out_bumps_the_version_so_that_autograd_notices():
    x, weight = torch.randn(3, 4), torch.randn(4, requires_grad=True)
    loss = (x * weight).sum()
    qknorm.rms_norm(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    q, k = torch.randn(2, 1, 4), torch.randn(2, 1, 4)
    qknorm.qk_norm(q, k, out=(q, k))
    assert q._version == k._version == 1


def test_out_is_refused_with_autograd():
    x, weight = torch.ones(4), torch.ones(4, requires_grad=True)
    for arguments in ({"weight": weight, "out": x}, {"out": weight}):
        with pytest.raises(ValueError, match="out= does not work with autograd"):
            qknorm.rms_norm(x, **arguments)
    assert (x == 1).all()
    with torch.no_grad():
        assert_close(qknorm.rms_norm(x, weight, out=x), torch.full((4,), 2.0))


def test_lazily_negated_tensors_and_subclasses():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(3, 4, dtype=torch.complex64).conj().imag
    expected = torch.from_numpy(reference.rms_norm(x.resolve_neg())).float()
    assert x.is_neg()
    assert_close(qknorm.rms_norm(x), expected)
    assert_close(qknorm.rms_norm(x, out=x), expected)
    assert type(qknorm.rms_norm(x.as_subclass(Tagged))) is Tagged


def test_meta_tensors():
    tensors = map_arrays(lambda x: x.to("meta"), tensors_of(random_call()[0]))
    q, k = qknorm.qk_norm(**tensors)
    assert (q.is_meta, q.shape, k.shape) == (True, (2, 5, 4, 64), (2, 5, 2, 64))
    assert torch.autograd.grad(q.sum(), tensors["q_weight"])[0].shape == (64,)


def test_vmap_over_inputs_and_weights():
    x, weights = torch.randn(3, 5, 8), torch.randn(3, 8)
    expected = np.stack([reference.rms_norm(*pair) for pair in zip(x, weights, strict=True)])
    batched = torch.vmap(qknorm.rms_norm)
    for function in (batched, torch.compile(batched, fullgraph=True, backend="aot_eager")):
        assert_close(function(x, weights), torch.from_numpy(expected).float())


def test_forward_mode_keeps_its_tangent():
    with forward_ad.dual_level():
        y = qknorm.rms_norm(forward_ad.make_dual(torch.tensor([1.0, 2, 3, 4]), torch.ones(4)))
        tangent = forward_ad.unpack_dual(y).tangent
    assert_close(tangent, torch.tensor([0.243432, 0.121716, 0, -0.121716]))


def test_a_dispatch_mode_sees_one_operator_each_way():
    tensors = tensors_of(random_call()[0])
    upstream = torch.ones_like(tensors["q"])
    with Watching() as mode:
        qknorm.qk_norm(**tensors)[0].backward(upstream)
    assert [name for name in mode.seen if "qknorm" in name or "mean" in name] == [
        "qknorm.forward.default",
        "qknorm.backward.default",
    ]


@pytest.mark.parametrize("table", [False, True])
def test_compile_has_no_graph_break_and_no_recompile(table):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(qknorm.qk_norm, fullgraph=True, dynamic=True, backend=counter)
    check_training_step(compiled, *random_call(tokens=(6, 3), table=table))
    qknorm.qk_norm(**tensors_of(random_call(d=10)[0]))  # eager calls disturb no guard
    with torch.compiler.set_stance("fail_on_recompile"):
        check_training_step(compiled, *random_call(tokens=(6, 17), table=table))
    assert any("qknorm.forward" in graph.code for graph in counter.graphs)


def test_compile_with_settings_made_inside_and_out():
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def function(q, k, positions):
        rope, norm = Rope(base=500, rotary_dim=4), Norm(eps=0.1)
        qknorm.qk_norm(q, k, rope=rope, positions=positions, norm=norm, out=(q, k))

    q, k, positions = torch.randn(3, 2, 8), torch.randn(3, 1, 8), torch.arange(3)
    settings = {"rope": Rope(base=500, rotary_dim=4), "norm": Norm(eps=0.1)}
    expected = reference.qk_norm(q, k, positions=positions, **settings)
    function(q, k, positions)
    assert_close((q, k), tuple(torch.from_numpy(y).float() for y in expected))


def test_compile_as_the_first_use_in_a_process():
    code = """
        import torch, qknorm
        f = torch.compile(lambda x: qknorm.rms_norm(x), fullgraph=True, backend="aot_eager")
        print(f(torch.full((2,), 300.0)).tolist())
    """
    assert output_of(code) == "[1.0, 1.0]"


def module_and_call(tokens):
    arguments, _ = random_call(tokens=(2, tokens), rope=CONFIG.rope)
    tensors, module = tensors_of(arguments, ()), qknorm.torch.QKNorm(CONFIG)
    module.load_state_dict({f"{n}_norm.weight": tensors[f"{n}_weight"] for n in "qk"})
    return module, (tensors["q"], tensors["k"], tensors["positions"]), arguments


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length_survives_saving(strict):
    module, inputs, _ = module_and_call(5)
    length = {1: torch.export.Dim("T")}
    program = torch.export.export(module, inputs, dynamic_shapes=[length] * 3, strict=strict)
    assert "qknorm.forward" in str(program.graph)
    torch.export.save(program, file := io.BytesIO())
    _, inputs, arguments = module_and_call(5)
    longer = {n: np.concatenate([arguments[n]] * 2, 1) for n in ("q", "k", "positions")}
    results = torch.export.load(file).module()(*map(to_torch, longer.values()))
    check_forward(map_arrays(from_torch, results), arguments | longer)


def test_the_operators_keep_the_arguments_that_exported_programs_hold():
    released = (
        "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? q_bias, Tensor? k_bias, "
        "Tensor? positions, Tensor? cos, Tensor? sin, int kind, float eps, float weight_offset, "
        "bool whole_projection, bool after_rope, SymInt rotary_dim, bool interleaved, float base, "
        "float factor, float query_scale, bool has_head_axis"
    )
    for name, first in (("forward", ""), ("backward", "Tensor? dq, Tensor? dk, bool[] wanted, ")):
        old = torch._C.parse_schema(f"qknorm::{name}({first}{released}) -> Tensor[]")
        assert getattr(torch.ops.qknorm, name).default._schema.is_backward_compatible_with(old)


def test_opcheck(dtype):
    operators = torch.ops.qknorm
    assert set(torch.library.opcheck(operators.forward, operator_arguments(dtype)).values()) == {
        "SUCCESS"
    }
    arguments = operator_arguments(dtype, ())
    upstream = [torch.randn_like(x) for x in arguments[:2]]
    torch.library.opcheck(operators.backward, [*upstream, [True] * 4 + [False] * 2, *arguments])


@pytest.mark.parametrize(
    ("index", "value"), [(2, torch.ones(3)), (6, None), (14, 128), (19, False)]
)
def test_the_operator_refuses_what_would_overrun_memory(index, value):
    arguments = operator_arguments(np.float32, ())
    arguments[index] = value
    with pytest.raises((ValueError, TypeError)):
        torch.ops.qknorm.forward(*arguments)


def test_the_module_starts_at_zeros_under_transformers_names():
    state = qknorm.torch.QKNorm(CONFIG).state_dict()
    assert {name: x.tolist() for name, x in state.items()} == {
        "q_norm.weight": [0] * 64,
        "k_norm.weight": [0] * 64,
    }
    assert not qknorm.torch.QKNorm(dataclasses.replace(CONFIG, norm=None)).state_dict()
    with pytest.raises(TypeError, match="config must be one LayerConfig"):
        qknorm.torch.QKNorm(qknorm.preset("gemma3-1b"))


def test_the_module_is_the_op():
    module, inputs, arguments = module_and_call(5)
    check_forward(map_arrays(from_torch, module(*inputs)), arguments)


def test_casting_the_module_does_not_reach_the_frequencies():
    module = qknorm.torch.QKNorm(qknorm.preset("gemma3-4b")[0]).to(torch.bfloat16)
    k = torch.zeros(1, 1, 256, dtype=torch.bfloat16)
    k[..., 1] = 1
    cos = module(k, k, torch.tensor([131071]))[1][0, 0, 1].item() / 16
    assert cos == pytest.approx(-0.2416, abs=1e-3)


def test_writing_to_a_lazy_clone_leaves_its_source_alone():
    x = torch.full((2, 4), 2.0)
    clone = torch._lazy_clone(x)
    qknorm.rms_norm(clone, eps=0.0, out=clone)
    assert (x == 2).all() and (clone == 1).all()


def test_a_second_derivative_under_saved_tensor_hooks():
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    saved = []

    def second(norm):
        (first,) = torch.autograd.grad(norm(x).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    with (
        torch.autograd.graph.save_on_cpu(),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        found = second(qknorm.rms_norm)
        saved.clear()
        x.sin()
        assert len(saved) == 1  # the hooks are back
    assert_close(found, second(lambda x: x * (x.square().mean(-1, True) + 1e-6).rsqrt()))


def test_out_may_be_an_inference_tensor_only_in_inference_mode():
    x = torch.full((2, 4), 3.0)
    with torch.inference_mode():
        out = qknorm.rms_norm(x, out=torch.empty_like(x)).zero_()
    with pytest.raises(ValueError, match="out is an inference tensor"):
        qknorm.rms_norm(x, out=out)
    assert not out.any()


def test_out_may_not_overlap_in_a_subclass_either():
    memory = torch.arange(12.0).as_subclass(type("Subclass", (torch.Tensor,), {}))
    with pytest.raises(ValueError, match="out overlaps x"):
        qknorm.rms_norm(memory[:8], out=memory[4:])


def test_compile_takes_frequencies_and_heads_first_through_both_passes():
    arguments, upstream = random_call(rope=listed(32, magnitude=1.1))

    def stage(q, k, **rest):
        results = qknorm.qk_norm(q.transpose(1, 2), k.transpose(1, 2), **rest, heads_first=True)
        return tuple(y.transpose(1, 2) for y in results)

    check_training_step(
        torch.compile(stage, fullgraph=True, backend="aot_eager"), arguments, upstream
    )


@pytest.mark.skipif(torch.__version__ < "2.14", reason="PyTorch 2.14 saved it")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_program_that_release_0_1_exported_still_runs(compiled):
    module = torch.export.load(Path(__file__).parents[1] / "formats" / "exported-0.1.pt2").module()
    qkv, positions, pool = torch.randn(3, 2, 1, 4), torch.tensor([3, 1]), torch.zeros(2, 4, 1, 4)
    found = (torch.compile(module) if compiled else module)(qkv, positions, pool)
    q, k = map(torch.from_numpy, reference.qk_norm(*qkv[:2], rope=Rope(), positions=positions))
    assert_close([*found, *pool[:, positions]], [q.float(), q.float(), k.float(), qkv[2]])


@pytest.mark.filterwarnings("ignore:qknorm runs plain")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("position", [-1, 50])
def test_a_position_outside_a_table_that_is_being_trained_is_refused(position, compiled):
    tensors = tensors_of(random_call(table="positions")[0])
    tensors["rope"].cos.requires_grad_()
    function = torch.compile(
        qknorm.qk_norm, fullgraph=True, backend="aot_eager", disable=not compiled
    )
    function(**tensors)
    tensors["positions"][1, 2] = position
    with pytest.raises(ValueError, match=f"positions holds {position}"):
        function(**tensors)


@pytest.mark.parametrize("offset", [0, 16])
@pytest.mark.parametrize("name", ["q", "k_weight", "positions", "v", "k_cache", "out"])
def test_a_tensor_whose_storage_was_freed_is_refused_on_a_repeated_call_too(name, offset):
    tensors = map_arrays(to_torch, cache_call())
    tensors["out"] = torch.empty_like(tensors["q"])
    x = tensors[name]
    tensors[name] = torch.cat([x.new_zeros(offset), x.flatten()])[offset:].view(x.shape)
    qknorm.qk_norm_into_cache(**tensors)
    tensors[name].untyped_storage().resize_(0)
    for context in (contextlib.nullcontext, contextlib.nullcontext, Watching):
        if context is Watching and name == "out":  # which PyTorch's own `copy_` writes
            continue
        with context(), pytest.raises(ValueError, match=f"{name} has .* storage was freed"):
            qknorm.qk_norm_into_cache(**tensors)


def test_a_weight_that_is_freed_before_the_backward_pass_is_refused():
    x, weight = torch.randn(3, 8, requires_grad=True), torch.zeros(24)[16:]
    qknorm.rms_norm(x, weight).backward(torch.ones(3, 8))
    y = qknorm.rms_norm(x, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"weight has .* storage was freed"):
        y.backward(torch.ones(3, 8))


def test_a_profile_has_one_event_for_each_pass_on_a_first_call_and_on_a_later_one():
    step = map_arrays(to_torch, cache_call(d=22))
    with torch.profiler.profile() as profile:
        for _ in range(2):
            check_training_step(qknorm.qk_norm, *random_call(d=22))
            qknorm.qk_norm_into_cache(**step)
    names = [event.name for event in profile.events() if event.name.startswith("qknorm")]
    assert names == ["qknorm_forward", "qknorm_backward", "qknorm_into_cache"] * 2


def test_plain_code_takes_listed_frequencies_and_axes_to_a_device_without_a_copy_from_the_host():
    arguments, _ = random_call(rope=with_axes(listed(32), 32))
    with Watching() as watching:
        tensors = map_arrays(lambda x: to_torch(x).to("meta"), arguments)
        watching.seen.clear()
        with mock.patch.object(torch.Tensor, "new_tensor", side_effect=AssertionError):
            qknorm.qk_norm(**tensors)
    assert "aten.cos.default" in watching.seen and "aten.lift_fresh.default" not in watching.seen
    with mock.patch.object(torch.Tensor, "is_cpu", False):  # the same route, with values
        assert plain._on_device((0.1, -3), torch.zeros(1).double()).tolist() == [0.1, -3]

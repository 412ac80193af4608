"""What `patch` changes, what it reports, and what it refuses."""

import contextlib
import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from patch_models import all_fused, build, largest_error, outcome, token_ids
from torch import nn
from torch.profiler import profile
from transformers.models.gemma3 import modeling_gemma3 as gemma3

import qknorm
from qknorm._patch.report import UnfusedWarning

LAYERS = [f"model.layers.{i}.self_attn" for i in range(4)]


@pytest.fixture
def model():
    return build("gemma3")


def test_the_report_names_the_fused_layers_and_the_other_norms(model):
    report = qknorm.patch(model)
    assert (report.fused, report.skipped) == (LAYERS, {})
    assert len(report.norms) == 4 * 4 + 1
    assert str(report) == "Attention layers fused: 4 of 4. Other norms on qknorm.rms_norm: 17."


def test_the_report_prints_each_reason_once():
    lines = repr(qknorm.patch(build("olmoe", clip_qkv=1.0))).splitlines()
    assert len(lines) == 2 and lines[1].startswith(
        f"Norms alone, without RoPE, in {', '.join(LAYERS[:3])} and 1 more: `query_states.clamp_("
    )
    assert lines[1].endswith(
        "needs the heads between the norm and RoPE: "
        "to fuse the two, move that before the norm or after RoPE."
    )


@pytest.mark.parametrize(("norms", "own_calls"), [(True, 0), (False, 17)])
def test_other_norms_run_on_rms_norm_unless_turned_off(model, norms, own_calls):
    qknorm.patch(model, norms=not norms)
    assert len(qknorm.patch(model, norms=norms).norms) == 17 - own_calls
    with profile() as events:
        model(token_ids())
    assert sum(event.name == "aten::rsqrt" for event in events.events()) == own_calls


def test_another_instance_is_untouched_and_unpatch_restores_the_first(model):
    other, expected = copy.deepcopy(model), outcome(model)
    before = [(type(m), set(vars(m))) for m in model.modules()]
    qknorm.patch(model)
    assert largest_error(outcome(model), expected) > 0  # it rounds differently
    assert largest_error(outcome(other), expected) == 0
    assert qknorm.patch(model).fused == LAYERS
    for _ in range(2):
        qknorm.unpatch(model)
        assert [(type(m), set(vars(m))) for m in model.modules()] == before
        assert largest_error(outcome(model), expected) == 0


def test_the_familys_own_names_are_untouched_and_an_unpatched_model_still_pickles(model):
    other, before = copy.deepcopy(model), dict(vars(gemma3))
    assert qknorm.patch(model).fused == LAYERS
    model(token_ids())
    assert all(x is before.get(n) for n, x in vars(gemma3).items())
    assert largest_error(outcome(pickle.loads(pickle.dumps(other))), outcome(other)) == 0


def test_a_norm_is_its_module_in_another_thread_and_after_a_failed_call(model):
    layer, seen = model.get_submodule(LAYERS[0]), []
    norm = layer.q_norm

    def look_and_fail(*_):
        with ThreadPoolExecutor(1) as pool:
            seen.extend([pool.submit(lambda: layer.q_norm).result(), layer.q_norm.weight])
        raise KeyboardInterrupt

    layer.k_proj.register_forward_hook(look_and_fail)
    assert qknorm.patch(model).fused == LAYERS
    with pytest.raises(KeyboardInterrupt):
        model(token_ids())
    assert seen[0] is norm and seen[1] is norm.weight and layer.q_norm is norm


@pytest.mark.parametrize("compiled", [False, True])
def test_a_later_monkey_patch_of_the_attention_function_counts(model, monkeypatch, compiled):
    model.set_attn_implementation("eager")
    own, attend = copy.deepcopy(model), gemma3.eager_attention_forward
    assert qknorm.patch(model).fused == LAYERS
    before = outcome(model)
    monkeypatch.setattr(
        gemma3, "eager_attention_forward", lambda m, q, *a, **k: attend(m, -q, *a, **k)
    )
    if compiled:
        torch.compiler.reset()
        model.get_submodule(LAYERS[0]).compile(fullgraph=True, backend="eager")
    assert largest_error(outcome(own), before) > 0.01
    assert largest_error(outcome(model), outcome(own)) <= 1e-4


def test_names_objects_and_values_of_parameters_stay(model):
    parameters, values = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    printed = repr(model)
    qknorm.patch(model.train())
    assert [(k, id(p)) for k, p in model.named_parameters()] == [
        (k, id(p)) for k, p in parameters.items()
    ]
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())
    assert all(m.training for m in model.modules())
    assert (repr(model), model.config._attn_implementation) == (printed, "sdpa")


def test_the_random_state_stays(model):
    state = torch.get_rng_state()
    qknorm.patch(model)
    assert torch.equal(torch.get_rng_state(), state)


@contextlib.contextmanager
def default_bfloat16():
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        functools.partial(torch.autocast, "cpu"),
        functools.partial(torch.device, "meta"),
        default_bfloat16,
    ],
)
def test_the_callers_modes_do_not_change_the_report(model, mode):
    with mode():
        report = qknorm.patch(model)
    assert (report.fused, len(report.norms)) == (LAYERS, 17)


def test_a_model_without_weights_can_be_patched_at_its_real_size():
    sizes = {"hidden_size": 5376, "num_attention_heads": 32, "num_key_value_heads": 16}
    with torch.device("meta"):
        config = gemma3.Gemma3TextConfig(**sizes, head_dim=128, num_hidden_layers=2)
        model = gemma3.Gemma3ForCausalLM(config)
    assert qknorm.patch(model).fused == LAYERS[:2]


def test_weights_are_read_at_each_call(model):
    own = copy.deepcopy(model)
    qknorm.patch(model)
    for each in (model, own):
        state = {k: v.flip(0) if "norm" in k else v for k, v in each.state_dict().items()}
        each.load_state_dict(state, assign=True)
    with all_fused(model, LAYERS):
        assert largest_error(outcome(model), outcome(own)) <= 1e-4


def test_an_eps_changed_later_counts(model):
    own = copy.deepcopy(model)
    assert qknorm.patch(model).fused == LAYERS
    for each in (model, own):
        each.model.layers[0].self_attn.k_norm.eps = each.model.norm.eps = 0.5
    with all_fused(model, LAYERS):
        assert largest_error(outcome(model), outcome(own)) <= 1e-4


def test_a_path_that_is_first_taken_later_warns_and_gives_the_models_own_result():
    model = build("olmoe")
    own = copy.deepcopy(model)
    assert qknorm.patch(model).fused == LAYERS
    model.config.clip_qkv = own.config.clip_qkv = 0.5
    with pytest.warns(UnfusedWarning, match="between the norm and RoPE"):
        assert largest_error(outcome(model), outcome(own)) <= 1e-4


@pytest.mark.parametrize("name", ["gemma3", "hunyuan_v1_dense"])
def test_one_position_for_all_tokens_is_fused(name):
    model = build(name)
    one_position = {"input_ids": token_ids(), "position_ids": torch.tensor([[3]])}
    one_position["attention_mask"] = torch.ones_like(token_ids())
    expected = model(**one_position).logits
    qknorm.patch(model)
    with all_fused(model, LAYERS):
        torch.testing.assert_close(model(**one_position).logits, expected)


def _scaled(function, factor):
    return lambda *args, **kwargs: function(*args, **kwargs) * factor


def _without_gradient_through_the_mean(self, x):
    return x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + self.eps)


def _with_eps_outside_the_root(self, x):
    return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps)


def _with_unlike_halves(own):
    @functools.wraps(own)
    def forward(*args, **kwargs):
        cos, sin = own(*args, **kwargs)
        return cos, torch.cat([sin[..., :8], sin[..., 8:] / 2], -1)

    return forward


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (gemma3.Gemma3RMSNorm, "_norm", lambda own: _scaled(own, 1.001)),
        (gemma3.Gemma3RMSNorm, "_norm", lambda _: _without_gradient_through_the_mean),
        (gemma3.Gemma3RMSNorm, "_norm", lambda _: _with_eps_outside_the_root),
        (gemma3, "rotate_half", lambda _: lambda x: x.flip(-1)),
        (
            gemma3.Gemma3Attention,
            "forward",
            lambda own: functools.wraps(own)(lambda *a, _own=own, **k: _own(*a, **k)),
        ),
    ],
    ids=["scale", "gradient", "eps", "rotation", "hidden forward"],
)
def test_a_release_that_changes_the_stage_costs_speed_alone(
    model, monkeypatch, owner, name, change
):
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    expected = outcome(model)
    report = qknorm.patch(model)
    assert (list(report.skipped) if name == "_norm" else report.norm_only) == LAYERS
    assert largest_error(outcome(model), expected) <= 1e-4


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (gemma3, "rotate_half", lambda own: _scaled(own, 1.01)),
        (gemma3.Gemma3RotaryEmbedding, "forward", _with_unlike_halves),
    ],
    ids=["scale", "unlike halves"],
)
def test_a_later_change_that_other_tables_express_stays_fused(
    model, monkeypatch, owner, name, change
):
    own = copy.deepcopy(model)
    qknorm.patch(model)
    before = outcome(model)
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    assert largest_error(outcome(own), before) > 1e-3
    with all_fused(model, LAYERS):
        assert largest_error(outcome(model), outcome(own)) <= 1e-4


def test_a_patched_layer_reads_no_value_and_so_never_waits_for_a_device(model):
    qknorm.patch(model.to("meta"))
    layer, x = model.get_submodule(LAYERS[0]), torch.empty(2, 5, 64, device="meta")
    tables = torch.empty(2, 2, 5, 16, device="meta").unbind()
    with all_fused(model, LAYERS):
        assert layer(x, position_embeddings=tables, attention_mask=None)[0].shape == x.shape


def test_only_the_layer_that_differs_is_not_fully_fused(model):
    layers = [model.get_submodule(name) for name in LAYERS]
    layers[0].k_norm.eps = 1e-2
    for module in (layers[1].k_norm, layers[2]):
        module.forward = functools.partial(module.forward)
    expected = outcome(model)
    report = qknorm.patch(model)
    assert (list(report.skipped), report.norm_only) == ([LAYERS[1]], [LAYERS[2]])
    assert "k_norm has had its forward replaced" in report.skipped[LAYERS[1]]
    assert "its forward has been replaced" in str(report)
    with all_fused(model, report.fused):
        assert largest_error(outcome(model), expected) <= 1e-4


def test_a_layer_is_fused_without_the_module_that_makes_its_tables(model):
    expected, report = outcome(model), qknorm.patch(model.model.layers[0])
    assert (report.fused, report.norm_only) == (["self_attn"], [])
    with all_fused(model, LAYERS[:1]):
        assert largest_error(outcome(model), expected) <= 1e-4


def test_a_model_inside_another_module_is_found(model):
    assert qknorm.patch(nn.ModuleDict({"a": model})).fused == [f"a.{name}" for name in LAYERS]


@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("cohere", {"use_qk_norm": False})])
def test_a_model_without_qk_norm_is_refused_and_unchanged(name, options):
    model = build(name, **options)
    classes = [type(m) for m in model.modules()]
    with pytest.raises(ValueError, match="ForCausalLM, in which no layer holds a norm named"):
        qknorm.patch(model)
    assert [type(m) for m in model.modules()] == classes


def test_wrong_arguments_are_named(model):
    for function in (qknorm.patch, qknorm.unpatch):
        with pytest.raises(
            TypeError,
            match=r"model must be a torch\.nn\.Module or a diffusers pipeline, but got str",
        ):
            function("google/gemma-3-270m")
    with pytest.raises(TypeError, match="norms must be True or False, but got str"):
        qknorm.patch(model, norms="no")

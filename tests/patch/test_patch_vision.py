"""Models of diffusers and timm, patched. Their own code is the reference."""

import copy
import pickle

import pytest
import torch
from marks import exhaustive
from patch_models import Rotations, all_fused, first_output, largest_error, outcome

import qknorm
from qknorm._patch.report import UnfusedWarning

diffusers = pytest.importorskip("diffusers")
pytest.importorskip("timm")

import diffusers_models  # noqa: E402
import timm_models  # noqa: E402
from diffusers.models.transformers import transformer_flux as flux  # noqa: E402

# How many of the small model's attention layers have QK-norm, and how many calls rotate.
FAMILIES = {
    "flux": (2, 6),  # two streams, joined before RoPE
    "flux2": (2, 6),
    "qwenimage": (1, 4),  # complex tables, one for each stream
    "wan image": (2, 2),  # a norm over the whole projection, and cross-attention
    "ltx2 split": (6, 8),  # a norm over the projection, and a table for each head
    "ltx2 split, 2 heads": (6, 8),
    "sd3": (3, 0),
    "hunyuan_video": (2, 4),  # RoPE on a slice of the tokens
    "z_image": (3, 6),
    "cogvideox": (1, 2),  # RoPE's result is written into the norm's
    "vit": (2, 0),
    "eva": (2, 4),
    "eva_mixed": (2, 4),  # a table for each head
}


def build(name):
    models = timm_models if name in timm_models.families() else diffusers_models
    model = models.build(name)
    if name == "eva_mixed":
        model.rope.requires_grad_(False)  # tables that are being trained are not fused
    return model, models.inputs_for(name, model)


def assert_same_and_fused(model, own, inputs, calls):
    expected = outcome(own, **inputs)
    with all_fused(model, [name for name, _ in model.named_modules()]):
        assert largest_error(outcome(model, **inputs), expected) <= 1e-4
        with Rotations() as rotations, torch.no_grad():
            model(**inputs)
    assert rotations.count == calls


@pytest.mark.parametrize("name", FAMILIES)
def test_family_is_fused_and_keeps_its_outputs_and_gradients(name):
    own, inputs = build(name)
    report = qknorm.patch(model := copy.deepcopy(own))
    assert (len(report.fused), report.norm_only, report.skipped) == (FAMILIES[name][0], [], {})
    assert_same_and_fused(model, own, inputs, FAMILIES[name][1])


@pytest.mark.parametrize("name", ["flux", "wan", *exhaustive("qwenimage", "eva")])
def test_in_bfloat16_it_is_fused_and_as_close_to_float32(name):
    own, inputs = build(name)
    exact = first_output(own.bfloat16().float()(**inputs))
    narrow = {
        k: x.bfloat16() if "states" in k or k in ("x", "pooled_projections") else x
        for k, x in inputs.items()
    }
    fused = qknorm.patch(model := copy.deepcopy(own.bfloat16())).fused
    with all_fused(model, fused):
        found, expected = (first_output(each(**narrow)) for each in (model, own))
    assert found.dtype == expected.dtype
    assert (found - exact).norm() <= 1.15 * (expected - exact).norm()


@pytest.mark.parametrize("name", ["flux", *exhaustive("vit")])
def test_fifty_steps_of_training_give_the_same_losses(name):
    own, inputs = build(name)
    fused = qknorm.patch(model := copy.deepcopy(own)).fused

    def train(model):
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), 3e-4, fused=True), []
        for _ in range(50):
            loss = (first_output(model(**inputs)) - 1).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    expected = train(own)
    with all_fused(model, fused):
        assert train(model) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert expected[-1] < 0.5 * expected[0]


@pytest.fixture(scope="module")
def _flux():
    own, inputs = build("flux")
    qknorm.patch(model := copy.deepcopy(own))
    return own, model, inputs


@pytest.fixture
def models(_flux):
    """Flux, a patched Flux, and their inputs."""
    return copy.deepcopy(_flux)


def add_lora(model):
    import peft

    torch.manual_seed(0)
    model.add_adapter(
        peft.LoraConfig(target_modules=["to_q", "add_k_proj"], init_lora_weights=False)
    )


def offload_blocks(model):
    cpu = torch.device("cpu")
    model.enable_group_offload(cpu, cpu, offload_type="block_level", num_blocks_per_group=1)


def hook_attention(model):
    for name, module in model.named_modules():
        if name.endswith("attn"):
            registry = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(module)
            registry.register_hook(diffusers.hooks.ModelHook(), "a cache")


class Sharper(flux.FluxAttnProcessor):
    def __call__(self, attn, hidden_states, context=None, attention_mask=None, rotary_emb=None):
        x = hidden_states if context is None else torch.cat([context, hidden_states], 1)
        q, k, v = (p(x).unflatten(-1, (attn.heads, -1)) for p in (attn.to_q, attn.to_k, attn.to_v))
        q = flux.apply_rotary_emb(attn.norm_q(q) * 2.0, rotary_emb, sequence_dim=1)
        k = flux.apply_rotary_emb(attn.norm_k(k), rotary_emb, sequence_dim=1)
        y = flux.dispatch_attention_fn(q, k, v).flatten(2)
        return y if context is None else (y[:, context.shape[1] :], y[:, : context.shape[1]])


USES = {
    "LoRA": (add_lora, 6),
    "fused projections": (lambda model: model.fuse_qkv_projections(), 6),
    "back end": (lambda model: model.set_attention_backend("_native_math"), 6),
    "processor": (lambda model: model.set_attn_processor(Sharper()), 4),
    "checkpointing": (lambda model: model.enable_gradient_checkpointing(), 6),
    "offloaded blocks": (offload_blocks, 6),
    "hooks": (hook_attention, 6),
}


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("use", USES)
def test_diffusers_features_before_or_after(models, use, patch_first):
    (own, model, inputs), (change, calls) = models, USES[use]
    if not patch_first:
        qknorm.unpatch(model)
    with diffusers.attention_backend("native"):  # which puts the global choice back afterwards
        for each in (own, model):
            change(each)
        assert patch_first or qknorm.patch(model).norm_only == []
        assert_same_and_fused(model, own, inputs, calls)
        qknorm.unpatch(model)
        assert largest_error(outcome(model, **inputs), outcome(own, **inputs)) == 0


def test_a_processor_that_hands_its_work_on_is_not_run_by_patch_and_keeps_its_rope(models):
    class Counter:
        calls = 0

    class Counting(flux.FluxAttnProcessor):
        def __call__(self, attn, x, context=None, mask=None, rotary_emb=None):
            self.counter.calls += 1
            return super().__call__(attn, x, context, mask, rotary_emb)

    own, model, inputs = models
    processor = Counting()
    processor.counter = Counter()
    with pytest.warns(UnfusedWarning, match="does not itself call the norms"):
        model.set_attn_processor(processor)
    assert_same_and_fused(model, own, inputs, 0)
    report = qknorm.patch(model)
    assert len(report.norm_only) == 2 and "does not itself call the norms" in str(report)
    assert processor.counter.calls == 4


def test_norms_that_are_offloaded_one_by_one_run_alone(models):
    from accelerate import cpu_offload

    own, model, inputs = models
    cpu_offload(model, torch.device("cpu"))
    with all_fused(model, [name for name, _ in model.named_modules()]):
        with pytest.warns(UnfusedWarning, match="offloaded by itself: offload whole blocks"):
            torch.testing.assert_close(model(**inputs)[0], own(**inputs)[0])
        report = qknorm.patch(model)
        assert len(report.norm_only) == 2 and "norm_q is offloaded" in str(report)
        torch.testing.assert_close(model(**inputs)[0], own(**inputs)[0])


def test_save_pretrained_writes_the_same_files_and_a_pickle_is_fused(models, tmp_path):
    def saved(model, folder):
        model.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    own, model, inputs = models
    assert saved(model, tmp_path / "patched") == saved(own, tmp_path / "own")
    assert_same_and_fused(pickle.loads(pickle.dumps(model)), own, inputs, 6)


def test_a_pipeline_is_patched_through_its_components(models):
    class Pipeline(diffusers.DiffusionPipeline):
        def __init__(self, transformer, scheduler):
            self.register_modules(transformer=transformer, scheduler=scheduler)

    own, model, inputs = models
    pipeline = Pipeline(model, diffusers.FlowMatchEulerDiscreteScheduler())
    qknorm.unpatch(pipeline)
    assert [type(m) for m in model.modules()] == [type(m) for m in own.modules()]
    assert qknorm.patch(pipeline).fused[0] == "transformer.transformer_blocks.0.attn"
    assert_same_and_fused(model, own, inputs, 6)


@pytest.mark.parametrize("name", ["flux", *exhaustive("wan", "qwenimage", "eva")])
def test_torch_compile_makes_one_graph_with_the_fused_op(name):
    model, inputs = build(name)
    expected, graphs = outcome(model, **inputs), []
    layer = model.get_submodule(qknorm.patch(model).fused[0])
    torch.compiler.reset()
    layer.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert largest_error(outcome(model, **inputs), expected) <= 1e-4
    calls = [node for node in graphs[0].graph.nodes if "qknorm.forward" in str(node.target)]
    assert any(node.args[7] is not None for node in calls)  # one has a RoPE table

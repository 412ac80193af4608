"""What users do with a model works as before once it is patched, and runs fused."""

import copy
import io
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate import dispatch_model
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from marks import exhaustive
from patch_models import TOKENS, all_fused, build, largest_error, outcome, token_ids
from processes import output_of
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

import qknorm
from qknorm._patch.report import UnfusedWarning

LAYERS = [f"model.layers.{i}.self_attn" for i in range(4)]


@pytest.fixture
def own():
    return build("gemma3")


@pytest.fixture(scope="module")
def _patched():
    model = build("gemma3")
    report = qknorm.patch(model)
    assert (report.fused, report.norm_only) == (LAYERS, [])
    return model


@pytest.fixture
def patched(_patched):
    return copy.deepcopy(_patched)


def assert_same_and_fused(model, own, layers=LAYERS, **inputs):
    expected = outcome(own, **inputs)
    with all_fused(model, layers):
        assert largest_error(outcome(model, **inputs), expected) <= 1e-4


def left_padding():
    mask = torch.ones(2, TOKENS, dtype=torch.long)
    mask[0, :5] = 0
    return {"input_ids": token_ids() * mask, "attention_mask": mask}


def test_save_pretrained_writes_the_same_files(own, patched, tmp_path):
    def saved(model, folder):
        model.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    assert saved(patched, tmp_path / "patched") == saved(own, tmp_path / "own")


def through_pickle(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_is_fused_and_has_weights_of_its_own(own, patched, duplicate):
    twin = duplicate(patched)
    qknorm.unpatch(patched)
    for weight in patched.parameters():
        weight.data.zero_()
    assert_same_and_fused(twin, own)
    qknorm.unpatch(twin)
    assert [type(m) for m in twin.modules()] == [type(m) for m in own.modules()]


def test_a_pickle_runs_fused_in_a_new_process(own, patched, tmp_path):
    # Only rounding tells the fused step from the model's own code, so the two must differ in it.
    qknorm.patch(patched, norms=False)
    assert 0 < largest_error(outcome(patched), outcome(own)) <= 1e-4
    torch.save((patched, token_ids(), patched(token_ids()).logits), tmp_path / "model.pt")
    code = f"""
        import torch
        model, ids, logits = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
        print(torch.equal(model(ids).logits, logits))
    """
    assert output_of(code) == "True"


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"cache_implementation": "dynamic"},
        {"cache_implementation": "static"},
        {"cache_implementation": "hybrid"},
        {"num_beams": 2},
    ],
    ids=str,
)
def test_generate_gives_the_same_tokens_and_logits_with_padding(own, patched, options):
    options = options | {"max_new_tokens": 6, "do_sample": False, "disable_compile": True}
    options |= left_padding() | {"return_dict_in_generate": True, "output_logits": True}
    expected = own.generate(**options)
    with all_fused(patched, LAYERS):
        found = patched.generate(**options)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits)


def test_each_row_keeps_its_own_positions(own, patched):
    positions = torch.tensor([[0, 1, 2, 3, 4] + list(range(7)), range(100, 112)])  # noqa: RUF005
    assert_same_and_fused(patched, own, input_ids=token_ids(), position_ids=positions)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_attention_can_be_chosen_after_patching(own, patched, implementation):
    for model in (own, patched):
        model.set_attn_implementation(implementation)
    assert_same_and_fused(patched, own, **left_padding())


def test_flex_attention_gives_the_same_logits(own, patched):
    patched.set_attn_implementation("flex_attention")
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        expected = own(token_ids()).logits
        with all_fused(patched, LAYERS):
            torch.testing.assert_close(patched(token_ids()).logits, expected)


def test_a_registered_attention_gets_the_layer_and_the_same_heads(own, patched):
    seen = {}

    def attention(layer, q, k, v, *args, **kwargs):
        seen[layer] = q, k
        return transformers.AttentionInterface()["sdpa"](layer, q, k, v, *args, **kwargs)

    transformers.AttentionInterface.register("test_patch", attention)
    for model in (own, patched):
        model.set_attn_implementation("test_patch")
    assert qknorm.patch(patched).fused == LAYERS
    assert not seen
    assert_same_and_fused(patched, own)
    for name in LAYERS:
        torch.testing.assert_close(seen[patched.get_submodule(name)], seen[own.get_submodule(name)])


def test_attention_weights_are_recorded_before_and_after_patching(own):
    own.set_attn_implementation("eager")
    options = {"output_attentions": True, "output_hidden_states": True}
    expected = own(token_ids(), **options)
    assert len(expected.attentions) == 4
    assert qknorm.patch(own).fused == LAYERS
    with all_fused(own, LAYERS):
        torch.testing.assert_close(own(token_ids(), **options).attentions, expected.attentions)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(own, patched, reentrant):
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_and_fused(patched.train(), own)


@pytest.mark.parametrize("name", ["gemma3", "exaone4"])
def test_autocast_keeps_the_dtypes_of_the_norms_results(name):
    def run(model):
        dtypes = []
        block = model.model.layers[0]
        block.post_attention_layernorm.register_forward_hook(lambda m, x, y: dtypes.append(y.dtype))
        with torch.autocast("cpu"):
            return outcome(model), dtypes

    exact, (own, own_dtypes), model = outcome(build(name)), run(build(name)), build(name)
    assert qknorm.patch(model).fused == LAYERS
    with all_fused(model, LAYERS):
        found, dtypes = run(model)
    assert dtypes == own_dtypes
    assert largest_error(found, exact) <= 1.5 * largest_error(own, exact)


def test_trainer_reaches_the_same_weights(own, patched, tmp_path):
    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, per_device_train_batch_size=2, optim="sgd", learning_rate=0.1,
            weight_decay=0.5, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
        )  # fmt: skip
        rows = [{"input_ids": ids, "labels": ids} for ids in token_ids()]
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        return model.state_dict()

    start = own.model.layers[0].self_attn.q_norm.weight.clone()
    expected = train(own)
    assert not torch.equal(own.model.layers[0].self_attn.q_norm.weight, start)
    with all_fused(patched, LAYERS):
        torch.testing.assert_close(train(patched), expected)


def with_lora(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("patch_first", [True, False])
def test_lora_before_or_after(own, patch_first):
    model = copy.deepcopy(own)
    if patch_first:
        qknorm.patch(model)
    model, own = with_lora(model), with_lora(own)
    layers = [f"base_model.model.{name}" for name in LAYERS]
    assert patch_first or qknorm.patch(model).fused == layers
    assert_same_and_fused(model, own, layers)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.filterwarnings("ignore:qknorm left a layer")
def test_norms_that_peft_saves_are_trained_and_not_reported_as_fused(own, patch_first):
    model = copy.deepcopy(own)
    if patch_first:
        qknorm.patch(model)
    model, own = (with_lora(m, modules_to_save=["q_norm", "input_layernorm"]) for m in (model, own))
    expected = outcome(own)
    assert any("q_norm.modules_to_save" in name for name in expected)
    assert largest_error(outcome(model), expected) <= 1e-4
    assert qknorm.patch(model).fused == []
    assert largest_error(outcome(model), expected) <= 1e-4


@pytest.mark.parametrize("patch_first", [True, False])
def test_device_hooks_run_and_do_not_bypass_the_patch(own, patch_first):
    model, calls = copy.deepcopy(own), []
    if patch_first:
        qknorm.patch(model)
    for module in model.model.layers.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    hook = model.get_submodule(LAYERS[0])._hf_hook
    hook.post_forward = lambda module, output: calls.append(module) or output
    assert patch_first or qknorm.patch(model).fused == LAYERS
    assert_same_and_fused(model, own)
    assert len(calls) == 1
    remove_hook_from_module(model, recurse=True)
    assert_same_and_fused(model, own)
    qknorm.unpatch(model)
    assert largest_error(outcome(model), outcome(own)) == 0


@pytest.mark.parametrize("patch_first", [True, False])
def test_an_offloaded_layer_runs_its_norms_alone_and_is_reported(own, tmp_path, patch_first):
    model = copy.deepcopy(own)
    if patch_first:
        qknorm.patch(model)
    places = {
        f"model.{name}": "cpu" for name, _ in model.model.named_children() if name != "layers"
    }
    places |= {f"model.layers.{i}": "disk" if i == 1 else "cpu" for i in range(4)}
    dispatch_model(model, places | {"lm_head": "cpu"}, offload_dir=tmp_path, main_device="cpu")
    expected = own(token_ids()).logits
    if patch_first:
        with pytest.warns(UnfusedWarning):
            torch.testing.assert_close(model(token_ids()).logits, expected)
    report = qknorm.patch(model)
    assert report.norm_only == [LAYERS[1]] and "q_norm is offloaded" in str(report)
    with all_fused(model, report.fused):
        torch.testing.assert_close(model(token_ids()).logits, expected)


HOOKS = {
    "forward": lambda m: m.register_forward_hook(lambda m, x, y: y.flip(-1)),
    "before forward": lambda m: m.register_forward_pre_hook(lambda m, x: x[0] + 1),
    "backward": lambda m: m.register_full_backward_hook(lambda m, dx, dy: (dx[0] * 2,)),
    "before backward": lambda m: m.register_full_backward_pre_hook(lambda m, dy: (dy[0] * 2,)),
    "global": lambda m: torch.nn.modules.module.register_module_forward_hook(
        lambda module, x, y: y.flip(-1) if module is m else None
    ),
}


@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("norm", [f"{LAYERS[1]}.k_norm", "model.layers.1.input_layernorm"])
@pytest.mark.filterwarnings("ignore:qknorm left a layer")
def test_a_hook_on_a_norm_takes_effect_for_as_long_as_it_is_there(own, patched, kind, norm):
    with HOOKS[kind](own.get_submodule(norm)):
        expected = outcome(own)
    assert largest_error(outcome(own), expected) > 0.01
    with HOOKS[kind](patched.get_submodule(norm)):
        assert largest_error(outcome(patched), expected) <= 1e-4
    assert_same_and_fused(patched, own)


def test_a_hooked_layer_is_reported_and_patch_fires_no_hook(own):
    calls = []
    for name in (f"{LAYERS[1]}.q_norm", f"{LAYERS[2]}.q_proj", LAYERS[3], "model.norm"):
        own.get_submodule(name).register_forward_hook(lambda *_: calls.append(1))
    report = qknorm.patch(own)
    assert report.norm_only == [LAYERS[1]] and "q_norm has a hook" in str(report)
    assert not calls


@pytest.mark.parametrize(
    "name", ["gemma3", *exhaustive("hunyuan_v1_dense", "gemma3n", "olmo2", "cohere")]
)
def test_torch_compile_makes_one_graph_with_the_fused_op_for_any_length(name):
    options = {"layer_types": ["sliding_attention"], "num_kv_shared_layers": 0}
    options |= {"activation_sparsity_pattern": [0.0]}
    own = build(name, num_hidden_layers=1, **(options if "gemma" in name else {}))
    model, graphs = copy.deepcopy(own), []
    qknorm.patch(model)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    dynamic = name == "gemma3"
    model.compile(fullgraph=True, dynamic=dynamic, backend=backend)
    for tokens in (5, 7) if dynamic else (5,):
        inputs = {"input_ids": token_ids()[:, :tokens].clone(), "use_cache": False}
        with torch.compiler.set_stance("fail_on_recompile" if graphs else "default"):
            assert largest_error(outcome(model, **inputs), outcome(own, **inputs)) <= 1e-4
    calls = [node for node in graphs[-1].graph.nodes if "qknorm.forward" in str(node.target)]
    assert any(None not in (x.args[2], x.args[7]) for x in calls)  # one has a weight and a table


def test_torch_compile_makes_one_graph_with_gradient_checkpointing():
    model = build("olmo2", num_hidden_layers=1)
    inputs = {"input_ids": token_ids(), "use_cache": False}
    expected = outcome(model, **inputs)
    assert qknorm.patch(model).fused == LAYERS[:1]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.compiler.reset()
    model.train().compile(fullgraph=True, backend="aot_eager")
    assert largest_error(outcome(model, **inputs), expected) <= 1e-4


@pytest.mark.filterwarnings("ignore:qknorm left a layer")
def test_a_graph_break_inside_a_layer_keeps_patched_and_unpatched_code_apart():
    own = build("olmo2", num_hidden_layers=1)
    own.model.layers[0].self_attn.v_proj.register_forward_hook(
        torch.compiler.disable(lambda *_: None)
    )
    model, expected = copy.deepcopy(own), outcome(own)
    assert qknorm.patch(model, norms=False).fused == LAYERS[:1]
    torch.compiler.reset()
    for each in (model, own):
        each.model.layers[0].self_attn.compile(backend="eager")
    assert 0 < largest_error(outcome(model), expected) <= 1e-4
    assert largest_error(outcome(own), expected) == 0
    with HOOKS["forward"](model.get_submodule(LAYERS[0]).k_norm):
        torch.compiler.reset()  # code that PyTorch 2.10 has compiled notices no new hook
        assert largest_error(outcome(model), expected) > 0.01
    assert 0 < largest_error(outcome(model), expected) <= 1e-4


@pytest.fixture
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("patch_first", [True, False])
def test_fully_shard_before_or_after(own, process_group, patch_first):
    model, expected = copy.deepcopy(own), outcome(own)

    def sharded_outcome():
        found = outcome(model)
        return {k: x if k == "output" else x.full_tensor() for k, x in found.items()}

    if patch_first:
        qknorm.patch(model)
    for module in (model.get_submodule(LAYERS[0]), *model.model.layers, model):
        fully_shard(module)
    assert patch_first or qknorm.patch(model).fused == LAYERS
    with all_fused(model, LAYERS):
        assert 0 < largest_error(sharded_outcome(), expected) <= 1e-4
    qknorm.unpatch(model)
    assert isinstance(model.get_submodule(LAYERS[0]), FSDPModule)
    assert largest_error(sharded_outcome(), expected) == 0
    assert qknorm.patch(model).fused == LAYERS
    with all_fused(model, LAYERS):
        assert 0 < largest_error(sharded_outcome(), expected) <= 1e-4


@pytest.mark.parametrize("patch_first", [True, False])
def test_transformers_tensor_parallelism_before_or_after(own, process_group, patch_first):
    parallel = pytest.importorskip("transformers.distributed.tensor_parallel")
    model, mesh = copy.deepcopy(own), init_device_mesh("cpu", (1,))
    if patch_first:
        qknorm.patch(model)
    for name in LAYERS:
        for part in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"):
            style = parallel.ALL_PARALLEL_STYLES[
                own.config.base_model_tp_plan[f"layers.*.self_attn.{part}"]
            ]
            module = model.get_submodule(f"{name}.{part}")
            style.shard_param(module, "weight", mesh)
            style.install_forward(module, mesh)
    assert patch_first or qknorm.patch(model).norm_only == []
    with all_fused(model, LAYERS), mock.patch.object(distributed, "all_reduce") as all_reduce:
        found = outcome(model)
    found = {k: x.full_tensor() if hasattr(x, "full_tensor") else x for k, x in found.items()}
    assert largest_error(found, outcome(own)) <= 1e-4
    assert all_reduce.call_count == 2 * len(LAYERS)  # the hooks that sum the norms' gradients ran

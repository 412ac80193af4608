"""Small random transformers models of any family, and comparing one patched and unpatched.

The census and the tests share these.
"""

import copy
import importlib
import inspect
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import transformers

from qknorm._patch.attention import norms_of
from qknorm._patch.deferred import UnfusedWarning

BATCH, TOKENS, VOCABULARY, WIDTH = 2, 12, 96, 64
MOST_PARAMETERS = 100_000_000
IMAGE_TOKEN = VOCABULARY - 1

# Each goes to every config that takes it.
SMALL = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size": WIDTH,
    "hidden_size_per_layer_input": 8,
    "head_dim": 16,
    "num_hidden_layers": 4,
    "depth": 2,
    "max_position_embeddings": 128,
    "query_pre_attn_scalar": 24,
    **dict.fromkeys(["num_attention_heads", "num_heads"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group", "n_shared_experts"], 1),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"], 32),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 32),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["use_qk_norm", "qk_layernorm", "qk_layer_norms"], True),
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _patches(model):
    config = model.config
    size = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
    pixels = next(iter(inspect.signature(model.forward).parameters))
    return {pixels: _random(16, size), "grid_thw": torch.tensor([[1, 4, 4]])}


def _image(model):
    return {"pixel_values": _random(BATCH, 3, 8, 8)}


def _text_with_image(model):
    ids = token_ids()
    ids[:, 2:6] = IMAGE_TOKEN
    return _image(model) | {"input_ids": ids}


def _text_on_three_axes(model):
    positions = torch.stack([token_ids(seed) for seed in range(3)])
    return {"input_ids": token_ids(), "position_ids": positions}


def _rope(**parameters):
    return {"rope_scaling": {"rope_type": "default", "rope_theta": 1e4} | parameters}


_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
_GEMMA4 = _WINDOWS | {"num_kv_shared_layers": 2, "global_head_dim": 32}
_THREE_AXES = _rope(mrope_section=[4, 2, 2]) | {"inputs": _text_on_three_axes}
_TOWER = {"image_size": 8, "patch_size": 4, "num_hidden_layers": 1}
_VIT = _TOWER | {"inputs": _image}
_PATCHES = {"patch_size": 2, "out_hidden_size": 32, "inputs": _patches}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_head_dim": 16, "hc_lowrank": 8}
_INDEXER |= {"indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 2}

# What a family's config needs besides. "model" names its class and "inputs" makes its arguments,
# where the usual ones will not do.
FAMILY_OPTIONS = {
    "chameleon": {
        "model": "ChameleonForConditionalGeneration",
        "vocabulary_map": {"<image>": IMAGE_TOKEN},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 8},
    },
    "cohere_asr_v2": {
        "model": "CohereAsrV2Model",
        "encoder_config": {"subsampling_conv_channels": 8},
        "alignment_head_config": {"word_timestamp_layer": 1},
        "inputs": lambda _: {
            "input_features": _random(BATCH, 64, 128),
            "decoder_input_ids": token_ids(),
        },
    },
    "diffusion_gemma": {"top_k_experts": 2},
    "dots3_note": _PATCHES | {"model": "Dots3NoteVisionModel"},
    "esmc": {"num_key_value_heads": 4},
    "exaone4": _WINDOWS,
    "gemma3": _WINDOWS,
    "gemma3 multimodal": {
        "model": "Gemma3ForConditionalGeneration",
        "text_config": _WINDOWS,
        "vision_config": _TOWER,
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE_TOKEN,
        "inputs": _text_with_image,
    },
    "gemma3n": _WINDOWS | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "glm5_next": _PATCHES | {"model": "Glm5NextVisionModel"},
    "glm_ocr": _PATCHES | {"model": "GlmOcrVisionModel"},
    "hunyuan_vl": _THREE_AXES,
    "internvl": _VIT,
    "janus": _VIT,
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": _CONVOLUTIONS,
    "lfm3_vl": _PATCHES,
    "mllama": {
        "cross_attention_layers": [1],
        "inputs": lambda _: {
            "input_ids": token_ids(),
            "cross_attention_states": _random(BATCH, 5, WIDTH),
        },
    },
    "nemotron3_5_transcribe": {"inputs": lambda _: {"inputs_embeds": _random(BATCH, 5, WIDTH)}},
    "olmo3": _WINDOWS,
    "qianfan_ocr": _VIT,
    "qwen3_vl": _THREE_AXES,
    "qwen3_vl_moe": _THREE_AXES,
    "qwen4": _INDEXER,
    "qwen4_exp": _INDEXER,
    "qwen4_moe": _INDEXER,
    "sapiens2": _VIT,
    "step3p7": {"sliding_window": 8},
    "t5gemma2": {
        "model": "T5Gemma2ForConditionalGeneration",
        "encoder": {"text_config": _WINDOWS, "vision_config": _TOWER, "mm_tokens_per_image": 4},
        "decoder": _WINDOWS,
        "inputs": lambda _: {"input_ids": token_ids(), "decoder_input_ids": token_ids(1)[:, :7]},
    },
    "timesfm2_5": {"inputs": lambda _: {"past_values": _random(BATCH, 128)}},
    "zaya": {"num_experts_per_tok": 1},
}


def _accepted(config_class):
    return inspect.signature(config_class.__init__).parameters.keys()


def small_config(config_class, options):
    values = {name: value for name, value in SMALL.items() if name in _accepted(config_class)}
    values |= options
    for name, part in config_class.sub_configs.items():
        if issubclass(part, transformers.PretrainedConfig) and values.get(name, {}) is not None:
            values[name] = small_config(part, values.get(name, {})).to_dict()
    return config_class(**values)


def _model_class(module, name):
    if name:
        return getattr(module, name)
    classes = [
        cls
        for cls in vars(module).values()
        if inspect.isclass(cls)
        and issubclass(cls, transformers.PreTrainedModel)
        and cls.__module__ == module.__name__
        and "PreTrained" not in cls.__name__
    ]
    for ending in ("ForCausalLM", "TextModel", "Model"):
        if found := [cls for cls in classes if cls.__name__.endswith(ending)]:
            return found[0]
    return classes[0]


def build(name="gemma3", seed=0, **options):
    """In evaluation mode, with norm weights that are far from neutral."""
    family = name.split()[0]
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    options = FAMILY_OPTIONS.get(name, {}) | options
    options.pop("inputs", None)
    cls = _model_class(module, options.pop("model", None))
    config = small_config(cls.config_class, options)
    with torch.device("meta"):  # a size that SMALL misses could take all the machine's memory
        if (size := cls(copy.deepcopy(config)).num_parameters()) > MOST_PARAMETERS:
            raise MemoryError(f"the model would have {size:,} parameters")
    torch.manual_seed(seed)
    model = cls(config).eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if "norm" in key:
                weight += 0.3 * torch.randn_like(weight)
            elif not weight.any():  # a projection that starts at zero would hide the attention
                weight.normal_(std=0.02)
    return model


def token_ids(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, IMAGE_TOKEN, (BATCH, TOKENS), generator=generator)


def inputs_for(name, model):
    make = FAMILY_OPTIONS.get(name, {}).get("inputs")
    return make(model) if make else {"input_ids": token_ids()}


def outcome(model, **inputs):
    """The model's first output, and every parameter's gradient under a fixed upstream one."""
    model.zero_grad()
    y = model(**(inputs or {"input_ids": token_ids()}))[0]
    (y.float() * _random(*y.shape)).sum().backward()
    gradients = {k: p.grad.clone() for k, p in model.named_parameters() if p.grad is not None}
    return {"output": y.detach()} | gradients


def largest_error(found, expected):
    """Relative to each tensor's largest entry.

    A gradient that is zero but for rounding, such as a key bias's, goes by the others' instead.
    """
    assert found.keys() == expected.keys()
    floor = 1e-4 * max(x.abs().max() for x in expected.values())
    errors = [(found[k] - x).abs().max() / x.abs().max().clamp(floor) for k, x in expected.items()]
    return torch.stack(errors).max().item()


@contextmanager
def all_fused(model, layers):
    """Fail if one of the layers runs a QK-norm's own code, or gives up on the fused step."""
    norms = {norm for name in layers for norm in norms_of(model.get_submodule(name)).values()}

    def spy(forward):
        def checked(self, *args, **kwargs):
            assert self not in norms, "a layer that was reported as fused ran its own norm"
            return forward(self, *args, **kwargs)

        return checked

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="error", category=UnfusedWarning))
        for cls in {type(norm) for norm in norms}:
            stack.enter_context(mock.patch.object(cls, "forward", spy(cls.forward)))
        yield

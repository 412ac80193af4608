"""Small random transformers models of any family, and comparing one patched and unpatched.

The census and the tests share these.
"""

import importlib
import inspect
import re
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from qknorm._patch.classes import own_class
from qknorm._patch.names import KEY_NORM
from qknorm._patch.report import UnfusedWarning
from qknorm._patch.rope.attention import norms_of
from qknorm._spec.call import NO_NORM, Operands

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


def random_tensor(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _patches(model):
    config = model.config
    size = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
    pixels = next(iter(inspect.signature(model.forward).parameters))
    return {pixels: random_tensor(16, size), "grid_thw": torch.tensor([[1, 4, 4]])}


def _image(model):
    return {"pixel_values": random_tensor(BATCH, 3, 8, 8)}


def _text_with_image(model):
    ids = token_ids()
    ids[:, 2:6] = IMAGE_TOKEN
    return _image(model) | {"input_ids": ids}


def _text_on_three_axes(model):
    positions = torch.stack([token_ids(seed) for seed in range(3)])
    return {"input_ids": token_ids(), "position_ids": positions}


def _sound():
    return {"input_values": random_tensor(BATCH, 1, 12)}


def _film():
    return {"pixel_values_videos": random_tensor(BATCH, 3, 3, 16, 16)}


def _atom_encoder(module):
    """The only kind of part in ESMFold 2 that has QK-norm."""
    config = module.EsmFold2Config()
    return module.EsmFold2AtomEncoder(config, config.atom_encoder)


def _atoms(model):
    x, groups = random_tensor(BATCH, TOKENS, model.atom_linear.out_features), token_ids() % 3
    return {
        "hidden_states": x,
        "atom_conditioning": x,
        "attention_mask": None,
        "position_embeddings": model.rotary_emb(random_tensor(BATCH, TOKENS, 3), groups, x.dtype),
        "atom_mask": groups >= 0,
        "atom_to_token": groups,
        "num_tokens": 3,
    }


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
_PE_AUDIO = {
    "dac_config": {"downsampling_ratios": [2], "encoder_hidden_size": 4, "codebook_dim": 4}
}
_PE_AUDIO["dac_config"] |= {"decoder_hidden_size": 8}
_PE_VIDEO = {"vision_config": {"architecture": "test_vit", "model_args": {"img_size": 16}}}

# What a family's config needs besides. Where the usual ones will not do, "model" names its class,
# or "make" builds it from its module, and "inputs" makes its arguments.
FAMILY_OPTIONS = {
    "blt": {
        "encoder_hash_byte_group_vocab": 16,
        "patch_in_forward": False,
        "inputs": lambda _: {"input_ids": token_ids(), "use_cache": False},
        "encoder_config": {"hidden_size_global": WIDTH},
        "decoder_config": {"hidden_size_global": WIDTH},
    },
    "chameleon": {
        "model": "ChameleonForConditionalGeneration",
        "vocabulary_map": {"<image>": IMAGE_TOKEN},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 8},
    },
    "cohere_asr_v2": {
        "model": "CohereAsrV2Model",
        "encoder_config": {"subsampling_conv_channels": 8, "initializer_range": 0.2},
        "initializer_range": 0.2,  # or all frames look alike, and gradients are mostly rounding
        "alignment_head_config": {"word_timestamp_layer": 1, "word_boundary_layer": 1},
        "inputs": lambda _: {
            "input_features": random_tensor(BATCH, 64, 128),
            "decoder_input_ids": token_ids(),
        },
    },
    "diffusion_gemma": {"top_k_experts": 2},
    "dots3_note": _PATCHES
    | {"model": "Dots3NoteVisionModel", "adapter_in_dim": WIDTH, "adapter_out_dim": 32}
    | {"mlp_layer_types": ["dense"] * 4},
    "embedding_gemma2": {"global_head_dim": 32},
    "esmc": {"num_key_value_heads": 4},
    "esmfold2": {"make": _atom_encoder, "inputs": _atoms},
    "exaone4": _WINDOWS,
    "exaone4_5": {
        "model": "Exaone4_5_Model",
        "text_config": SMALL | _WINDOWS | {"model_type": "exaone4"},
        "vision_config": {"out_hidden_size": WIDTH, "patch_size": 2},
    },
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
    "gemma4 vision": {
        "model": "Gemma4VisionModel",
        "patch_size": 2,
        "pooling_kernel_size": 2,
        "position_embedding_size": 8,
        "inputs": lambda _: {
            "pixel_values": random_tensor(BATCH, 16, 12),
            "pixel_position_ids": torch.cartesian_prod(*2 * [torch.arange(4)]).expand(
                BATCH, -1, -1
            ),
        },
    },
    "gemma4_unified": _GEMMA4,
    "glm5_next": _PATCHES | {"model": "Glm5NextVisionModel"},
    "glm_ocr": _PATCHES | {"model": "GlmOcrVisionModel"},
    "hunyuan_vl": _THREE_AXES,
    "idefics": {
        "model": "IdeficsModel",
        "vision_config": _TOWER | {"embed_dim": WIDTH},
        "alpha_initializer": "ones",
        "freeze_text_layers": False,
        "inputs": lambda _: {
            "input_ids": token_ids(),
            "image_encoder_embeddings": random_tensor(BATCH, 1, 5, WIDTH),
            "image_attention_mask": torch.ones(BATCH, TOKENS, 1),
        },
    },
    "internvl": _VIT,
    "janus": _VIT | {"num_attention_heads": 1},  # with more, its own QK-norm fails
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": _CONVOLUTIONS,
    "lfm3_vl": _PATCHES,
    "liquid_codec": {
        "model": "LiquidCodecDecoderModel",
        "inputs": lambda _: {"latents": random_tensor(BATCH, 48, 5)},
    },
    "muse_glimmer_assistant": {
        "target_layer_ids": [0],
        "inputs": lambda _: {
            "noise_embeds": random_tensor(BATCH, 4, WIDTH),
            "context_hidden_states": random_tensor(BATCH, 5, WIDTH, seed=1),
        },
    },
    "mllama": {
        "cross_attention_layers": [1],
        "inputs": lambda _: {
            "input_ids": token_ids(),
            "cross_attention_states": random_tensor(BATCH, 5, WIDTH),
        },
    },
    "nemotron3_5_transcribe": {
        "num_key_value_heads": 4,
        "inputs": lambda _: {"inputs_embeds": random_tensor(BATCH, 5, WIDTH)},
    },
    "olmo3": _WINDOWS,
    "pe_audio": _PE_AUDIO | {"model": "PeAudioEncoder", "inputs": lambda _: _sound()},
    "pe_audio_video": {
        "model": "PeAudioVideoEncoder",
        "audio_config": SMALL | _PE_AUDIO,
        "video_config": SMALL | _PE_VIDEO,
        "inputs": lambda _: _sound() | _film(),
    },
    "pe_video": _PE_VIDEO | {"model": "PeVideoEncoder", "inputs": lambda _: _film()},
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
    "timesfm2_5": {"inputs": lambda _: {"past_values": random_tensor(BATCH, 128)}},
    "zaya": {"num_experts_per_tok": 1},
}


def families():
    assigned = re.compile(r"self\.(q_norm|q_layernorm|query_layernorm|q_layer_norm|qk_norm) *=")
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    return sorted(
        path.parent.name
        for path in files
        if path.stem == f"modeling_{path.parent.name}" and assigned.search(path.read_text("utf-8"))
    )


def accepted(function, values):
    names = inspect.signature(function).parameters
    return {name: value for name, value in values.items() if name in names}


def small_config(config_class, options):
    values = accepted(config_class.__init__, SMALL) | options
    for name, part in config_class.sub_configs.items():
        is_sized = issubclass(part, transformers.PretrainedConfig) and "Timm" not in part.__name__
        if is_sized and values.get(name, {}) is not None:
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
    family = name.split()[0]
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    options = FAMILY_OPTIONS.get(name, {}) | options
    options.pop("inputs", None)
    if "make" in options:
        return randomized(lambda: options["make"](module), seed)
    cls = _model_class(module, options.pop("model", None))
    config = small_config(cls.config_class, options)
    return randomized(lambda: cls(config), seed)


def randomized(make, seed):
    """A model in evaluation mode, with norm weights that are far from neutral."""
    total = 0

    def count(module, name, weight):  # a size that was missed could take all the machine's memory
        nonlocal total
        if (total := total + weight.numel()) > MOST_PARAMETERS:
            raise MemoryError(f"the model would have over {total:,} parameters")

    torch.manual_seed(seed)
    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        model = make().eval()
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


def first_output(result):
    y = result if torch.is_tensor(result) else result[0]
    return torch.stack(y) if isinstance(y, list) else y


def outcome(model, **inputs):
    """The model's first output, and every parameter's gradient under a fixed upstream one."""
    model.zero_grad()
    y = first_output(model(**(inputs or {"input_ids": token_ids()})))
    (y.float() * random_tensor(*y.shape)).sum().backward()
    gradients = {k: p.grad.clone() for k, p in model.named_parameters() if p.grad is not None}
    return {"output": y.detach()} | gradients


def largest_error(found, expected):
    """Relative to each tensor's largest entry.

    A gradient that is zero but for rounding goes by the others' instead. A key norm's bias, which
    moves all of a query's logits alike, then goes by that norm's weight, whose terms are as large.
    """
    assert found.keys() == expected.keys()
    sizes = {k: x.abs().max() for k, x in expected.items()}
    floor = 1e-4 * max(sizes.values())
    for k in sizes:
        *_, norm, kind = ["", *k.split(".")]
        if kind == "bias" and KEY_NORM.fullmatch(norm) and sizes[k] < floor:
            sizes[k] = sizes.get(k.removesuffix("bias") + "weight", sizes[k])
    errors = [(found[k] - x).abs().max() / sizes[k].clamp(floor) for k, x in expected.items()]
    return torch.stack(errors).max().item()


@contextmanager
def all_fused(model, layers):
    """Fail if one of the layers runs a QK-norm's own code, or gives up on fusing its RoPE."""
    norms = {norm for name in layers for norm in norms_of(model.get_submodule(name)).values()}

    def refuse(frame, *_):
        if id(frame.f_code) in own_code:
            module = frame.f_locals[frame.f_code.co_varnames[0]]
            assert module not in norms, "a layer that was reported as fused ran its own norm"

    own_code = {id(inspect.unwrap(own_class(norm).forward).__code__) for norm in norms}
    with warnings.catch_warnings(action="error", category=UnfusedWarning):
        before = sys.gettrace()
        sys.settrace(refuse)  # a patched norm holds on to its own forward, so no mock would be seen
        try:
            yield
        finally:
            sys.settrace(before)


class Rotations(TorchDispatchMode):
    """Counts the kernel's calls that both normalise and rotate."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.name() == "qknorm::forward":
            *operands, norm = args[: len(Operands._fields) + 1]
            self.count += Operands(*operands).cos is not None and norm != NO_NORM
        return function(*args, **(kwargs or {}))

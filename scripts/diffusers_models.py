"""Small random diffusers transformers of any family, with their inputs."""

import importlib
import inspect
import re
from pathlib import Path

import diffusers
import torch
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from patch_models import BATCH, accepted, random_tensor, randomized, token_ids

WIDTH, CHANNELS, TEXT, TEXT_WIDTH = 64, 4, 5, 24
_FOLDER = Path(diffusers.__file__).parent / "models" / "transformers"


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# Each goes to every model that takes it.
SMALL = {
    **_each(
        4, "num_attention_heads num_heads n_heads n_kv_heads dit_heads num_cross_attention_heads"
    ),
    **_each(16, "attention_head_dim head_dim cross_attention_head_dim"),
    **_each(2, "num_key_value_heads num_kv_heads"),
    **_each(1, "num_layers num_single_layers n_layers num_hidden_layers depth dit_depth"),
    **_each(1, "num_refiner_layers n_refiner_layers num_mmdit_layers num_single_dit_layers"),
    **_each(WIDTH, "hidden_size dim model_dim dit_dim embed_dim caption_projection_dim"),
    **_each(CHANNELS, "in_channels out_channels"),
    **_each(TEXT_WIDTH, "joint_attention_dim text_dim text_embed_dim cap_feat_dim context_in_dim"),
    **_each(TEXT_WIDTH, "caption_channels pooled_projection_dim text_in_dim text_encoder_dim"),
    **_each(TEXT_WIDTH, "text_embed_2_dim image_embed_dim dit_text_dim"),
    **_each(32, "ffn_dim intermediate_size ffn_hidden_size time_embed_dim condition_dim"),
    **_each(
        (4, 6, 6), "axes_dims_rope rope_axes_dim axes_dims axes_dim_rope rope_dim_list rope_dim"
    ),
    "rope_max_seq_len": 32,
    "pos_embed_max_size": 16,
    "sample_size": 8,
}


def _text(width=TEXT_WIDTH, seed=1):
    return random_tensor(BATCH, TEXT, width, seed=seed)


def _tables(tokens):
    return get_1d_rotary_pos_embed(16, tokens, use_real=True)


def _ids(tokens, axes=3, batch=()):
    return token_ids().flatten()[: tokens * axes].view(tokens, axes).float().expand(*batch, -1, -1)


_MASK = torch.ones(BATCH, TEXT, dtype=torch.bool)
_TIME = torch.tensor([0.3, 0.6])
_SIZE = torch.full((BATCH, 2), 8.0)
# Each goes to every forward that takes it.
INPUTS = {
    "hidden_states": random_tensor(BATCH, 6, CHANNELS),
    "encoder_hidden_states": _text(),
    "pooled_projections": _text()[:, 0],
    "img_ids": _ids(6),
    "txt_ids": _ids(TEXT) + 1,
    "img_shapes": [(1, 2, 3)] * BATCH,
    **_each(_TIME, "timestep r_timestep"),
    **_each(_MASK, "encoder_attention_mask encoder_mask"),
    **_each(_SIZE, "original_size target_size crop_coords"),
}
_IMAGE = {"hidden_states": random_tensor(BATCH, CHANNELS, 4, 6)}
_SQUARE = {"hidden_states": random_tensor(BATCH, CHANNELS, 8, 8)}
_VIDEO = {"hidden_states": random_tensor(BATCH, CHANNELS, 2, 4, 6)}
_GUIDED = {"guidance": _TIME}
_FRAMES = {"hidden_states": random_tensor(BATCH, 1, CHANNELS, 4, 6), "image_rotary_emb": _tables(6)}
_COGVIDEO = {"use_rotary_positional_embeddings": True, "max_text_seq_length": TEXT}
_FOUR_AXES = {"axes_dims_rope": (4, 4, 4, 4)}
_FOUR_IDS = {"img_ids": _ids(6, 4), "txt_ids": _ids(TEXT, 4) + 1}
_SANA = {"qk_norm": "rms_norm_across_heads", "cross_attention_dim": WIDTH}
_HISTORY = ("clean", "history_2x", "history_4x")
_GRID = {"num_frames": 1, "height": 2, "width": 3}
_ROWS = torch.arange(TEXT + 6)  # of a packed sequence: the text, and then six patches
_IS_TEXT = (_ROWS < TEXT).long()
_IDEOGRAM = (
    {"adaln_dim": 16, "llm_features_dim": TEXT_WIDTH, "mrope_section": (4, 2, 2)},
    {
        "hidden_states": random_tensor(BATCH, TEXT + 6, CHANNELS),
        "encoder_hidden_states": random_tensor(BATCH, TEXT + 6, TEXT_WIDTH, seed=1),
        "position_ids": torch.cat([_ids(TEXT), _ids(6)]).long().expand(BATCH, -1, -1),
        "segment_ids": torch.ones(BATCH, TEXT + 6, dtype=torch.long),
        "indicator": (2 + _IS_TEXT).expand(BATCH, -1),
    },
)
_MINIMAX = {"time_embed_hidden_dim": 32, "rope_freq_dim": 2, "patch_size": (1, 1, 1)}
_PACKED = {"position_ids": torch.cat([_ids(TEXT), _ids(6)]), "text_indices": _ROWS[:TEXT]}
_PACKED |= _each(_IS_TEXT, "timestep_indices token_tags")
_LTX2 = (
    {"audio_in_channels": CHANNELS, "audio_out_channels": CHANNELS}
    | {"audio_num_attention_heads": 4, "audio_attention_head_dim": 16}
    | _each(WIDTH, "cross_attention_dim audio_cross_attention_dim")
)
_SOUND = {"audio_hidden_states": _text(CHANNELS), "audio_encoder_hidden_states": _text(seed=2)}
_SOUND |= _GRID | {"audio_num_frames": TEXT}


def _block_of_frames(model):
    tables = model.build_rotary_emb_for_absolute_positions(BATCH, [3], 2, 3, model.device, 24.0)
    return {"video_rotary_emb": tables, "timestep": _TIME[:, None].expand(-1, 6)}


def _reference_pass(model):
    latents = list(_VIDEO["hidden_states"])
    return _each(latents, "hidden_states condition_latents") | {
        "encoder_hidden_states": list(_text()),
        "kv_cache": inspect.getmodule(type(model)).WanAnimate2KVCache(1),
        "kv_cache_mode": "extract",
        "seq_len": 12,
        "offset_grid_sizes": torch.tensor([[2, 2, 3]] * BATCH),
    }


def _first_chunk(model):
    for block in model.blocks:  # flex attention has no backward pass on a CPU
        block.attn1.processor._SUPPORTED_BACKENDS = [None]
        block.attn1.processor._attention_backend = None
    return {
        "hidden_states": random_tensor(BATCH, 2, CHANNELS, 4, 4),
        **_each(_TIME.expand(BATCH, 2), "timestep r_timestep"),
        "chunk_partition": [2],
        "attention_mask": torch.ones(1, 1, 128, 128, dtype=torch.bool).tril(),
    }


# What a family's constructor and its forward need besides. A function gets the model.
FAMILY_OPTIONS = {
    "ace_step": (
        {"in_channels": 12, "audio_acoustic_hidden_dim": CHANNELS},
        {
            "timestep_r": _TIME,
            "encoder_hidden_states": _text(WIDTH),
            "context_latents": random_tensor(BATCH, 6, 8),
        },
    ),
    "anyflow": ({}, {
        "hidden_states": random_tensor(BATCH, 2, CHANNELS, 4, 6),
        **_each(_TIME.expand(BATCH, 2), "timestep r_timestep"),
    }),
    "anyflow_far": ({}, _first_chunk),
    "auraflow": ({}, _SQUARE),
    "bria": ({"pooled_projection_dim": None}, {}),
    "bria_fibo": ({"pooled_projection_dim": None}, {"text_encoder_layers": [_text(), _text()]}),
    "bria_fibo2": (
        {"n_layers": 2, "injection_layer_ids": (1,), "perceiver_num_layers": 1},
        _IMAGE | {"encoder_hidden_states": random_tensor(BATCH, 2, TEXT, TEXT_WIDTH)},
    ),
    "chroma": ({"approximator_hidden_dim": 32, "approximator_layers": 1}, {}),
    "chronoedit": ({"attention_head_dim": 24}, _VIDEO),
    "cogvideox": (_COGVIDEO, _FRAMES),
    "cogview3plus": ({}, _IMAGE),
    "cogview4": ({"rope_axes_dim": (8, 8)}, _IMAGE),
    "consisid": (_COGVIDEO, _FRAMES),
    "cosmos": (
        {"adaln_lora_dim": 8, "max_size": (4, 8, 8), "concat_padding_mask": False},
        _VIDEO,
    ),
    "cosmos3": (
        {"vocab_size": 96, "latent_channel": CHANNELS, "patch_latent_dim": 4 * CHANNELS}
        | {"rope_axes_dim": (4, 2, 2), "dtype": "float32"},
        {
            "input_ids": token_ids()[0, :TEXT],
            "text_indexes": _ROWS[:TEXT],
            "position_ids": _PACKED["position_ids"].T,
            "und_len": TEXT,
            "sequence_length": TEXT + 6,
            "vision_tokens": [random_tensor(1, CHANNELS, 1, 4, 6)],
            "vision_token_shapes": [(1, 2, 3)],
            **_each(_ROWS[TEXT:], "vision_sequence_indexes vision_mse_loss_indexes"),
            "vision_timesteps": torch.full((6,), 300.0),
            "vision_noisy_frame_indexes": [_ROWS[:1]],
        },
    ),
    "dreamlite": (
        {"norm_num_groups": 2, "qk_norm": "rms_norm", "cross_attention_dim": TEXT_WIDTH}
        | {"num_kv_heads": None},
        _IMAGE,
    ),
    "easyanimate": ({"patch_size": 2, "mmdit_layers": 1}, _VIDEO),
    "ernie_image": ({}, _IMAGE | {"text_bth": _text(), "text_lens": _MASK.sum(1)}),
    "flux2": (_FOUR_AXES, _FOUR_IDS | _GUIDED),
    "flux3": (_FOUR_AXES | {"cond_in_channels": CHANNELS}, _FOUR_IDS),
    "glm_image": (
        {"prior_vq_quantizer_codebook_size": 96},
        _IMAGE | {"prior_token_id": token_ids()[:, :6], "prior_token_drop": ~_MASK[:, 0]},
    ),
    "helios": ({}, _VIDEO),
    "hunyuan": (
        {
            "in_channels": CHANNELS,
            "patch_size": 2,
            **_each(TEXT_WIDTH, "cross_attention_dim cross_attention_dim_t5"),
            **_each(TEXT, "text_len text_len_t5"),
            "use_style_cond_and_image_meta_size": False,
        },
        _SQUARE
        | _each(_MASK, "text_embedding_mask text_embedding_mask_t5")
        | {"encoder_hidden_states_t5": _text(seed=2), "image_rotary_emb": _tables(16)},
    ),
    "hunyuan_video": ({}, _VIDEO | _GUIDED),
    "hunyuan_video15": (
        {},
        _VIDEO
        | _each(_text(seed=2), "encoder_hidden_states_2 image_embeds")
        | {"encoder_attention_mask_2": _MASK},
    ),
    "hunyuan_video_framepack": (
        {"has_clean_x_embedder": True, "has_image_proj": True, "image_proj_dim": TEXT_WIDTH},
        _VIDEO | _GUIDED | {"image_embeds": _text(seed=2), "indices_latents": torch.arange(2)}
        | {f"latents_{x}": random_tensor(BATCH, CHANNELS, 4, 4, 6) for x in _HISTORY}
        | {f"indices_latents_{x}": torch.arange(4) for x in _HISTORY},
    ),
    "hunyuanimage": ({"rope_axes_dim": (8, 8), "text_embed_2_dim": None}, _IMAGE),
    "ideogram4": _IDEOGRAM,
    "ideogram4_6": _IDEOGRAM,
    "joyimage": ({}, _VIDEO),
    "joyimage_edit_plus": (
        {},
        {"hidden_states": random_tensor(BATCH, 6, CHANNELS, 1, 2, 2)}
        | {"shape_list": [[(1, 2, 3)]] * BATCH},
    ),
    "kandinsky": (
        {"in_text_dim": TEXT_WIDTH, "in_text_dim2": TEXT_WIDTH, "time_dim": 32, "ff_dim": 32}
        | _each(1, "num_text_blocks num_visual_blocks"),
        {"hidden_states": random_tensor(BATCH, 2, 4, 6, CHANNELS)}
        | {"text_rope_pos": torch.arange(TEXT)}
        | {"visual_rope_pos": [torch.arange(size) for size in (2, 2, 3)]},
    ),
    "krea2": (
        {"text_hidden_dim": 32, "num_text_layers": 2, "text_intermediate_size": 32}
        | _each(2, "text_num_attention_heads text_num_key_value_heads"),
        {
            "encoder_hidden_states": random_tensor(BATCH, TEXT, 2, 32),
            "position_ids": torch.cat([_ids(TEXT), _ids(6)]),
        },
    ),
    "longcat_audio_dit": ({"latent_dim": CHANNELS}, {}),
    "ltx": ({"cross_attention_dim": WIDTH}, _GRID),
    "ltx2": (_LTX2, _SOUND),
    "ltx2 split": (_LTX2 | {"rope_type": "split"}, _SOUND),
    "ltx2 split, 2 heads": (
        _LTX2 | {"rope_type": "split"}
        | _each(2, "num_attention_heads audio_num_attention_heads")
        | _each(32, "attention_head_dim audio_attention_head_dim"),
        _SOUND,
    ),
    "lumina2": ({"multiple_of": 8}, _IMAGE),
    "lumina_nextdit2d": (
        {"multiple_of": 8, "cross_attention_dim": TEXT_WIDTH},
        _IMAGE | {"image_rotary_emb": torch.polar(torch.ones(4, 4, 8), random_tensor(4, 4, 8))}
        | {"cross_attention_kwargs": {}},
    ),
    "minimax_h3": (
        _MINIMAX | {"audio_in_channels": CHANNELS},
        _PACKED
        | {"hidden_states": random_tensor(BATCH, 4, CHANNELS), "video_indices": _ROWS[TEXT:-2]}
        | {"audio_hidden_states": random_tensor(BATCH, 2, CHANNELS), "audio_indices": _ROWS[-2:]},
    ),
    "minimax_h3_image": (_MINIMAX, _PACKED | {"image_indices": _ROWS[TEXT:], "pdd_step_index": 0}),
    "mochi": ({"num_layers": 2, "max_sequence_length": TEXT}, _VIDEO),
    "motif_video": ({"image_embed_dim": None}, _VIDEO),
    "nucleusmoe_image": ({"moe_enabled": False}, {}),
    "pan2": ({}, _VIDEO),
    "prx": ({"axes_dim": [8, 8]}, _IMAGE),
    "qwenimage21": (
        {},
        {"hidden_states": random_tensor(BATCH, 8, CHANNELS), "img_shapes": [[(1, 2, 4)]] * BATCH}
        | {"img_mask": (_ROWS[: TEXT + 2] >= TEXT).expand(BATCH, -1)},
    ),
    "rfd4_proteina": (
        {"nlayers": 2, "token_dim": WIDTH, "nheads": 4, "latent_dim": CHANNELS}
        | _each(16, "dim_cond pair_repr_dim t_emb_dim tri_mult_c")
        | {"feats_seq": ("xt_bb_ca", "xt_local_latents")}
        | {"feats_pair_repr": ("xt_bb_ca_pair_dists",)}
        | {"feats_cond_seq": ("time_emb_bb_ca",)},
        {"bb_ca": _text(3), "local_latents": _text(CHANNELS, 2), "padding_mask": _MASK}
        | {"conditioning": {"is_in_context_conditioning": ~_MASK, "supports_local_latent": _MASK}}
        | _each(_TIME, "bb_ca_time local_latents_time"),
    ),
    "sana": (_SANA, _SQUARE),
    "sana_video": (_SANA, _VIDEO),
    "sana_wm": (
        {"linear_head_dim": 16, "num_layers": 2, "softmax_every_n": 2}
        | {"use_chunk_plucker_post_attn": False},
        _VIDEO
        | {"timestep": _TIME.expand(BATCH, 1, 2), "encoder_hidden_states": _text()[:, None]},
    ),
    "sana_wm_refiner": (_LTX2, _block_of_frames),
    "sd3": ({"qk_norm": "rms_norm", "num_layers": 2, "dual_attention_layers": (0,)}, _IMAGE),
    "skyreels_v2": ({}, _VIDEO),
    "stable_audio3": (
        {"io_channels": CHANNELS, "embed_dim": 128, "num_heads": 2, "num_memory_tokens": 2}
        | _each(TEXT_WIDTH, "cond_token_dim global_cond_dim"),
        {"hidden_states": random_tensor(BATCH, CHANNELS, 6), "global_hidden_states": _text()[:, 0]},
    ),
    "wan": ({}, _VIDEO),
    "wan_animate": (
        {"in_channels": 2 * CHANNELS + 4, "latent_channels": CHANNELS, "image_dim": None}
        | {"motion_encoder_channel_sizes": {"4": 8, "8": 8}, "motion_encoder_size": 8}
        | _each(8, "motion_style_dim motion_dim motion_encoder_dim face_encoder_hidden_dim")
        | {"inject_face_latents_blocks": 1},
        {
            "hidden_states": random_tensor(BATCH, 2 * CHANNELS + 4, 3, 4, 6),
            "pose_hidden_states": _VIDEO["hidden_states"],
            "face_pixel_values": random_tensor(BATCH, 3, 5, 8, 8),
        },
    ),
    "wan_animate_2": (
        {"in_dim": 2 * CHANNELS, "out_dim": CHANNELS, "text_len": TEXT, "use_img_emb": False},
        _reference_pass,
    ),
    "wan image": (
        {"image_dim": TEXT_WIDTH, "added_kv_proj_dim": WIDTH},
        _VIDEO
        | {"encoder_hidden_states": random_tensor(BATCH, 512, TEXT_WIDTH)}
        | {"encoder_hidden_states_image": _text()},
    ),
    "wan_vace": (
        {"vace_layers": [0], "vace_in_channels": CHANNELS},
        _VIDEO | {"control_hidden_states": _VIDEO["hidden_states"].flip(0)},
    ),
    "z_image": (
        {"axes_lens": [64, 32, 32]},
        {"x": list(_VIDEO["hidden_states"]), "t": _TIME, "cap_feats": list(_text())},
    ),
}  # fmt: skip


def _files():
    """By family: the file's name, without the words that say nothing."""
    return {
        re.sub(r"transformer_(2d_)?|_transformer(_[23]d)?", "", path.stem): path
        for path in _FOLDER.glob("*.py")
    }


def families():
    mention = re.compile("qk_norm|norm_q|q_norm")
    return sorted(k for k, path in _files().items() if mention.search(path.read_text("utf-8")))


def build(name, seed=0, **options):
    file = _files()[name.split()[0]].stem
    module = importlib.import_module(f"diffusers.models.transformers.{file}")
    cls = next(
        cls
        for cls in vars(module).values()
        if inspect.isclass(cls)
        and issubclass(cls, diffusers.ModelMixin)
        and cls.__module__ == module.__name__
    )
    options = accepted(cls.__init__, SMALL) | FAMILY_OPTIONS.get(name, ({}, {}))[0] | options
    return randomized(lambda: cls(**options), seed)


def inputs_for(name, model):
    more = FAMILY_OPTIONS.get(name, ({}, {}))[1]
    return accepted(type(model).forward, INPUTS) | (more(model) if callable(more) else more)

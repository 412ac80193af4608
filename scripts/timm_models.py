"""Small random timm models with QK-norm, with their inputs."""

from patch_models import BATCH, random_tensor, randomized
from timm.layers import RmsNorm
from timm.models.eva import Eva
from timm.models.naflexvit import NaFlexVit, NaFlexVitCfg
from timm.models.vision_transformer import ParallelScalingBlock, VisionTransformer
from torch import nn

SMALL = {"patch_size": 4, "embed_dim": 64, "depth": 2, "num_heads": 4, "mlp_ratio": 1}
_IMAGES = {"img_size": 12, "num_classes": 10}


def _vit(**options):
    return VisionTransformer(**SMALL | _IMAGES | {"qk_norm": True} | options)


def _eva(**options):
    """`Eva` has no argument for the QK-norm that its attention layers offer."""
    model = Eva(**SMALL | _IMAGES | {"use_rot_pos_emb": True} | options)
    for block in model.blocks:
        own = block.attn
        settings = {"num_prefix_tokens": own.num_prefix_tokens, "rotate_half": own.rotate_half}
        block.attn = type(own)(64, 4, qk_norm=True, norm_layer=nn.LayerNorm, **settings)
    return model


def _naflex(**options):
    return NaFlexVit(NaFlexVitCfg(**SMALL | {"qk_norm": True} | options), num_classes=10)


_BUILDERS = {
    "vit": _vit,
    "vit_rms": lambda: _vit(norm_layer=RmsNorm),
    "vit_parallel": lambda: _vit(block_fn=ParallelScalingBlock),
    "eva": _eva,
    "eva_half": lambda: _eva(rope_type="dinov3", rope_rotate_half=True, num_reg_tokens=4),
    "eva_mixed": lambda: _eva(rope_type="mixed"),
    "eva_rope": lambda: _eva(attn_type="rope"),
    "naflexvit": _naflex,
}


def families():
    return list(_BUILDERS)


def build(name, seed=0):
    return randomized(_BUILDERS[name], seed)


def inputs_for(name, model):
    return {"x": random_tensor(BATCH, 3, 12, 12)}

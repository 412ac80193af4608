"""The layer to check, from the `config.json` of any family that is known."""

from pathlib import Path

from ..._layers.architecture import Architecture, architecture_of
from ..._layers.config import looks_like_gemma, read_config
from ..._layers.families import FAMILIES, MAX_LAYERS
from ..._spec.rope_config import GLOBAL, LOCAL
from ..._spec.settings import LayerConfig, Norm

_MAX_WIDTH = 1 << 18  # of a projection


def layer_and_context(path: Path, index: int | None) -> tuple[LayerConfig, int]:
    """With no `index`, the first layer that has attention."""
    config, file = read_config(path)
    try:
        found = architecture_of(config, "gemma3" if looks_like_gemma(config) else None)
        if found.family is None:
            known = ", ".join(FAMILIES)
            raise ValueError(f"model_type is {found.name!r:.80}, but must be one of {known}")
        return _layer(found, _chosen(found, index)), found.count("max_position_embeddings")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from None


def _chosen(architecture: Architecture, index: int | None) -> int:
    layers = range(architecture.layer_count() or MAX_LAYERS)
    if index is not None and index not in layers:
        raise ValueError(f"--layer is {index}, but the model has layers 0 to {layers[-1]}")
    usable = [i for i in layers if architecture.layer_type(i) in (GLOBAL, LOCAL, None)]
    if not usable or index not in (None, *usable):
        some = ", ".join(map(str, usable[:3])) or "none"
        raise ValueError(f"layer {index or 0} has no softmax attention. The first that do: {some}")
    return usable[0] if index is None else index


def _layer(architecture: Architecture, index: int) -> LayerConfig:
    family, own = architecture.known_family(), architecture.of_layer(index)
    heads, d = own.count("num_attention_heads"), own.head_dim()
    if heads * d > _MAX_WIDTH:
        raise ValueError(f"{heads} heads of {d} are over the limit of {_MAX_WIDTH:,} channels")
    if own.settings.get("clip_qkv") is not None:
        raise ValueError("clip_qkv is set, but a stage that clips its heads cannot be checked")
    kind = own.layer_type(index)
    if kind is None and "sliding_window_pattern" in family.defaults:
        raise ValueError(f"layer_types does not say whether layer {index} is local or global")
    has_kv_heads = own.settings.get("num_key_value_heads") is not None
    norm = Norm(eps=own.eps(), weight_offset=family.offset, extent=family.extent)
    return LayerConfig(
        embed_dim=heads * d,  # neither width is any part of the stage
        hidden_dim=heads * d,
        num_heads=heads,
        num_kv_heads=own.count("num_key_value_heads") if has_kv_heads else heads,
        head_dim=d,
        query_scale=own.query_scale(d),
        rope=own.rope(kind, d),
        norm=norm if own.has_qk_norm() else None,
    )

"""The layer to check, from the `config.json` of any family that is known."""

from pathlib import Path

from ..._layers.config import config_in, looks_like_gemma
from ..._spec.description import Description
from ..._spec.families import FAMILIES
from ..._spec.layer_keys import MAX_LAYERS
from ..._spec.model_config import part_with_qk_norm, read_model
from .probe import Probe, make_probe

_MAX_WIDTH = 1 << 18  # of a projection


def probe_for(path: Path, index: int | None, dtype: str, scaled: bool) -> tuple[Probe, str]:
    """And its family. With no `index`, of the first layer that has a norm, or else attention."""
    with config_in(path) as config:
        model = read_model(config, "gemma3" if looks_like_gemma(config) else None)
        model = part_with_qk_norm(config, model)
        if not (norm := model.family.norm):
            known = ", ".join(name for name, family in FAMILIES.items() if family.norm)
            raise ValueError(f"model_type is {model.name!r:.80}, but must be one of {known}")
        if not 0 <= (index or 0) < (layers := model.layer_count() or MAX_LAYERS):
            raise ValueError(f"--layer is {index}, but the model has layers 0 to {layers - 1}")
        if index is None:
            usable = sorted(model.attention_layers(), key=lambda x: norm(x) is None)
            index = usable[0].index if usable else 0
        if not (stage := Description(model, index)).layer.attends:
            some = ", ".join([str(x.index) for x in model.attention_layers()[:3]]) or "none"
            raise ValueError(f"layer {index} has no softmax attention. Some that do: {some}")
        if stage.heads * stage.layer.head_dim > _MAX_WIDTH:
            raise ValueError(f"its heads are over the limit of {_MAX_WIDTH:,} channels")
        if stage.extra_step:
            raise ValueError(f"{stage.extra_step}, which is a step that cannot be checked")
        context = stage.layer.count("max_position_embeddings", 4096)
        weights = stage.family.weights != "none"
        return make_probe(stage.layer_config(), dtype, scaled, context, weights), str(model.name)

"""A pretrained model reads a text under the monitor."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ..._util.extras import require
from ..._util.texts import read_text
from . import monitor
from .records import Record

DTYPES = ("float32", "bfloat16", "float16")
_MAX_BYTES = 256 << 20
_CHARACTERS_PER_TOKEN = 100  # more than any real text has, so that the rest need not be tokenised


def run_on_text(
    name: str,
    path: Path,
    most_tokens: int,
    dtype: str,
    progress: Callable[[Sequence[str]], Iterable[str]],
) -> tuple[Record, int]:
    """The figures for the start of the text, and how many tokens that was."""
    if not (text := read_text(path, _MAX_BYTES)).strip():
        raise ValueError(f"{path} is empty, but must hold the text for the model to read")
    torch = require("torch", "torch")
    model, tokenizer = _load(name, dtype)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limit = min(most_tokens, context or most_tokens, tokenizer.model_max_length)
    start = text[: limit * _CHARACTERS_PER_TOKEN]
    ids = tokenizer(start, truncation=True, max_length=limit, return_tensors="pt")["input_ids"]
    # Without its files transformers may make a tokenizer that knows only the special tokens.
    known = set(ids.flatten().tolist()) - set(tokenizer.all_special_ids)
    if not known or ids.max() >= model.get_input_embeddings().num_embeddings:
        raise ValueError(f"the tokenizer of {name} is missing, or does not fit the model")

    layers = {n: m for n, m in model.named_modules() if type(m).__name__.endswith("Attention")}
    bar = iter(progress(list(layers)))

    def advance(*_: object) -> None:
        next(bar, None)

    for layer in layers.values():
        layer.register_forward_pre_hook(advance)
    with torch.inference_mode(), monitor(model, threshold=None) as watched:
        model(input_ids=ids, use_cache=False)
    for _ in bar:
        pass
    if not watched.records:
        raise ValueError(f"{name} has no attention that can be watched")
    return watched.records[0], ids.shape[1]


def _load(name: str, dtype: str) -> tuple[Any, Any]:
    """The model without its output layer; of an encoder-decoder, the encoder."""
    if Path(name).is_file():
        raise ValueError(f"{name} is a file, but the model must be a folder or a hub name")
    transformers = require("transformers", "transformers")
    safetensors = require("safetensors", "transformers")
    try:
        model, loading = transformers.AutoModel.from_pretrained(
            name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise ValueError(f"{name} cannot be loaded: {' '.join(str(error).split())}") from None
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model.get_encoder() if model.config.is_encoder_decoder else model, tokenizer

"""A pretrained model reads a text under the monitor."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .._monitor import monitor
from .._monitor.records import Record
from .._util.extras import require
from .._util.texts import read_text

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
    with _quietly(require("transformers", "transformers").logging):
        model, tokenizer = _load(name, dtype)
    with _blaming(f"the tokenizer of {name} cannot read the text"):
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
    watched = monitor(model, threshold=None)
    recording = warnings.catch_warnings(record=True)
    with recording as said, _blaming(f"{name} cannot be run"), torch.inference_mode(), watched:
        model(input_ids=ids, use_cache=False)
    for _ in bar:
        pass
    if not watched.records:
        raise ValueError(f"{name} has no attention that can be watched")
    for warning in said:  # held back until now, so that the error above stands alone
        warnings.warn(warning.message, stacklevel=1)
    return watched.records[0], ids.shape[1]


def _load(name: str, dtype: str) -> tuple[Any, Any]:
    """The model without its output layer; of an encoder-decoder, the encoder."""
    if Path(name).is_file():
        raise ValueError(f"{name} is a file, but the model must be a folder or a hub name")
    transformers = require("transformers", "transformers")
    # The small files come first, so that a fault in one is not found after minutes of loading.
    with _blaming(f"the config of {name} cannot be loaded"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    with _blaming(f"the tokenizer of {name} cannot be loaded"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    with _blaming(f"{name} cannot be loaded"):
        model, loading = transformers.AutoModel.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # or the error would only point to a logged report
            output_loading_info=True,
        )
    if unfit := sorted(
        key if isinstance(key, str) else key[0] for key in loading["mismatched_keys"]
    ):
        raise ValueError(f"the config of {name} does not fit its weights, such as {unfit[0]}")
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model.get_encoder() if model.config.is_encoder_decoder else model, tokenizer


@contextmanager
def _quietly(logging: Any) -> Iterator[None]:
    """So that a fault gets one line. A terminal keeps the bars of a download."""
    with ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """On a bad file, transformers and tokenizers raise errors of every class, even `Exception`."""
    try:
        yield
    except Exception as error:
        said = " ".join(str(error).split())
        raise ValueError(f"{what}: {type(error).__name__}: {said}") from None

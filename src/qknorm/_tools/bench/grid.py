"""What is timed."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal

from ..._spec.presets import preset
from ..._spec.settings import Array
from .forms import FORMS, OTHERS, Form

Mode = Literal["forward", "out", "train", "backward", "graph"]
"""Forward with fresh outputs or `out=`, forward plus backward, backward, and in a CUDA graph."""

OURS, LIMIT, EMPTY = "qknorm", "copy", "an empty kernel"
EAGER, COMPILED = "transformers eager", "transformers compiled"
AVX2, TRANSPOSED, PACKED = "qknorm, AVX2", "qknorm, transposed", "qknorm, packed QKV"
LARGE_BYTES = 8_000_000
PAST_CACHE_BYTES = 32_000_000

_PEER_BYTES = 12_000_000
_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Case:
    op: str
    model: str
    batch: int
    tokens: int
    dtype: str
    modes: tuple[Mode, ...] = ("forward", "out", "train")
    framework: str = "torch"

    @property
    def form(self) -> Form:
        form = FORMS[self.model]
        return replace(form, rope=None, query_scale=1.0) if self.op == "rms_norm" else form

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of q and k, or of the x of `rms_norm`."""
        form, tokens = self.form, (self.batch, self.tokens)
        if self.op == "rms_norm":
            return [(*tokens, preset(self.model)[0].embed_dim)]
        return [(*tokens, n, form.head_dim) for n in (form.heads, form.kv_heads)]

    def fields(self, mode: Mode) -> dict[str, str | int]:
        """What a suite's row says of it."""
        found = {name: getattr(self, name) for name in ("model", "batch", "tokens", "dtype")}
        return {"case": f"{self} {mode}", **found, "head_dim": self.form.head_dim, "mode": mode}

    def __str__(self) -> str:
        return f"{self.framework} {self.op} {self.model} {self.batch}x{self.tokens} {self.dtype}"


@dataclass(frozen=True)
class Contender:
    name: str
    mode: Mode
    run: Callable[[], object]
    # Turns what `run` gives into the outputs, then the gradients of the inputs and the weights.
    results: Callable[..., Sequence[Array]] = lambda results: results
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    calls: int = 1  # of the op, in one `run`


class Unavailable(Exception):
    """A peer cannot run this case. The message says why."""


def default_cases() -> list[Case]:
    return [
        Case("qk_norm", "gemma3-4b", 1, 1, "float32", ("forward", "out")),
        Case("qk_norm", "gemma3-4b", 1, 2048, "float32"),
        Case("qk_norm", "gemma3-4b", 1, 2048, "bfloat16"),
        _jax_case("gemma3-4b", 2048, "float32"),
    ]


def full_cases() -> list[Case]:
    """Those with peers. There are few, since each costs several compilations."""
    others = [
        *((name, "float32") for name in OTHERS),
        ("flux", "bfloat16"),
        ("glm-4.5", "bfloat16"),
    ]
    return [
        Case("qk_norm", "gemma3-4b", 1, 1, "float32", ("forward", "out")),
        Case("qk_norm", "gemma3-27b", 1, 1, "bfloat16", ("forward",)),
        Case("qk_norm", "gemma3-4b", 1, 2048, "float32"),
        Case("qk_norm", "gemma3-27b", 1, 2048, "bfloat16"),
        *(case_of(name, _PEER_BYTES, dtype, ("forward", "train")) for name, dtype in others),
        Case("rms_norm", "gemma3-4b", 1, 2048, "float32", ("forward",)),
        _jax_case("gemma3-4b", 2048, "float32"),
    ]


def case_of(model: str, size: int, dtype: str, modes: tuple[Mode, ...]) -> Case:
    """With the fewest tokens whose q and k have `size` bytes."""
    form = FORMS[model]
    per_token = (form.heads + form.kv_heads) * form.head_dim * _ITEM_BYTES[dtype]
    return Case("qk_norm", model, 1, -(-size // per_token), dtype, modes)


def _jax_case(model: str, tokens: int, dtype: str) -> Case:
    return Case("qk_norm", model, 1, tokens, dtype, ("forward", "train"), "jax")

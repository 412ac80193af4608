"""What is timed."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from ..._spec.presets import preset
from ..._spec.settings import Array, LayerConfig

Mode = Literal["forward", "out", "train", "backward", "graph"]
"""Forward with fresh outputs or `out=`, forward plus backward, backward, and in a CUDA graph."""

OURS, LIMIT, EMPTY = "qknorm", "copy", "an empty kernel"
EAGER, COMPILED = "transformers eager", "transformers compiled"
AVX2, TRANSPOSED, PACKED = "qknorm, AVX2", "qknorm, transposed", "qknorm, packed QKV"
LARGE_BYTES = 8_000_000

_MODELS = ("gemma3-1b", "gemma3-4b", "gemma3-27b")
_DTYPES = ("float32", "bfloat16", "float16")
_SHAPES = ((1, 1), (32, 1), (1, 512), (1, 4096))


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
    def config(self) -> LayerConfig:
        if self.model == "qwen3-8b":  # its heads, since the other sizes cost the op nothing
            return replace(preset("gemma3-27b")[0], num_kv_heads=8, query_scale=128**-0.5)
        return preset(self.model)[0]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of q and k, or of the x of `rms_norm`."""
        config, tokens = self.config, (self.batch, self.tokens)
        if self.op == "rms_norm":
            return [(*tokens, config.embed_dim)]
        return [(*tokens, n, config.head_dim) for n in (config.num_heads, config.num_kv_heads)]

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
    grid = product(("qk_norm", "rms_norm"), _MODELS, _SHAPES, _DTYPES)
    cases = [Case(op, model, *shape, dtype) for op, model, shape, dtype in grid]
    return cases + [_jax_case(model, 4096, dtype) for model, dtype in product(_MODELS, _DTYPES)]


def _jax_case(model: str, tokens: int, dtype: str) -> Case:
    return Case("qk_norm", model, 1, tokens, dtype, ("forward", "train"), "jax")

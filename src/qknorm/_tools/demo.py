"""What QK-norm does to the attention of a real layer, and how exact and fast the op is on it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import reference
from .._op import qk_norm
from .._spec.settings import GEMMA_NORM, Array, Rope
from .arrays import read_arrays
from .timing import interleaved

SAMPLE = Path(__file__).parent / "data" / "smollm2.npz"
SOFT_CAP = 50.0
PINNED = 0.99 * SOFT_CAP  # from here on the cap has flattened a logit


class Attention(NamedTuple):
    growth: int  # what q and k were multiplied by
    control: str
    largest_logit: float
    entropy: float  # in nats, the mean over heads and queries
    pinned: float | None  # the share of visible keys whose logit is at the cap, if there is one


class Demo:
    def __init__(self) -> None:
        sample = read_arrays(SAMPLE)
        self.layer = int(sample["layer"])
        self.q, self.k = sample["q"].astype(np.float32), sample["k"].astype(np.float32)
        self.tokens, self.heads, self.head_dim = self.q.shape
        self.rope, self.scale = Rope(base=float(sample["rope_base"])), self.head_dim**-0.5
        self.settings: dict[str, Any] = {
            "rope": self.rope,
            "positions": np.arange(self.tokens),
            "query_scale": self.scale,
        }
        generator = np.random.default_rng(0)
        self.weights = list(0.3 * generator.standard_normal((2, self.head_dim), np.float32))

    def attention(self) -> Iterator[Attention]:
        for growth in (1, 10, 100):
            q, k = growth * self.q, growth * self.k
            plain = _logits(*qk_norm(q, k, norm=None, **self.settings))
            capped = SOFT_CAP * np.tanh(plain / SOFT_CAP)
            pinned = np.abs(capped[:, np.tri(self.tokens, dtype=bool)]) >= PINNED
            normed = _logits(*qk_norm(q, k, **self.settings))
            yield Attention(growth, "no norm", *_largest_and_entropy(plain), None)
            yield Attention(growth, "soft-cap", *_largest_and_entropy(capped), pinned.mean())
            yield Attention(growth, "QK-norm", *_largest_and_entropy(normed), None)

    def error(self) -> float:
        """The worst error against the reference, as a share of its head's largest output."""
        arrays = (self.q, self.k, *self.weights)
        found, exact = (op(*arrays, **self.settings) for op in (qk_norm, reference.qk_norm))
        return max(
            float((np.abs(y - z).max(-1) / np.abs(z).max(-1)).max())
            for y, z in zip(found, exact, strict=True)
        )

    def seconds(self) -> dict[str, float]:
        return interleaved(self.contenders(), rounds=9)

    def contenders(self) -> dict[str, Callable[[], object]]:
        q, k, (q_weight, k_weight), half = self.q, self.k, self.weights, self.head_dim // 2
        theta = np.arange(self.tokens)[:, None, None] / self.rope.base ** (np.arange(half) / half)
        cos, sin = np.cos(theta).astype(np.float32), np.sin(theta).astype(np.float32)

        def plain(x: Array, multiplier: Array) -> Array:
            y = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + GEMMA_NORM.eps) * multiplier
            a, b = y[..., :half], y[..., half:]
            return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        return {
            "qknorm": lambda: qk_norm(q, k, q_weight, k_weight, **self.settings),
            "plain NumPy": lambda: (plain(q, (1 + q_weight) * self.scale), plain(k, 1 + k_weight)),
            "a copy": lambda: (q.copy(), k.copy()),
        }


def _logits(q: Array, k: Array) -> Array:
    """`[H, T, T]`. The query scale is already in `q`."""
    keys = np.repeat(k, q.shape[1] // k.shape[1], axis=1)
    return np.einsum("thd,shd->hts", q, keys, dtype=np.float64)


def _largest_and_entropy(logits: Array) -> tuple[float, float]:
    causal = np.tri(logits.shape[-1], dtype=bool)
    seen = np.where(causal, logits, -np.inf)
    log_p = seen - np.logaddexp.reduce(seen, axis=-1, keepdims=True)
    entropy = -(np.exp(log_p) * np.where(causal, log_p, 0)).sum(-1)
    return float(seen.max()), float(entropy.mean())

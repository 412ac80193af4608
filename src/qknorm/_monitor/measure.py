"""The figures of one attention call, from a few rows of its logits at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .records import Heads

Seen = Callable[[slice], Tensor]
"""For some queries, `[B or 1, H or 1, queries, S]`: true where one sees a key."""

_MAX_ROWS = 64
_CPU_LOGITS, _DEVICE_LOGITS = 1 << 21, 1 << 25  # how many are held at once
_LEAST_EXPONENT = -60.0  # its exp adds nothing to a sum that holds a 1, and is far from subnormal


@dataclass(frozen=True)
class AttentionCall:
    """Attention weights of `softmax(cap(scale · q·k) + biases)` over the keys that are `seen`."""

    q: Tensor  # [B, H, T, d]
    k: Tensor  # [B, Hkv, S, d]
    seen: Seen  # a query that sees nothing is left out of every figure
    scale: float = 1.0
    scale_in_q: float = 1.0  # a query scale that q already carries
    cap: float | None = None
    biases: tuple[Tensor, ...] = ()  # each broadcasts to [B, H, T, S]
    sinks: Tensor | None = None  # [H], one more logit in every softmax


class Totals(NamedTuple):
    """Each is `[H]`. All but the first are sums, so that calls can be pooled."""

    max_logit: NDArray[np.float64]
    entropy: NDArray[np.float64]
    q_squares: NDArray[np.float64]
    queries: NDArray[np.float64]
    k_squares: NDArray[np.float64]
    keys: NDArray[np.float64]

    def pooled(self, other: "Totals") -> "Totals":
        sums = (a + b for a, b in zip(self[1:], other[1:], strict=True))
        return Totals(np.maximum(self.max_logit, other.max_logit), *sums)

    @np.errstate(invalid="ignore")  # a mask may hide everything from one head
    def heads(self) -> Heads:
        q_rms, k_rms = np.sqrt(self.q_squares / self.queries), np.sqrt(self.k_squares / self.keys)
        return Heads(self.max_logit, self.entropy / self.queries, q_rms, k_rms)


def measure(call: AttentionCall) -> Totals | None:
    """None if no query sees a key."""
    if not call.q.numel() or not call.k.numel():
        return None
    with torch.autocast(call.q.device.type, enabled=False):
        totals = _totals(call)
    return totals if totals.queries.any() else None


def in_chunks(tokens: int, rows_at_once: int = _MAX_ROWS) -> Iterator[slice]:
    for start in range(0, tokens, rows_at_once):
        yield slice(start, min(start + rows_at_once, tokens))


def _totals(call: AttentionCall) -> Totals:
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    q, k = call.q.to(dtype).contiguous(), call.k.to(dtype).contiguous()
    batch = max(len(q), len(k))
    (heads, tokens), (kv_heads, slots) = q.shape[1:3], k.shape[1:3]
    most_logits = _CPU_LOGITS if q.device.type == "cpu" else _DEVICE_LOGITS
    rows_at_once = max(1, min(_MAX_ROWS, most_logits // (batch * heads * slots)))

    largest = q.new_full((batch, heads, tokens), -torch.inf)
    entropy = torch.zeros_like(largest)
    counted = torch.zeros_like(largest, dtype=torch.bool)
    used = counted.new_zeros((batch, heads, slots))
    for rows in in_chunks(tokens, rows_at_once):
        seen = call.seen(rows)
        seen_by_any = seen.any(2)
        if not len(found := seen_by_any.flatten(0, 1).any(0).nonzero()):
            continue
        columns = slice(int(found[0]), int(found[-1]) + 1)
        hidden = ~seen[..., columns]
        used |= seen_by_any
        counted[..., rows] = ~hidden.all(-1)

        grouped = (q[:, :, rows] * call.scale).reshape(len(q), kv_heads, -1, q.shape[-1])
        logits = (grouped @ k[:, :, columns].mT).view(batch, heads, *hidden.shape[2:])
        largest[..., rows] = logits.masked_fill_(hidden, -torch.inf).amax(-1)
        if call.cap is not None:
            logits.div_(call.cap).tanh_().mul_(call.cap)
        for bias in call.biases:
            logits += bias.expand(batch, heads, tokens, slots)[:, :, rows, columns]
        if call.cap is not None or call.biases:
            logits.masked_fill_(hidden, -torch.inf)
        if call.sinks is not None:
            sinks = call.sinks.to(dtype).view(-1, 1, 1).expand(*logits.shape[:3], 1)
            logits = torch.cat([logits, sinks], -1)
        entropy[..., rows] = _entropy(logits)

    q_squares = (q / call.scale_in_q).square().mean(-1)
    k_squares = k.square().mean(-1).repeat_interleave(heads // kv_heads, 1)
    terms = entropy.where(counted, 0), q_squares.where(counted, 0), counted
    sums = (x.sum((0, 2)) for x in (*terms, k_squares.where(used, 0), used))
    return Totals(*(x.cpu().double().numpy() for x in (largest.amax((0, 2)), *sums)))


def _entropy(logits: Tensor) -> Tensor:
    """log Σ eˣ − Σ x eˣ / Σ eˣ, with x = logit − the row's largest. It overwrites `logits`."""
    x = logits.sub_(logits.amax(-1, keepdim=True)).clamp_min_(_LEAST_EXPONENT)
    weights = x.exp()
    total = weights.sum(-1)
    return total.log() - weights.mul_(x).sum(-1) / total

"""Each kind of `Norm` beside Gemma's, at Gemma 3 4B and 27B shapes."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch

from ..._op import qk_norm
from ..._spec.settings import Norm, Rope
from ..timing import interleaved
from .grid import Case
from .inputs import Inputs
from .targets import Row, Target

_TOKENS = 2048
# The norm, and whether each head has a weight of its own.
_VARIANTS = {
    "Gemma": (Norm(), False),
    "LayerNorm with biases": (Norm(kind="layer"), False),
    "a weight for each head": (Norm(), True),
    "the whole projection": (Norm(extent="projection"), True),
    "after RoPE": (Norm(after_rope=True), False),
}


def _step(inputs: Inputs, norm: Norm, per_head: bool, train: bool) -> Callable[[], object]:
    weights = [torch.randn(x.shape[-2 if per_head else -1 :]).to(x.dtype) for x in inputs.xs]
    names = ["q", "k", "q_weight", "k_weight", *["q_bias", "k_bias"] * (norm.kind == "layer")]
    leaves = [x.detach().requires_grad_(train) for x in (inputs.xs + 2 * weights)[: len(names)]]
    arguments: dict[str, Any] = dict(zip(names, leaves, strict=True))

    def forward() -> tuple[torch.Tensor, torch.Tensor]:
        return qk_norm(**arguments, norm=norm, rope=Rope(), positions=inputs.positions)

    return inputs.training(forward, leaves) if train else forward


def rows(rounds: int, device: torch.device) -> Iterator[Row]:
    for model, dtype in product(("gemma3-4b", "gemma3-27b"), ("float32", "bfloat16")):
        inputs = Inputs(Case("qk_norm", model, 1, _TOKENS, dtype))
        for mode in ("forward", "train"):
            steps = {name: _step(inputs, *v, mode == "train") for name, v in _VARIANTS.items()}
            yield {"case": f"{inputs.case} {mode}", "seconds": interleaved(steps, rounds)}


def targets(rows: list[Row]) -> list[Target]:
    return []

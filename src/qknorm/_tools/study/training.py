"""One trial: a byte-level model of our blocks, trained and scored."""

import math
import time
from concurrent.futures import CancelledError
from threading import Event

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ..._monitor import monitor
from ..._monitor.records import finite_or_none
from ...torch import Block
from ...torch._norms import RMSNorm
from .corpus import Corpus
from .recipe import Recipe, Trial

_BYTE_VALUES = 256


class ByteModel(nn.Module):
    """For one seed, every control starts from the same matrices."""

    def __init__(self, recipe: Recipe, control: str, seed: int) -> None:
        super().__init__()
        config = recipe.layer(control)
        with torch.device("meta"):  # so that nothing is drawn from the caller's generator
            self.embedding = nn.Parameter(torch.empty(_BYTE_VALUES, recipe.width))
            self.blocks = nn.ModuleList(Block(config) for _ in range(recipe.layers))
            self.norm = RMSNorm(config)
            self.output = nn.Linear(recipe.width, _BYTE_VALUES, bias=False)
        self.float().to_empty(device="cpu")
        generator = torch.Generator().manual_seed(seed)
        for weight in self.parameters():
            if weight.ndim == 1:
                nn.init.zeros_(weight)
            else:
                deviation = 1.0 if weight is self.embedding else weight.shape[1] ** -0.5
                nn.init.normal_(weight, std=deviation, generator=generator)

    def forward(self, rows: Tensor) -> Tensor:
        """The mean loss, in nats, of each byte of `rows` but the first, given those before it."""
        x = nn.functional.embedding(rows[:, :-1], self.embedding)
        positions = torch.arange(x.shape[1], device=x.device)
        for block in self.blocks:
            x = block(x, positions)
        return cross_entropy(self.output(self.norm(x)).flatten(0, 1), rows[:, 1:].flatten())


def optimizer_for(model: nn.Module, recipe: Recipe, peak: float) -> torch.optim.AdamW:
    # AdamW multiplies the decay by the current rate. Over the peak, only the schedule is left.
    decay = recipe.weight_decay / peak
    groups = [
        {"params": [w for w in model.parameters() if w.ndim > 1], "weight_decay": decay},
        {"params": [w for w in model.parameters() if w.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=peak, betas=(recipe.beta1, recipe.beta2), fused=True)


def train(trial: Trial, recipe: Recipe, corpus: Corpus, stop: Event) -> dict[str, float | None]:
    """The trial's figures. The final loss is None if it is not finite."""
    start = time.perf_counter()
    model = ByteModel(recipe, trial.control, trial.seed)
    optimizer = optimizer_for(model, recipe, trial.rate)
    training, held_out = (
        np.lib.stride_tricks.sliding_window_view(np.frombuffer(part, np.uint8), recipe.tokens + 1)
        for part in (corpus.training, corpus.held_out)
    )
    spaced = np.linspace(0, len(held_out) - 1, recipe.held_out_rows).astype(int)
    scored = torch.from_numpy(held_out[spaced]).long()
    random = np.random.default_rng(trial.seed)

    @torch.no_grad()
    def held_out_loss() -> float:
        return sum(model(x).item() * len(x) for x in scored.split(recipe.batch)) / len(scored)

    initial, diverged = held_out_loss(), False
    with monitor(model, every=recipe.measure_every, threshold=None) as watched:
        for step in range(recipe.steps):
            if stop.is_set():
                raise CancelledError
            for group in optimizer.param_groups:
                group["lr"] = recipe.rate_at(step, trial.rate)
            rows = training[random.integers(len(training), size=recipe.batch)]
            optimizer.zero_grad()
            model(torch.from_numpy(rows).long()).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), recipe.clip, foreach=True)
            if diverged := not norm.isfinite():  # the weights would be NaN from here on
                break
            optimizer.step()
    logits = np.array([h.max_logit for r in watched.records for h in r.layers.values()])
    return {
        "initial_loss": initial,
        "final_loss": finite_or_none(math.nan if diverged else held_out_loss()),
        "max_logit": float(logits[np.isfinite(logits)].max()),
        "seconds": time.perf_counter() - start,
    }

"""What `monitor(model, every=100)` costs. It downloads SmolLM2-135M.

Two runs of 100 steps differ by more than the cost, so each kind of step is timed on its own.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from ..._monitor import monitor
from ..._util.extras import require
from ..study.recipe import Recipe
from ..study.training import ByteModel
from ..timing import interleaved, one_call
from .gpt import GPT
from .targets import Row, Target

_EVERY = 100
_MORE_ROUNDS = 10  # for the GPT, whose steps are short


def rows(rounds: int, device: torch.device) -> Iterator[Row]:
    yield from gpt_rows(rounds * _MORE_ROUNDS)
    row = partial(_row, rounds)
    ours, text = ByteModel(Recipe(), "qk-norm", 0), torch.randint(256, (16, 97))
    yield row("the study's model, training", ours, lambda: ours(text).backward())
    load = require("transformers", "transformers").AutoModel.from_pretrained
    model = load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    ids = torch.randint(model.config.vocab_size, (1, 2048))
    yield row("SmolLM2, training", model, lambda: model(ids[:, :512])[0].sum().backward())
    model.requires_grad_(False)
    yield row("SmolLM2, 2,048 tokens", model, lambda: model(ids))
    output = model(ids[:, :512], use_cache=True)
    cache = {name: output[name] for name in ("cache", "past_key_values") if name in output}
    yield row("SmolLM2, decoding", model, lambda: model(ids[:, :1], **cache))


def gpt_rows(rounds: int) -> Iterator[Row]:
    gpt, batch = GPT(), torch.randint(256, (8, 65))
    optimizer = torch.optim.AdamW(gpt.parameters(), fused=True)

    def step(model: Any) -> None:
        cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    for case, model in (("training", gpt), ("compiled, training", torch.compile(gpt))):
        yield _row(rounds, f"a small GPT, {case}", model, partial(step, model), optimizer)


def _row(
    rounds: int,
    case: str,
    model: Any,
    step: Callable[[], object],
    optimizer: Optimizer | None = None,
) -> Row:
    def setting(name: str) -> Any:
        return monitor(model, optimizer=optimizer) if name == "measured" else nullcontext()

    step()
    seconds = interleaved({"plain": step, "measured": step}, rounds, setting, one_call)
    hooks = _hooks(rounds, with_optimizer=optimizer is not None)
    return {"case": case, "seconds": seconds | {"hooks alone": hooks}}


def _hooks(rounds: int, with_optimizer: bool) -> float:
    """Seconds of a whole step that is not measured, of a model and optimizer that do nothing."""
    model = nn.Identity()
    optimizer = torch.optim.SGD([torch.zeros(1)]) if with_optimizer else None

    def step() -> None:
        model(None)
        if optimizer is not None:
            optimizer.step()

    with monitor(model, every=10**9, optimizer=optimizer) as watcher:
        watcher.step = 1
        return interleaved({"": step}, rounds)[""]


def targets(rows: list[Row]) -> Iterator[Target]:
    for row in rows:
        s = row["seconds"]
        extra = s["measured"] - s["plain"] + (_EVERY - 1) * s["hooks alone"]
        cost = 100 * extra / (_EVERY * s["plain"])
        yield Target(f"{row['case']}, percent of the run's time", [cost], max, "<", 1)

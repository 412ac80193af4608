"""What `monitor(model, every=100)` costs. It downloads SmolLM2-135M.

Two runs of 100 steps differ by more than the cost, so each step is timed on its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from ..._monitor import monitor
from ..study.recipe import Recipe
from ..study.training import ByteModel
from .case import Case, Contender
from .gpt import GPT
from .models import cache_argument
from .report import Row

_EVERY, _HOOKS, _IDLE_STEPS = 100, "qknorm, hooks alone", 200


def contenders(case: Case) -> Iterator[Contender]:
    (mode,), ids, optimizer = case.modes, torch.randint(256, (case.batch, case.tokens + 1)), None
    if case.model == "study":
        model: Any = ByteModel(Recipe(), "qk-norm", 0)
        forward: Callable[[], Any] = partial(model, ids)
    elif case.model == "smollm2":
        load = import_module("transformers").AutoModel.from_pretrained
        model = load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
        with torch.no_grad():
            output = model(ids[:, 1:], use_cache=True) if mode == "decode" else {}
        cache = {cache_argument(model): output[cache_argument(model)]} if output else {}
        forward = lambda: model(ids[:, :1] if cache else ids[:, 1:], **cache)[0].sum()  # noqa: E731
    else:
        model = torch.compile(GPT()) if case.model == "compiled-gpt" else GPT()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        forward = lambda: cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())  # noqa: E731

    def step() -> None:
        loss = forward()
        if mode == "train":
            loss.backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    yield Contender("plain", mode, step, None)
    yield Contender("measured", mode, step, None, partial(monitor, model, optimizer=optimizer))
    yield _hooks_alone(mode, torch.optim.SGD([torch.zeros(1)]) if optimizer else None)


def _hooks_alone(mode: str, optimizer: Any) -> Contender:
    """Whole steps that are not measured, of a model and an optimizer that do nothing."""
    model = torch.nn.Identity()

    @contextmanager
    def between_measurements() -> Iterator[None]:
        with monitor(model, every=10**9, optimizer=optimizer) as watcher:
            watcher.step = 1
            yield

    def steps() -> None:
        for _ in range(_IDLE_STEPS):
            model(None)
            if optimizer:
                optimizer.step()

    return Contender(_HOOKS, mode, steps, None, between_measurements, _IDLE_STEPS)


def percent(row: Row) -> float:
    return 100 * (row["ratios"]["measured"] - 1 + (_EVERY - 1) * row["ratios"][_HOOKS]) / _EVERY

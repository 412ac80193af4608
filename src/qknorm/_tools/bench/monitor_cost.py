"""What `monitor(model, every=100)` costs. It downloads SmolLM2-135M.

Two runs of 100 steps differ by more than the cost, so each kind of step is timed on its own.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from ..._monitor import monitor
from ..._util.extras import require
from ..study.recipe import Recipe
from ..study.training import ByteModel
from ..timing import interleaved, one_call
from .targets import Row, Target

_EVERY = 100


def rows(rounds: int, device: torch.device) -> Iterator[Row]:
    def row(case: str, model: Any, step: Callable[[], object]) -> Row:
        def setting(name: str) -> Any:
            return monitor(model) if name == "measured" else nullcontext()

        step()
        seconds = interleaved({"plain": step, "measured": step}, rounds, setting, one_call)
        return {"case": case, "seconds": seconds | {"hooks alone": _hooks(model, rounds)}}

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


def _hooks(model: Any, rounds: int) -> float:
    """Seconds of a step that is not measured, around a forward that is empty."""
    model.forward = lambda: None
    with monitor(model, every=10**9) as watcher:
        watcher.step = 1
        seconds = interleaved({"": model}, rounds)[""]
    del model.forward
    return seconds


def targets(rows: list[Row]) -> Iterator[Target]:
    for row in rows:
        s = row["seconds"]
        extra = s["measured"] - s["plain"] + (_EVERY - 1) * s["hooks alone"]
        cost = 100 * extra / (_EVERY * s["plain"])
        yield Target(f"{row['case']}, percent of the run's time", [cost], max, "<", 1)

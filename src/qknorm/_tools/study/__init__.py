"""Does QK-norm make training less sensitive to the learning rate than the soft-cap does?"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

from ..._util.extras import require
from ..._util.values import count, flag, number, optional_path, type_name
from ..machine import describe_machine
from .corpus import Corpus
from .recipe import CONTROLS, DEFAULT_RATES, FULL_RATES, FULL_SEEDS, Recipe, Trial
from .store import Store
from .summary import sensitivities

__all__ = ["study"]

FORMAT = {"format": "qknorm-study", "version": 1}
FOLDER = "qknorm-study"


def study(
    text: str | os.PathLike[str] | None = None,
    *,
    full: bool = False,
    rates: Iterable[float] | None = None,
    steps: int = Recipe.steps,
    folder: str | os.PathLike[str] | None = FOLDER,
    progress: Callable[[Sequence[Any]], Iterable[Any]] | None = None,
) -> dict[str, Any]:
    """Train small byte-level models with no control, the soft-cap and QK-norm, at several rates.

    Args:
        text: The path of a text file. The default is the source of Python's standard library.
        full: Seven rates and three seeds, instead of four and one.
        rates: Peak learning rates to use instead.
        steps: The length of each run.
        folder: Keeps each finished run, so that a killed study resumes. None keeps nothing.
        progress: Wraps the list of runs still to do, as `tqdm` or `rich.progress.track` does.

    Returns:
        The report that `qknorm study --json` writes, with `"runs"` and `"sensitivity"`.
    """
    seeds = FULL_SEEDS if flag("full", full) else 1
    rates = _checked(rates) if rates is not None else FULL_RATES if full else DEFAULT_RATES
    recipe = Recipe(steps=count("steps", steps))
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function or None, but got {type_name(progress)}")
    kept_in, corpus = optional_path("folder", folder), Corpus(optional_path("text", text))
    require("torch", "torch")
    from .workers import run_trials

    store = None if kept_in is None else Store(kept_in, recipe, corpus)
    trials = [Trial(c, rate, seed) for seed in range(seeds) for rate in rates for c in CONTROLS]
    done = {trial: figures for trial in trials if store and (figures := store.load(trial))}
    if pending := [trial for trial in trials if trial not in done]:
        done |= run_trials(pending, recipe, corpus, store, progress or iter)
    runs = [trial._asdict() | done[trial] for trial in trials]
    return FORMAT | {
        "machine": describe_machine(),
        "text": corpus.about,
        "recipe": asdict(recipe),
        "runs": runs,
        "sensitivity": sensitivities(runs),
    }


def _checked(rates: object) -> list[float]:
    if isinstance(rates, (str, bytes)) or not isinstance(rates, Iterable):
        raise TypeError(f"rates must be a list of numbers, but got {type_name(rates)}")
    if not (checked := sorted({number("each of rates", rate, "positive") for rate in rates})):
        raise ValueError("rates is empty, but must hold at least one learning rate")
    return checked

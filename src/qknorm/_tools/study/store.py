"""Finished trials, a file each, so that a killed study resumes."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..._util.files import replacing
from ..._util.texts import read_json
from ..._util.values import number
from .corpus import Corpus
from .recipe import Recipe, Trial

FORMAT = {"format": "qknorm-study-run", "version": 1}
_FIGURES = ("initial_loss", "final_loss", "max_logit", "seconds")
_MAX_BYTES = 1 << 20


class Store:
    """A file's name has a hash of the text and the recipe, so studies can share a folder."""

    def __init__(self, folder: Path, recipe: Recipe, corpus: Corpus) -> None:
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"{folder} is a file, but must be a folder for the finished runs")
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._shared = {"text_sha256": corpus.about["sha256"], "recipe": asdict(recipe)}
        self._hash = hashlib.sha256(json.dumps(self._shared).encode()).hexdigest()[:12]

    def _path(self, trial: Trial) -> Path:
        return self._folder / f"{self._hash}-{trial.control}-{trial.rate!r}-{trial.seed}.json"

    def _header(self, trial: Trial) -> dict[str, Any]:
        return FORMAT | trial._asdict() | self._shared

    def save(self, trial: Trial, figures: dict[str, Any]) -> None:
        with replacing(self._path(trial)) as file:
            file.write(f"{json.dumps(self._header(trial) | figures, indent=1)}\n".encode())

    def load(self, trial: Trial) -> dict[str, Any] | None:
        if not (path := self._path(trial)).exists():
            return None
        try:
            saved = read_json(path, _MAX_BYTES)
            for key, expected in self._header(trial).items():
                if saved.get(key) != expected:
                    raise ValueError(f"its {key} is not {expected!r}")
            diverged = saved.get("final_loss", 0) is None
            return {
                key: None
                if diverged and key == "final_loss"
                else number(key, saved.get(key), "any")
                for key in _FIGURES
            }
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot resume; delete {path} to repeat that run: {error}") from None

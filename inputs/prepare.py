"""From raw inputs to a model's inputs. One path serves training and prediction.

Whatever is fitted (categories, vocabulary, scaling) comes from the training rows alone, and goes
into a *recipe* that is saved with each model.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from common.dataset import Dataset
from common.settings import Settings
from inputs import columns, words
from inputs.media import Media
from inputs.tensors import Inputs, Vectors
from methods import Array

Recipe = dict[str, Any]


class Prepared(NamedTuple):
    inputs: Inputs
    recipe: Recipe


@dataclass(frozen=True)
class Preparer:
    settings: Settings
    reads: str  # what the model reads: a key of models.KINDS
    device: torch.device
    cache_dir: Path | None = None

    def fit(self, dataset: Dataset) -> Prepared:
        raw = dataset.inputs
        layout = (
            {"columns": list(raw)} if isinstance(raw, pd.DataFrame) else {"shape": raw.shape[1:]}
        )
        recipe = {"kind": dataset.kind} | layout
        return self._prepare(raw, recipe, dataset.index.rows, dataset.input_fingerprint)

    def apply(self, raw: Any, recipe: Recipe) -> Inputs:
        return self._prepare(raw, recipe, 0, "").inputs

    def _prepare(self, raw: Any, recipe: Recipe, training_rows: int, fingerprint: str) -> Prepared:
        """Fits whatever the recipe lacks on the first `training_rows`."""
        kind, media = recipe["kind"], Media(self.settings, self.device, self.cache_dir)
        if self.reads == "words":
            split = words.split(raw, kind)
            vocabulary = recipe.get("vocabulary") or words.vocabulary(
                split[:training_rows], list(raw)
            )
            return Prepared(words.to_tokens(split, vocabulary), recipe | {"vocabulary": vocabulary})
        if self.reads == "tokens":
            return Prepared(media.tokens(raw), recipe)
        if kind == "pixels":
            channels = recipe.get("channels") or _channel_moments(raw[:training_rows])
            recipe = recipe | {"channels": channels}
        if self.reads == "images" or (kind == "pixels" and not self.settings.encoder):
            return Prepared(media.images(raw, recipe, fingerprint), recipe)

        if kind == "table":
            recipe = recipe | {"plans": recipe.get("plans") or columns.fit(raw[:training_rows])}
            raw = columns.to_matrix(raw, recipe["plans"])
        elif self.settings.encoder:
            raw = media.features(raw, recipe, fingerprint)
        scaling = recipe.get("scaling") or _moments(raw[:training_rows])
        standardised = raw - np.array(scaling[0], np.float32)
        standardised /= np.array(scaling[1], np.float32)
        return Prepared(Vectors(standardised, self.device), recipe | {"scaling": scaling})


def _channel_moments(images: Array) -> tuple[list[float], list[float]]:
    sample = images[:: max(1, images.size // 2**22)]
    return _moments(sample.transpose(0, 2, 3, 1).reshape(-1, images.shape[1]))


def _moments(values: Array) -> tuple[list[float], list[float]]:
    """Each column's mean and deviation. 0/1 columns are not scaled: that would blow up rare
    categories.
    """
    mean = values.mean(axis=0, dtype=np.float64)
    squares, binary = np.zeros_like(mean), np.ones(len(mean), bool)
    for chunk in np.array_split(values, 1 + values.size // 2**18):
        centred = chunk - mean
        squares += np.einsum("ij,ij->j", centred, centred)
        binary &= ((chunk == 0) | (chunk == 1)).all(axis=0)
    std = np.sqrt(squares / len(values))
    return mean.tolist(), np.where(binary | (std <= 1e-7 * abs(mean)), 1, std).tolist()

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
from inputs import scaling, table_encoding, words
from inputs.media import Media
from inputs.tensors import CodedTable, Inputs, Table, Vectors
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
        recipe: Recipe = {"kind": dataset.kind} | layout
        if dataset.styles:
            recipe["styles"] = dataset.styles
        return self._prepare(raw, recipe, dataset.index.rows)

    def apply(self, raw: Any, recipe: Recipe) -> Inputs:
        return self._prepare(raw, recipe, 0).inputs

    def _prepare(self, raw: Any, recipe: Recipe, training_rows: int) -> Prepared:
        """Fits whatever the recipe lacks on the first `training_rows`."""
        kind, media = recipe["kind"], Media(self.settings, self.device, self.cache_dir)
        if kind == "table":
            return self._table(raw, recipe, training_rows)
        if self.reads == "words":
            return self._words(raw, recipe, training_rows)
        if self.reads == "tokens":
            return Prepared(media.tokens(raw), recipe)
        if kind == "pixels":
            channels = recipe.get("channels") or _channel_moments(raw[:training_rows])
            recipe = recipe | {"channels": channels}
        if self.reads == "images" or (kind == "pixels" and not self.settings.encoder):
            return Prepared(media.images(raw, recipe), recipe)

        if self.settings.encoder:
            raw = media.features(raw, recipe)
        return self._vectors(raw, recipe, training_rows)

    def _words(self, raw: pd.DataFrame, recipe: Recipe, training_rows: int) -> Prepared:
        kind, names = recipe["kind"], list(raw)
        split = words.split(raw, kind, by_character=self.settings.input_version > 1)
        vocabulary = recipe.get("vocabulary") or words.vocabulary(split[:training_rows], names)
        tokens = words.to_tokens(split, vocabulary, kind)
        if not training_rows:
            words.refuse_strangers(split, tokens, names)
        return Prepared(tokens, recipe | {"vocabulary": vocabulary})

    def _vectors(self, raw: Array, recipe: Recipe, training_rows: int) -> Prepared:
        if "scaling" not in recipe:
            training = raw[:training_rows]
            wild = np.flatnonzero(scaling.wild_columns(training)).tolist()
            ranks = [{"column": one} | scaling.fit_ranks(training[:, one]) for one in wild]
            recipe = recipe | {"ranks": ranks}
        values = np.array(raw, np.float32)
        for plan in recipe.get("ranks", ()):
            column = values[:, plan["column"]]
            column[:] = np.interp(column, plan["knots"], plan["places"])
        moments = recipe.get("scaling") or scaling.moments(values[:training_rows])
        mean, deviation = np.array(moments, np.float32)
        values -= mean
        values /= deviation
        return Prepared(Vectors(values, self.device), recipe | {"scaling": moments})

    def _table(self, raw: pd.DataFrame, recipe: Recipe, training_rows: int) -> Prepared:
        binned = self.reads == "table"
        if "plans" in recipe:
            table_encoding.refuse_strangers(raw, recipe["plans"])
        else:
            recipe = recipe | {"plans": table_encoding.fit(raw[:training_rows], binned)}
        encoded = table_encoding.encode(raw, recipe["plans"], embeds=binned)
        if not binned and "scaling" not in recipe:
            recipe = recipe | {"scaling": table_encoding.moments(encoded, training_rows)}
        numbers, codes, features, looked_up, levels = encoded
        table = Table(numbers, codes, features, recipe.get("scaling"), self.device)
        return Prepared(CodedTable(table, looked_up, levels) if levels else table, recipe)


def _channel_moments(images: Array) -> tuple[list[float], list[float]]:
    sample = images[:: max(1, images.size // 2**22)]
    return scaling.moments(sample.transpose(0, 2, 3, 1).reshape(-1, images.shape[1]))

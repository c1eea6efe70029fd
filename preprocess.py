"""From raw inputs to a model's inputs. One code path serves training and prediction.

What is fitted (categories, vocabulary, scaling) goes into a `recipe`, from the first `training_rows` rows
only. Given a filled recipe, nothing is fitted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from tqdm import tqdm

import columns
import encoders
import parallel
from cli import Refusal
from inputs import ImageFiles, Images, Inputs, Tokens, Vectors
from methods import Array
from settings import Settings
from storage import cached_rows, digest

IMAGENET = [255 * value for value in (0.485, 0.456, 0.406)], [255 * value for value in (0.229, 0.224, 0.225)]
MAX_VOCABULARY, THUMBNAIL_SIZE = 30_000, 32
SEPARATORS = {"text": r"[^\pL\pN\pM]+", "codes": r"[\s,;|]+"}


@dataclass
class Preprocessor:
    settings: Settings
    recipe: dict[str, Any]
    device: torch.device
    training_rows: int = 0
    cache_dir: Path | None = None
    fingerprint: str = ""

    def __call__(self, raw: Any) -> Inputs:
        """Arrays of vectors are standardised in place."""
        settings, kind = self.settings, self.recipe["kind"]
        self._fit("columns" if isinstance(raw, pd.DataFrame) else "shape", lambda: list(getattr(raw, "columns", raw.shape[1:])))
        if kind == "table":
            raw = columns.to_matrix(raw, self._fit("plans", lambda: columns.fit(raw[: self.training_rows])))
        elif settings.model == "bag":
            return self._bags(raw)
        elif settings.frozen_encoder:
            raw = self._features(raw)
        elif kind == "text":
            return self._tokens(raw)
        elif kind != "vectors":
            return self._images(raw, repeatedly=True)
        return Vectors(self._standardise(raw), self.device)

    def _fit(self, key: str, fit: Callable[[], Any]) -> Any:
        if key not in self.recipe:
            self.recipe[key] = fit()
        return self.recipe[key]

    def _standardise(self, values: Array) -> Array:
        mean, std = (np.float32(part) for part in self._fit("scaling", lambda: _moments(values[: self.training_rows])))
        values -= mean
        values /= std
        return values

    def _bags(self, raw: pd.DataFrame) -> Tokens:
        texts = [pa.array(column.tolist(), pa.large_string()) for _, column in raw.items()]
        joined = pc.utf8_lower(pc.binary_join_element_wise(*texts, pa.scalar(" ", pa.large_string())))
        split = pc.split_pattern_regex(joined, SEPARATORS[self.recipe["kind"]])

        def most_common() -> list[str]:
            counts = split[: self.training_rows].flatten().to_pandas().value_counts(sort=False).drop("", errors="ignore")
            counts = counts[counts >= (3 if len(counts) > 5000 else 1)].sort_values(ascending=False, kind="stable")
            if counts.empty:
                raise Refusal(f"{', '.join(raw)} holds nothing to learn from in the training rows")
            return counts.index[:MAX_VOCABULARY].tolist()

        vocabulary = self._fit("vocabulary", most_common)
        ids = pc.index_in(split.flatten(), pa.array(vocabulary, pa.large_string())).fill_null(-1).to_numpy()
        lengths = np.bincount(pc.list_parent_indices(split).to_numpy()[ids >= 0], minlength=len(raw))
        return Tokens(encoders.Ragged(ids[ids >= 0], lengths), len(vocabulary))

    def _tokens(self, raw: pd.DataFrame) -> Tokens:
        return Tokens(encoders.tokenize(str(self.settings.encoder), raw.iloc[:, 0].tolist(), self.settings.max_tokens or 0))

    def _images(self, raw: Any, repeatedly: bool) -> Images:
        settings = self.settings
        if isinstance(raw, np.ndarray):
            if settings.encoder and raw.shape[1] not in (1, 3):
                raise Refusal(f"a pretrained encoder takes 1 or 3 channels, not {raw.shape[1]}")
            if settings.encoder and "densenet" in settings.encoder and min(raw.shape[2:]) < 29:
                raise Refusal("DenseNet-121 needs images of at least 29 x 29 pixels")
            pixels = raw.transpose(0, 2, 3, 1)
            sample = pixels[: self.training_rows : max(1, pixels[: self.training_rows].size // 2**22)]
            mean, std = self._fit("channels", lambda: _moments(sample.reshape(-1, raw.shape[1])))
            return Images(np.ascontiguousarray(pixels) if repeatedly else pixels, mean, std, self.device)
        mean, std = IMAGENET if settings.normalise == "imagenet" else (None, None)
        paths = raw.iloc[:, 0].tolist()
        files = ImageFiles(paths, settings.image_size or 0, settings.crop)
        if not repeatedly:
            return Images(files, mean, std, self.device)
        # One pass at a small size finds unreadable files before training does, and is all that the CNN needs.
        small = files if settings.model == "cnn" else ImageFiles(paths, THUMBNAIL_SIZE, settings.crop)

        def decode() -> Iterator[Array]:
            return _chunks("decoding", len(paths), 64, parallel.cores(), lambda a, b: small[np.arange(a, b)])

        key = digest(self.fingerprint, small.size, small.crop)
        thumbnails = Images(cached_rows(self.cache_dir, key, len(paths), decode), mean, std, self.device)
        if settings.model == "cnn":
            return thumbnails
        images = Images(files, mean, std, self.device)
        images.thumbnails, files.threads = thumbnails, parallel.cores()
        return images

    def _features(self, raw: Any) -> Array:
        settings, text = self.settings, self.recipe["kind"] == "text"
        source = None if text else self._images(raw, repeatedly=False)  # fits the recipe even if the features are cached

        def encode() -> Iterator[Array]:
            inputs = source or self._tokens(raw)
            encoder = encoders.load_frozen(settings, text, self.device)
            threads = parallel.cores()
            most = 4096 if isinstance(encoder, encoders.TextEncoder) else encoder.images_per_pass(inputs.shape, self.device)
            size = min(most, math.ceil(len(raw) / threads))

            @torch.inference_mode()
            def run(start: int, stop: int) -> Array:
                return encoder(inputs.span(start, stop))[0].cpu().numpy()

            return _chunks("encoding", len(raw), size, threads, run)

        shaping = "encoder_version", "pooling", "max_tokens", "image_size", "crop", "normalise", "precision"
        key = digest(self.fingerprint, [getattr(settings, name) for name in shaping], self.recipe.get("channels"))
        return cached_rows(self.cache_dir, key, len(raw), encode)


def _chunks(title: str, rows: int, size: int, threads: int, work: Callable[[int, int], Array]) -> Iterator[Array]:
    with tqdm(total=rows, desc=title, unit="row", leave=False, disable=None) as bar:
        for chunk in parallel.in_threads(lambda start: work(start, min(start + size, rows)), range(0, rows, size), threads):
            bar.update(len(chunk))
            yield chunk


def _moments(values: Array) -> tuple[list[float], list[float]]:
    """Each column's mean and deviation. 0/1 columns are not scaled: that would blow up rare categories."""
    mean = values.mean(axis=0, dtype=np.float64)
    squares, binary = np.zeros_like(mean), np.ones(len(mean), bool)
    for chunk in np.array_split(values, 1 + values.size // 2**18):
        centred = chunk - mean
        squares += np.einsum("ij,ij->j", centred, centred)
        binary &= ((chunk == 0) | (chunk == 1)).all(axis=0)
    std = np.sqrt(squares / len(values))
    return mean.tolist(), np.where(binary | (std <= 1e-7 * abs(mean)), 1, std).tolist()

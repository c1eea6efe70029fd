"""Texts and images as tokens, pixels or a frozen encoder's features."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from common import files, hardware, parallel, row_cache
from common.errors import Refusal
from common.hardware import CPU
from common.settings import Settings
from inputs import encoders, image_encoders, text_encoders
from inputs.image_files import Fit, ImageFiles, Resize
from inputs.tensors import Images, Tokens
from methods import Array

IMAGENET = (
    [255 * value for value in (0.485, 0.456, 0.406)],
    [255 * value for value in (0.229, 0.224, 0.225)],
)
UNCHANGED = [0.0], [1.0]
THUMBNAIL_SIZE = 32
MOST_FETCHERS = 12  # each holds two batches for the GPU in memory
Computed = Iterator[tuple[Array, Array]]  # row numbers and their values, a few at a time


@dataclass(frozen=True)
class Media:
    """`raw` is a table with one column of texts or paths, or an array of images."""

    settings: Settings
    device: torch.device
    cache_dir: Path | None = None

    def tokens(self, raw: pd.DataFrame) -> Tokens:
        model, most = encoders.model_of(self.settings), self.settings.max_tokens or 0
        return Tokens(text_encoders.tokenize(model, raw.iloc[:, 0].tolist(), most))

    def images(self, raw: Any, recipe: dict[str, Any]) -> Images:
        """For a model that trains on pixels."""
        settings = self.settings
        if isinstance(raw, np.ndarray):
            pixels = np.ascontiguousarray(self._channels_last(raw))
        else:  # this pass also finds unreadable files before training does
            size = THUMBNAIL_SIZE if settings.encoder else settings.image_size or 0
            pixels = self._decoded(raw, Resize(size, settings.crop))
        stored = Images(pixels, *self._normalisation(recipe), self.device)
        if not settings.encoder or (isinstance(raw, np.ndarray) and not self._by_processor):
            return stored
        return self._full_size(raw, recipe, self.device, parallel.cores(), thumbnails=stored)

    def features(self, raw: Any, recipe: dict[str, Any]) -> Array:
        settings, text = self.settings, recipe["kind"] == "text"
        # Loaded only if a row is missing from the cache.
        load = functools.cache(lambda: encoders.load_frozen(settings, text, self.device))

        def encode(rows: Array) -> Computed:
            if text:
                return self._encode_texts(load(), raw, rows)
            return self._encode_images(load(), self._full_size(raw, recipe, CPU), rows)

        shaping = "encoder_version", "pooling", "max_tokens", "image_size", "crop", "normalise"
        facts = {name: getattr(settings, name) for name in shaping}
        facts["precision"] = hardware.precision(settings.precision, self.device)
        facts["channels"] = None if self._by_processor else recipe.get("channels")
        name = f"{files.slug(Path(str(settings.encoder)).name)}-{files.digest(facts)}"
        return self._rows(f"features/{name}", raw, text, encode, "encoding")

    @property
    def _by_processor(self) -> bool:
        return self.settings.normalise == encoders.BY_PROCESSOR

    def _channels_last(self, raw: Array) -> Array:
        encoder = self.settings.encoder
        if encoder and raw.shape[1] not in (1, 3):
            raise Refusal(f"a pretrained encoder takes 1 or 3 channels, not {raw.shape[1]}")
        if encoder and "densenet" in encoder and min(raw.shape[2:]) < 29:
            raise Refusal("DenseNet-121 needs images of at least 29 x 29 pixels")
        return raw.transpose(0, 2, 3, 1)

    def _normalisation(self, recipe: dict[str, Any]) -> tuple[Any, Any]:
        if "channels" in recipe:
            return recipe["channels"]
        return (None, None) if self.settings.normalise == "per_image" else IMAGENET

    def _full_size(
        self,
        raw: Any,
        recipe: dict[str, Any],
        device: torch.device,
        threads: int = 1,
        thumbnails: Images | None = None,
    ) -> Images:
        """The images as the encoder reads them."""
        settings, arrays = self.settings, isinstance(raw, np.ndarray)
        sources = self._channels_last(raw) if arrays else raw.iloc[:, 0].tolist()
        if self._by_processor:
            fit = image_encoders.processor(encoders.model_of(settings), settings.image_size)
            return Images(ImageFiles(sources, fit, threads), *UNCHANGED, device, thumbnails)
        if not arrays:
            sources = ImageFiles(sources, Resize(settings.image_size or 0, settings.crop), threads)
        mean, std = self._normalisation(recipe)
        return Images(sources, mean, std, device, thumbnails)

    def _decoded(self, raw: pd.DataFrame, fit: Fit) -> Array:
        images = ImageFiles(raw.iloc[:, 0].tolist(), fit)

        def decode(rows: Array) -> Computed:
            chunks = _chunks(rows, 64)
            decoded = parallel.in_threads(images.__getitem__, chunks, parallel.cores())
            return zip(chunks, decoded, strict=True)

        name = f"pixels/{fit.shape[0]}-{self.settings.crop}"
        return self._rows(name, raw, False, decode, "decoding")

    def _encode_texts(self, encoder: Any, raw: pd.DataFrame, rows: Array) -> Computed:
        tokens = self.tokens(raw.iloc[rows])
        passes = encoder.passes(tokens.texts.lengths)
        features = self._encode(encoder, lambda some: tokens.take(torch.as_tensor(some)), passes)
        return zip([rows[some] for some in passes], features, strict=True)

    def _encode_images(self, encoder: Any, images: Images, rows: Array) -> Computed:
        size = encoder.images_per_pass(images.shape, self.device)

        def fetch(some: Array) -> torch.Tensor:
            batch = images.take(torch.as_tensor(some)[None])
            if len(some) < size:  # kernels may round otherwise for another size of batch
                batch = batch[:, torch.arange(size) % len(some)]
            return batch

        passes = _chunks(rows, size)
        for some, features in zip(passes, self._encode(encoder, fetch, passes), strict=True):
            yield some, features[: len(some)]

    def _encode(
        self, encoder: Any, fetch: Callable[[Array], Any], passes: list[Array]
    ) -> Iterable[Array]:
        """A CPU runs a pass on each core. A GPU runs one at a time, while the cores fetch."""

        @torch.inference_mode()
        def run(batch: Any) -> Array:
            if isinstance(batch, torch.Tensor):
                batch = hardware.send(batch, self.device)
            return encoder(batch)[0].cpu().numpy()

        if self.device.type == "cpu":
            return parallel.in_threads(lambda some: run(fetch(some)), passes, parallel.cores())
        return map(run, parallel.in_threads(fetch, passes, min(parallel.cores(), MOST_FETCHERS)))

    def _rows(
        self, name: str, raw: Any, text: bool, compute: row_cache.Compute, title: str
    ) -> Array:
        """A value for each row, from the cache's folder of this name or else from `compute`."""
        if self.cache_dir is None:
            return row_cache.uncached(len(raw), compute, title)
        return row_cache.cached(self.cache_dir / name, _content_keys(raw, text), compute, title)


def _content_keys(raw: Any, text: bool) -> list[str]:
    if isinstance(raw, np.ndarray):
        layout = f"{raw.dtype}{raw.shape[1:]}".encode()
        return [files.content_key(layout + image.tobytes()) for image in raw]
    column = raw.iloc[:, 0].tolist()
    if text:
        return [files.content_key(one.encode(errors="surrogatepass")) for one in column]
    return files.file_digests(column)


def _chunks(rows: Array, size: int) -> list[Array]:
    return np.split(rows, range(size, len(rows), size))

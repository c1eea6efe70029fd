"""Texts and images as tokens, pixels or a frozen encoder's features."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from common import hardware, parallel
from common.errors import Refusal
from common.files import cached_rows, digest
from common.settings import Settings
from inputs import encoders
from inputs.image_files import ImageFiles
from inputs.tensors import Images, Inputs, Tokens
from methods import Array

IMAGENET = (
    [255 * value for value in (0.485, 0.456, 0.406)],
    [255 * value for value in (0.229, 0.224, 0.225)],
)
THUMBNAIL_SIZE = 32


@dataclass(frozen=True)
class Media:
    settings: Settings
    device: torch.device
    cache_dir: Path | None = None

    def tokens(self, raw: pd.DataFrame) -> Tokens:
        name, most = str(self.settings.encoder), self.settings.max_tokens or 0
        return Tokens(encoders.tokenize(name, raw.iloc[:, 0].tolist(), most))

    def _pixels(self, raw: Array) -> Array:
        """With the channels last."""
        encoder = self.settings.encoder
        if encoder and raw.shape[1] not in (1, 3):
            raise Refusal(f"a pretrained encoder takes 1 or 3 channels, not {raw.shape[1]}")
        if encoder and "densenet" in encoder and min(raw.shape[2:]) < 29:
            raise Refusal("DenseNet-121 needs images of at least 29 x 29 pixels")
        return raw.transpose(0, 2, 3, 1)

    def _normalisation(self, recipe: dict[str, Any]) -> tuple[Any, Any]:
        if "channels" in recipe:
            return recipe["channels"]
        return IMAGENET if self.settings.normalise == "imagenet" else (None, None)

    def _files(self, raw: pd.DataFrame, size: int | None = None, threads: int = 1) -> ImageFiles:
        size = size or self.settings.image_size or 0
        return ImageFiles(raw.iloc[:, 0].tolist(), size, self.settings.crop, threads)

    def images(self, raw: Any, recipe: dict[str, Any], fingerprint: str) -> Images:
        mean, std = self._normalisation(recipe)
        if isinstance(raw, np.ndarray):
            return Images(np.ascontiguousarray(self._pixels(raw)), mean, std, self.device)
        # A first pass finds unreadable files before training does. Small models need no other.
        small = self._files(raw, THUMBNAIL_SIZE if self.settings.encoder else None)

        def decode() -> Iterator[Array]:
            return _chunks("decoding", len(raw), 64, lambda a, b: small[np.arange(a, b)])

        key = digest(fingerprint, small.size, small.crop)
        thumbnails = Images(
            cached_rows(self.cache_dir, key, len(raw), decode), mean, std, self.device
        )
        if not self.settings.encoder:
            return thumbnails
        return Images(
            self._files(raw, threads=parallel.cores()), mean, std, self.device, thumbnails
        )

    def features(self, raw: Any, recipe: dict[str, Any], fingerprint: str) -> Array:
        settings, text = self.settings, recipe["kind"] == "text"
        if encoders.version(str(settings.encoder)) != settings.encoder_version:
            raise Refusal(f"the encoder {settings.encoder} has changed since this run was trained")

        def encode() -> Iterator[Array]:
            encoder = encoders.load_frozen(settings, text, self.device)
            if isinstance(encoder, encoders.TextEncoder):
                inputs: Inputs = self.tokens(raw)
                most = 4096
            else:
                pixels = self._pixels(raw) if isinstance(raw, np.ndarray) else self._files(raw)
                inputs = Images(pixels, *self._normalisation(recipe), self.device)
                most = encoder.images_per_pass(inputs.shape, self.device)

            @torch.inference_mode()
            def run(start: int, stop: int) -> Array:
                return encoder(inputs.span(start, stop))[0].cpu().numpy()

            return _chunks(
                "encoding", len(raw), min(most, math.ceil(len(raw) / parallel.cores())), run
            )

        shaping = "encoder_version", "pooling", "max_tokens", "image_size", "crop", "normalise"
        precision = hardware.precision(settings.precision, self.device)
        key = digest(
            fingerprint,
            [*(getattr(settings, name) for name in shaping), precision],
            recipe.get("channels"),
        )
        return cached_rows(self.cache_dir, key, len(raw), encode)


def _chunks(title: str, rows: int, size: int, work: Callable[[int, int], Array]) -> Iterator[Array]:
    with tqdm(total=rows, desc=title, unit="row", leave=False, disable=None) as bar:
        for chunk in parallel.in_threads(
            lambda start: work(start, min(start + size, rows)),
            range(0, rows, size),
            parallel.cores(),
        ):
            bar.update(len(chunk))
            yield chunk

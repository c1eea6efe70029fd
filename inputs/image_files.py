"""Decoding image files."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from common import parallel
from common.errors import Refusal
from methods import Array


class ImageFiles:
    """Decodes on demand, like an array of (images, size, size, 3) bytes."""

    def __init__(self, paths: Sequence[str], size: int, crop: str | None, threads: int = 1) -> None:
        self.paths, self.size, self.crop, self.threads = paths, size, crop, threads
        self.shape = (len(paths), size, size, 3)

    def __getitem__(self, rows: Array) -> Array:
        paths = [self.paths[row] for row in rows]
        return np.stack(
            list(
                parallel.in_threads(self._decode, paths, self.threads)
                if self.threads > 1
                else map(self._decode, paths)
            )
        )

    def _decode(self, path: str) -> Array:
        try:
            with Image.open(path) as file:
                file.draft(
                    "RGB", (2 * self.size, 2 * self.size)
                )  # large JPEGs decode at a fraction of their size
                image = ImageOps.exif_transpose(file)
                if image.mode.startswith("I;16"):  # convert() would clip these to white
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGB")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise Refusal(f"cannot read the image {path}: {error}") from error
        whole = np.array(image.size)
        kept = {"centre": whole * 224 / 256, "square": np.full(2, whole.min())}.get(
            self.crop or "", whole
        )
        box = (*(whole - kept) / 2, *(whole + kept) / 2)
        return np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR, box))

"""Decoding image files to what a viewer shows."""

from __future__ import annotations

import io
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageOps

from common import parallel
from common.errors import Refusal
from methods import Array

UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


class Fit(Protocol):
    """Makes any RGB image an array of one shape: (height, width, 3)."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __call__(self, image: Image.Image) -> Array: ...


@dataclass(frozen=True)
class Resize:
    """To a square of bytes, from the whole image, its middle square, or its centre 7/8."""

    size: int
    crop: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size, self.size, 3

    def __call__(self, image: Image.Image) -> Array:
        whole = np.array(image.size)
        crops = {"centre": whole * 224 / 256, "square": np.full(2, whole.min())}
        kept = crops.get(self.crop or "", whole)
        box = (*(whole - kept) / 2, *(whole + kept) / 2)
        return np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR, box))


class ImageFiles:
    """Decodes on demand, like an array of (images, height, width, 3).

    `sources` holds paths, or arrays of (height, width, channels).
    """

    def __init__(self, sources: Any, fit: Fit, threads: int = 1) -> None:
        self.sources, self.fit, self.threads = sources, fit, threads
        self.shape = (len(sources), *fit.shape)

    def __getitem__(self, rows: Array) -> Array:
        return np.stack(list(parallel.in_threads(self._decode, rows, self.threads)))

    def _decode(self, row: int) -> Array:
        source = self.sources[row]
        if isinstance(source, np.ndarray):
            return self.fit(_from_numbers(source).convert("RGB"))
        return self.fit(read(source, max(self.fit.shape[:2])))


def read(path: str, size: int) -> Image.Image:
    """In RGB. A large JPEG decodes at a fraction of its size, but at least twice `size`."""
    try:
        with Image.open(path) as image:
            image.draft("RGB", (2 * size, 2 * size))
            image.load()
            with suppress(*UNREADABLE, struct.error, TypeError):  # viewers ignore broken EXIF too
                ImageOps.exif_transpose(image, in_place=True)
            return _as_shown(image)
    except UNREADABLE as error:
        raise Refusal(f"cannot read the image {path}: {error}") from error


def _as_shown(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep pixels to white, and uncovers transparent ones."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = _from_numbers(np.asarray(image)[..., None])
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    elif image.has_transparency_data:
        image = _on_background(image.convert("RGBA"))
    return image.convert("RGB")


def _from_numbers(values: Array) -> Image.Image:
    """Numbers have no fixed range: 0 to 1, bytes, or else the image's own darkest to lightest."""
    if values.dtype != np.uint8:
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
        if low >= 0 and high <= 1:
            low, high = 0, 1
        elif low >= 0 and high <= 255 and (finite % 1 == 0).all():
            low, high = 0, 255
        shares = (values.astype(float) - low) / (high - low or 1)
        values = np.rint(255 * np.nan_to_num(shares).clip(0, 1)).astype(np.uint8)
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def _through_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    inks, screen = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
    try:
        return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    except ImageCms.PyCMSError:
        return image


def _on_background(image: Image.Image) -> Image.Image:
    """White, unless the drawing itself is all white."""

    def on(colour: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, colour), image)

    shown = on("white")
    vanished = np.asarray(shown).min() == 255 and image.getchannel("A").getbbox()
    return on("black") if vanished else shown

"""Image files are read as a viewer shows them."""

import numpy as np
import pytest
from PIL import Image

from inputs.image_files import ImageFiles, Resize

BAR = np.zeros((32, 32), np.uint8)
BAR[4:12] = 255  # white on black, near the top


def decoded(image, name, **options):
    image.save(name, **options)
    return ImageFiles([name], Resize(32))[[0]][0].astype(int)


def with_transparent_colour():
    image = Image.fromarray(BAR // 255).convert("P")
    image.putpalette([0, 0, 0, 0, 0, 0])
    image.info["transparency"] = 1
    return image


def with_a_hole():
    values = BAR.astype(np.float32) / 255
    values[0, 0] = np.nan
    return Image.fromarray(values)


WAYS_TO_DRAW_IT = {
    "bits.png": lambda: Image.fromarray(BAR > 0),
    "black_ink.png": lambda: Image.fromarray(np.dstack([0 * BAR] * 3 + [255 - BAR])),
    "white_ink.png": lambda: Image.fromarray(np.dstack([BAR | 255] * 3 + [BAR])),
    "grey_and_alpha.png": lambda: Image.fromarray(np.dstack([0 * BAR, 255 - BAR])),
    "palette.png": with_transparent_colour,
    "16_bits.png": lambda: Image.fromarray(BAR.astype(np.uint16) * 257),
    "16_bits.pgm": lambda: Image.fromarray(BAR.astype(np.uint16) * 257),
    "32_bits.tif": lambda: Image.fromarray(BAR.astype(np.int32) * 8 + 1000),
    "signed.tif": lambda: Image.fromarray(BAR.astype(np.int32) * 8 - 1000),
    "floats.tif": with_a_hole,
    "inks.tif": lambda: Image.fromarray(BAR).convert("CMYK"),
}


@pytest.mark.parametrize("name", WAYS_TO_DRAW_IT)
def test_every_mode_shows_the_same_picture(name):
    assert (decoded(WAYS_TO_DRAW_IT[name](), name) == BAR[..., None]).all()


def test_floats_from_0_to_1_keep_their_brightness():
    assert decoded(Image.fromarray(BAR / np.float32(1275)), "dim.tif").max() == 51


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.tif", "photo.webp"])
def test_exif_turns_a_photo_upright(name):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    upright = decoded(Image.fromarray(np.rot90(BAR)), name, exif=exif)
    assert abs(upright - BAR[..., None]).max() < 30


def test_broken_exif_is_ignored():
    assert decoded(Image.fromarray(BAR), "a.png", exif=b"Exif\0\0not exif").max() == 255


def test_crops_match_the_published_transforms():
    across, down = np.meshgrid(np.arange(178), np.arange(218))
    image = Image.fromarray(np.dstack([across, down, down]).astype(np.uint8))
    published = {
        "square": image.crop((0, 20, 178, 198)).resize((224, 224)),
        "centre": image.resize((256, 256)).crop((16, 16, 240, 240)),
    }
    for crop, expected in published.items():
        assert abs(Resize(224, crop)(image) - np.array(expected, int)).max() <= 1

"""A folder of images as a table."""

from __future__ import annotations

import os
import re
from collections import Counter
from pathlib import Path

import pandas as pd

from common.errors import Refusal, few
from common.names import natural_key, value_key
from common.splits import SPLIT_WORDS, TEST, VAL

SUFFIXES = (
    ".avif .bmp .gif .heic .jfif .jp2 .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp".split()
)


def image_names(folder: Path) -> list[str]:
    """The images at any depth, as paths from the folder. Hidden files and folders are skipped."""

    def fail(error: OSError) -> None:
        raise Refusal(f"cannot read {error.filename}: {error.strerror}")

    names = []
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = filter(_is_visible, folders)
        inside = Path(parent).relative_to(folder)
        images = [file for file in files if Path(file).suffix.lower() in SUFFIXES]
        names += [(inside / file).as_posix() for file in images if _is_visible(file)]
    if not names:
        raise Refusal(f"the folder {folder} holds no images")
    for name in names:
        if re.search("[\ud800-\udfff]", name):  # bytes that the locale cannot read
            raise Refusal(f"the name {ascii(name)} in {folder} is not text here; set PYTHONUTF8=1")
    return sorted(names, key=lambda name: (natural_key(name), name))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def as_table(folder: Path) -> tuple[pd.DataFrame, list[str]]:
    """The columns image and class, with domain and split where folders name them, and notes.

    The depth at which most images lie gives the layout.
    """
    parents = {name: name.split("/")[:-1] for name in image_names(folder)}
    depth = Counter(map(len, parents.values())).most_common(1)[0][0]
    strays = [name for name, folders in parents.items() if len(folders) < depth]
    placed = {name: folders[:depth] for name, folders in parents.items() if len(folders) >= depth}
    levels = [pd.Series(level, dtype=str) for level in zip(*placed.values(), strict=True)]
    notes = [f"Left out, as they lie in no class's folder: {few(strays, 3)}"] if strays else []

    table = pd.DataFrame({"image": list(placed)})
    named = []
    for level in levels:
        words = {value_key(name) for name in level.unique()}
        if not all(word in SPLIT_WORDS and word.isalpha() for word in words):
            named.append(level)
        elif len(words) > 1:
            table["split"] = level
    named = [level for level in named[:-1] if level.nunique() > 1] + named[-1:]
    if len(named) not in (1, 2):
        raise Refusal(
            f"the images of {folder} must lie as CLASS/file or DOMAIN/CLASS/file, but one is "
            f"{table.image[0]}"
        )
    table["class"] = named[-1]
    if len(named) == 2:
        table["domain"] = named[0]
    if "split" in table:
        parts = table.split.map(value_key).map(SPLIT_WORDS)
        if not (parts == TEST).any():
            table.loc[parts == VAL, "split"] = "test"
            notes.append("There is no test folder, so the validation folder is tested on")
    return table, notes

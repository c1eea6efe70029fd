"""The look that all figures share, and their layout.

Margins are set in inches from the measured labels: matplotlib's automatic layouts draw everything
twice.
"""

from __future__ import annotations

import functools
import io
import logging
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from fontTools import subset, ttLib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

from common import files
from reporting.comparisons import FAMILIES

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = dict(
    zip(FAMILIES, ["#8c8c8c", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#000000"], strict=True)
)
DISTINCT = ["#4d4d4d", "#009e73", "#56b4e9", "#cc79a7", "#e69f00", "#0072b2", "#d55e00", "#000000"]
FONT, ROW = 8, 0.17  # points; inches per bar
# The Latin, Greek and Cyrillic letters and the punctuation of matplotlib's own font.
CHARACTERS = frozenset([*range(0x530), *range(0x1E00, 0x2070), 0x2212])
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a class name is a dollar sign
    "font.size": FONT,
    "axes.titlesize": FONT + 0.5,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays text
    "pdf.fonttype": 42,  # many venues refuse the default Type 3 fonts
}
matplotlib.rcParams.update(STYLE)
logging.getLogger("fontTools").setLevel(logging.ERROR)


@functools.cache
def _prefer_trimmed_font() -> None:
    """Each PDF cuts out the glyphs that it uses, which from the whole font is half of its time."""
    name = "DejaVu Sans Trimmed"
    path = Path(matplotlib.get_cachedir(), f"{name} {matplotlib.__version__}.ttf")
    if not path.exists():
        options = subset.Options(legacy_kern=True, name_IDs=["*"])
        options.drop_tables += ["GPOS", "GSUB", "MATH"]
        font = ttLib.TTFont(font_manager.findfont("DejaVu Sans"))
        trimmer = subset.Subsetter(options)
        trimmer.populate(unicodes=CHARACTERS)
        trimmer.subset(font)
        with files.atomic(path) as scratch:
            font.save(scratch)
    entry = font_manager.FontEntry(fname=str(path), name=name, size="scalable")
    font_manager.fontManager.ttflist.append(entry)
    matplotlib.rcParams["font.family"] = [name, "sans-serif"]


def short(text: object, most: int = 70) -> str:
    line = " ".join(str(text).split())
    return line if len(line) <= most else line[: most - 1] + "…"


def inches(texts: Iterable[str], size: float = FONT) -> float:
    """The width of the widest text."""
    measurable = (
        "".join("W" if needs_other_fonts(char) else char for char in text) for text in texts
    )
    longest = sorted(measurable, key=len)[-3:]
    font = font_manager.FontProperties(size=size)
    widths = [text_to_path.get_text_width_height_descent(text, font, False)[0] for text in longest]
    return 1.05 * max(widths, default=0) / 72


def panels(
    title: str,
    count: int,
    size: tuple[float, float],
    row_labels: Sequence[str] = (),
    legend: Sequence[Line2D] = (),
    columns: int = 6,
    gap: float = 0.6,
    bottom: float = 0.5,
    right: float = 0.25,
) -> tuple[Figure, list[Any]]:
    """A figure of equal panels under a title and a legend.

    `row_labels` name the rows of horizontal bars.
    """
    _prefer_trimmed_font()
    columns, labels = min(count, columns), [short(label) for label in row_labels]
    rows, left = -(-count // columns), inches(labels) + 0.2 if labels else 0.7
    title, entry = short(title, 130), inches(str(handle.get_label()) for handle in legend) + 0.55
    of_panels = left + columns * (size[0] + gap) - gap + right
    width = max(of_panels, inches([title], FONT + 2) + 0.3, entry + 0.2)
    per_line = max(1, int((width - 0.2) / entry))
    title_height = 0.25 if title else 0.0
    top = title_height + (0.35 if title else 0.2) + 0.19 * -(-len(legend) // per_line)
    height = top + rows * (size[1] + 0.6) - 0.6 + bottom
    figure, step = Figure((width, height)), (width - left - right + gap) / columns
    figure.text(0.1 / width, 1 - 0.1 / height, title, size=FONT + 2, va="top")
    if legend:
        corner = 0, 1 - title_height / height
        figure.legend(handles=legend, loc="upper left", ncols=per_line, bbox_to_anchor=corner)
    axes = []
    for row, column in (divmod(position, columns) for position in range(count)):
        x = (left + column * step) / width
        y = 1 - (top + row * (size[1] + 0.6) + size[1]) / height
        axes.append(axis := figure.add_axes((x, y, (step - gap) / width, size[1] / height)))
        axis.locator_params(nbins=4)
        if labels:
            axis.set(ylim=(len(labels) - 0.5, -0.5), yticks=[])
    beside: dict[str, Any] = {"transform": axes[0].get_yaxis_transform(), "ha": "right"}
    for row, label in enumerate(labels):  # plain texts draw several times faster than ticks
        axes[0].text(-0.06 / (step - gap), row, label, va="center", **beside)
    return figure, axes


def key(label: str, colour: str, marker: str = "s", line: Any = "", **style: Any) -> Line2D:
    return Line2D(
        [], [], label=short(label, 80), color=colour, marker=marker, linestyle=line, **style
    )


def family_keys(families: Iterable[str]) -> list[Line2D]:
    present, names = set(families), {"oracle": "oracle (sees test labels)"}
    return [key(names.get(name, name), COLOURS[name]) for name in FAMILIES if name in present]


def bars(
    axis: Any, rows: Any, lengths: Any, colours: Any, low: Any, high: Any, thickness: float = 0.75
) -> None:
    """Horizontal bars with whiskers, as two collections."""
    rows, low, high = map(np.asarray, (rows, low, high))
    points = thickness * ROW * 72
    drawn = axis.hlines(rows, 0, np.nan_to_num(lengths), colors=colours, linewidth=points)
    drawn.sticky_edges.x.append(0)
    known = ~np.isnan(low)
    axis.hlines(rows[known], low[known], high[known], colors="#333333", linewidth=0.9)


def needs_other_fonts(text: str) -> bool:
    return not CHARACTERS.issuperset(map(ord, text))


def save(figure: Figure, path: Path) -> None:
    """As PNG and PDF, and as SVG if the text needs a browser's fonts. `path` has no suffix."""
    formats: dict[str, Any] = {
        "png": {"dpi": 150, "pil_kwargs": {"compress_level": 3}},
        "pdf": {},
        "svg": {},
    }
    needs_svg = any(needs_other_fonts(one.get_text()) for one in figure.findobj(Text))
    for suffix, options in formats.items():
        file = path.with_name(f"{path.name}.{suffix}")
        if suffix == "svg" and not needs_svg:
            file.unlink(missing_ok=True)
            continue
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            figure.savefig(content := io.BytesIO(), format=suffix, **options)
        files.write(file, content.getvalue())

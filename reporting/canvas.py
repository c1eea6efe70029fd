"""The look that all figures share, and their layout.

Margins are set in inches from the measured labels: matplotlib's automatic layouts draw everything
twice.
"""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from common import files
from reporting.comparisons import FAMILIES

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = dict(
    zip(FAMILIES, ["#8c8c8c", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#000000"], strict=True)
)
MARKERS = dict(zip(FAMILIES, "soD^v*", strict=True))
FONT, ROW = 8, 0.17  # points; inches per bar
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a class name is a dollar sign
    "font.size": FONT,
    "axes.titlesize": FONT + 0.5,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # many venues refuse the default Type 3 fonts
}
matplotlib.rcParams.update(STYLE)
logging.getLogger("fontTools").setLevel(logging.ERROR)


def short(text: object, most: int = 70) -> str:
    line = " ".join(str(text).split())
    return line if len(line) <= most else line[: most - 1] + "…"


def inches(texts: Iterable[str], size: float = FONT) -> float:
    """The width of the widest text."""
    longest = sorted(texts, key=len)[-3:]
    with warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
        widths = [
            text_to_path.get_text_width_height_descent(text, FontProperties(size=size), False)[0]
            for text in longest
        ]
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
    columns, labels = min(count, columns), [short(label) for label in row_labels]
    rows, left = -(-count // columns), inches(labels) + 0.2 if labels else 0.7
    title, entry = short(title, 130), inches(str(handle.get_label()) for handle in legend) + 0.55
    width = max(
        left + columns * (size[0] + gap) - gap + right, inches([title], FONT + 2) + 0.3, entry + 0.2
    )
    per_line = max(1, int((width - 0.2) / entry))
    top = 0.6 + 0.19 * -(-len(legend) // per_line)
    height = top + rows * (size[1] + 0.6) - 0.6 + bottom
    figure, step = Figure((width, height)), (width - left - right + gap) / columns
    figure.text(0.1 / width, 1 - 0.1 / height, title, size=FONT + 2, va="top")
    if legend:
        figure.legend(
            handles=legend, loc="upper left", ncols=per_line, bbox_to_anchor=(0, 1 - 0.25 / height)
        )
    axes = []
    for row, column in (divmod(position, columns) for position in range(count)):
        corner = (
            (left + column * step) / width,
            1 - (top + row * (size[1] + 0.6) + size[1]) / height,
        )
        axes.append(axis := figure.add_axes((*corner, (step - gap) / width, size[1] / height)))
        axis.locator_params(nbins=4)
        if labels:
            axis.set(ylim=(len(labels) - 0.5, -0.5), yticks=[])
    for row, label in enumerate(labels):  # plain texts draw several times faster than ticks
        axes[0].text(
            -0.06 / (step - gap),
            row,
            label,
            transform=axes[0].get_yaxis_transform(),
            ha="right",
            va="center",
        )
    return figure, axes


def key(label: str, colour: str, marker: str = "s", line: Any = "", **style: Any) -> Line2D:
    return Line2D(
        [], [], label=short(label, 80), color=colour, marker=marker, linestyle=line, **style
    )


def family_keys(families: Iterable[str], shapes: bool = False) -> list[Line2D]:
    present = set(families)
    names = {"oracle": "oracle (sees test labels)"}
    return [
        key(names.get(name, name), COLOURS[name], MARKERS[name] if shapes else "s")
        for name in FAMILIES
        if name in present
    ]


def bars(
    axis: Any, rows: Any, lengths: Any, colours: Any, low: Any, high: Any, thickness: float = 0.75
) -> None:
    """Horizontal bars with whiskers, as two collections."""
    axis.hlines(
        rows, 0, np.nan_to_num(lengths), colors=colours, linewidth=thickness * ROW * 72
    ).sticky_edges.x.append(0)
    known = ~np.isnan(low)
    axis.hlines(
        np.asarray(rows)[known],
        np.asarray(low)[known],
        np.asarray(high)[known],
        colors="#333333",
        linewidth=0.9,
    )


def save(figure: Figure, path: Path) -> None:
    """As PNG and PDF; `path` has no suffix."""
    for suffix, options in (
        ("png", {"dpi": 150, "pil_kwargs": {"compress_level": 3}}),
        ("pdf", {}),
    ):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            figure.savefig(file := io.BytesIO(), format=suffix, **options)  # type: ignore[arg-type]
        files.write(path.with_name(f"{path.name}.{suffix}"), file.getvalue())

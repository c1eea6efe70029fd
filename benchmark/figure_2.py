"""Waterbirds beside the study's Figure 2, bar for bar.

python -m benchmark.figure_2 RESULTS
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from reporting import canvas, loading, published, wording
from reporting.comparisons import Comparison

OURS, THEIRS = "#0072b2", "#bbbbbb"


def side_by_side(comparison: Comparison) -> pd.DataFrame:
    rows = {}
    for key, theirs in published.FIGURE_2.items():
        label = str(comparison.find(*key))
        ours = 100 * comparison.by_seed(label)
        rows[wording.name(comparison.methods[label])] = ours.mean(), ours.std(), theirs
    return pd.DataFrame(rows, ["ours", "spread", "study"]).T


def draw(scores: pd.DataFrame, seeds: int, path: Path) -> None:
    legend = [
        canvas.key(f"here, over {seeds} seeds", OURS),
        canvas.key("the study's Figure 2", THEIRS),
    ]
    size = 4.2, 2 * canvas.ROW * len(scores)
    figure, (axis,) = canvas.panels("", 1, size, list(scores.index), legend)
    rows = np.arange(len(scores))
    for offset, name, colour in (-0.2, "ours", OURS), (0.2, "study", THEIRS):
        spread = scores.spread if name == "ours" else np.nan
        low, high = scores[name] - spread, scores[name] + spread
        canvas.bars(axis, rows + offset, scores[name], colour, low, high)
        for row, score, end in zip(rows + offset, scores[name], high, strict=True):
            axis.text(np.fmax(score, end) + 1, row, f"{score:.1f}", va="center", size=7)
    axis.set(xlim=(0, 100), xlabel="Waterbirds: test worst-group accuracy (%)")
    canvas.save(figure, path)


def main(folder: str) -> None:
    comparisons = [question.first for question in loading.load(Path(folder))[0]]
    (linear,) = (one for one in comparisons if one.shared["model"] == "linear")
    scores = side_by_side(linear)
    draw(scores, len(linear.by_seed("erm")), Path(folder, "report", "figure_2"))
    print(scores.round(1).to_string())
    distance = (scores.ours - scores.study).abs().mean()
    print(f"Correlation {scores.ours.corr(scores.study):.3f}; mean distance {distance:.1f} points")


if __name__ == "__main__":
    main(sys.argv[1])

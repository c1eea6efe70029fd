"""The parts of the report that span comparisons: LISA's tables, and the check of the preview."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

from common import files
from common.errors import few
from common.printing import mean_and_spread
from common.results import SCORES
from reporting import canvas, figures, published
from reporting.comparisons import Comparison, family
from reporting.markup import csv_text, markdown, table


def lisa_tables(comparisons: list[Comparison], folder: Path) -> list[str]:
    parts = [
        "## LISA's tables",
        "Each cell is test_average / test_worst, in %. UW is resampling by group.",
    ]
    for name, methods in (("main", published.MAIN), ("ablation", published.ABLATION)):
        rows = [
            {"comparison": one.title}
            | {
                heading: " / ".join(mean_and_spread(one.runs[label][score]) for score in SCORES[2:])
                if label
                else None
                for heading, key in methods.items()
                for label in [one.find(*key)]
            }
            for one in comparisons
        ]
        parts += [
            f"### {name.capitalize()}",
            table(pd.DataFrame(rows).dropna(axis=1, how="all"), folder / f"lisa_{name}"),
        ]
    return parts


def shift_series(comparisons: list[Comparison], folder: Path) -> list[str]:
    """LISA's table 7, wherever comparisons differ only in the degree of shift."""
    varying = (
        "shift",
        "fingerprint",
        "steps",
        "eval_every",
    )  # default steps follow the rows, which MetaShift's distances change
    series: dict[str, dict[float, Comparison]] = {}
    for one in sorted(
        comparisons, key=lambda one: len(one.records)
    ):  # of two at one degree, the fuller stays
        if one.shared["shift"] is not None:
            rest = {key: value for key, value in one.shared.items() if key not in varying}
            series.setdefault(f"shift-{files.digest(rest)[:6]}", {})[one.shared["shift"]] = one
    parts = []
    for name, by_shift in series.items():
        cells = pd.DataFrame(
            {
                "method": row,
                "family": family(one.methods[label]),
                "shift": shift,
                "mean": one.by_seed(label).mean(),
            }
            | {
                "column": f"{shift:g} ({one.shared['steps']:,} steps)",
                "text": mean_and_spread(one.by_seed(label)),
            }
            for shift, one in sorted(by_shift.items())
            for row, key in (
                published.MAIN | {"Vanilla mixup": published.ABLATION["Vanilla mixup"]}
            ).items()
            if (label := one.find(*key))
        )
        if len(by_shift) > 1 and len(cells):
            first = by_shift[min(by_shift)]
            title = f"{first.shared['dataset']}, {first.shared['model']}: the degree of shift"
            canvas.save(figures.degree_of_shift(title, first.target_name, cells), folder / name)
            wide = cells.pivot(index="method", columns="column", values="text").loc[
                cells.method.unique(), cells.column.unique()
            ]
            parts += [
                f"## {markdown(title)}",
                f"In %: {first.target_name}.",
                f"![Degree of shift]({name}.png)",
            ]
            parts.append(table(wide.reset_index(), folder / name))
    return parts


def forecast_check(comparisons: list[Comparison], folder: Path) -> list[str]:
    frame = pd.DataFrame(
        [{"comparison": one.title} | row for one in comparisons for row in one.forecasts()]
    )
    if frame.empty:
        return []
    files.write(folder / "forecasts.csv", csv_text(frame))
    rows = []
    for title, group in frame.groupby("comparison", sort=False):
        right, unclear = group.training == group.preview, group.training == "inconclusive"
        counts = {
            "right": right.sum(),
            "inconclusive": unclear.sum(),
            "wrong": (~right & ~unclear).sum(),
        }
        rows.append(
            {"comparison": title}
            | counts
            | {"wrong about": few(group.method[~right & ~unclear], 40)}
        )
    intro = 'Each "helps" or "hurts" of the preview, against the 95% interval of the gain over ERM.'
    return ["## Was the preview right?", intro, table(pd.DataFrame(rows), folder / "preview_check")]

"""The parts of the report that span comparisons: the check of the preview, and LISA's tables."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

from common import files
from common.errors import few
from common.printing import mean_and_spread
from reporting import canvas, figures, published
from reporting.comparisons import Comparison, family
from reporting.markup import csv_text, markdown, table
from reporting.page import Section

# Default steps follow the rows, which MetaShift's distances change.
VARIES_WITH_SHIFT = "shift", "fingerprint", "steps", "eval_every", "first_checkpoint"


def sections(comparisons: list[Comparison], folder: Path) -> list[Section]:
    return [
        _forecast_check(comparisons, folder),
        *_shift_series(comparisons, folder),
        _lisa_tables(comparisons, folder),
    ]


def _lisa_tables(comparisons: list[Comparison], folder: Path) -> Section:
    def cell(comparison: Comparison, key: published.Key) -> str | None:
        label = comparison.find(*key)
        if not label:
            return None
        runs = comparison.runs[label]
        return f"{mean_and_spread(runs.test_average)} / {mean_and_spread(runs.test_worst)}"

    parts = ["Each cell is test_average / test_worst, in %. UW is resampling by group."]
    for name, keys in (("main", published.MAIN), ("ablation", published.ABLATION)):
        rows = [
            {"comparison": one.title} | {heading: cell(one, key) for heading, key in keys.items()}
            for one in comparisons
        ]
        frame = pd.DataFrame(rows).dropna(axis=1, how="all")
        path = folder / f"lisa_{name}"
        parts += [
            f"### {name.capitalize()}",
            table(frame, path, best=frame.columns[1:], across=True),
        ]
    return Section("LISA's tables", parts)


def _shift_series(comparisons: list[Comparison], folder: Path) -> list[Section]:
    """LISA's table 7, wherever comparisons differ only in the degree of shift."""
    series: dict[str, dict[float, Comparison]] = {}
    fullest_last = sorted(comparisons, key=lambda one: len(one.records))
    for one in fullest_last:
        if one.shared["shift"] is not None:
            rest = {key: value for key, value in one.shared.items() if key not in VARIES_WITH_SHIFT}
            series.setdefault(f"shift-{files.digest(rest)[:6]}", {})[one.shared["shift"]] = one
    keys, found = published.MAIN | {"Vanilla mixup": published.ABLATION["Vanilla mixup"]}, []
    for name, by_shift in series.items():
        cells = pd.DataFrame(
            {
                "method": heading,
                "family": family(one.methods[label]),
                "shift": shift,
                "mean": one.by_seed(label).mean(),
                "column": f"{shift:g} ({one.shared['steps']:,} steps)",
                "text": mean_and_spread(one.by_seed(label)),
            }
            for shift, one in sorted(by_shift.items())
            for heading, key in keys.items()
            if (label := one.find(*key))
        )
        if len(by_shift) < 2 or cells.empty:
            continue
        first = by_shift[min(by_shift)]
        title = f"{first.shared['dataset']}, {first.shared['model']}: the degree of shift"
        canvas.save(figures.degree_of_shift(title, first.target_name, cells), folder / name)
        wide = cells.pivot(index="method", columns="column", values="text")
        wide = wide.loc[cells.method.unique(), cells.column.unique()]
        scores = table(wide.reset_index(), folder / name, best=wide.columns)
        parts = [f"In %: {first.target_name}.", f"![Degree of shift]({name}.png)", scores]
        found.append(Section(markdown(title), parts))
    return found


def _forecast_check(comparisons: list[Comparison], folder: Path) -> Section:
    heading = "Was the preview right?"
    frame = pd.DataFrame(
        [{"comparison": one.title} | row for one in comparisons for row in one.forecasts()]
    )
    if frame.empty:
        return Section(heading, [])
    files.write(folder / "forecasts.csv", csv_text(frame))
    rows = []
    for title, group in frame.groupby("comparison", sort=False):
        right, unclear = group.training == group.preview, group.training == "inconclusive"
        wrong = ~right & ~unclear
        counts = {"right": right.sum(), "inconclusive": unclear.sum(), "wrong": wrong.sum()}
        rows.append({"comparison": title, **counts, "wrong about": few(group.method[wrong], 40)})
    intro = 'Each "helps" or "hurts" of the preview, against the 95% interval of the gain over ERM.'
    return Section(heading, [intro, table(pd.DataFrame(rows), folder / "preview_check")])

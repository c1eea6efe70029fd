"""One comparison's facts and tables."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd

from common import files
from common.dataset import provenance, unseen_classes_note
from common.errors import few
from common.metrics import names_and_sizes, too_small_notes
from common.printing import mean_and_spread
from common.results import SCORES
from reporting import published, wording
from reporting.comparisons import Comparison, family, fit_line, share_tables
from reporting.markup import bullets, csv_text, markdown, table
from reporting.page import Section

MOST_SHARE_COLUMNS = 12


def section(comparison: Comparison) -> Section:
    """Writes the tables too."""
    folder, names = comparison.folder, wording.readable(comparison.methods)
    scores = _scores(comparison)
    ranked = [name for name in scores if name.startswith(("val", "id", "test"))]
    parts = [bullets(_facts(comparison)), table(scores, folder / "scores", names, best=ranked)]
    if problems := comparison.problems():
        parts.append("Runs to know about (a diverged run counts with its best earlier checkpoint):")
        parts.append(bullets(problems))
    if "folds" not in comparison.shared:
        for name, shares in share_tables(comparison.data, comparison.sampled).items():
            if shares.shape[1] <= MOST_SHARE_COLUMNS:  # the report shows them as a figure
                by_method = (100 * shares).round(2).reset_index(names=f"% of {name} in")
                table(by_method, folder / f"sampled_{name}", names)
            else:
                by_cell = (100 * shares).round(4).T.reset_index(names=name)
                files.write(folder / f"sampled_{name}.csv", csv_text(by_cell))
        files.write(folder / "correlations.csv", csv_text(_correlations(comparison)))
    return Section(f"Every method: {markdown(comparison.title)}", parts)


def too_small(comparison: Comparison, splits: Iterable[str]) -> list[str]:
    layouts = {split: comparison.data["scored"][split] for split in splits}
    return too_small_notes(layouts, comparison.data["classes"], comparison.scoring)


def _scores(comparison: Comparison) -> pd.DataFrame:
    papers, rows, tuned = published.scores_for(comparison), [], f"{comparison.target}_tuned"
    for label in comparison.methods:
        runs = comparison.runs[label]
        row = {"method": label, "lr": f"{runs.lr.iloc[0]:g}", "seeds": runs.val.count()}
        row |= {name: mean_and_spread(runs[name]) for name in SCORES}
        if comparison.scoring.metric == "accuracy" and runs[tuned].count():
            row[tuned] = mean_and_spread(runs[tuned])
        if comparison.scoring.average == "train_weighted":
            row["test mean over rows"] = mean_and_spread(runs.test_rows)
        row["gain over ERM"] = "" if label == "erm" else str(comparison.gain(label))
        row["published"] = papers.get(label, "")
        unpaired = runs.unpaired.fillna(0).max()
        row["no partner"] = f"{100 * unpaired:.3g}%" if unpaired else ""
        rows.append(row)
    frame = pd.DataFrame(rows)
    return frame.loc[:, (frame != "").any()]


def _facts(comparison: Comparison) -> list[str]:
    data, scoring = comparison.data, comparison.scoring
    totals = ", ".join(
        f"{sum(one['rows']):,} {split} rows" for split, one in data["groups"].items()
    )
    lines = [f"Data: {provenance(data['source'], data['origin'])}; {totals}", scoring.in_words()]
    if data["id_score"]:
        split, kind = data["id_score"]
        how = "the mean over rows" if kind == "rows" else "groups weighted as in training"
        lines[-1] += f" id: {how}, on the {split} split."

    sizes = names_and_sizes(data["scored"]["test"], data["classes"], scoring)
    sizes.sort(key=lambda one: one[1])
    listed = few((f"{name} ({size:,})" for name, size in sizes), 24)
    lines += [f"Test rows, smallest set first: {listed}", *too_small(comparison, data["scored"])]
    if unseen := data["classes"][max(data["groups"]["train"]["class"]) + 1 :]:
        lines.append(unseen_classes_note(unseen))
    for name, score in data["references"].items():
        lines.append(
            f"The {name} scores {100 * score['average']:.1f} (test_average) and "
            f"{100 * score['worst']:.1f} (test_worst)."
        )
    said = "dataset", "folds", *vars(scoring)
    settings = {key: value for key, value in comparison.shared.items() if key not in said}
    return [
        *lines,
        f"Seeds: {few(sorted(set(comparison.all_runs.seed)), 20)}",
        "Settings: "
        + ", ".join(f"{key} {value}" for key, value in settings.items() if value is not None),
    ]


def _correlations(comparison: Comparison) -> pd.DataFrame:
    """Per test domain, how the selective-sampling scores go with each measure of distance."""
    tables, known = comparison.per_domain, comparison.methods
    chosen = [one for one in tables["score"].index if family(known[one]) == "selective sampling"]
    frame = pd.DataFrame({"domain": comparison.data["scored"]["test"]["domains"]})
    for measure in ("divergence", "distance"):
        x, y = tables[measure].loc[chosen], tables["score"].loc[chosen]
        lines = [fit_line(x[domain], y[domain]) for domain in frame.index]
        frame[measure] = [line[2] if line else np.nan for line in lines]
    return frame

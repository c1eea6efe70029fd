"""Writes report.md with its tables and figures, from the result files alone."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

import canvas
import figures
import parallel
import published
import records
import storage
from cli import Refusal, few, mean_and_spread
from comparisons import EFFECTS, Comparison, family, fit_line, share_tables
from markup import csv_text, latex_table, markdown, markdown_table
from records import SCORES
from schema import provenance


def load(results: Path) -> tuple[list[Comparison], list[str]]:
    """The comparisons in a folder, each with a title of its own, and a line for each file that cannot be used."""
    groups: dict[str, dict[str, Any]] = {}
    damaged = []
    for path in sorted(results.glob("[!.]*.json")):
        try:
            record = records.read(path)
        except Refusal as error:
            damaged.append(str(error))
            continue
        runs = groups.setdefault(json.dumps(record["comparison"], sort_keys=True), {})
        if runs:
            record["data"] = next(iter(runs.values()))["data"]  # one copy in memory
        runs[record["run"]] = record
    if not groups:
        raise Refusal(f"{results} holds no results; run train.py first" + "".join(f". {line}" for line in damaged[:1]))
    comparisons = [Comparison(list(runs.values())) for runs in groups.values()]
    for one in comparisons:
        twins = [other for other in comparisons if all(other.shared[key] == one.shared[key] for key in ("dataset", "model"))]
        differing = [key for key, value in one.shared.items() if any(twin.shared[key] != value for twin in twins)]
        if len({json.dumps([twin.shared[key] for key in differing if key not in HASHES]) for twin in twins}) == len(twins):
            differing = [key for key in differing if key not in HASHES]
        details = [f"{key} {one.shared[key]}" for key in differing]
        one.title = ", ".join([one.shared["dataset"], one.shared["model"], *details])
    return comparisons, damaged


HASHES = ("fingerprint", "encoder_version")  # in a title only when nothing else tells two comparisons apart


def folder_of(comparison: Comparison) -> str:
    shared = comparison.shared
    return f"{storage.slug(shared['dataset'])}-{shared['model']}-{storage.digest(shared)[:6]}"


def table(frame: pd.DataFrame, path: Path) -> str:
    """Saves CSV and LaTeX, and returns Markdown."""
    storage.write(path.with_name(f"{path.name}.csv"), csv_text(frame))
    storage.write(path.with_name(f"{path.name}.tex"), latex_table(frame))
    return markdown_table(frame)


def headline(comparison: Comparison, results: Path) -> list[str]:
    lines = [comparison.sentence()]
    if label := comparison.recommended:
        runs = comparison.runs[label]
        gain = f", {comparison.gain(label)} against ERM" if "erm" in comparison.runs and label != "erm" else ""
        lines.append(
            f"Recommended on validation data: {label} (lr {runs.lr.iloc[0]:g}), "
            f"with {comparison.target_name} {mean_and_spread(runs[comparison.target])}{gain}."
        )
        saved = (name for name in runs.sort_values("val", ascending=False).run if records.weights_file(results, name).exists())
        if name := next(saved, None):
            lines.append(f"Its best saved run, for predict.py: {results / name}.json")
    return lines


def facts(comparison: Comparison) -> list[str]:
    data, shared, test = comparison.data, comparison.shared, comparison.data["scored"]["test"]
    sizes = {
        f"{data['classes'][label]} / {test['domains'][domain]}": size
        for label, domain, size in zip(test["class"], test["domain"], test["sizes"], strict=True)
    }
    if comparison.scoring.worst != "group":
        sizes = dict(zip(test["domains"], np.bincount(test["domain"], test["sizes"]).astype(int), strict=True))
    settings = {
        key: value for key, value in shared.items() if value is not None and key not in ("dataset", *vars(comparison.scoring))
    }
    split, kind = data["id_score"] or (None, None)
    id_score = {"rows": "the mean over rows", "train_weighted": "groups weighted as in training"}.get(kind or "")
    unseen = data["classes"][max(data["groups"]["train"]["class"]) + 1 :]
    return [
        f"Data: {provenance(data['source'], data['origin'])}; "
        + ", ".join(f"{sum(groups['rows']):,} {name} rows" for name, groups in data["groups"].items()),
        comparison.scoring.in_words() + (f" id: {id_score}, on the {split} split." if split else ""),
        f"Test {'groups' if comparison.scoring.worst == 'group' else 'domains'} and their rows, smallest first: "
        + few((f"{name} ({size:,})" for name, size in sorted(sizes.items(), key=lambda item: item[1])), 24),
        *([f"Classes absent from training count as errors, but never as the worst group: {few(unseen)}"] if unseen else []),
        *(
            f"The {name} scores {100 * score['average']:.1f} (test_average) and {100 * score['worst']:.1f} (test_worst)."
            for name, score in (data["references"] or {"majority class": {"average": 0.5, "worst": 0.5}}).items()
        ),
        f"Seeds: {few(sorted(set(comparison.all_runs.seed)), 20)}",
        "Settings: " + ", ".join(f"{key} {value}" for key, value in settings.items()),
    ]


def section(comparison: Comparison, results: Path) -> tuple[str, str]:
    """The comparison's part of the report, after writing its tables: its summary and its details."""
    folder = results / "report" / folder_of(comparison)
    top = [f"### {markdown(comparison.title)}", *map(markdown, headline(comparison, results))]
    if comparison.attribution:
        rows = [
            {"method": row["label"], "seeds": row["seeds"]} | {effect: str(row[effect]) for effect in EFFECTS}
            for row in comparison.attribution
        ]
        top += [f"![Attribution]({folder.name}/attribution.png)", table(pd.DataFrame(rows), folder / "attribution")]

    papers, rows = published.scores_for(comparison), []
    for label in comparison.methods:
        runs = comparison.runs[label]
        row = {"method": label, "lr": f"{runs.lr.iloc[0]:g}", "seeds": runs.val.count()}
        row |= {name: mean_and_spread(runs[name]) for name in SCORES}
        if comparison.scoring.average == "train_weighted":
            row["test mean over rows"] = mean_and_spread(runs.test_rows)
        row |= {"gain over ERM": "" if label == "erm" else str(comparison.gain(label)), "published": papers.get(label, "")}
        rows.append(row | {"no partner": f"{100 * runs.unpaired.max():.3g}%" if runs.unpaired.fillna(0).any() else ""})
    scores = pd.DataFrame(rows)
    details = [f"## {markdown(comparison.title)}", bullets(facts(comparison))]
    details.append(table(scores.loc[:, (scores != "").any()], folder / "scores"))
    if problems := comparison.problems():
        details += ["Runs to know about (a diverged run counts with its best earlier checkpoint, if any):", bullets(problems)]

    for name, shares in share_tables(comparison.data, comparison.sampled).items():
        frame = (100 * shares).round(2).reset_index(names=f"% of {name} in")
        if shares.shape[1] <= 12:
            details.append(table(frame, folder / f"sampled_{name}"))
        else:
            storage.write(folder / f"sampled_{name}.csv", csv_text((100 * shares).round(4).T.reset_index(names=name)))
    storage.write(folder / "correlations.csv", csv_text(correlations(comparison)))
    return "\n\n".join(top), "\n\n".join(details)


def correlations(comparison: Comparison) -> pd.DataFrame:
    """Per test domain, how the selective-sampling scores go with each measure of distance."""
    tables = comparison.per_domain
    chosen = [label for label in tables["score"].index if family(comparison.methods[label]) == "selective sampling"]
    frame = pd.DataFrame({"domain": comparison.data["scored"]["test"]["domains"]})
    for measure in ("divergence", "distance"):
        x, y = tables[measure].loc[chosen], tables["score"].loc[chosen]
        frame[measure] = [(fit_line(x[domain], y[domain]) or [np.nan])[-1] for domain in frame.index]
    return frame


def bullets(lines: list[str]) -> str:
    return "\n".join(f"- {markdown(line)}" for line in lines)


def lisa_tables(comparisons: list[Comparison], folder: Path) -> list[str]:
    parts = ["## LISA's tables", "Each cell is test_average / test_worst, in %. UW is resampling by group."]
    for name, methods in (("main", published.MAIN), ("ablation", published.ABLATION)):
        rows = [
            {"comparison": one.title}
            | {
                heading: " / ".join(mean_and_spread(one.runs[label][score]) for score in SCORES[2:]) if label else None
                for heading, key in methods.items()
                for label in [one.find(*key)]
            }
            for one in comparisons
        ]
        parts += [f"### {name.capitalize()}", table(pd.DataFrame(rows).dropna(axis=1, how="all"), folder / f"lisa_{name}")]
    return parts


def shift_series(comparisons: list[Comparison], folder: Path) -> list[str]:
    """LISA's table 7, wherever comparisons differ only in the degree of shift."""
    series: dict[str, list[Comparison]] = {}
    for one in comparisons:
        if one.shared["shift"] is not None:
            # A default number of steps follows the number of rows, which MetaShift's distances change.
            rest = {key: value for key, value in one.shared.items() if key not in ("shift", "fingerprint", "steps", "eval_every")}
            series.setdefault(storage.digest(rest)[:6], []).append(one)
    parts = []
    for name, members in series.items():
        fullest = {one.shared["shift"]: one for one in sorted(members, key=lambda one: len(one.records))}
        methods = published.MAIN | {"Vanilla mixup": published.ABLATION["Vanilla mixup"]}
        found = {shift: {row: one.find(*key) for row, key in methods.items()} for shift, one in sorted(fullest.items())}
        cells = {
            shift: {row: fullest[shift].by_seed(label) for row, label in rows.items() if label} for shift, rows in found.items()
        }
        means = pd.DataFrame({shift: {row: scores.mean() for row, scores in rows.items()} for shift, rows in cells.items()})
        if len(fullest) < 2 or means.empty:
            continue
        first = members[0]
        title = f"{first.shared['dataset']}, {first.shared['model']}: the degree of shift"
        kinds = [
            next(family(fullest[s].methods[rows[row] or ""]) for s, rows in found.items() if rows[row]) for row in means.index
        ]
        canvas.save(figures.degree_of_shift(title, first.target_name, means, kinds), folder / f"shift-{name}")
        text = {
            f"{shift:g} ({fullest[shift].shared['steps']:,} steps)": {
                row: mean_and_spread(scores) for row, scores in rows.items()
            }
            for shift, rows in cells.items()
        }
        parts += [f"## {markdown(title)}", markdown(f"In %: {first.target_name}."), f"![Degree of shift](shift-{name}.png)"]
        parts.append(table(pd.DataFrame(text).reset_index(names="method"), folder / f"shift-{name}"))
    return parts


def forecast_check(comparisons: list[Comparison], folder: Path) -> list[str]:
    frame = pd.DataFrame([{"comparison": one.title} | row for one in comparisons for row in one.forecasts()])
    if frame.empty:
        return []
    storage.write(folder / "forecasts.csv", csv_text(frame))
    frame["outcome"] = np.select(
        [frame.training == frame.preview, frame.training == "inconclusive"], ["right", "inconclusive"], "wrong"
    )
    rows = [
        {"comparison": title} | {name: Counter(group.outcome)[name] for name in ("right", "wrong", "inconclusive")}
        | {"wrong about": few(group.method[group.outcome == "wrong"], 40)}
        for title, group in frame.groupby("comparison", sort=False)
    ]  # fmt: skip
    intro = 'Each "helps" or "hurts" of the preview, against the 95% interval of the gain over ERM.'
    return ["## Was the preview right?", intro, table(pd.DataFrame(rows), folder / "preview_check")]


def write_csvs(comparisons: list[Comparison], results: Path) -> None:
    runs = pd.concat([one.all_runs for one in comparisons], ignore_index=True).infer_objects()
    runs["run"] = [f"{results.absolute() / name}.json" for name in runs.run]
    storage.write(results / "report/runs.csv", csv_text(runs))
    effects = [f"{effect}{end}" for effect in EFFECTS for end in ("", "_low", "_high")]
    identifying = ["dataset", "model", *(key for key in comparisons[0].shared if key not in ("dataset", "model"))]
    rows = [
        one.shared | row | dict(zip(effects, np.ravel([row[effect] for effect in EFFECTS]), strict=True))
        for one in comparisons
        for row in one.attribution
    ]
    frame = pd.DataFrame(rows, columns=[*identifying, "mix", "alpha", "criterion", *effects, "seeds"])
    storage.write(results / "report/attribution.csv", csv_text(frame))


def _draw(position: int, number: int) -> bool:
    comparisons, folder = parallel.shared["comparisons"], parallel.shared["folder"]
    plot = list(figures.FIGURES)[number]
    if figure := plot(comparisons[position]):
        canvas.save(figure, folder / folder_of(comparisons[position]) / plot.__name__)
    return figure is not None


def write(results: Path) -> list[str]:
    """Returns the lines to print."""
    folder = results / "report"
    if not results.is_dir():
        raise Refusal(f"there is no folder {results}; run train.py first")
    with FileLock(results / ".report.lock"):  # of several shards, the last to finish writes the whole report last
        comparisons, damaged = load(results)
        with parallel.in_processes(min(8, parallel.cores()), comparisons=comparisons, folder=folder) as pool:
            drawn = [[pool.submit(_draw, one, plot) for plot in range(len(figures.FIGURES))] for one in range(len(comparisons))]
            write_csvs(comparisons, results)
            sections = [section(comparison, results) for comparison in comparisons]
            parts = ["# What helped, and why", "Effects are in points, with 95% t intervals on differences paired by seed."]
            parts += ["Left out:", bullets(damaged)] * bool(damaged)
            parts += [summary for summary, _ in sections]
            for comparison, (_, details), futures in zip(comparisons, sections, drawn, strict=True):
                parts.append(details)
                for (plot, caption), future in zip(figures.FIGURES.items(), futures, strict=True):
                    if future.result() and plot is not figures.attribution:
                        parts += [f"**{caption}**", f"![{plot.__name__}]({folder_of(comparison)}/{plot.__name__}.png)"]
        parts += [*lisa_tables(comparisons, folder), *shift_series(comparisons, folder), *forecast_check(comparisons, folder)]
        storage.write(folder / "report.md", "\n\n".join(parts) + "\n")
    lines = [f"Left out: {line}" for line in damaged]
    for comparison in comparisons:
        unofficial = " (not the official data)" * (comparison.data["origin"] == "unofficial")
        problems = [
            f"See the report for {len(found)} notes on missing, diverged or constant runs."
            for found in [comparison.problems()]
            if found
        ]
        lines += [comparison.title + unofficial, *(f"  {line}" for line in headline(comparison, results) + problems), ""]
    return [*lines, f"Report: {folder / 'report.md'}"]

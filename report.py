"""Writes report.md with its tables and figures, from the result files alone."""

from __future__ import annotations

import json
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
from markup import bullets, csv_text, markdown, table
from overview import forecast_check, lisa_tables, shift_series
from records import SCORES
from schema import provenance, unseen_classes_note

HASHES = ("fingerprint", "encoder_version")  # in a title only when nothing else tells two comparisons apart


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
        differing = [key for key in setting_names(twins) if any(twin.shared.get(key) != one.shared.get(key) for twin in twins)]
        if len({json.dumps([twin.shared.get(key) for key in differing if key not in HASHES]) for twin in twins}) == len(twins):
            differing = [key for key in differing if key not in HASHES]
        details = [f"{key} {one.shared.get(key)}" for key in differing]
        one.title = ", ".join([one.shared["dataset"], one.shared["model"], *details])
    return comparisons, damaged


def setting_names(comparisons: list[Comparison]) -> list[str]:
    """Results of different releases hold different settings."""
    return list(dict.fromkeys(key for one in comparisons for key in one.shared))


def folder_of(comparison: Comparison) -> str:
    shared = comparison.shared
    return f"{storage.slug(shared['dataset'])}-{shared['model']}-{storage.digest(shared)[:6]}"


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
        *([unseen_classes_note(unseen)] if unseen else []),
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


def write_csvs(comparisons: list[Comparison], results: Path) -> None:
    runs = pd.concat([one.all_runs for one in comparisons], ignore_index=True).infer_objects()
    runs["run"] = [f"{results.absolute() / name}.json" for name in runs.run]
    storage.write(results / "report/runs.csv", csv_text(runs))
    effects = [f"{effect}{end}" for effect in EFFECTS for end in ("", "_low", "_high")]
    identifying = ["dataset", "model", *(key for key in setting_names(comparisons) if key not in ("dataset", "model"))]
    rows = [
        one.shared | row | dict(zip(effects, np.ravel([row[effect] for effect in EFFECTS]), strict=True))
        for one in comparisons
        for row in one.attribution
    ]
    frame = pd.DataFrame(rows, columns=[*identifying, "mix", "alpha", "criterion", *effects, "seeds"])
    storage.write(results / "report/attribution.csv", csv_text(frame))


def _draw(position: int, number: int) -> bool:
    """Is there such a figure? One that was drawn from the same runs by the same code is kept."""
    comparison, source = parallel.shared["comparisons"][position], parallel.shared["sources"][position]
    plot = list(figures.FIGURES)[number]
    path = parallel.shared["folder"] / folder_of(comparison) / plot.__name__
    stamp = path.with_name(f".{path.name}.{source}")
    if all(file.exists() for file in (stamp, path.with_suffix(".png"), path.with_suffix(".pdf"))):
        return True
    for outdated in path.parent.glob(f".{path.name}.*"):
        outdated.unlink()
    if figure := plot(comparison):
        canvas.save(figure, path)
        storage.write(stamp, "")
    return figure is not None


def _sources(comparisons: list[Comparison]) -> list[str]:
    """For each comparison, a hash of all that its figures depend on."""
    code = storage.digest(*(np.fromfile(module, np.uint8) for module in sorted(Path(__file__).parent.glob("*.py"))))
    return [storage.digest(code, one.title, [record["checksum"] for record in one.records.values()]) for one in comparisons]


def write(results: Path) -> list[str]:
    """Returns the lines to print."""
    folder = results / "report"
    if not results.is_dir():
        raise Refusal(f"there is no folder {results}; run train.py first")
    with FileLock(results / ".report.lock"):  # of several shards, the last to finish writes the whole report last
        comparisons, damaged = load(results)
        shared = {"comparisons": comparisons, "sources": _sources(comparisons), "folder": folder}
        with parallel.in_processes(min(8, parallel.cores()), **shared) as pool:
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
        lines += [comparison.title + unofficial, *(f"  {line}" for line in headline(comparison, results))]
        lines += ["  Some runs are missing, diverged or constant; the report names them."] * bool(comparison.problems()) + [""]
    return [*lines, f"Report: {folder / 'report.md'}"]

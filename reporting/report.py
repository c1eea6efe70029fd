"""Writes report.md with its tables and figures, from the result files alone."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from common import files, parallel, results
from common.dataset import provenance, unseen_classes_note
from common.errors import Refusal, few
from common.printing import mean_and_spread
from common.results import SCORES, Record
from reporting import canvas, figures, published
from reporting.comparisons import EFFECTS, Comparison, family, fit_line, share_tables
from reporting.markup import bullets, csv_text, markdown, table
from reporting.overview import forecast_check, lisa_tables, shift_series

HASHES = (
    "fingerprint",
    "encoder_version",
)  # in a title only when nothing else tells two comparisons apart


def load(root: Path) -> tuple[list[Comparison], list[str]]:
    """The comparisons in a folder, and a line for whatever in it cannot be used."""
    groups: dict[str, dict[str, Any]] = {}
    left_out = []
    for path in sorted(root.glob("[!.]*.json")):
        try:
            record = results.read(path)
        except Refusal as error:
            left_out.append(str(error))
            continue
        runs = groups.setdefault(json.dumps(record["comparison"], sort_keys=True), {})
        if runs:
            record["data"] = next(iter(runs.values()))["data"]  # one copy in memory
        runs[record["run"]] = record
    if not groups:
        raise Refusal(". ".join([f"{root} holds no results; run train.py first", *left_out[:1]]))
    shared = [json.loads(key) for key in groups]
    comparisons = []
    for one, runs in zip(shared, groups.values(), strict=True):
        title = _title(one, shared)
        current, outdated = _by_current_code(list(runs.values()), root)
        left_out += [
            f"{title}: {count} runs of an earlier version of the {piece}"
            for piece, count in outdated.items()
        ]
        if current:
            comparisons.append(Comparison(current, root.absolute(), title))
    return comparisons, left_out


def _by_current_code(runs: list[Record], root: Path) -> tuple[list[Record], dict[str, int]]:
    """The runs made by one version of each piece of code, and per piece how many were not."""
    outdated = {}
    for piece in sorted({piece for run in runs for piece in run.get("code", {})}):
        users = [run for run in runs if piece in run["code"]]
        if len({run["code"][piece] for run in users}) < 2:
            continue
        note = results.state_file(root, runs[0]["comparison"], piece)
        if note.exists():
            version = note.read_text()
        else:
            newest = max(users, key=lambda run: (root / f"{run['run']}.json").stat().st_mtime)
            version = newest["code"][piece]
        current = [run for run in runs if run["code"].get(piece, version) == version]
        outdated[piece], runs = len(runs) - len(current), current
    return runs, outdated


def _title(one: dict[str, Any], everyone: list[dict[str, Any]]) -> str:
    twins = [
        other for other in everyone if all(other[key] == one[key] for key in ("dataset", "model"))
    ]
    keys = dict.fromkeys(key for twin in twins for key in twin)
    differing = [key for key in keys if any(twin.get(key) != one.get(key) for twin in twins)]
    readable = [key for key in differing if key not in HASHES]
    if len({json.dumps([twin.get(key) for key in readable]) for twin in twins}) == len(twins):
        differing = readable
    return ", ".join(
        [one["dataset"], one["model"], *(f"{key} {one.get(key)}" for key in differing)]
    )


def setting_names(comparisons: list[Comparison]) -> list[str]:
    """Results of different releases hold different settings."""
    return list(dict.fromkeys(key for one in comparisons for key in one.shared))


def folder_of(comparison: Comparison) -> str:
    shared = comparison.shared
    return f"{files.slug(shared['dataset'])}-{shared['model']}-{files.digest(shared)[:6]}"


def headline(comparison: Comparison, root: Path) -> list[str]:
    lines = [comparison.sentence()]
    if label := comparison.recommended:
        runs = comparison.runs[label]
        gain = (
            f", {comparison.gain(label)} against ERM"
            if "erm" in comparison.runs and label != "erm"
            else ""
        )
        lines.append(
            f"Recommended on validation data: {label} (lr {runs.lr.iloc[0]:g}), "
            f"with {comparison.target_name} {mean_and_spread(runs[comparison.target])}{gain}."
        )
        saved = (
            name
            for name in runs.sort_values("val", ascending=False).run
            if results.weights_file(root, Path(name).stem).exists()
        )
        if name := next(saved, None):
            lines.append(f"Its best saved run, for predict.py: {root / Path(name).name}")
    return lines


def facts(comparison: Comparison) -> list[str]:
    data, shared, test = comparison.data, comparison.shared, comparison.data["scored"]["test"]
    sizes = {
        f"{data['classes'][label]} / {test['domains'][domain]}": size
        for label, domain, size in zip(test["class"], test["domain"], test["sizes"], strict=True)
    }
    if comparison.scoring.worst != "group":
        sizes = dict(
            zip(
                test["domains"], np.bincount(test["domain"], test["sizes"]).astype(int), strict=True
            )
        )
    settings = {
        key: value
        for key, value in shared.items()
        if value is not None and key not in ("dataset", *vars(comparison.scoring))
    }
    split, kind = data["id_score"] or (None, None)
    id_score = {
        "rows": "the mean over rows",
        "train_weighted": "groups weighted as in training",
    }.get(kind or "")
    unseen = data["classes"][max(data["groups"]["train"]["class"]) + 1 :]
    return [
        f"Data: {provenance(data['source'], data['origin'])}; "
        + ", ".join(
            f"{sum(groups['rows']):,} {name} rows" for name, groups in data["groups"].items()
        ),
        comparison.scoring.in_words()
        + (f" id: {id_score}, on the {split} split." if split else ""),
        f"Test {'groups' if comparison.scoring.worst == 'group' else 'domains'} and their rows, "
        f"smallest first: "
        + few(
            (
                f"{name} ({size:,})"
                for name, size in sorted(sizes.items(), key=lambda item: item[1])
            ),
            24,
        ),
        *([unseen_classes_note(unseen)] if unseen else []),
        *(
            f"The {name} scores {100 * score['average']:.1f} (test_average) and "
            f"{100 * score['worst']:.1f} (test_worst)."
            for name, score in (
                data["references"] or {"majority class": {"average": 0.5, "worst": 0.5}}
            ).items()
        ),
        f"Seeds: {few(sorted(set(comparison.all_runs.seed)), 20)}",
        "Settings: " + ", ".join(f"{key} {value}" for key, value in settings.items()),
    ]


def section(comparison: Comparison, root: Path) -> tuple[str, str]:
    """Writes the comparison's tables, and returns its summary and its details."""
    folder = root / "report" / folder_of(comparison)
    top = [f"### {markdown(comparison.title)}", *map(markdown, headline(comparison, root))]
    if comparison.attribution:
        rows = [
            {"method": row["label"], "seeds": row["seeds"]}
            | {effect: str(row[effect]) for effect in EFFECTS}
            for row in comparison.attribution
        ]
        top += [
            f"![Attribution]({folder.name}/attribution.png)",
            table(pd.DataFrame(rows), folder / "attribution"),
        ]

    papers, rows = published.scores_for(comparison), []
    for label in comparison.methods:
        runs = comparison.runs[label]
        row = {"method": label, "lr": f"{runs.lr.iloc[0]:g}", "seeds": runs.val.count()}
        row |= {name: mean_and_spread(runs[name]) for name in SCORES}
        if comparison.scoring.average == "train_weighted":
            row["test mean over rows"] = mean_and_spread(runs.test_rows)
        row |= {
            "gain over ERM": "" if label == "erm" else str(comparison.gain(label)),
            "published": papers.get(label, ""),
        }
        rows.append(
            row
            | {
                "no partner": f"{100 * runs.unpaired.max():.3g}%"
                if runs.unpaired.fillna(0).any()
                else ""
            }
        )
    scores = pd.DataFrame(rows)
    details = [f"## {markdown(comparison.title)}", bullets(facts(comparison))]
    details.append(table(scores.loc[:, (scores != "").any()], folder / "scores"))
    if problems := comparison.problems():
        details += [
            "Runs to know about (a diverged run counts with its best earlier checkpoint, if any):",
            bullets(problems),
        ]

    for name, shares in share_tables(comparison.data, comparison.sampled).items():
        frame = (100 * shares).round(2).reset_index(names=f"% of {name} in")
        if shares.shape[1] <= 12:
            details.append(table(frame, folder / f"sampled_{name}"))
        else:
            files.write(
                folder / f"sampled_{name}.csv",
                csv_text((100 * shares).round(4).T.reset_index(names=name)),
            )
    files.write(folder / "correlations.csv", csv_text(correlations(comparison)))
    return "\n\n".join(top), "\n\n".join(details)


def correlations(comparison: Comparison) -> pd.DataFrame:
    """Per test domain, how the selective-sampling scores go with each measure of distance."""
    tables = comparison.per_domain
    chosen = [
        label
        for label in tables["score"].index
        if family(comparison.methods[label]) == "selective sampling"
    ]
    frame = pd.DataFrame({"domain": comparison.data["scored"]["test"]["domains"]})
    for measure in ("divergence", "distance"):
        x, y = tables[measure].loc[chosen], tables["score"].loc[chosen]
        frame[measure] = [
            (fit_line(x[domain], y[domain]) or [np.nan])[-1] for domain in frame.index
        ]
    return frame


def write_csvs(comparisons: list[Comparison], root: Path) -> None:
    runs = pd.concat([one.all_runs for one in comparisons], ignore_index=True).infer_objects()
    files.write(root / "report/runs.csv", csv_text(runs))
    effects = [f"{effect}{end}" for effect in EFFECTS for end in ("", "_low", "_high")]
    identifying = [
        "dataset",
        "model",
        *(key for key in setting_names(comparisons) if key not in ("dataset", "model")),
    ]
    rows = [
        one.shared
        | row
        | dict(zip(effects, np.ravel([row[effect] for effect in EFFECTS]), strict=True))
        for one in comparisons
        for row in one.attribution
    ]
    frame = pd.DataFrame(
        rows, columns=[*identifying, "mix", "alpha", "loss", "criterion", *effects, "seeds"]
    )
    files.write(root / "report/attribution.csv", csv_text(frame))


def _draw(position: int, number: int) -> bool:
    """Is there such a figure? One that was drawn from the same runs by the same code is kept."""
    comparison, source = (
        parallel.shared["comparisons"][position],
        parallel.shared["sources"][position],
    )
    plot = list(figures.FIGURES)[number]
    path = parallel.shared["folder"] / folder_of(comparison) / plot.__name__
    stamp = path.with_name(f".{path.name}.{source}")
    if all(file.exists() for file in (stamp, path.with_suffix(".png"), path.with_suffix(".pdf"))):
        return True
    for outdated in path.parent.glob(f".{path.name}.*"):
        outdated.unlink()
    if figure := plot(comparison):
        canvas.save(figure, path)
        files.write(stamp, "")
    return figure is not None


def _sources(comparisons: list[Comparison]) -> list[str]:
    """For each comparison, a hash of all that its figures depend on."""
    code = files.digest(
        *(np.fromfile(module, np.uint8) for module in sorted(Path(__file__).parent.glob("*.py")))
    )
    return [
        files.digest(code, one.title, [record["checksum"] for record in one.records.values()])
        for one in comparisons
    ]


def write(root: Path) -> list[str]:
    """Returns the lines to print."""
    folder = root / "report"
    if not root.is_dir():
        raise Refusal(f"there is no folder {root}; run train.py first")
    with FileLock(
        root / ".report.lock"
    ):  # of several shards, the last to finish writes the whole report last
        comparisons, damaged = load(root)
        shared = {"comparisons": comparisons, "sources": _sources(comparisons), "folder": folder}
        with parallel.in_processes(min(8, parallel.cores()), **shared) as pool:
            drawn = [
                [pool.submit(_draw, one, plot) for plot in range(len(figures.FIGURES))]
                for one in range(len(comparisons))
            ]
            write_csvs(comparisons, root)
            sections = [section(comparison, root) for comparison in comparisons]
            parts = [
                "# What helped, and why",
                "Effects are in points, with 95% t intervals on differences paired by seed.",
            ]
            parts += ["Left out:", bullets(damaged)] * bool(damaged)
            parts += [summary for summary, _ in sections]
            for comparison, (_, details), futures in zip(comparisons, sections, drawn, strict=True):
                parts.append(details)
                for (plot, caption), future in zip(figures.FIGURES.items(), futures, strict=True):
                    if future.result() and plot is not figures.attribution:
                        parts += [
                            f"**{caption}**",
                            f"![{plot.__name__}]({folder_of(comparison)}/{plot.__name__}.png)",
                        ]
        parts += [
            *lisa_tables(comparisons, folder),
            *shift_series(comparisons, folder),
            *forecast_check(comparisons, folder),
        ]
        files.write(folder / "report.md", "\n\n".join(parts) + "\n")
    lines = [f"Left out: {line}" for line in damaged]
    for comparison in comparisons:
        unofficial = " (not the official data)" * (comparison.data["origin"] == "unofficial")
        lines += [
            comparison.title + unofficial,
            *(f"  {line}" for line in headline(comparison, root)),
        ]
        lines += ["  Some runs are missing, diverged or constant; the report names them."] * bool(
            comparison.problems()
        ) + [""]
    return [*lines, f"Report: {folder / 'report.md'}"]

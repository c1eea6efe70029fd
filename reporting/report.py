"""Writes the report, with its tables and figures, from the result files alone."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock

from common import files, parallel
from common.errors import Refusal
from common.options import MethodGrid
from reporting import answer, canvas, details, figures, loading, overview, page, wording
from reporting.comparisons import EFFECTS, TUNED_EFFECTS, Comparison
from reporting.markup import bullets, csv_text, markdown, markdown_table, table
from reporting.page import Section
from reporting.recommendation import Question

Drawn = dict[str, Future[bool]]  # by figure: is there one?


def write(root: Path, datasets: Sequence[str] = (), wanted: MethodGrid | None = None) -> list[str]:
    """Returns the lines to print."""
    if not root.is_dir():
        raise Refusal(f"there is no folder {root}; run train.py first")
    folder = root / "report"
    with FileLock(root / ".report.lock"):  # of several shards, the last to finish writes last
        questions, left_out = loading.load(root, datasets, wanted)
        printed = [f"Left out: {line}" for line in left_out]
        printed += [line for question in questions for line in _summary(question)]
        shared = {"questions": questions, "stamps": _stamps(questions)}
        with parallel.in_processes(min(8, parallel.cores()), **shared) as pool:
            drawn = [
                {name: pool.submit(_draw, place, name) for name in figures.wanted_for(question)}
                for place, question in enumerate(questions)
            ]
            comparisons = [fold for question in questions for fold in question.folds]
            _write_runs(questions, comparisons, folder)
            _write_attribution(comparisons, folder)
            _write_held_out(questions, folder)
            tables = [details.section(one) for one in comparisons]
            spanning = overview.sections(comparisons, folder)
            sections = [
                _glance(questions),
                *map(_answer, questions, drawn),
                Section("Left out", [bullets(left_out)] if left_out else [], folded=False),
                *map(_attribution, questions, drawn),
                *tables,
                *map(_diagnostics, questions, drawn),
                *spanning,
            ]
        page.write(folder, "What helped, and why", sections)
    return [*printed, f"Report: {folder / 'report.html'} (and report.md)"]


def _summary(question: Question) -> list[str]:
    lines = [
        *answer.verdict(question),
        answer.attribution_sentence(question),
        *answer.how_to_use(question),
    ]
    if any(fold.problems() for fold in question.folds):
        lines.append("Some runs are missing, diverged or constant; the report names them.")
    unofficial = " (not the official data)" if question.first.data["origin"] == "unofficial" else ""
    indented = [f"  {line}" for line in [*lines, _interval_note(question)]]
    return [question.title + unofficial, *indented, ""]


def _interval_note(question: Question) -> str:
    if all(fold.sets for fold in question.folds):
        return (
            "Brackets are 95% intervals over seeds and rows. Methods are chosen on validation data."
        )
    return (
        "Brackets are 95% intervals over seeds only, as these results lack the outcomes of single "
        "rows: they are narrower than they should be."
    )


def _glance(questions: list[Question]) -> Section:
    rows = []
    for question in questions:
        if choice := question.recommended:
            gain = "" if choice == answer.ERM else str(question.gain(choice))
            use = answer.name_of(question, choice)
            rows.append({"data": question.title, "use": use, "gain over ERM, in points": gain})
    parts = [markdown_table(pd.DataFrame(rows))] if len(rows) > 1 else []
    return Section("At a glance", parts, folded=False)


def _image(question: Question, drawn: Drawn, name: str) -> list[str]:
    exists = name in drawn and drawn[name].result()
    return [f"![{name}]({question.first.folder.name}/{name}.png)"] if exists else []


def _answer(question: Question, drawn: Drawn) -> Section:
    heading, *sentences = answer.verdict(question)
    parts = [
        f"**{markdown(heading)}**",
        markdown(" ".join(sentences)),
        *_image(question, drawn, "answer"),
    ]
    groups = answer.by_group(question)
    parts.append(markdown_table(groups[: answer.MOST_GROUPS_SHOWN]))
    if len(groups) > answer.MOST_GROUPS_SHOWN:
        parts.append(f"These are ERM's worst {answer.MOST_GROUPS_SHOWN} of {len(groups):,}.")
    notes = [_interval_note(question), *answer.how_to_use(question)]
    if len(question.folds) > 1:
        scores = answer.as_text(answer.held_out(question))
        path, names = question.first.folder / "held_out", wording.readable(question.methods)
        parts += [
            "Each domain held out in turn, in %:",
            table(scores, path, names, best=scores.columns[1:]),
        ]
    else:
        notes += details.too_small(question.first, ["test"])
    return Section(markdown(question.title), [*parts, bullets(notes)], folded=False)


def _attribution(question: Question, drawn: Drawn) -> Section:
    effects = EFFECTS + TUNED_EFFECTS if answer.has_thresholds(question) else EFFECTS
    rows = [
        {"method": row["label"], "seeds": row["seeds"]} | {name: str(row[name]) for name in effects}
        for row in question.attribution
    ]
    parts = [
        markdown(answer.attribution_sentence(question)),
        *_image(question, drawn, "attribution"),
    ]
    if rows:
        path = question.first.folder / "attribution"
        parts.append(table(pd.DataFrame(rows), path, wording.readable(question.methods)))
    return Section(f"Resampling or mixing? {markdown(question.title)}", parts)


def _diagnostics(question: Question, drawn: Drawn) -> Section:
    parts = []
    for name, (_, caption) in figures.FIGURES.items():
        if caption and (image := _image(question, drawn, name)):
            parts += [f"{caption}:", *image]
    return Section(f"The papers' diagnostics: {markdown(question.title)}", parts)


def _write_runs(questions: list[Question], comparisons: list[Comparison], folder: Path) -> None:
    runs = pd.concat([one.all_runs for one in comparisons], ignore_index=True).infer_objects()
    files.write(folder / "runs.csv", csv_text(runs))
    chosen = [
        answer.recommended_run(fold, question.recommended)
        for question in questions
        for fold in question.folds
        if question.recommended
    ]
    files.write(folder / "recommended.csv", csv_text(pd.DataFrame(chosen, columns=runs.columns)))


def _write_attribution(comparisons: list[Comparison], folder: Path) -> None:
    ends = {"": "mean", "_low": "low", "_high": "high"}
    effects = {
        name + end: (name, part) for name in EFFECTS + TUNED_EFFECTS for end, part in ends.items()
    }
    rows = [
        one.shared
        | row
        | {column: getattr(row[name], part) for column, (name, part) in effects.items()}
        | {"intervals": "seeds and rows" if one.sets else "seeds only"}
        for one in comparisons
        for row in one.attribution
    ]
    settings = [key for one in comparisons for key in one.shared]
    identifying = dict.fromkeys(["dataset", "model", *settings])
    columns = [*identifying, "mix", "alpha", "loss", "criterion", *effects, "seeds", "intervals"]
    files.write(folder / "attribution.csv", csv_text(pd.DataFrame(rows, columns=columns)))


def _write_held_out(questions: list[Question], folder: Path) -> None:
    held_out = []
    for question in (one for one in questions if "folds" in one.first.shared):
        scores = answer.held_out(question).set_index("method").map(pd.Series.mean).reset_index()
        is_chosen = scores.method == (question.recommended and question.recommended.name)
        held_out.append(scores.assign(recommended=is_chosen, question=question.title))
    if held_out:
        files.write(folder / "held_out.csv", csv_text(pd.concat(held_out)))
    else:
        (folder / "held_out.csv").unlink(missing_ok=True)


def _stamps(questions: list[Question]) -> list[str]:
    """For each question, a hash of all that its figures depend on."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    code = files.digest(*(np.fromfile(source, np.uint8) for source in sources))

    def contents(fold: Comparison) -> tuple[bool, list[str]]:
        return bool(fold.sets), [run["checksum"] for run in fold.records.values()]

    return [files.digest(code, one.title, [*map(contents, one.folds)]) for one in questions]


def _draw(place: int, name: str) -> bool:
    """Is there such a figure? One that was drawn from the same runs by the same code is kept."""
    question = parallel.shared["questions"][place]
    path = question.first.folder / name
    stamp = path.with_name(f".{name}.{parallel.shared['stamps'][place]}")
    if all(file.exists() for file in (stamp, path.with_suffix(".png"), path.with_suffix(".pdf"))):
        return True
    for outdated in path.parent.glob(f".{name}.*"):
        outdated.unlink()
    figure = figures.FIGURES[name].plot(question)
    if figure:
        canvas.save(figure, path)
        files.write(stamp, "")
    return figure is not None

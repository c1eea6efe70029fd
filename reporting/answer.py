"""The top of the report: what to use, what it gains, and why."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from safetensors import safe_open

from common import files, results
from common.metrics import names_and_sizes
from common.printing import mean_and_spread
from reporting import wording
from reporting.comparisons import Comparison
from reporting.recommendation import ERM, Candidate, Question

THRESHOLD = Candidate("erm", tuned=True)
MOST_GROUPS_SHOWN = 16


def name_of(question: Question, candidate: Candidate) -> str:
    return wording.name(question.methods[candidate.label], candidate.tuned)


def verdict(question: Question) -> list[str]:
    """What to use, as a heading, and then the sentences that back it."""
    choice = question.recommended
    if not choice:
        return ["No recommendation.", "Every run diverged or saw test data."]
    target, score = question.target, 100 * question.score(choice)
    lines = [f"Recommended: {name_of(question, choice)}."]
    if choice == ERM or ERM not in question.candidates:
        lines.append(f"Its test {target} is {score:.1f}%.")
    else:
        gain = question.gain(choice)
        lines.append(
            f"It changes test {target} from ERM's {score - 100 * gain.mean:.1f}% to {score:.1f}%, "
            f"by {gain} points."
        )
        lines += _price(question, choice)
    return [*lines, *_why(question, choice)]


def _price(question: Question, choice: Candidate) -> list[str]:
    """A better worst group is often paid for by the others."""
    means, scoring = question.first.means, question.first.scoring
    if scoring.target != "worst" or len(question.folds) > 1:
        return []
    before = 100 * means.test_average["erm"]
    after = 100 * means.loc[choice.label, "test_average_tuned" if choice.tuned else "test_average"]
    return [f"The {scoring.average_name} goes from {before:.1f}% to {after:.1f}%."]


def _why(question: Question, choice: Candidate) -> list[str]:
    rival = question.highest
    if ERM not in question.candidates:
        return ["Train erm too, to see what it gains."]
    if len(question.candidates) == 1 or not rival:
        return ["No other method was trained."]
    if choice == ERM and rival == ERM:
        return ["The validation data cannot tell that any other method helps: none scored higher."]
    if choice == ERM:
        lead = question.gain(rival, ERM, "val")
        return [
            "The validation data cannot tell any other method from ERM. The highest there, "
            f"{name_of(question, rival)}, leads it by {lead} points."
        ]
    lines = [*_threshold_part(question, choice), *_sampling_part(question, choice)]
    if rival != choice:
        lines.append(
            f"{name_of(question, rival)} scored higher on validation data, but that data cannot "
            "tell it from this simpler choice."
        )
    return lines


def has_thresholds(question: Question) -> bool:
    scoring = question.first.scoring
    return scoring.metric == "accuracy" and not np.isnan(question.score(THRESHOLD))


def _threshold_part(question: Question, choice: Candidate) -> list[str]:
    if not has_thresholds(question):
        return []
    if choice == THRESHOLD or choice.label == "threshold":
        return ["The model is ERM's own: all of that comes from moving its decision threshold."]
    alone = question.gain(THRESHOLD)
    beyond = question.gain(Candidate(choice.label, True), THRESHOLD)
    reading = {
        "helps": "so it learns a better model",
        "hurts": "so the model that it learns is worse",
        "inconclusive": "so the test rows do not show that it learns a better model",
    }[beyond.verdict]
    return [
        f"A tuned threshold alone gives ERM {alone}. With both thresholds tuned the difference is "
        f"{beyond}, {reading}."
    ]


def _sampling_part(question: Question, choice: Candidate) -> list[str]:
    method = question.methods[choice.label]
    for row in question.attribution:
        if row["label"] == choice.label and not np.isnan(row["mixing"].mean):
            return [
                f"Its pairs alone, unmixed, give {row['resampling']}, and mixing them adds "
                f"{row['mixing']}."
            ]
    if method.adjust:
        return ["It mixes nothing: it only takes the training data's class shares out of the loss."]
    if not method.mix and not method.correction and method.objective == "cross_entropy":
        return ["It mixes nothing: it only changes how often each group is drawn in training."]
    return []


def attribution_sentence(question: Question) -> str:
    row = question.best_mixing
    if not row:
        return (
            "No attribution yet: it needs erm, selective_sampling and selective_mixup on one "
            "criterion and seed."
        )
    sentence = (
        f"{name_of(question, Candidate(row['label']))}, the best mixing on validation data, "
        f"changes test {question.target} by {row['total']} points: resampling "
        f"accounts for {row['resampling']} and mixing for {row['mixing']}."
    )
    if has_thresholds(question):
        baseline = Candidate(row["baseline"])
        alone = question.gain(baseline._replace(tuned=True), baseline)
        sentence += (
            f" A tuned threshold alone gives {alone}; with every threshold tuned, "
            f"{row['total_tuned']} is left."
        )
    return sentence


def by_group(question: Question) -> pd.DataFrame:
    """ERM's and the recommended method's test score in each group or domain, ERM's worst first."""
    wanted = dict.fromkeys([ERM, question.recommended])
    shown = [one for one in wanted if one and one in question.candidates]
    frames = []
    for fold in question.folds:
        layout, scoring = fold.data["scored"]["test"], fold.scoring
        key = "per_group" if scoring.worst == "group" else "per_domain"
        heading = scoring.worst_name.split()[-1]
        sets = names_and_sizes(layout, fold.data["classes"], scoring)
        frame = pd.DataFrame(sets, columns=[heading, "test rows"])
        for one in shown:
            kind = "tuned" if one.tuned else "chosen"
            scored = [run[kind] for run in fold.of(one.label) if (run[kind] or {}).get("test")]
            scores = [at["test"][key] for at in scored]
            frame[name_of(question, one)] = 100 * np.array(scores, float).mean(axis=0)
        frames.append(frame.drop(index=layout.get("too_small", [])))
    frame = pd.concat(frames)
    return frame.sort_values(frame.columns[2], kind="stable").round(1) if shown else frame


def held_out(question: Question) -> pd.DataFrame:
    """Methods by held-out domain, with the mean and the worst over the domains."""
    listed = [Candidate(label) for label in question.methods]
    listed += [one for one in [question.recommended] if one and one.tuned]
    rows = []
    for one in listed:
        scores = [fold.sample("test", *one)[0] for fold in question.folds]
        mean = pd.concat(scores, axis=1).dropna().mean(axis=1)
        rows.append([one.name, *scores, mean, min(scores, key=pd.Series.mean)])
    domains = [fold.shared["test_domains"] for fold in question.folds]
    reserved = "question", "method", "mean", "worst", "recommended"
    headings = [f"domain {name}" if name in reserved else name for name in domains]
    return pd.DataFrame(rows, columns=["method", *headings, "mean", "worst"], dtype=object)


def as_text(scores: pd.DataFrame) -> pd.DataFrame:
    return scores.map(lambda cell: cell if isinstance(cell, str) else mean_and_spread(cell))


def recommended_run(comparison: Comparison, choice: Candidate) -> dict[str, Any]:
    """A row of runs.csv: the choice's best run on validation data, of those that kept their model.

    A tuned run's row has its tuned scores, and names a model file that holds its offsets.
    """
    runs = comparison.runs[choice.label].reset_index()
    saved = [results.weights_file(comparison.root, Path(run).stem).exists() for run in runs.run]
    score = "val_tuned" if choice.tuned else "val"
    ranked = runs.assign(saved=saved).sort_values(["saved", score], ascending=False)
    row = ranked.iloc[0].to_dict()
    if choice.tuned:
        record = comparison.records[Path(row["run"]).stem]
        test = record["tuned"]["test"]
        row |= results.scores(record, record["tuned"])
        row |= {
            "label": choice.name,
            "saw": "validation labels",
            "test_rows": test["rows"],
            "constant": test["constant"],
        }
        if row["saved"]:
            row["run"] = str(_tuned_model(comparison.root, record))
    return row


def _tuned_model(root: Path, record: results.Record) -> Path:
    path = results.weights_file(root, f"{record['run']}-tuned")
    source = results.weights_file(root, record["run"])
    if not path.exists() or path.stat().st_mtime < source.stat().st_mtime:
        with safe_open(source, "numpy") as file:
            metadata = file.metadata()
        tensors = safetensors.numpy.load_file(source)
        for name in tensors.keys() & {"bias", "check", "calibration.logits"}:  # each (classes, ...)
            moved = tensors[name] + np.array(record["tuned"]["offsets"])[:, None]
            tensors[name] = moved.astype(tensors[name].dtype)
        files.write(path, safetensors.numpy.save(tensors, metadata))
    return path


def how_to_use(question: Question) -> list[str]:
    choice = question.recommended
    if not choice:
        return []
    lines = [f"To train it: {wording.flags(question.methods[choice.label])}"]
    run = recommended_run(question.first, choice)
    if run["saved"] and len(question.folds) == 1:
        lines.append(f"Its best saved run, for predict.py: {os.path.relpath(run['run'])}")
    return lines

"""From flags to the list of methods: named sets, the grid over values, and what cannot run."""

from __future__ import annotations

import itertools
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from cli import Refusal
from methods import CRITERIA, METHODS, Array, Method, Sampler, method
from metrics import Scorer
from schema import TEST, TRAIN, VAL, Dataset, random_split

EIGHT = [name for name in CRITERIA if name != "any"]
STUDY = [
    method("erm"),
    method("mixup"),
    *(method("resampling", resample=by) for by in ("class", "domain", "group")),
    *(method(name, criterion=criterion) for name in ("selective_sampling", "selective_mixup") for criterion in EIGHT),
    method("lisa"),
    method("mixup", resample="class"),
    method("selective_mixup", resample="class", criterion="same_class"),
    method("selective_sampling", resample="class", criterion="any"),
    method("mixup", resample="group"),
    method("selective_mixup", resample="group", criterion="same_class_same_domain"),
    method("lisa", resample="group"),
    method("resampling", resample="test"),
]
FORECASTING = [method("resampling", resample="recent"), method("recent_prior")]
EXTRAS = [
    *(method("logit_adjustment", adjust=by) for by in ("class", "group")),
    *(method(name) for name in ("subsampling", "dfr", "label_shift")),
    *FORECASTING,
]
BASELINES = [method(name) for name in ("group_dro", "irm", "coral", "mmd", "dann", "fish", "domain_mix")]
METHOD_SETS = {"all": STUDY + EXTRAS, "study": STUDY, "baselines": BASELINES}
SMALLEST_SUBSAMPLE = 10  # below this group size `all` leaves subsampling out


def expand(args: Namespace, dataset: Dataset, defaults: dict[str, Any]) -> list[Method]:
    """Every method that the flags name, once. A flag multiplies only the methods that it applies to."""
    criteria = [one for name in args.criterion or [] for one in (EIGHT if name == "all" else [name])]
    if args.resample and all(name in ("all", "study") for name in args.method):
        raise Refusal("the study's grid fixes how each row resamples; name methods with --method to use --resample")
    rows = []
    for name in args.method:
        for row in METHOD_SETS.get(name) or [METHODS[name]]:
            fixed = name in ("all", "study")
            if fixed and (not _belongs(row, dataset) or criteria and _on_other_criterion(row, criteria)):
                continue
            values: dict[str, Any] = {}
            if row.selective and not fixed:
                values["criterion"] = criteria or [defaults.get("criterion", _default_criterion(dataset))]
            if row.adjust and args.adjust and not fixed:
                values["adjust"] = args.adjust
            plain_erm = row.name == "erm" and "resampling" in args.method
            if args.resample and not (fixed or plain_erm or row.subsample):
                values["resample"] = [None if by == "none" else by for by in args.resample]
            if row.mix:
                values |= {"mix": args.mix or [defaults.get("mix", row.mix)], "alpha": args.alpha or [row.alpha]}
            if row.p_sel is not None:
                values["p_sel"] = args.p_sel or [defaults.get("p_sel", row.p_sel)]
            if row.penalty is not None:
                values["penalty"] = args.penalty or [float(defaults.get("penalties", {}).get(row.name, row.penalty))]
            rows += [replace(row, **dict(zip(values, each, strict=True))) for each in itertools.product(*values.values())]
    balanced_erm = ("erm", "resampling")
    named = (replace(row, name=balanced_erm[bool(row.resample)]) if row.name in balanced_erm else row for row in rows)
    return list(dict.fromkeys(named))


def _default_criterion(dataset: Dataset) -> str:
    return "diff_class" if dataset.held_out(TEST) or len(dataset.domains) == 1 else "diff_class_same_domain"


def _on_other_criterion(row: Method, criteria: list[str]) -> bool:
    return row.selective and not row.resample and row.criterion not in criteria


def _belongs(row: Method, dataset: Dataset) -> bool:
    if row in FORECASTING:
        return dataset.tests_the_future
    return not row.subsample or dataset.index.sizes.min() >= SMALLEST_SUBSAMPLE


def obstacle(row: Method, dataset: Dataset) -> str | None:
    """Why a method cannot run on this data, if it cannot."""
    if "recent" in (row.resample, row.correction) and not dataset.ordered:
        return "it needs two or more training domains that are periods (numbers or ISO dates)"
    if row.resample == "test" and not dataset.class_shares(TEST).any():
        return "no test row has a class seen in training"
    if row.correction == "refit" and not _can_refit(dataset):
        return "the validation split is too small to fit on one half and score on the other"
    if row.batch_domains and len(dataset.index.domain_sizes) < 2:
        return "it compares domains, and training has only one"
    if (drawn := sampler(row, dataset)).unpaired_share > 1 - 1e-9:
        return f"no training example has a {' or '.join(drawn.criteria)} partner"
    return None


def sampler(row: Method, dataset: Dataset) -> Sampler:
    if row.resample == "recent":
        return Sampler(dataset.index, row, recent_shares(dataset))
    return Sampler(dataset.index, row, dataset.class_shares(TEST) if row.resample == "test" else None)


def refit_half(dataset: Dataset) -> Array:
    """The validation rows that a refit may use: half of each group. The others choose."""
    rows = dataset.rows(VAL)
    return random_split(dataset.y[rows] * len(dataset.domains) + dataset.domain[rows], {VAL: 0.5}, 0) == TRAIN


def _can_refit(dataset: Dataset) -> bool:
    half = refit_half(dataset)
    fitted = dataset.y[dataset.rows(VAL)][half]
    try:
        Scorer(dataset, VAL, ~half)
    except Refusal:
        return False
    return len(set(fitted[fitted < dataset.trained_classes])) > 1


def recent_shares(dataset: Dataset) -> Array:
    """The class shares expected after the last training period: its shares, moved on along their recent trend.

    The forecast shrinks back to the pooled shares as far as chance alone explains the drift.
    """
    index = dataset.index
    pooled = index.class_sizes / index.rows
    # Ten stretches at most, so that daily periods have enough rows to show their shares.
    periods = len(index.domain_sizes)
    stretch = np.arange(periods) if periods <= 20 else (np.cumsum(index.domain_sizes) - 1) * 10 // index.rows
    counts = np.zeros((stretch.max() + 1, len(pooled)))
    np.add.at(counts, (stretch[index.group_domain], index.group_class), index.sizes)
    counts = counts[counts.any(axis=1)]
    prior = 20 * len(pooled) * pooled  # 20 rows a class steady the shares of rare classes
    log_shares = np.log((counts + prior) / (counts + prior).sum(axis=1, keepdims=True))[-4:]
    trend = (log_shares[-1] - log_shares[0]) / max(len(log_shares) - 1, 1)
    expected = counts.sum(axis=1, keepdims=True) * pooled
    chi_square, freedom = ((counts - expected) ** 2 / expected).sum(), (len(counts) - 1) * (len(pooled) - 1)
    trust = max(0.0, 1 - (freedom + 3 * (2 * freedom) ** 0.5) / max(chi_square, 1e-9))
    forecast = np.exp(trust * (log_shares[-1] + trend) + (1 - trust) * np.log(pooled))
    return forecast / forecast.sum()


def label(row: Method) -> str:
    """A method as tables and figures name it. Values at the table's defaults are left out."""
    default, words = METHODS[row.name], [row.name]
    if row.selective:
        words.append(str(row.criterion))
    if row.name == "resampling" or row.adjust:
        words.append(f"by {row.adjust or row.resample}")
    if row.name != "resampling" and row.resample != default.resample:
        words.append(f"+ resample {row.resample or 'none'}")
    fields = [field for field in ("mix", "alpha", "p_sel", "penalty") if getattr(row, field) != getattr(default, field)]
    words += [str(row.mix) if field == "mix" else f"{field}={getattr(row, field):g}" for field in fields]
    marks = {"refit": "[fits validation]", "em": "[sees test inputs]"}
    return " ".join(filter(None, [*words, marks.get(row.correction or ""), "[oracle]" * (row.resample == "test")]))

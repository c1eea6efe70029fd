"""From a MethodGrid to a list of methods, and which of them a dataset cannot run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from common.dataset import Dataset
from common.errors import Refusal
from common.forecast import recent_shares
from common.options import MethodGrid
from common.splits import TEST, VAL
from methods import (
    FORECASTING,
    METHOD_SETS,
    METHODS,
    STUDY_CRITERIA,
    Array,
    GroupIndex,
    Method,
    Sampler,
)

FIXED_SETS = ("all", "study")  # their rows keep their own criterion and resampling
SMALLEST_SUBSAMPLE = 10  # below this group size `all` leaves subsampling out
FOLDS = 3
LOSS_FIELDS = ("objective", "penalty", "adjust", "batch_domains", "aligns_features")


def expand(grid: MethodGrid, dataset: Dataset, usual_mix: str | None = None) -> list[Method]:
    """Every method that the grid names, once."""
    if grid.resample and all(name in FIXED_SETS for name in grid.method):
        raise Refusal(
            "the study's grid fixes how each row resamples; name methods with --method to use "
            "--resample"
        )
    found = []
    for name in grid.method:
        fixed = name in FIXED_SETS
        named = _fixed_set(name, grid, dataset) if fixed else _named(name, grid, dataset)
        for method in named:
            for crossed in _with_losses(method, grid.loss):
                found += _with_values(crossed, grid, dataset, usual_mix, fixed)
    return list(dict.fromkeys(map(canonical, found)))


def _criteria(grid: MethodGrid) -> list[str]:
    return [one for name in grid.criterion for one in (STUDY_CRITERIA if name == "all" else [name])]


def _product(method: Method, values: dict[str, Sequence[Any]]) -> list[Method]:
    combinations = itertools.product(*values.values())
    return [replace(method, **dict(zip(values, each, strict=True))) for each in combinations]


def _fixed_set(name: str, grid: MethodGrid, dataset: Dataset) -> Iterator[Method]:
    """--criterion replaces the study's eight criteria."""
    for method in METHOD_SETS[name]:
        if method in FORECASTING and not dataset.tests_the_future:
            continue
        if method.correction == "offsets" and dataset.scoring.metric == "auroc":
            continue
        if method.subsample and dataset.index.sizes.min() < SMALLEST_SUBSAMPLE:
            continue
        if method.selective and not method.resample and grid.criterion:
            yield from _product(method, {"criterion": _criteria(grid)})
        else:
            yield method


def _named(name: str, grid: MethodGrid, dataset: Dataset) -> Iterator[Method]:
    across_domains = dataset.held_out(TEST) or len(dataset.index.domain_sizes) == 1
    usual = "diff_class" if across_domains else "diff_class_same_domain"
    for method in METHOD_SETS.get(name) or [METHODS[name]]:
        values: dict[str, Sequence[Any]] = {}
        if method.selective:
            values["criterion"] = _criteria(grid) or [dataset.defaults.methods.criterion or usual]
        stays_erm = method.name == "erm" and "resampling" in grid.method
        if grid.resample and not (stays_erm or method.subsample):
            values["resample"] = [None if by == "none" else by for by in grid.resample]
        yield from _product(method, values)


def _with_losses(method: Method, losses: Sequence[str]) -> list[Method]:
    if not losses or method.objective != "cross_entropy":
        return [method]
    owners = [METHODS.get(name, METHODS["erm"]) for name in losses]
    return [replace(method, **{key: getattr(one, key) for key in LOSS_FIELDS}) for one in owners]


def _with_values(
    method: Method, grid: MethodGrid, dataset: Dataset, usual_mix: str | None, fixed: bool
) -> list[Method]:
    defaults = dataset.defaults.methods
    values: dict[str, Sequence[Any]] = {}
    if method.adjust and grid.adjust and not fixed:
        values["adjust"] = grid.adjust
    if method.mix:
        values["mix"] = grid.mix or [usual_mix or method.mix]
        values["alpha"] = grid.alpha or [method.alpha]
    if method.p_sel is not None:
        values["p_sel"] = grid.p_sel or [method.p_sel if defaults.p_sel is None else defaults.p_sel]
    if method.penalty is not None:
        usual_penalty = defaults.penalties.get(method.objective, method.penalty)
        values["penalty"] = grid.penalty or [float(usual_penalty)]
    return _product(method, values)


def canonical(method: Method) -> Method:
    """One name for one way to train: resampled ERM is `resampling`, and ERM with a loss is that."""
    if method.name not in ("erm", "resampling"):
        return method
    if method.objective != "cross_entropy":
        return replace(method, name=method.objective)
    return replace(method, name="resampling" if method.resample else "erm")


def sampler(method: Method, dataset: Dataset, index: GroupIndex | None = None) -> Sampler:
    """Pass an `index` that can read the inputs if the method's pairing function may need them."""
    aim = None
    if method.resample == "recent":
        aim = recent_shares(dataset)
    elif method.resample == "test":
        aim = dataset.class_shares(TEST)
    return Sampler(index or dataset.index, method, aim)


def obstacle(method: Method, dataset: Dataset, index: GroupIndex | None = None) -> str | None:
    """Why a method cannot run on this data, if it cannot."""
    if "recent" in (method.resample, method.correction) and not dataset.ordered:
        return "it needs two or more training domains that are periods (numbers or dates)"
    if method.resample == "test" and not dataset.class_shares(TEST).any():
        return "no test row has a class seen in training"
    if method.correction == "refit" and not _can_refit(dataset):
        return "the validation split is too small to fit on some of it and score on the rest"
    if method.correction == "offsets" and dataset.scoring.metric == "auroc":
        return "no threshold changes an AUROC"
    if dataset.training_domains_unknown and _needs_domains(method):
        return "it needs the domains of the training rows, and they have none"
    if method.batch_domains and len(dataset.index.domain_sizes) < 2:
        return "it compares domains, and training has only one"
    drawn = sampler(method, dataset, index)
    try:
        unpaired = drawn.unpaired_share
    except ValueError as error:
        return f"its pairing function failed: {error}"
    if unpaired > 1 - 1e-9:
        return f"no training example has a {' or '.join(drawn.criteria)} partner"
    return None


def validation_folds(dataset: Dataset) -> Array:
    """A fold for each validation row, so that what is fitted on them is scored on the others."""
    rows = dataset.rows(VAL)
    units = np.arange(rows.stop - rows.start) if dataset.units is None else dataset.units[rows]
    _, first, member = np.unique(units, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(0).permutation(len(first))
    by_group = shuffled[np.argsort(dataset.cells[rows][first][shuffled], kind="stable")]
    return (np.argsort(by_group) % FOLDS)[member]


def _can_refit(dataset: Dataset) -> bool:
    labels, folds = dataset.y[dataset.rows(VAL)], validation_folds(dataset)
    learnable = labels < dataset.trained_classes
    return all(len(set(labels[learnable & (folds != fold)])) > 1 for fold in range(FOLDS))


def _needs_domains(method: Method) -> bool:
    by_name = "domain" in f"{method.criterion}{method.otherwise}"
    balances = method.resample in ("domain", "group") or method.subsample
    return by_name or balances or method.adjust == "group"

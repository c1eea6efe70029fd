"""Whether a method should help, judged only by what it samples: is that nearer the target than the data is?"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from grid import recent_shares
from methods import Array, Sampler
from schema import VAL, Dataset

NEGLIGIBLE = 0.02  # nats


class Target(NamedTuple):
    name: str
    classes: Array
    groups: Array | None = None  # given when the metric weighs groups


class Forecast(NamedTuple):
    class_change: float  # in KL(target || sampled), against the training data's
    change: float  # the same over groups, if the target has them
    verdict: str | None  # None where sampling is not what the method does


def divergence(target: Array, shares: Array) -> Array:
    """KL(target || shares) along the last axis. A share of zero counts as one in a million."""
    return (target * np.log(np.maximum(target, 1e-300) / np.maximum(shares, 1e-6))).sum(axis=-1)


def validation_target(dataset: Dataset) -> Target:
    return Target("the validation class shares", dataset.class_shares(VAL))


def recent_target(dataset: Dataset) -> Target:
    return Target("the class shares forecast from the latest training periods", recent_shares(dataset))


def metric_target(dataset: Dataset) -> Target:
    """The best guess at what the metric will weigh that needs no test label."""
    index = dataset.index
    if dataset.scoring.worst == "group" and dataset.scoring.target == "worst":
        groups = np.full(len(index.sizes), 1 / len(index.sizes))
        return Target("equal groups, as a worst-group metric weighs them", np.bincount(index.group_class, groups), groups)
    return recent_target(dataset) if dataset.tests_the_future and not dataset.held_out(VAL) else validation_target(dataset)


def forecast(sampler: Sampler, dataset: Dataset, target: Target | None = None) -> Forecast:
    target, index, row = target or metric_target(dataset), dataset.index, sampler.method
    natural, sampled = index.sizes / index.rows, sampler.shares
    by_class = [divergence(target.classes, np.bincount(index.group_class, shares)) for shares in (natural, sampled)]
    before, after = by_class if target.groups is None else divergence(target.groups, np.stack([natural, sampled]))
    change, verdict = float(after - before), None
    if row.objective == "cross_entropy" and not row.correction:
        # AUROC ranks rows, which a change of class shares leaves as they were.
        matters = abs(change) > NEGLIGIBLE and dataset.scoring.metric == "accuracy"
        verdict = "no change" if not matters else "helps" if change < 0 else "hurts"
    return Forecast(float(by_class[1] - by_class[0]), change, verdict)

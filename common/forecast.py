"""Whether a method should help, judged only by what it samples: is that nearer the target?"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from common.dataset import Dataset
from common.splits import VAL
from methods import Array, Sampler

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


def recent_shares(dataset: Dataset) -> Array:
    """The class shares expected after the last training period: its own, moved along their trend.

    The forecast shrinks back to the pooled shares as far as chance alone explains the drift.
    """
    index = dataset.index
    pooled = index.class_sizes / index.rows
    stretch = np.arange(len(index.domain_sizes))
    if len(stretch) > 20:  # daily periods have too few rows to show their shares: join them in ten
        stretch = (np.cumsum(index.domain_sizes) - 1) * 10 // index.rows
    counts = np.zeros((stretch.max() + 1, len(pooled)))
    np.add.at(counts, (stretch[index.group_domain], index.group_class), index.sizes)
    counts = counts[counts.any(axis=1)]

    steadied = counts + 20 * len(pooled) * pooled  # 20 imagined rows a class, for the rare ones
    log_shares = np.log(steadied / steadied.sum(axis=1, keepdims=True))[-4:]
    trend = (log_shares[-1] - log_shares[0]) / max(len(log_shares) - 1, 1)

    expected = counts.sum(axis=1, keepdims=True) * pooled
    chi_square = ((counts - expected) ** 2 / expected).sum()
    freedom = (len(counts) - 1) * (len(pooled) - 1)
    by_chance = freedom + 3 * (2 * freedom) ** 0.5
    trust = max(0.0, 1 - by_chance / max(chi_square, 1e-9))
    shares = np.exp(trust * (log_shares[-1] + trend) + (1 - trust) * np.log(pooled))
    return shares / shares.sum()


def validation_target(dataset: Dataset) -> Target:
    return Target("the validation class shares", dataset.class_shares(VAL))


def recent_target(dataset: Dataset) -> Target:
    name = "the class shares forecast from the latest training periods"
    return Target(name, recent_shares(dataset))


def metric_target(dataset: Dataset) -> Target:
    """The best guess at what the metric will weigh that needs no test label."""
    index = dataset.index
    if dataset.scoring.worst == "group" and dataset.scoring.target == "worst":
        groups = np.full(len(index.sizes), 1 / len(index.sizes))
        classes = np.bincount(index.group_class, groups)
        return Target("equal groups, as a worst-group metric weighs them", classes, groups)
    if dataset.tests_the_future and not dataset.held_out(VAL):
        return recent_target(dataset)
    return validation_target(dataset)


def forecast(sampler: Sampler, dataset: Dataset, target: Target) -> Forecast:
    index, method = sampler.index, sampler.method
    shares = np.stack([index.sizes / index.rows, sampler.shares])
    class_shares = np.stack([np.bincount(index.group_class, part) for part in shares])
    class_change = change = np.diff(divergence(target.classes, class_shares)).item()
    if target.groups is not None:
        change = np.diff(divergence(target.groups, shares)).item()

    if method.objective != "cross_entropy" or method.correction:
        verdict = None
    elif abs(change) <= NEGLIGIBLE or dataset.scoring.metric == "auroc":
        verdict = "no change"  # AUROC ranks rows, which new class shares leave as they were
    else:
        verdict = "helps" if change < 0 else "hurts"
    return Forecast(class_change, change, verdict)

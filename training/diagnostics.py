"""Two measurements that need the inputs or the weights, so that they are taken during a run."""

from __future__ import annotations

import numpy as np
import torch

from common.metrics import Scorer
from inputs.tensors import Inputs
from methods import Array, GroupIndex
from models import Stack

POOL_ROWS, PROBE_ROWS, NEIGHBOURS = 4096, 400, 64
INVARIANCE_ROWS, SMALLEST_GROUP = 1024, 10


class InputDistance:
    """Per test domain, how far a test example lies from its nearest sampled training example.

    Both sides are fixed random subsets. The result is the expected mean over one epoch of draws.
    """

    def __init__(self, inputs: Inputs, index: GroupIndex, test: Scorer) -> None:
        rng, domains = np.random.default_rng(0), test.domain_rows[1:]
        per_domain = max(4, PROBE_ROWS // len(domains))
        probes = [rng.permutation(rows)[:per_domain] for rows in domains[:PROBE_ROWS]]
        self.domain = np.repeat(np.arange(len(probes)), [len(rows) for rows in probes])
        pool = rng.permutation(index.rows)[:POOL_ROWS]
        tests = inputs.sketch(np.concatenate(probes) + test.span.start)
        chunks = np.array_split(pool, 1 + len(pool) // 512)
        distances = torch.cat([torch.cdist(tests, inputs.sketch(rows)) for rows in chunks], 1)
        nearest = distances.topk(min(NEIGHBOURS, len(pool)), largest=False)
        self.distances = nearest.values.numpy()
        self.groups = index.group[pool[nearest.indices.numpy()]]
        self.natural = index.sizes / index.rows

    def __call__(self, shares: Array) -> list[float]:
        draws_per_epoch = (shares / self.natural).astype(np.float32)[self.groups]
        all_missed = np.exp(-np.cumsum(draws_per_epoch, axis=1))
        expected = self.distances[:, 0] + (all_missed[:, :-1] * np.diff(self.distances)).sum(axis=1)
        return (np.bincount(self.domain, expected) / np.bincount(self.domain)).round(5).tolist()


def invariance_sample(index: GroupIndex) -> tuple[Array, Array]:
    """(groups, rows) of training examples for the invariance score, and each group's class."""
    usable = index.sizes >= SMALLEST_GROUP
    has_peer = np.bincount(index.group_class, usable)[index.group_class] > 1
    groups = np.flatnonzero(usable & has_peer)
    kept = np.random.default_rng(0).permutation(len(groups))[: INVARIANCE_ROWS // SMALLEST_GROUP]
    groups = groups[np.sort(kept)]
    size = min(64, index.sizes[groups].min(initial=64), INVARIANCE_ROWS // max(len(groups), 1))
    evenly_spaced = np.arange(size) * index.sizes[groups, None] // size
    positions = index.start_by_class[groups, None] + evenly_spaced
    return index.by_class[positions].astype(np.int64), index.group_class[groups]


def invariance(hidden: Array, classes: Array) -> float | None:
    """LISA's section 4.5: the mean KL divergence between domains within a class, per dimension.

    `hidden` is (groups, rows, width). Each group is fitted with a diagonal Gaussian.
    """
    means = hidden.mean(axis=1, dtype=float)
    floor = 1e-3 * hidden.var(axis=(0, 1)).mean() + 1e-12  # for dead units
    variances = hidden.var(axis=1, ddof=1) + floor
    scores = []
    for members in (classes == value for value in np.flatnonzero(np.bincount(classes) > 1)):
        mean, variance = means[members], variances[members]
        # Over all ordered pairs the log-variance terms cancel.
        spread = variance.mean(axis=0) + mean.var(axis=0) + (mean - mean.mean(axis=0)) ** 2
        scores.append((spread / variance - 1).mean() / 2)
    return float(np.mean(scores)) if scores and np.isfinite(scores).all() else None


@torch.no_grad()
def invariance_of(model: Stack, inputs: Inputs, index: GroupIndex) -> list[float | None]:
    """For each run, on its features. If no method can change those, on its logits."""
    rows, classes = invariance_sample(index)
    if not len(rows):
        return [None] * len(model.weight)
    model.eval()
    groups = torch.from_numpy(rows).to(inputs.rows_device)
    hidden = [model.features(inputs.take(group[None])) for group in groups]
    if not model.architecture.learns_features:
        hidden = [model.logits(features).mT for features in hidden]
        hidden = [logits - logits.mean(2, keepdim=True) for logits in hidden]
    with np.errstate(all="ignore"):  # a diverged run
        return [invariance(run, classes) for run in torch.stack(hidden, dim=1).cpu().numpy()]

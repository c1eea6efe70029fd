"""Changes to the last layer of a chosen checkpoint: a threshold, a refit, or new priors."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax

from common.dataset import Dataset
from common.forecast import recent_shares
from common.grid import FOLDS
from common.metrics import Scorer, selection_score
from common.splits import TEST, VAL
from methods import Array, Sampler
from training.evaluation import outputs
from training.thresholds import Tuner

REFIT_STRENGTHS = (0.001, 0.01, 0.1, 1.0)  # scikit-learn's C
NEVER = -100  # the logit of a class that a refit has not seen
EM_DOUBT = 0.1  # the validation shares count as this many target rows, per target row


class Head(NamedTuple):
    """One run's last layer."""

    weight: Array
    bias: Array
    held_out: Array  # (validation rows, classes): logits from fits that never saw the row


@dataclass(frozen=True)
class Context:
    """What a correction may look at."""

    dataset: Dataset
    validation: Scorer
    folds: Array  # of the validation rows
    sampler: Sampler
    features: Callable[[int], Array]  # of a split's rows


def calibrate(logits: Array, labels: Array) -> tuple[float, Array]:
    """A factor and biases that turn (rows, classes) logits into calibrated ones."""
    logits, labels = logits[labels < logits.shape[1]], labels[labels < logits.shape[1]]
    counts = np.bincount(labels, minlength=logits.shape[1])
    true_logit = logits[np.arange(len(labels)), labels]
    factor, bias = 1.0, np.zeros(logits.shape[1], np.float32)
    for _ in range(15):
        # Ten imagined rows a class keep the biases of rare classes near zero.
        predicted = softmax(factor * logits + bias, axis=1).sum(axis=0)
        bias += np.log((counts + 10 * np.exp(-bias)) / (predicted + 10))
        weighted = softmax(factor * logits + bias, axis=1) * logits
        mean = weighted.sum(axis=1)
        variance = (weighted * logits).sum(axis=1) - mean**2
        newton_step = (mean - true_logit).mean() / max(variance.mean(), 1e-6)
        factor = float(np.clip(factor - newton_step, factor / 1.5, factor * 1.5).clip(0.05, 5))
    return factor, bias


def label_shift(
    validation_logits: Array, validation_labels: Array, target_logits: Array
) -> tuple[float, Array]:
    """A factor and biases that suit logits to unlabelled target rows.

    Calibration, then Saerens et al.'s EM for the target's class shares, with a prior at the
    validation shares.
    """
    factor, bias = calibrate(validation_logits, validation_labels)
    source = softmax(factor * validation_logits + bias, axis=1).mean(axis=0) + 1e-9
    target = softmax(factor * target_logits + bias, axis=1)
    doubt, ratio = EM_DOUBT * len(target) + 10 * len(source), np.ones_like(source)
    for _ in range(100):
        expected = ratio * ((1 / (target @ ratio)) @ target)
        ratio = (expected / source + doubt) / (len(target) + doubt)
    return factor, bias + np.log(ratio)


def to_unlabelled_test_rows(head: Head, context: Context) -> Head:
    test_logits = context.features(TEST) @ head.weight.T + head.bias
    factor, bias = label_shift(head.held_out, context.validation.labels, test_logits)
    return Head(factor * head.weight, factor * head.bias + bias, factor * head.held_out + bias)


def to_recent_shares(head: Head, context: Context) -> Head:
    sampled = np.maximum(context.sampler.class_shares, 1e-9)
    offsets = np.log(recent_shares(context.dataset) / sampled)
    return Head(head.weight, head.bias + offsets, head.held_out + offsets)


def with_offsets(head: Head, context: Context) -> Head:
    """An offset on each class's logit, tuned for the target metric.

    For two classes: a threshold.
    """
    if context.dataset.scoring.metric == "auroc":
        return head
    tune = Tuner(head.held_out, context.validation, context.dataset.index.class_sizes)
    held_out = head.held_out.copy()
    for fold in range(FOLDS):
        held_out[context.folds == fold] += tune(context.folds != fold)
    return Head(head.weight, head.bias + tune(context.folds >= 0), held_out)


def refit(head: Head, context: Context) -> Head:
    """Kirichenko et al. 2023: logistic regression on validation rows, groups weighted equally."""
    from sklearn.linear_model import LogisticRegression

    dataset, labels, features = context.dataset, context.validation.labels, context.features(VAL)
    cells, learnable = dataset.cells[dataset.rows(VAL)], labels < len(head.bias)
    mean, std = features.mean(axis=0), features.std(axis=0)
    std = np.maximum(std, np.median(std) + 1e-6)
    standardised = (features - mean) / std

    def fits(rows: Array, strengths: Sequence[float]) -> Iterator[tuple[Array, Array]]:
        _, group, sizes = np.unique(cells[rows], return_inverse=True, return_counts=True)
        regression = LogisticRegression(warm_start=True, max_iter=50)
        for strength in strengths:
            with warnings.catch_warnings(action="ignore"):  # a fit that stops early is still fair
                regression.C = strength
                regression.fit(standardised[rows], labels[rows], (sizes.mean() / sizes)[group])
            weight, bias = np.zeros_like(head.weight), np.full_like(head.bias, NEVER)
            bias[regression.classes_] = 0
            fitted = regression.classes_[-len(regression.coef_) :]  # two classes have one row
            weight[fitted] = regression.coef_ / std
            bias[fitted] = regression.intercept_ - weight[fitted] @ mean
            yield weight, bias

    held_out = np.empty((len(REFIT_STRENGTHS), *head.held_out.shape), np.float32)
    for fold in range(FOLDS):
        left_out = context.folds == fold
        heads = fits(learnable & ~left_out, REFIT_STRENGTHS)
        for logits, (weight, bias) in zip(held_out, heads, strict=True):
            logits[left_out] = features[left_out] @ weight.T + bias
    found = outputs(torch.tensor(held_out).mT, dataset.scoring.metric).numpy()
    scores = [selection_score(dataset.scoring, one) for one in context.validation(found)]
    best = scores.index(max(scores))
    ((weight, bias),) = fits(learnable, REFIT_STRENGTHS[best : best + 1])
    return Head(weight, bias, held_out[best])


CORRECTIONS: dict[str, Callable[[Head, Context], Head]] = {
    "offsets": with_offsets,
    "refit": refit,
    "recent": to_recent_shares,
    "em": to_unlabelled_test_rows,
}

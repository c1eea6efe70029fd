"""Changes to the last layer of a chosen checkpoint: a refit, or new class priors."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax

from common.dataset import Dataset
from common.forecast import recent_shares
from common.grid import refit_half
from common.metrics import Scorer, selection_score
from common.splits import TEST, VAL
from inputs.tensors import Inputs
from methods import Array, Sampler
from models import Stack
from training.evaluation import features_of

REFIT_STRENGTHS = (1.0, 0.1, 0.01, 0.001)  # scikit-learn's C
EM_DOUBT = 0.1  # the validation shares count as this many target rows, per target row


class Head(NamedTuple):
    """One run's last layer, and a way to get its features of a split."""

    weight: Array
    bias: Array
    features: Callable[[int], Array]

    def logits(self, split: int) -> Array:
        return self.features(split) @ self.weight.T + self.bias


Candidates = list[tuple[Array, Array]]  # weights and biases, for validation data to choose from


def calibrate(logits: Array, labels: Array) -> tuple[float, Array]:
    """A factor and biases that turn (rows, classes) logits into calibrated ones."""
    logits, labels = logits[labels < logits.shape[1]], labels[labels < logits.shape[1]]
    counts, true_logit = (
        np.bincount(labels, minlength=logits.shape[1]),
        logits[np.arange(len(labels)), labels],
    )
    factor, bias = 1.0, np.zeros(logits.shape[1], np.float32)
    for _ in range(15):
        # Ten imagined rows a class keep the biases of rare classes near zero.
        bias += np.log(
            (counts + 10 * np.exp(-bias))
            / (softmax(factor * logits + bias, axis=1).sum(axis=0) + 10)
        )
        weighted = softmax(factor * logits + bias, axis=1) * logits
        mean = weighted.sum(axis=1)
        newton_step = (mean - true_logit).mean() / max(
            ((weighted * logits).sum(axis=1) - mean**2).mean(), 1e-6
        )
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


def to_unlabelled_test_rows(head: Head, dataset: Dataset, _: Sampler) -> Candidates:
    factor, bias = label_shift(head.logits(VAL), dataset.y[dataset.rows(VAL)], head.logits(TEST))
    return [(factor * head.weight, factor * head.bias + bias)]


def to_recent_shares(head: Head, dataset: Dataset, sampler: Sampler) -> Candidates:
    return [
        (
            head.weight,
            head.bias + np.log(recent_shares(dataset) / np.maximum(sampler.class_shares, 1e-9)),
        )
    ]


def refit(head: Head, dataset: Dataset, _: Sampler) -> Candidates:
    """Kirichenko et al. 2023: logistic regression on validation features, with each group weighted
    equally.
    """
    from sklearn.linear_model import LogisticRegression

    labels, domains = dataset.y[dataset.rows(VAL)], dataset.domain[dataset.rows(VAL)]
    rows = refit_half(dataset) & (labels < len(head.bias))
    features, labels = head.features(VAL)[rows], labels[rows]
    group, sizes = np.unique(
        labels * len(dataset.domains) + domains[rows], return_inverse=True, return_counts=True
    )[1:]
    mean, std = features.mean(axis=0), features.std(axis=0)
    std = np.maximum(std, np.median(std) + 1e-6)
    regression, candidates = LogisticRegression(warm_start=True, max_iter=50), []
    for strength in sorted(REFIT_STRENGTHS):
        with warnings.catch_warnings(
            action="ignore"
        ):  # a fit that stops early is still a fair candidate
            regression.set_params(C=strength).fit(
                (features - mean) / std, labels, (sizes.mean() / sizes)[group]
            )
        weight, bias = (
            np.zeros_like(head.weight),
            np.full_like(head.bias, -100),
        )  # absent classes are never predicted
        bias[regression.classes_], fitted = 0, regression.classes_[-len(regression.coef_) :]
        weight[fitted] = regression.coef_ / std
        bias[fitted] = regression.intercept_ - weight[fitted] @ mean
        candidates.append((weight, bias))
    return candidates


CORRECTIONS = {"refit": refit, "recent": to_recent_shares, "em": to_unlabelled_test_rows}


@torch.no_grad()
def apply(
    model: Stack,
    inputs: Inputs,
    dataset: Dataset,
    samplers: list[Sampler],
    validation: Scorer,
    runs: list[int],
) -> None:
    """Replaces these runs' heads with their corrections. Validation data picks among several."""

    @functools.cache
    def features(split: int) -> Array:
        chunks = list(features_of(model, inputs, dataset.rows(split)))
        return torch.cat(chunks, dim=1).cpu().expand(len(samplers), -1, -1).numpy()

    def score(run: int, candidate: tuple[Array, Array]) -> tuple[float, float]:
        logits = torch.from_numpy(features(VAL)[run] @ candidate[0].T + candidate[1]).T[None]
        outputs = logits.log_softmax(1) if dataset.scoring.metric == "auroc" else logits.argmax(1)
        return selection_score(dataset.scoring, validation(outputs.numpy())[0])

    for run in runs:
        weight, bias = model.weight[run], model.bias[run, :, 0]
        own_features = functools.partial(lambda run, split: features(split)[run], run)
        head = Head(weight.cpu().numpy(), bias.cpu().numpy(), own_features)
        candidates = CORRECTIONS[str(samplers[run].method.correction)](head, dataset, samplers[run])
        for tensor, value in zip(
            (weight, bias), max(candidates, key=functools.partial(score, run)), strict=True
        ):
            tensor.copy_(torch.from_numpy(value))

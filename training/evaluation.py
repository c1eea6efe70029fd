"""A stack's outputs and scores on held-out rows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from common.dataset import Dataset
from common.metrics import Scorer, Scores
from common.splits import VAL
from inputs.tensors import Images, Inputs
from methods import Array
from models import Stack


def rows_per_pass(model: Stack, inputs: Inputs) -> int:
    """Few enough to stay in the CPU's cache."""
    runs, classes, width = model.weight.shape
    if isinstance(inputs, Images):
        rows = max(4, 50_000 // (runs * inputs.shape[0] * inputs.shape[1]))
    elif model.architecture.pretrained:  # a text encoder cuts its own passes
        rows = 4096
    else:
        per_row = max(classes, width if model.architecture.learns_features else 4)
        rows = max(256, min(200_000 // (runs * per_row), 2**23 // max(1, inputs.shape[0])))
    return rows if model.weight.is_cpu else 16 * rows


@torch.no_grad()
def features_of(model: Stack, inputs: Inputs, rows: slice) -> Iterator[Tensor]:
    model.eval()
    size = rows_per_pass(model, inputs)
    for start in range(rows.start, rows.stop, size):
        yield model.features(inputs.span(start, min(start + size, rows.stop)))


@torch.no_grad()
def logits_of(model: Stack, inputs: Inputs, rows: slice) -> Array:
    """(runs, classes, rows)."""
    chunks = [model.logits(features) for features in features_of(model, inputs, rows)]
    return torch.cat(chunks, dim=2).cpu().numpy()


def outputs(logits: Tensor, metric: str) -> Tensor:
    """What a Scorer takes, from (runs, classes, rows). NaN where the logits are not finite."""
    highest = logits.amax(1, keepdim=True)
    nan_if_broken = highest * 0
    if metric == "auroc":
        return logits.log_softmax(1) + nan_if_broken  # ranks as probabilities do, with fewer ties
    # This is argmax, which is slow off the last axis.
    classes = logits.shape[1]
    rank = torch.arange(classes, 0.0, -1, device=logits.device)[:, None]
    return (classes + nan_if_broken[:, 0]) - logits.eq_(highest).mul_(rank).amax(1)


@torch.no_grad()
def score(model: Stack, inputs: Inputs, scorer: Scorer) -> list[Scores | None]:
    """Each run's scores, or None if its outputs are not finite."""
    chunks = features_of(model, inputs, scorer.span)
    found = torch.cat([outputs(model.logits(chunk), scorer.scoring.metric) for chunk in chunks], -1)
    values = found.cpu().numpy()
    broken = np.isnan(values).reshape(len(values), -1).any(axis=1)
    return [None if bad else scores for scores, bad in zip(scorer(values), broken, strict=True)]


def validation_fit(model: Stack, inputs: Inputs, dataset: Dataset) -> list[Scores | None]:
    """Each run's mean log-likelihood, in place of its scores.

    Groups weigh as they do in training, so that this measures the fit and not the shift.
    """
    rows, cells = dataset.rows(VAL), dataset.cells
    labels = dataset.y[rows]
    weights = (labels < dataset.trained_classes).astype(float)
    if not dataset.held_out(VAL):
        in_training = _occurrences(cells[: dataset.index.rows], cells[rows])
        weights *= in_training / _occurrences(cells[rows], cells[rows]) + 1e-9
    log_chances = torch.from_numpy(logits_of(model, inputs, rows)).log_softmax(1).numpy()
    of_label = log_chances[:, labels.clip(max=dataset.trained_classes - 1), np.arange(len(labels))]
    fits = (of_label @ weights / weights.sum()).tolist()
    return [{"worst": fit, "rows": fit} if np.isfinite(fit) else None for fit in fits]


def _occurrences(values: Array, wanted: Array) -> Array:
    """How often each of `wanted` occurs among `values`."""
    ordered = np.sort(values)
    return np.searchsorted(ordered, wanted, "right") - np.searchsorted(ordered, wanted, "left")

"""Scores of a stack's outputs on one split: over rows, per domain and per group."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from common.dataset import Dataset, Scoring
from common.errors import Refusal
from common.splits import SPLITS
from methods import Array

Scores = dict[str, Any]  # of one run on one split


def selection_score(scoring: Scoring, validation: Scores) -> tuple[float, float]:
    """What chooses a checkpoint. The mean over rows breaks ties."""
    return validation["worst" if scoring.select == "worst" else "rows"], validation["rows"]


def auroc(probabilities: Array, labels: Array) -> float:
    """From (classes, rows).

    Ties count half; several classes give the mean of one against the rest.
    """
    areas = []
    classes = [1] if len(probabilities) == 2 else range(len(probabilities))
    for positive in classes:
        scores, is_positive = probabilities[positive], labels == positive
        positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
        if len(positives) and len(negatives):
            below = np.searchsorted(negatives, positives, "left") + np.searchsorted(
                negatives, positives, "right"
            )
            areas.append(below.mean() / 2 / len(negatives))
    return float(np.mean(areas)) if areas else np.nan


class Scorer:
    """`only` restricts the split to some of its rows.

    "Domains" are the dataset's scored sets, if it has them.
    """

    def __init__(self, dataset: Dataset, split: int, only: Array | None = None) -> None:
        self.scoring, self.span = dataset.scoring, dataset.rows(split)
        self.labels = dataset.y[self.span]
        counted = np.ones(len(self.labels), bool) if only is None else only
        if dataset.sets is None:
            rows = np.flatnonzero(counted)
            names, domain = dataset.domains, dataset.domain[self.span][rows]
        else:
            names = list(dataset.sets)
            rows, domain = np.nonzero(dataset.sets[self.span].to_numpy() & counted[:, None])
        present, domain = np.unique(domain, return_inverse=True)
        cells, group = np.unique(self.labels[rows] * len(present) + domain, return_inverse=True)
        self.domains = [names[code] for code in present]
        self.group_class, self.group_domain = np.divmod(cells, max(len(present), 1))

        # One row of this matrix per score: all rows, then each domain, then each group.
        sets = np.concatenate([np.zeros(counted.sum(), int), 1 + domain, 1 + len(present) + group])
        members = np.concatenate([np.flatnonzero(counted), rows, rows])
        self.sets = sparse.csr_array(
            (np.ones(len(sets), np.float32), (sets, members)),
            (sets.max(initial=0) + 1, len(counted)),
        )
        self.sizes = np.diff(self.sets.indptr)
        self.domain_rows = np.split(self.sets.indices, self.sets.indptr[1 : len(present) + 2])[
            :-1
        ]  # after all rows
        self.learnable = self.group_class < dataset.trained_classes
        trained = dict(
            zip(
                zip(dataset.index.group_class, dataset.index.group_domain, strict=True),
                dataset.index.sizes,
                strict=True,
            )
        )
        weights = [
            trained.get(cell, 0)
            for cell in zip(self.group_class, present[self.group_domain], strict=True)
        ]
        self.training_weights = (
            np.array(weights) / sum(weights) if dataset.sets is None and any(weights) else None
        )
        self._check(SPLITS[split])

    def _check(self, split: str) -> None:
        if not self.learnable.any():
            raise Refusal(
                f"the {split} split has no row in any group whose class occurs in training"
            )
        if self.scoring.metric == "auroc" and np.bincount(self.group_domain).max() < 2:
            raise Refusal(
                f"no domain of the {split} split has two classes, so AUROC is undefined; try "
                f"--metric accuracy"
            )
        if self.scoring.average == "train_weighted" and self.training_weights is None:
            raise Refusal(
                f"--average train_weighted needs the training groups to recur in the {split} split"
            )

    def __call__(self, outputs: Array) -> list[dict[str, Any]]:
        """One dict per run, from predicted classes (runs, rows), or for AUROC probabilities (runs,
        classes, rows).
        """
        if self.scoring.metric == "auroc":
            scores = np.array(
                [
                    [auroc(run[:, rows], self.labels[rows]) for rows in self.domain_rows]
                    for run in outputs
                ]
            )
        else:
            scores = (
                self.sets @ (outputs == self.labels).T.astype(np.float32, order="C")
            ).T.astype(float) / self.sizes
        rows, domains, groups = (
            scores[:, 0],
            scores[:, 1 : 1 + len(self.domains)],
            scores[:, 1 + len(self.domains) :],
        )
        summary = {"rows": rows, "domains": np.nanmean(domains, axis=1)}
        if groups.size and self.training_weights is not None:
            summary["train_weighted"] = groups @ self.training_weights
        if self.scoring.worst == "group":
            worst = groups[:, self.learnable].min(axis=1)
        else:
            worst = (
                np.nanpercentile(domains, 10, axis=1)
                if self.scoring.worst == "percentile"
                else np.nanmin(domains, 1)
            )
        summary |= {"worst": worst, "average": summary[self.scoring.average]}
        summary |= {
            "per_domain": np.where(np.isnan(domains), np.array(None), domains.round(5)),
            "per_group": groups.round(5),
        }
        summary["constant"] = (outputs == outputs[..., :1]).reshape(len(outputs), -1).all(axis=1)
        values = zip(*(column.tolist() for column in summary.values()), strict=True)
        return [dict(zip(summary, run, strict=True)) for run in values]

    def layout(self) -> dict[str, Any]:
        """What `per_domain` and `per_group` refer to."""
        return {
            "rows": int(self.sizes[0]),
            "domains": self.domains,
            "class": self.group_class.tolist(),
            "domain": self.group_domain.tolist(),
            "sizes": self.sizes[1 + len(self.domains) :].tolist(),
        }

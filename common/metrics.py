"""Scores on one split. Every score is built from means over sets of rows, such as groups."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from common.dataset import Dataset, Scoring
from common.errors import Refusal, few
from common.splits import SPLITS
from methods import Array

Scores = dict[str, Any]  # of one run on one split


def selecting_score(select: str) -> str:
    """The validation score that --select stands for."""
    return "worst" if select == "worst" else "rows"


def selection_score(scoring: Scoring, validation: Scores) -> tuple[float, float]:
    """What chooses a checkpoint. The mean over rows breaks ties."""
    return validation[selecting_score(scoring.select)], validation["rows"]


@dataclass(frozen=True)
class Sets:
    """The sets of rows of one split, and how their means make the scores. Set 0 is all rows.

    This is saved beside the results, so that the report can resample the rows without the data.
    """

    members: Array  # the rows of every set, end to end
    bounds: Array  # where each set begins in `members`, and the last one ends
    contenders: Array  # the sets among which the worst is sought
    percentile: Array  # of the contenders that counts as the worst; 0 is the lowest
    weights: Array  # of each set in the average
    strata: Array  # each row's group
    units: Array  # rows with one number are resampled together

    @cached_property
    def sizes(self) -> Array:
        return np.diff(self.bounds)

    @cached_property
    def matrix(self) -> Any:
        """(sets, rows), 1 where a row belongs."""
        ones, shape = np.ones(len(self.members), np.float32), (len(self.sizes), len(self.strata))
        return sparse.csr_array((ones, self.members, self.bounds), shape)

    def needed_for(self, score: str) -> Array:
        """The sets behind a score: "worst", "average" or "rows"."""
        if score == "worst":
            return self.contenders
        return np.flatnonzero(self.weights) if score == "average" else np.array([0])

    def combine(self, score: str, means: Array) -> Array:
        """A score from the means of the sets that it needs, which lie along the last axis."""
        if score == "average":
            return means @ self.weights[self.needed_for(score)]
        if score == "worst" and self.percentile:
            return np.percentile(means, self.percentile, axis=-1)
        return means.min(axis=-1)

    def score(self, score: str, means: Array) -> Array:
        """The same from the means of all sets."""
        return self.combine(score, means[..., self.needed_for(score)])


def auroc_values(probabilities: Array, labels: Array) -> Array:
    """A value per row whose mean is the AUROC, and which varies as the AUROC would without the row.

    These are DeLong's placements, so AUROC can be resampled like a mean. `probabilities` is
    (classes, rows). Ties count half, and several classes give the mean of one against the rest.
    """
    total, classes = np.zeros(len(labels)), _ranked_classes(labels, len(probabilities))
    for label in classes:
        order = np.argsort(probabilities[label])
        positives, negatives = order[labels[order] == label], order[labels[order] != label]
        high, low = probabilities[label, positives], probabilities[label, negatives]
        outranked, outranking = _share_below(low, high), 1 - _share_below(high, low)
        area = outranked.mean()
        total += area
        for rows, placements in (positives, outranked), (negatives, outranking):
            total[rows] += (placements - area) * len(labels) / len(rows)
    return total / max(len(classes), 1)


def _ranked_classes(labels: Array, trained: int) -> list[int]:
    """The classes that have an AUROC among these rows."""
    present = np.flatnonzero(np.bincount(labels)).tolist()
    wanted = [1] if trained == 2 else range(trained)
    return [label for label in present if label in wanted and len(present) > 1]


def _share_below(ordered: Array, values: Array) -> Array:
    below = np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    return below / 2 / len(ordered)


class Scorer:
    """The sets are all rows, each domain, each group and each class, in that order.

    "Domains" are the dataset's scored sets if it has them, and those may overlap.
    """

    def __init__(self, dataset: Dataset, split: int) -> None:
        self.scoring, self.span, self.name = dataset.scoring, dataset.rows(split), SPLITS[split]
        self.labels = dataset.y[self.span]
        self.trained_classes, everyone = dataset.trained_classes, np.arange(len(self.labels))
        if dataset.sets is None:
            names, rows, domain = dataset.domains, everyone, dataset.domain[self.span]
        else:
            names = list(dataset.sets)
            rows, domain = np.nonzero(dataset.sets[self.span].to_numpy())
        present, domain = np.unique(domain, return_inverse=True)
        cells, group = np.unique(self.labels[rows] * len(present) + domain, return_inverse=True)
        self.present_classes, of_class = np.unique(self.labels, return_inverse=True)
        self.domains = [names[code] for code in present]
        self.group_class, self.group_domain = np.divmod(cells, max(len(present), 1))
        self.domain_sets = 1 + np.arange(len(present))
        self.group_sets = 1 + len(present) + np.arange(len(cells))
        self.class_sets = 1 + len(present) + len(cells) + np.arange(len(self.present_classes))
        if not (self.group_class < self.trained_classes).any():
            raise Refusal(
                f"the {self.name} split has no row in a group whose class occurs in training"
            )

        owners = (
            0 * everyone,
            self.domain_sets[domain],
            self.group_sets[group],
            self.class_sets[of_class],
        )
        owner = np.concatenate(owners)
        members = np.concatenate([everyone, rows, rows, everyone])[np.argsort(owner, kind="stable")]
        self.sizes = np.bincount(owner)
        bounds = np.append(0, np.cumsum(self.sizes))
        self.domain_rows = np.split(members, bounds[1 : len(present) + 2])[:-1]  # after all rows
        self.scorable = self._scorable_domains()
        self.training_weights = self._in_training(dataset, present)
        self.sets = Sets(
            members=members.astype(np.int32),
            bounds=bounds,
            contenders=self._groups() if self.scoring.worst == "group" else self._domains(),
            percentile=np.array(10 if self.scoring.worst == "percentile" else 0),
            weights=self._average_weights(),
            strata=dataset.cells[self.span],
            units=everyone if dataset.units is None else dataset.units[self.span],
        )

    def _scorable_domains(self) -> Array:
        if self.scoring.metric == "accuracy":
            return self.domain_sets
        ranked = [
            _ranked_classes(self.labels[rows], self.trained_classes)
            for rows in self.domain_rows[1:]
        ]
        if not any(ranked):
            raise Refusal(
                f"no domain of the {self.name} split has two classes, so AUROC is undefined; "
                "try --metric accuracy"
            )
        return self.domain_sets[[bool(classes) for classes in ranked]]

    def _in_training(self, dataset: Dataset, present: Array) -> Array | None:
        """Each group's share of the training rows, if any of them recurs."""
        if dataset.sets is not None:
            return None
        index = dataset.index
        trained = zip(index.group_class, index.group_domain, strict=True)
        sizes = dict(zip(trained, index.sizes, strict=True))
        cells = zip(self.group_class, present[self.group_domain], strict=True)
        counts = np.array([sizes.get(cell, 0) for cell in cells])
        return counts / counts.sum() if counts.any() else None

    def _groups(self) -> Array:
        """The groups that are large enough to measure.

        A class with no such group counts as a whole. One class is never left alone, as a constant
        prediction would then be perfect.
        """
        least, learnable = self.scoring.min_group, self.group_class < self.trained_classes
        large = learnable & (self.sizes[self.group_sets] >= least)
        unmeasured = np.setdiff1d(self.group_class[learnable], self.group_class[large])
        lacking = np.isin(self.present_classes, unmeasured)
        pooled = lacking & (self.sizes[self.class_sets] >= least)
        if len(set(self.group_class[large])) + pooled.sum() < 2:
            pooled = lacking
        return np.append(self.group_sets[large], self.class_sets[pooled])

    def _domains(self) -> Array:
        sizes = self.sizes[self.scorable]
        if self.scoring.metric == "auroc":  # which is only as sure as its smaller side
            labels = (self.labels[self.domain_rows[one]] for one in self.scorable)
            sizes = sizes - [np.bincount(of_domain).max() for of_domain in labels]
        large = self.scorable[sizes >= self.scoring.min_group]
        return large if len(large) else self.scorable

    def _average_weights(self) -> Array:
        weights = np.zeros(len(self.sizes))
        if self.scoring.average == "rows":
            weights[0] = 1
        elif self.scoring.average == "domains":
            weights[self.scorable] = 1 / len(self.scorable)
        elif self.training_weights is None:
            raise Refusal(
                f"--average train_weighted needs the training groups to recur in {self.name}"
            )
        else:
            weights[self.group_sets] = self.training_weights
        return weights

    def outcomes(self, outputs: Array) -> Array:
        """What the sets average.

        Accuracy takes predicted classes (runs, rows), and gives whether each row is right. AUROC
        takes (runs, classes, rows), and gives a value for each row, then for each domain's members.
        """
        if self.scoring.metric == "accuracy":
            return outputs == self.labels
        per_domain = [
            [auroc_values(run[:, rows], self.labels[rows]) for run in outputs]
            for rows in self.domain_rows
        ]
        return np.hstack(per_domain)

    def __call__(self, outputs: Array, outcomes: Array | None = None) -> list[Scores]:
        outcomes = self.outcomes(outputs) if outcomes is None else outcomes
        if self.scoring.metric == "accuracy":
            sums = (self.sets.matrix @ outcomes.T.astype(np.float32, order="C")).T.astype(float)
            means = sums / self.sizes
            groups = means[:, self.group_sets]
        else:
            sums = np.add.reduceat(outcomes, self.sets.bounds[: len(self.domain_rows)], axis=1)
            means = sums / self.sizes[: len(self.domain_rows)]
            groups = means[:, :0]
        columns = {"rows": means[:, 0], "domains": means[:, self.scorable].mean(axis=1)}
        if groups.size and self.training_weights is not None:
            columns["train_weighted"] = groups @ self.training_weights
        columns |= {score: self.sets.score(score, means) for score in ("worst", "average")}
        scorable = np.isin(self.domain_sets, self.scorable)
        per_domain = means[:, self.domain_sets].round(5)
        columns["per_domain"] = np.where(scorable, per_domain, np.array(None))
        columns["per_group"] = groups.round(5)
        columns["constant"] = (outputs == outputs[..., :1]).reshape(len(outputs), -1).all(axis=1)
        runs = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, run, strict=True)) for run in runs]

    def best_constant(self) -> dict[str, float]:
        """For each score, the most that predicting one class for every row can reach."""
        if self.scoring.metric == "auroc":
            return {"average": 0.5, "worst": 0.5}
        rows = np.arange(len(self.labels))
        is_class = sparse.csr_array((np.ones(len(rows)), (rows, self.labels)))
        learnable = self.present_classes[self.present_classes < self.trained_classes]
        counts = (self.sets.matrix @ is_class).tocsc()
        means = (counts[:, [label]].toarray()[:, 0] / self.sizes for label in learnable)
        scores = np.array(
            [[self.sets.score(name, one) for name in ("average", "worst")] for one in means]
        )
        return dict(zip(("average", "worst"), scores.max(axis=0).tolist(), strict=True))

    def too_small(self) -> list[int]:
        """The groups, or the domains, that cannot be the worst for want of rows."""
        if self.scoring.worst != "group":
            return (np.setdiff1d(self.scorable, self.sets.contenders) - 1).tolist()
        counted = np.isin(self.group_sets, self.sets.contenders)
        counted_classes = self.present_classes[np.isin(self.class_sets, self.sets.contenders)]
        is_whole_class = self.sizes[self.group_sets] == np.bincount(self.labels)[self.group_class]
        counted |= is_whole_class & np.isin(self.group_class, counted_classes)
        return np.flatnonzero(~counted & (self.group_class < self.trained_classes)).tolist()

    def layout(self) -> dict[str, Any]:
        """What `per_domain` and `per_group` refer to."""
        return {
            "rows": len(self.labels),
            "domains": self.domains,
            "class": self.group_class.tolist(),
            "domain": self.group_domain.tolist(),
            "sizes": self.sizes[self.group_sets].tolist(),
            "too_small": self.too_small(),
        }


def names_and_sizes(
    layout: dict[str, Any], classes: list[str], scoring: Scoring
) -> list[tuple[str, int]]:
    """Of the groups of a layout if the metric takes the worst of those, else of its domains."""
    domains = layout["domains"]
    if scoring.worst != "group":
        sizes = np.bincount(layout["domain"], layout["sizes"]).astype(int).tolist()
        return list(zip(domains, sizes, strict=True))
    cells = zip(layout["class"], layout["domain"], strict=True)
    names = [classes[y] if scoring.by_class else f"{classes[y]} / {domains[d]}" for y, d in cells]
    return list(zip(names, layout["sizes"], strict=True))


def too_small_notes(layouts: dict[str, Any], classes: list[str], scoring: Scoring) -> list[str]:
    notes = []
    for split, layout in layouts.items():
        listed = names_and_sizes(layout, classes, scoring)
        small = [listed[one] for one in layout.get("too_small", [])]
        small.sort(key=lambda one: -one[1])
        if small:
            notes.append(
                f"Too small to be the {scoring.worst_name} of {split} (--min-group "
                f"{scoring.min_group}): {few((f'{name} ({size})' for name, size in small), 24)}"
            )
    return notes
